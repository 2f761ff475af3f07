//! What the bot puts into rooms.

use std::time::Duration;

use nacelle_actors::adapter::{Failure, Operation, Part, PartFile};
use nacelle_schema::{link::MAX_FILE, text::preview};
use reqwest::Method;
use serde_json::{Value, json};

use super::{api::required, encryption, session::Session};
use crate::channels::{
    markdown::{Dialect, render},
    web::Upload,
};

/// The mean size of the text's two forms in JSON.
pub fn measure(markdown: &str) -> usize {
    text(markdown, false).to_string().len() / 2
}

/// Other bots leave a notice alone, but it does not ring a phone, so a direct chat gets none.
pub fn text(markdown: &str, is_notice: bool) -> Value {
    json!({
        "msgtype": if is_notice { "m.notice" } else { "m.text" },
        "body": render(markdown, Dialect::Plain),
        "format": "org.matrix.custom.html",
        "formatted_body": render(markdown, Dialect::MatrixHtml),
        // Without this, servers look for names and `@room` in the body.
        "m.mentions": {},
    })
}

impl Session {
    pub async fn deliver(&self, part: Part) -> Result<String, Failure> {
        let id = self.room_for(&part.chat).await?;
        let (room, is_group) = (self.room(&id).await?, id == part.chat);
        let (kind, content) = match &part.operation {
            Operation::React { message, emoji } => {
                let relation = json!({ "rel_type": "m.annotation", "event_id": message, "key": emoji });
                // Clients do not encrypt these either, since the relation is all there is.
                return self.put(&id, "m.reaction", &part.key, &json!({ "m.relates_to": relation })).await;
            }
            Operation::Edit { message } => {
                let new = text(&part.text, is_group);
                let fallback = format!("* {}", preview(new["body"].as_str().unwrap_or_default(), 1000));
                let relation = json!({ "rel_type": "m.replace", "event_id": message });
                let edit = json!({
                    "msgtype": new["msgtype"], "body": fallback, "m.mentions": {},
                    "m.new_content": new, "m.relates_to": relation,
                });
                ("m.room.message", edit)
            }
            Operation::Post { in_reply_to } => {
                let mut content = match part.files.first() {
                    Some(file) => self.upload(file, room.encryption.is_some()).await?,
                    None => text(&part.text, is_group),
                };
                if let Some(relation) = relation(part.thread.as_deref(), in_reply_to.as_deref(), is_group) {
                    content["m.relates_to"] = relation;
                }
                ("m.room.message", content)
            }
        };
        if room.encryption.is_none() {
            return self.put(&id, kind, &part.key, &content).await;
        }
        let sealed = self.encryption.encrypt(&id, &room, kind, &content).await?;
        self.put(&id, "m.room.encrypted", &part.key, &sealed).await
    }

    /// The homeserver posts a key only once.
    pub async fn put(&self, room: &str, kind: &str, key: &str, content: &Value) -> Result<String, Failure> {
        required(&self.api.send(Method::PUT, &["rooms", room, "send", kind, key], content).await?, "event_id")
    }

    async fn upload(&self, file: &PartFile, is_encrypted: bool) -> Result<Value, Failure> {
        let (upload, media_type) = (Upload::open(file, MAX_FILE).await?, mime_guess::from_path(&file.name));
        let media_type = media_type.first_or_octet_stream();
        let kind = match media_type.type_().as_str() {
            kind @ ("image" | "audio" | "video") => format!("m.{kind}"),
            _ => "m.file".to_owned(),
        };
        let mut content = json!({
            "msgtype": kind, "body": file.name, "filename": file.name, "m.mentions": {},
            "info": { "mimetype": media_type.as_ref(), "size": upload.size },
        });
        if is_encrypted {
            let (bytes, mut keys) = encryption::encrypt_file(file.path.clone()).await?;
            keys["url"] = self.api.upload("application/octet-stream", upload.size, bytes.into()).await?;
            content["file"] = keys;
        } else {
            content["url"] = self.api.upload(media_type.as_ref(), upload.size, upload.body).await?;
        }
        Ok(content)
    }

    pub async fn typing(&self, chat: &str, lasts: Duration) -> Result<(), Failure> {
        let Some(room) = self.existing_room(chat).await? else { return Ok(()) };
        let body = json!({ "typing": !lasts.is_zero(), "timeout": lasts.as_millis() });
        self.api.send(Method::PUT, &["rooms", &room, "typing", &self.user], &body).await.map(drop)
    }

    pub async fn redact(&self, chat: &str, event: &str) -> Result<(), Failure> {
        let Some(room) = self.existing_room(chat).await? else { return Ok(()) };
        self.api.send(Method::PUT, &["rooms", &room, "redact", event, event], &json!({})).await.map(drop)
    }
}

/// Outside a thread, only a group needs to see what is being answered.
fn relation(thread: Option<&str>, answers: Option<&str>, is_group: bool) -> Option<Value> {
    match thread {
        Some(root) => Some(json!({
            "rel_type": "m.thread", "event_id": root, "is_falling_back": true,
            "m.in_reply_to": { "event_id": answers.unwrap_or(root) },
        })),
        None => answers.filter(|_| is_group).map(|event| json!({ "m.in_reply_to": { "event_id": event } })),
    }
}
