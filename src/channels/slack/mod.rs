//! Slack: events over Socket Mode, and everything else through the Web API.

mod api;
mod emoji;
mod event;
mod send;
mod socket;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use dashmap::DashMap;
use nacelle_actors::{
    adapter::{Adapter, Capabilities, Failure, Pace, Part, Threads},
    channel::Intake,
    policy::split::Limit,
};
use nacelle_schema::{Result, link::MAX_FILE};
use serde::Deserialize;

use self::api::{Api, Token, text_at};
use super::{
    Platform, Site,
    markdown::{Dialect, render},
    web::BaseUrl,
};

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    token_env: String,
    app_token_env: String,
    api_url: BaseUrl,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            token_env: "SLACK_BOT_TOKEN".into(),
            app_token_env: "SLACK_APP_TOKEN".into(),
            api_url: BaseUrl::of("https://slack.com/api"),
        }
    }
}

impl Platform for Settings {
    fn open(&self, site: &mut Site<'_>) -> Result<Arc<dyn Adapter>> {
        let mut token = |variable: &str, which| {
            site.secret(variable).map(|secret| Token { secret, variable: variable.to_owned(), which })
        };
        let bot = token(&self.token_env, "the app's Bot User OAuth Token (xoxb-…)")?;
        let app = token(&self.app_token_env, "an app-level token with connections:write (xapp-…)")?;
        let api = Api { web: site.web(), base: self.api_url.clone(), bot, app };
        Ok(Arc::new(Slack { api, names: DashMap::new() }))
    }
}

struct Slack {
    api: Api,
    /// Of people and channels, by id: events have only the ids.
    names: DashMap<String, Option<String>>,
}

impl Slack {
    /// Bots cannot type. What they have instead is a status, and only in a thread.
    async fn set_status(&self, chat: &str, thread: Option<&str>, status: &str) -> Result<(), Failure> {
        let Some(thread) = thread else { return Ok(()) };
        let form = [("channel_id", chat), ("thread_ts", thread), ("status", status)];
        Ok(self.api.call("assistant.threads.setStatus", &form).await.map(drop)?)
    }
}

#[async_trait]
impl Adapter for Slack {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            threads: Threads::OnByDefault,
            edits: true,
            reactions: true,
            buttons: true,
            max_buttons: Some(25),
            // What a card's section holds, and less than an edit takes.
            limit: Some(Limit::Bytes(3000)),
            measure: Some(|markdown| {
                render(markdown, Dialect::Slack).len().max(send::unmarked(markdown).len())
            }),
            separate_files: true,
            pace: Some(Pace::per_chat(Duration::from_secs(1))),
            typing: Some(Duration::from_secs(60)),
            stream: Some(Duration::from_millis(1500)),
            ..Capabilities::default()
        }
    }

    async fn run(&self, intake: Intake) -> Failure {
        let Err(failure) = self.listen(&intake).await;
        failure
    }

    async fn deliver(&self, part: Part) -> Result<String, Failure> {
        Ok(self.send(&part).await?)
    }

    /// Asking for the address first also finds a missing scope, for which a download gives a web page.
    async fn fetch(&self, file: &str) -> Result<Bytes, Failure> {
        let info = self.api.call("files.info", &[("file", file)]).await?;
        let address = info["file"]["url_private_download"].as_str().and_then(|address| address.parse().ok());
        let address =
            address.filter(|address| self.api.base.covers(address, &["slack.com", "slack-gov.com"]));
        let address = address.ok_or_else(|| Failure::permanent("it is not kept by Slack"))?;
        Ok(self.api.web.download(MAX_FILE, |client| self.api.bot.sign(client.get(address))).await?.body)
    }

    async fn open_direct(&self, user: &str) -> Result<String, Failure> {
        text_at(&self.api.call("conversations.open", &[("users", user)]).await?, "/channel/id")
    }

    async fn typing(&self, chat: &str, thread: Option<&str>) -> Result<(), Failure> {
        self.set_status(chat, thread, "is working…").await
    }

    async fn stop_typing(&self, chat: &str, thread: Option<&str>) -> Result<(), Failure> {
        self.set_status(chat, thread, "").await
    }

    async fn retract(&self, chat: &str, message: &str) -> Result<(), Failure> {
        Ok(self.api.call("chat.delete", &[("channel", chat), ("ts", message)]).await.map(drop)?)
    }
}
