//! Telegram's Bot API, by long polling.
//!
//! Telegram keeps each update until a poll names a later one, so it holds the cursor and this adapter
//! stores none. What a restart fetches again is recognised by its id.

mod api;
mod poll;
mod send;
mod update;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use nacelle_actors::{
    adapter::{Adapter, Capabilities, Failure, Pace, Part, Threads},
    channel::Intake,
    policy::split::Limit,
};
use nacelle_schema::{Result, refuse};
use secrecy::ExposeSecret;
use serde::Deserialize;
use serde_json::{Value, json};

use self::api::Api;
use super::{
    Platform, Site,
    markdown::{Dialect, render},
    web::BaseUrl,
};

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    token_env: String,
    api_url: BaseUrl,
}

impl Default for Settings {
    fn default() -> Self {
        Self { token_env: "TELEGRAM_BOT_TOKEN".into(), api_url: BaseUrl::of("https://api.telegram.org") }
    }
}

impl Platform for Settings {
    fn open(&self, site: &mut Site<'_>) -> Result<Arc<dyn Adapter>> {
        let (token, variable) = (site.secret(&self.token_env)?, self.token_env.clone());
        let Some(bot) = token.expose_secret().split_once(':').and_then(|(id, _)| id.parse().ok()) else {
            refuse!(
                Invalid,
                "{variable} is not a bot token: copy all of it from @BotFather, as in 123456:ABC…"
            )
        };
        let api = Api { web: site.web(), base: self.api_url.clone(), token, variable };
        Ok(Arc::new(Telegram { api, ids: Ids { bot }, intake: OnceLock::new() }))
    }
}

/// Telegram numbers messages anew for each bot, and when a group becomes a supergroup. The chat keeps
/// its sessions through both, so an id names the bot and the chat too.
#[derive(Clone, Copy)]
struct Ids {
    bot: i64,
}

impl Ids {
    fn of(self, chat: impl std::fmt::Display, message: i64) -> String {
        format!("{}:{chat}:{message}", self.bot)
    }

    fn number(self, chat: &str, id: &str) -> Result<i64, Failure> {
        let number = id.strip_prefix(&format!("{}:{chat}:", self.bot)).and_then(|number| number.parse().ok());
        number.ok_or_else(|| Failure::permanent("that message is from before the bot or the group changed"))
    }
}

struct Telegram {
    api: Api,
    ids: Ids,
    /// For a send that learns of a group's new id.
    intake: OnceLock<Intake>,
}

/// The limit is on the text without its tags, and eight times as much on the bytes with them.
fn measure(markdown: &str) -> usize {
    let shown = render(markdown, Dialect::Plain).encode_utf16().count();
    shown.max(render(markdown, Dialect::TelegramHtml).len().div_ceil(8))
}

#[async_trait]
impl Adapter for Telegram {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            threads: Threads::OnByDefault,
            edits: true,
            reactions: true,
            buttons: true,
            limit: Some(Limit::Utf16(4096)),
            measure: Some(measure),
            separate_files: true,
            pace: Some(Pace {
                direct: Duration::from_secs(1),
                group: Duration::from_secs(3),
                overall: Duration::from_millis(34),
            }),
            typing: Some(Duration::from_secs(4)),
            stream: Some(Duration::from_secs(1)),
            ..Capabilities::default()
        }
    }

    async fn run(&self, intake: Intake) -> Failure {
        let Err(failure) = self.poll(self.intake.get_or_init(|| intake)).await;
        failure
    }

    async fn deliver(&self, part: Part) -> Result<String, Failure> {
        self.send_or_follow(part).await
    }

    async fn fetch(&self, file_id: &str) -> Result<Bytes, Failure> {
        self.api.download(file_id).await
    }

    /// A private chat has its person's id, but a bot may write there only once they have started it.
    async fn open_direct(&self, user: &str) -> Result<String, Failure> {
        if user.parse::<u64>().is_err() {
            return Err(Failure::permanent("a Telegram user is named by their number"));
        }
        self.typing(user, None).await.map(|()| user.to_owned())
    }

    async fn typing(&self, chat: &str, topic: Option<&str>) -> Result<(), Failure> {
        let action = json!({ "chat_id": chat, "message_thread_id": send::topic(topic), "action": "typing" });
        Ok(self.api.call::<Value>("sendChatAction", action).await.map(drop)?)
    }

    async fn retract(&self, chat: &str, message: &str) -> Result<(), Failure> {
        let message = json!({ "chat_id": chat, "message_id": self.ids.number(chat, message)? });
        Ok(self.api.call::<Value>("deleteMessage", message).await.map(drop)?)
    }
}
