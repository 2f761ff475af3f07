//! Posts, edits, files and reactions.

use nacelle_actors::adapter::{Click, Failure, Operation, Part};
use nacelle_schema::{
    message::{Card, CardOption},
    text::preview,
};
use reqwest::{Method, multipart::Form};
use serde_json::{Value, json};

use super::{Discord, api::Identified, message_id, message_path};
use crate::channels::{
    markdown::{Dialect, render},
    web::Upload,
};

/// A boosted server takes more, so Discord decides below this.
const MAX_UPLOAD: u64 = 25 << 20;
const MAX_LABEL: usize = 80;
const MAX_NONCE: usize = 25;
const BUTTONS_IN_A_ROW: usize = 5;
const ACTION_ROW: u32 = 1;
const BUTTON: u32 = 2;
const GREY: u32 = 2;
/// For an embed Discord would fetch an address of the agent's choosing, past its egress policy.
const SUPPRESS_EMBEDS: u32 = 1 << 2;

fn buttons(card: &Card) -> Value {
    let button = |option: &CardOption| {
        let (label, payload) = (preview(&option.label, MAX_LABEL), Click::payload(card, option));
        json!({ "type": BUTTON, "style": GREY, "label": label, "custom_id": payload })
    };
    // Two buttons may not carry the same, and two options of one value are one answer.
    let is_first = |(index, option): &(usize, &CardOption)| {
        card.options[..*index].iter().all(|earlier| earlier.value != option.value)
    };
    let buttons: Vec<_> =
        card.options.iter().enumerate().filter(is_first).map(|(_, option)| button(option)).collect();
    buttons.chunks(BUTTONS_IN_A_ROW).map(|row| json!({ "type": ACTION_ROW, "components": row })).collect()
}

/// An edit without `allowed_mentions` would ping after all.
fn body(markdown: &str) -> Value {
    let content = render(markdown, Dialect::Discord);
    json!({ "content": content, "allowed_mentions": { "parse": [] }, "flags": SUPPRESS_EMBEDS })
}

impl Discord {
    pub(super) async fn send(&self, part: &Part) -> Result<String, Failure> {
        match &part.operation {
            Operation::Post { in_reply_to } => self.post(part, in_reply_to.as_deref()).await,
            Operation::Edit { message } => {
                let (path, body) = (message_path(message)?, body(&part.text));
                self.api
                    .call(Method::PATCH, &path, |request| request.json(&body))
                    .await
                    .map(|_| message.clone())
            }
            Operation::React { message, emoji } => {
                let path = [&message_path(message)?[..], &["reactions", emoji, "@me"]].concat();
                self.api.act(Method::PUT, &path).await.map(|()| message.clone())
            }
        }
    }

    async fn post(&self, part: &Part, in_reply_to: Option<&str>) -> Result<String, Failure> {
        let (channel, mut body) = (part.thread.as_ref().unwrap_or(&part.chat), body(&part.text));
        // For some minutes, Discord answers a repeat with the message that it has.
        let nonce: String = part.key.chars().filter(|c| *c != '-').take(MAX_NONCE).collect();
        (body["nonce"], body["enforce_nonce"]) = (nonce.into(), true.into());
        if let Some([_, asked_in, _, asked]) = in_reply_to.and_then(|id| message_path(id).ok())
            && part.group
            && asked_in == channel
        {
            body["message_reference"] = json!({ "message_id": asked, "fail_if_not_exists": false });
        }
        if let Some(card) = &part.card {
            body["components"] = buttons(card);
        }
        let path = ["channels", channel, "messages"];
        let reply = match part.files.first() {
            None => self.api.call(Method::POST, &path, |request| request.json(&body)).await?,
            Some(file) => {
                body["attachments"] = json!([{ "id": "0", "filename": file.name }]);
                let file = Upload::open(file, MAX_UPLOAD).await?.into_form_part();
                let form = Form::new()
                    .percent_encode_noop()
                    .text("payload_json", body.to_string())
                    .part("files[0]", file);
                self.api.call(Method::POST, &path, |request| request.multipart(form)).await?
            }
        };
        Ok(message_id(channel, &reply.json::<Identified>()?.id))
    }
}
