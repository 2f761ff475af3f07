//! The agent's tools.

use std::time::Duration;

use nacelle_schema::{
    Result,
    link::Activity,
    message::{Body, Content, To},
    refuse,
    text::preview,
};
use serde_json::Value;
use uuid::Uuid;

use crate::{runner::Runner, turn::Turn};

/// Tells the broker, for the chat's sign of life and for the audit log.
pub fn announce(runner: &Runner, name: &str, summary: &str, time: Duration) {
    let (name, summary) = (preview(name, 100).into(), preview(summary, 200).into());
    runner.show(Activity::Tool { name, summary, timeout_secs: time.as_secs() });
}

/// `ncl tool NAME JSON`.
pub async fn for_script(turn: &Turn, args: Value) -> Result<Value> {
    let (Some("send_message"), Some(text)) = (args["name"].as_str(), args["input"]["text"].as_str()) else {
        refuse!(NotFound, "the only tool is send_message, which takes text and to");
    };
    let to = args["input"]["to"].as_str().map_or(To::OwnChat, |name| To::Named(name.into()));
    turn.send(Uuid::new_v4(), Body::Message { to, content: Content::text(text) })?;
    Ok("Sent.".into())
}
