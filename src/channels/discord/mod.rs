//! Discord: events over the gateway, and everything else through the HTTP API.
//!
//! A thread is a channel of its own there. Here its parent is the chat, so that one wiring covers both.

mod api;
mod event;
mod gateway;
mod progress;
mod send;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use nacelle_actors::{
    adapter::{Adapter, Capabilities, Failure, Pace, Part, Threads},
    channel::Intake,
    policy::split::Limit,
};
use nacelle_schema::{Result, link::MAX_FILE};
use reqwest::Method;
use serde::Deserialize;
use serde_json::json;

use self::{
    api::{Api, Identified},
    event::Known,
    progress::Progress,
};
use super::{
    Platform, Site,
    markdown::{Dialect, render},
    state::State,
    web::BaseUrl,
};

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    token_env: String,
    api_url: BaseUrl,
    /// Whether to ask for the text of messages that do not mention the bot.
    message_content: bool,
}

impl Default for Settings {
    fn default() -> Self {
        let api_url = BaseUrl::of("https://discord.com/api/v10");
        Self { token_env: "DISCORD_BOT_TOKEN".into(), api_url, message_content: true }
    }
}

impl Platform for Settings {
    fn open(&self, site: &mut Site<'_>) -> Result<Arc<dyn Adapter>> {
        let token = site.secret(&self.token_env)?;
        let api = Api::new(site.web(), self.api_url.clone(), token, self.token_env.clone());
        Ok(Arc::new(Discord {
            api,
            state: site.state(),
            known: Known::default(),
            message_content: self.message_content,
        }))
    }
}

struct Discord {
    api: Api,
    state: State<Progress>,
    known: Known,
    message_content: bool,
}

/// A message is reached through its channel, which for one in a thread is not the chat.
fn message_id(channel: &str, message: &str) -> String {
    format!("{channel}/{message}")
}

/// The API's path to a message.
fn message_path(id: &str) -> Result<[&str; 4], Failure> {
    let (channel, message) = id.split_once('/').ok_or_else(|| Failure::permanent("that is not a message"))?;
    Ok(["channels", channel, "messages", message])
}

#[async_trait]
impl Adapter for Discord {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            threads: Threads::OnByDefault,
            edits: true,
            reactions: true,
            buttons: true,
            max_buttons: Some(25),
            limit: Some(Limit::Utf16(2000)),
            measure: Some(|markdown| render(markdown, Dialect::Discord).encode_utf16().count()),
            separate_files: true,
            pace: Some(Pace { overall: Duration::from_millis(25), ..Pace::per_chat(Duration::from_secs(1)) }),
            typing: Some(Duration::from_secs(8)),
            stream: Some(Duration::from_millis(1200)),
            ..Capabilities::default()
        }
    }

    async fn run(&self, intake: Intake) -> Failure {
        let Err(failure) = self.listen(&intake).await;
        failure
    }

    async fn deliver(&self, part: Part) -> Result<String, Failure> {
        self.send(&part).await
    }

    /// An attachment's address is signed and expires, so it is asked for only now.
    async fn fetch(&self, reference: &str) -> Result<Bytes, Failure> {
        let gone = || Failure::permanent("it has been deleted");
        let (message, attachment) = reference.rsplit_once('/').ok_or_else(gone)?;
        let message: event::Message = self.api.get(&message_path(message)?).await?;
        let address = message.address_of(attachment).ok_or_else(gone)?;
        if !self.api.base.covers(address, &["discordapp.com", "discordapp.net", "discord.com"]) {
            return Err(Failure::permanent("it is not kept by Discord"));
        }
        Ok(self.api.web.download(MAX_FILE, |client| client.get(address.clone())).await?.body)
    }

    async fn open_direct(&self, user: &str) -> Result<String, Failure> {
        let recipient = json!({ "recipient_id": user });
        let opened =
            self.api.call(Method::POST, &["users", "@me", "channels"], |request| request.json(&recipient));
        Ok(opened.await?.json::<Identified>()?.id)
    }

    async fn typing(&self, chat: &str, thread: Option<&str>) -> Result<(), Failure> {
        self.api.act(Method::POST, &["channels", thread.unwrap_or(chat), "typing"]).await
    }

    async fn retract(&self, _: &str, message: &str) -> Result<(), Failure> {
        self.api.act(Method::DELETE, &message_path(message)?).await
    }
}
