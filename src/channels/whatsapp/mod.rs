//! WhatsApp, through Meta's Cloud API. Every chat is a direct one.

mod api;
mod events;
mod messages;
mod recent;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use nacelle_actors::{
    adapter::{Adapter, Capabilities, Failure, Operation, Pace, Part},
    channel::Intake,
    policy::split::Limit,
};
use nacelle_schema::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use self::{api::Api, events::Events};
use super::{
    Platform, Site,
    markdown::{Dialect, render},
    web::BaseUrl,
    webhook::{Endpoint, SIGNATURE_HEADER},
};

/// The indicator lasts 25 s.
const TYPING_EVERY: Duration = Duration::from_secs(20);

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    phone_number_id: String,
    token_env: String,
    app_secret_env: String,
    verify_token_env: String,
    #[serde(default = "default_api_url")]
    api_url: BaseUrl,
}

fn default_api_url() -> BaseUrl {
    BaseUrl::of("https://graph.facebook.com/v23.0")
}

impl Platform for Settings {
    fn open(&self, site: &mut Site<'_>) -> Result<Arc<dyn Adapter>> {
        let token = site.secret(&self.token_env)?;
        let endpoint = Endpoint::new(site, &self.app_secret_env, SIGNATURE_HEADER)?;
        let events = Arc::new(Events {
            phone_number_id: self.phone_number_id.clone(),
            verify_token: site.secret(&self.verify_token_env)?,
            recent: recent::Recent::default(),
            posting: ().into(),
            hub: site.app.hub.clone(),
        });
        Ok(Arc::new(WhatsApp {
            api: Api { settings: self.clone(), token, web: site.web() },
            endpoint,
            events,
        }))
    }
}

struct WhatsApp {
    api: Api,
    endpoint: Endpoint,
    events: Arc<Events>,
}

impl WhatsApp {
    async fn send(&self, chat: &str, kind: &str, content: Value) -> Result<String, Failure> {
        // Someone with a username may be known by no phone number.
        let address = if chat.bytes().all(|byte| byte.is_ascii_digit()) { "to" } else { "recipient" };
        let message = json!({ "recipient_type": "individual", address: chat, "type": kind, kind: content });
        let sent = self.api.message(message).await?;
        let id = sent["messages"][0]["id"].as_str().map(str::to_owned);
        id.ok_or_else(|| Failure::unclassified("WhatsApp gave the message no id"))
    }

    async fn post(&self, part: &Part) -> Result<String, Failure> {
        if let Some(file) = part.files.first() {
            let (kind, content) = self.api.upload(file).await?;
            return self.send(&part.chat, kind, content).await;
        }
        let _posting = self.events.posting.read().await;
        let text = render(&part.text, Dialect::WhatsApp);
        let plain = json!({ "body": text, "preview_url": false });
        let id = match part.card.as_ref().filter(|card| !card.options.is_empty()) {
            None => self.send(&part.chat, "text", plain).await?,
            Some(card) if messages::fits_a_card(&text) => {
                self.send(&part.chat, "interactive", messages::interactive(card, &text)).await?
            }
            Some(card) => {
                // Whoever decides must see all of the text.
                self.send(&part.chat, "text", plain).await?;
                self.send(&part.chat, "interactive", messages::interactive(card, "Your answer:")).await?
            }
        };
        self.events.recent.note(&part.chat, &id, &text, recent::Author::Bot);
        Ok(id)
    }
}

#[async_trait]
impl Adapter for WhatsApp {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            reactions: true,
            buttons: true,
            max_buttons: Some(messages::MAX_ROWS),
            limit: Some(Limit::Utf16(4096)),
            measure: Some(|text| render(text, Dialect::WhatsApp).encode_utf16().count()),
            separate_files: true,
            pace: Some(Pace::per_chat(Duration::from_secs(1))),
            typing: Some(TYPING_EVERY),
            ..Capabilities::default()
        }
    }

    async fn run(&self, intake: Intake) -> Failure {
        let connect = async {
            self.endpoint.open(&intake, self.events.clone()).await?;
            self.api.check().await
        };
        if let Err(failure) = connect.await {
            return failure;
        }
        intake.connected();
        std::future::pending().await
    }

    async fn deliver(&self, part: Part) -> Result<String, Failure> {
        match &part.operation {
            Operation::Post { .. } => self.post(&part).await,
            Operation::React { message, emoji } => {
                self.send(&part.chat, "reaction", json!({ "message_id": message, "emoji": emoji })).await
            }
            Operation::Edit { .. } => Err(Failure::permanent("WhatsApp cannot edit a message")),
        }
    }

    async fn fetch(&self, reference: &str) -> Result<Bytes, Failure> {
        self.api.download(reference).await
    }

    async fn open_direct(&self, handle: &str) -> Result<String, Failure> {
        Ok(handle.to_owned())
    }

    /// WhatsApp shows it only together with a read receipt.
    async fn typing(&self, chat: &str, _: Option<&str>) -> Result<(), Failure> {
        let Some(message) = self.events.recent.last_from_person(chat) else { return Ok(()) };
        let receipt =
            json!({ "status": "read", "message_id": message, "typing_indicator": { "type": "text" } });
        self.api.message(receipt).await.map(drop)
    }
}
