//! `ncl status`.

use std::net::SocketAddr;

use nacelle_actors::status::Snapshot;
use nacelle_schema::Result;
use serde::{Deserialize, Serialize};

use crate::{
    command::{Call, Commands, Nothing},
    config::RuntimeKind,
};

pub fn declare(commands: &mut Commands) {
    commands
        .verb("status", "Show the running broker's actors, sandboxes, channels and problems", status)
        .example("--json");
}

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub pid: u32,
    pub runtime: RuntimeKind,
    pub http: Option<SocketAddr>,
    pub webhooks: Option<SocketAddr>,
    #[serde(flatten)]
    pub snapshot: Snapshot,
}

async fn status(call: Call, _: Nothing) -> Result<Status> {
    Ok(Status {
        version: env!("CARGO_PKG_VERSION").into(),
        pid: std::process::id(),
        runtime: call.app.settings.runtime.kind,
        http: call.app.http,
        webhooks: call.app.webhooks.address(),
        snapshot: call.hub().snapshot().await?,
    })
}
