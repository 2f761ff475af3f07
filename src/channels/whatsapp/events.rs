//! From Meta's webhooks to events.

use std::collections::HashMap;

use async_trait::async_trait;
use http::HeaderMap;
use nacelle_actors::{
    Hub,
    adapter::{Click, Enclosure, Event},
    channel::Intake,
};
use nacelle_schema::message::Quote;
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;
use subtle::ConstantTimeEq;
use tokio::sync::RwLock;

use super::{
    api::explain,
    recent::{Author, Recent},
};
use crate::channels::webhook::Receiver;

pub struct Events {
    pub phone_number_id: String,
    pub verify_token: SecretString,
    pub recent: Recent,
    /// Shared by the posts under way, whose ids are not yet among the recent ones.
    pub posting: RwLock<()>,
    pub hub: Hub,
}

fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> Option<String> {
    value.as_str().filter(|text| !text.is_empty()).map(str::to_owned)
}

#[async_trait]
impl Receiver for Events {
    /// Meta repeats a refused request for days, so what is of no use is skipped instead.
    async fn events(&self, _: &HeaderMap, body: &[u8], intake: &Intake) -> Result<Vec<Event>, String> {
        let payload = serde_json::from_slice(body).unwrap_or_else(|error| {
            intake.skipped(error);
            Value::Null
        });
        let mut events = Vec::new();
        for change in each(&payload["entry"]).flat_map(|entry| each(&entry["changes"])) {
            let value = &change["value"];
            if change["field"] != "messages" || value["metadata"]["phone_number_id"] != self.phone_number_id {
                continue;
            }
            for status in each(&value["statuses"]) {
                self.follow(status, intake).await;
            }
            let is_message =
                |message: &&Value| !matches!(message["type"].as_str(), Some("reaction" | "system"));
            for message in each(&value["messages"]).filter(is_message) {
                if message["context"]["id"].is_string() {
                    // A reply can overtake the answer that gives the quoted message its id.
                    drop(self.posting.write().await);
                }
                match self.event(message, &value["contacts"]) {
                    Some(event) => events.push(event),
                    None => intake.skipped("a message lacks its id, sender or content, or is from a group"),
                }
            }
        }
        Ok(events)
    }

    fn challenge(&self, query: &HashMap<String, String>) -> Option<String> {
        let is_token =
            query.get("hub.verify_token")?.as_bytes().ct_eq(self.verify_token.expose_secret().as_bytes());
        query
            .get("hub.challenge")
            .filter(|_| is_token.into() && query.get("hub.mode").is_some_and(|it| it == "subscribe"))
            .cloned()
    }
}

impl Events {
    /// WhatsApp accepts a message first, and may refuse it later.
    async fn follow(&self, status: &Value, intake: &Intake) {
        let person =
            text(&status["recipient_user_id"]).or_else(|| text(&status["recipient_id"])).unwrap_or_default();
        let subject = format!("messages to {person}");
        if status["status"] == "delivered" {
            intake.report(&subject, None);
        } else if status["status"] == "failed" {
            let cause = explain(&status["errors"][0]);
            intake.report(&subject, Some(&cause));
            // Once a day, since this notice may be refused in the same way.
            let once = format!("whatsapp {person} {}", self.hub.clock.now().utc().date_naive());
            let notice = format!("A WhatsApp message to {person} was accepted but not delivered. {cause}.");
            if let Err(error) = self.hub.tell_owners(&once, &notice).await {
                tracing::warn!("cannot tell the owners of an undelivered message: {error}");
            }
        }
    }

    fn event(&self, message: &Value, contacts: &Value) -> Option<Event> {
        if message.get("group_id").is_some() {
            return None;
        }
        // The phone number is missing for some people, and may go missing for any.
        let sender = text(&message["from_user_id"]).or_else(|| text(&message["from"]))?;
        let contact =
            each(contacts).find(|contact| contact["user_id"] == sender || contact["wa_id"] == sender);
        let quoted = message["context"]["id"].as_str().and_then(|id| self.recent.text(&sender, id));
        let mut event = Event {
            id: text(&message["id"])?,
            chat: sender.clone(),
            sender,
            sender_name: contact.and_then(|contact| text(&contact["profile"]["name"])),
            direct: true,
            quote: quoted.map(|text| Quote { sender: None, text }),
            ..Event::default()
        };
        let kind = message["type"].as_str()?;
        let content = &message[kind];
        match kind {
            "text" => event.text = text(&content["body"])?,
            "button" => event.text = text(&content["text"])?,
            "interactive" => {
                event.click = Some(Click::typed(content[content["type"].as_str()?]["id"].as_str()?)?)
            }
            "image" | "audio" | "video" | "document" | "sticker" => {
                event.text = text(&content["caption"]).unwrap_or_default();
                event.attachments.push(enclosure(kind, content)?);
            }
            "location" | "contacts" | "order" => event.text = format!("[{kind}: {content}]"),
            "unsupported" => event.text = "[a message of a kind that WhatsApp does not pass on]".into(),
            _ => return None,
        }
        self.recent.note(&event.chat, &event.id, &event.text, Author::Person);
        Some(event)
    }
}

fn enclosure(kind: &str, media: &Value) -> Option<Enclosure> {
    // A voice note's is `audio/ogg; codecs=opus`.
    let media_type = media["mime_type"].as_str().and_then(|full| full.split(';').next());
    let ending = media_type.and_then(|it| it.split_once('/')).map_or("bin", |(_, subtype)| subtype);
    Some(Enclosure {
        name: text(&media["filename"]).unwrap_or_else(|| format!("{kind}.{ending}")),
        media_type: media_type.map(str::to_owned),
        reference: text(&media["id"])?,
    })
}
