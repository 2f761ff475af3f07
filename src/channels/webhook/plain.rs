//! A webhook from any system, as a trigger for an agent.

use std::sync::Arc;

use async_trait::async_trait;
use http::HeaderMap;
use nacelle_actors::{
    Hub,
    adapter::{Adapter, Capabilities, Event, Failure, Part},
    channel::Intake,
    envelope::stable_id,
};
use nacelle_schema::{Result, link::MAX_TEXT, text::fenced};
use serde::Deserialize;
use uuid::Uuid;

use super::{Endpoint, Receiver, SIGNATURE_HEADER};
use crate::channels::{Platform, Site};

/// Each names a delivery, and is the same when it is sent again.
const ID_HEADERS: [&str; 2] = ["idempotency-key", "x-github-delivery"];

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    secret_env: String,
    signature_header: Option<String>,
    /// Tells the agent what to do with each body.
    prompt: Option<String>,
}

impl Platform for Settings {
    fn open(&self, site: &mut Site<'_>) -> Result<Arc<dyn Adapter>> {
        let header = self.signature_header.as_deref().unwrap_or(SIGNATURE_HEADER);
        let instance = site.instance.to_owned();
        let prompt = self.prompt.clone().unwrap_or_else(|| format!("The webhook {instance} received this:"));
        Ok(Arc::new(Plain {
            endpoint: Endpoint::new(site, &self.secret_env, header)?,
            trigger: Arc::new(Trigger { instance, prompt }),
            hub: site.app.hub.clone(),
        }))
    }
}

struct Trigger {
    instance: String,
    prompt: String,
}

#[async_trait]
impl Receiver for Trigger {
    async fn events(&self, headers: &HeaderMap, body: &[u8], _: &Intake) -> Result<Vec<Event>, String> {
        // In a fence, the body is neither a command nor the answer to a card.
        let text = format!("{}\n\n{}", self.prompt, fenced(&String::from_utf8_lossy(body)));
        if text.len() > MAX_TEXT {
            return Err(format!("an agent takes at most {} KiB of text", MAX_TEXT >> 10));
        }
        // Two alerts can have the same body, so only the sender can say what is a repeat.
        let id =
            ID_HEADERS.iter().find_map(|name| headers.get(*name)?.to_str().ok().filter(|id| !id.is_empty()));
        Ok(vec![Event {
            id: id.map_or_else(Uuid::new_v4, |id| stable_id(&[id])).to_string(),
            chat: self.instance.clone(),
            chat_name: Some(self.instance.clone()),
            sender: self.instance.clone(),
            text,
            mention: true,
            ..Event::default()
        }])
    }
}

struct Plain {
    endpoint: Endpoint,
    trigger: Arc<Trigger>,
    hub: Hub,
}

#[async_trait]
impl Adapter for Plain {
    fn capabilities(&self) -> Capabilities {
        Capabilities { idempotent: true, ..Capabilities::default() }
    }

    async fn run(&self, intake: Intake) -> Failure {
        if let Err(failure) = self.endpoint.open(&intake, self.trigger.clone()).await {
            return failure;
        }
        intake.connected();
        std::future::pending().await
    }

    /// Nobody reads this chat, so what is said in it goes to the owners.
    async fn deliver(&self, part: Part) -> Result<String, Failure> {
        if !part.files.is_empty() {
            return Err(Failure::permanent(
                "a webhook's chat takes no files: send them to another destination",
            ));
        }
        let text = format!("About the webhook {}:\n\n{}", self.trigger.instance, part.text);
        self.hub.tell_owners(&part.key, &text).await?;
        Ok(part.key)
    }
}
