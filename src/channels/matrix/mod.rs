//! Matrix, through the client-server API.
//!
//! A group's id is its room's. A direct chat's id is the person's, so that when a third member joins
//! its room, what is private goes to a new one.

mod api;
#[cfg_attr(not(feature = "matrix-encryption"), path = "no_encryption.rs")]
mod encryption;
mod events;
mod room;
mod send;
mod session;
mod sync;

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use nacelle_actors::{
    adapter::{Adapter, Capabilities, Failure, Pace, Part, Threads},
    channel::Intake,
    policy::split::Limit,
};
use nacelle_schema::Result;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::watch;

use self::{api::Api, session::Session};
use super::{Platform, Site, web::BaseUrl};

/// An event holds 65,536 bytes: the text twice, as plain text and as HTML, and a third more if encrypted.
const MAX_TEXT: usize = 12_000;
const TYPING_EVERY: Duration = Duration::from_secs(20);
/// Synapse lets a user send one event in five seconds, after a burst of ten. Edits count.
const STREAM_EVERY: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The homeserver.
    api_url: BaseUrl,
    token_env: String,
}

impl Platform for Settings {
    fn open(&self, site: &mut Site<'_>) -> Result<Arc<dyn Adapter>> {
        let api = Api { settings: self.clone(), token: site.secret(&self.token_env)?, web: site.web() };
        Ok(Arc::new(Matrix { api: Arc::new(api), folder: site.folder(), session: watch::Sender::default() }))
    }
}

struct Matrix {
    api: Arc<Api>,
    folder: std::path::PathBuf,
    session: watch::Sender<Weak<Session>>,
}

impl Matrix {
    fn session(&self) -> Result<Arc<Session>, Failure> {
        self.session.borrow().upgrade().ok_or_else(|| Failure::transient("not connected to the homeserver"))
    }
}

#[async_trait]
impl Adapter for Matrix {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            threads: Threads::OnByDefault,
            edits: true,
            reactions: true,
            idempotent: true,
            limit: Some(Limit::Bytes(MAX_TEXT)),
            measure: Some(send::measure),
            separate_files: true,
            pace: Some(Pace::per_chat(Duration::from_secs(1))),
            typing: Some(TYPING_EVERY),
            stream: Some(STREAM_EVERY),
            ..Capabilities::default()
        }
    }

    async fn run(&self, intake: Intake) -> Failure {
        // A send that still holds the last session must not write its keys beside the next one.
        let last = self.session.borrow().upgrade();
        let session = match last {
            Some(session) => session,
            None => match Session::open(self.api.clone(), &self.folder).await {
                Ok(session) => Arc::new(session),
                Err(failure) => return failure,
            },
        };
        self.session.send_replace(Arc::downgrade(&session));
        let Err(failure) = sync::follow(&session, &intake).await;
        failure
    }

    async fn deliver(&self, part: Part) -> Result<String, Failure> {
        self.session()?.deliver(part).await
    }

    async fn fetch(&self, reference: &str) -> Result<Bytes, Failure> {
        let source: Value = serde_json::from_str(reference).map_err(Failure::permanent)?;
        let bytes = self.api.download(source["url"].as_str().unwrap_or_default()).await?;
        if source.get("key").is_some() { encryption::decrypt_file(bytes, source).await } else { Ok(bytes) }
    }

    /// The room is made with the first message.
    async fn open_direct(&self, handle: &str) -> Result<String, Failure> {
        let is_user = handle.starts_with('@') && handle.contains(':');
        is_user.then(|| handle.to_owned()).ok_or_else(|| Failure::permanent("a Matrix user is @name:server"))
    }

    async fn typing(&self, chat: &str, _: Option<&str>) -> Result<(), Failure> {
        self.session()?.typing(chat, TYPING_EVERY * 3 / 2).await
    }

    async fn stop_typing(&self, chat: &str, _: Option<&str>) -> Result<(), Failure> {
        self.session()?.typing(chat, Duration::ZERO).await
    }

    async fn retract(&self, chat: &str, message: &str) -> Result<(), Failure> {
        self.session()?.redact(chat, message).await
    }
}
