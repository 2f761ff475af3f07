//! Posts, edits, files and reactions.

use nacelle_actors::adapter::{Click, Failure, Operation, Part, PartFile};
use nacelle_schema::message::Card;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Telegram, api::Refusal};
use crate::channels::{
    markdown::{Dialect, render},
    web::Upload,
};

const MAX_UPLOAD: u64 = 50_000_000;
const MAX_PHOTO: u64 = 10_000_000;
/// The topic that every forum has, which is named by naming none.
const GENERAL: i64 = 1;

#[derive(Deserialize)]
struct Sent {
    message_id: i64,
}

pub fn topic(thread: Option<&str>) -> Option<i64> {
    thread?.parse().ok().filter(|topic| *topic != GENERAL)
}

fn keyboard(card: &Card) -> Option<Value> {
    let rows = card
        .options
        .iter()
        .map(|option| json!([{ "text": option.label, "callback_data": Click::payload(card, option) }]));
    (!card.options.is_empty()).then(|| json!({ "inline_keyboard": rows.collect::<Value>() }))
}

impl Telegram {
    /// Follows a group that has become a supergroup.
    pub(super) async fn send_or_follow(&self, part: Part) -> Result<String, Failure> {
        match (self.send(&part).await, self.intake.get()) {
            (Err(Refusal { moved_to: Some(new), .. }), Some(intake)) => {
                intake.moved(part.chat.clone(), new.to_string()).await?;
                Ok(self.send(&Part { chat: new.to_string(), ..part }).await?)
            }
            (sent, _) => Ok(sent?),
        }
    }

    async fn send(&self, part: &Part) -> Result<String, Refusal> {
        let chat = part.chat.as_str();
        match &part.operation {
            Operation::Post { in_reply_to } => {
                // In a direct chat it is plain what is being answered.
                let asked =
                    in_reply_to.as_ref().filter(|_| part.group).and_then(|id| self.ids.number(chat, id).ok());
                let parameters = json!({
                    "chat_id": chat,
                    "message_thread_id": topic(part.thread.as_deref()),
                    "reply_parameters": asked.map(|id| json!({ "message_id": id, "allow_sending_without_reply": true })),
                    "reply_markup": part.card.as_ref().and_then(keyboard),
                });
                let sent = match part.files.first() {
                    Some(file) => self.send_file(parameters, file).await?,
                    None => self.write("sendMessage", parameters, &part.text).await?,
                };
                Ok(self.ids.of(chat, sent.message_id))
            }
            Operation::Edit { message } => {
                let parameters = json!({ "chat_id": chat, "message_id": self.ids.number(chat, message)? });
                match self.write("editMessageText", parameters, &part.text).await {
                    Err(refusal) if !refusal.says("message is not modified") => Err(refusal),
                    _ => Ok(message.clone()),
                }
            }
            Operation::React { message, emoji } => {
                // Telegram's list has its emoji without variation selectors.
                let reaction = json!([{ "type": "emoji", "emoji": emoji.replace('\u{fe0f}', "") }]);
                let parameters = json!({ "chat_id": chat, "message_id": self.ids.number(chat, message)?, "reaction": reaction });
                self.api.call::<Value>("setMessageReaction", parameters).await.map(|_| message.clone())
            }
        }
    }

    async fn write(&self, method: &str, mut parameters: Value, markdown: &str) -> Result<Sent, Refusal> {
        // For a preview Telegram would fetch an address of the agent's choosing, past its egress policy.
        parameters["link_preview_options"] = json!({ "is_disabled": true });
        let mut marked = parameters.clone();
        (marked["text"], marked["parse_mode"]) =
            (render(markdown, Dialect::TelegramHtml).into(), "HTML".into());
        match self.api.call(method, marked).await {
            Err(refusal) if refusal.code == Some(400) && refusal.says("entit") => {
                parameters["text"] = render(markdown, Dialect::Plain).into();
                self.api.call(method, parameters).await
            }
            sent => sent,
        }
    }

    /// A picture goes as a photo if Telegram takes it as one.
    async fn send_file(&self, parameters: Value, file: &PartFile) -> Result<Sent, Refusal> {
        let name = file.name.to_lowercase();
        if [".jpg", ".jpeg", ".png"].iter().any(|ending| name.ends_with(ending))
            && let Ok(photo) = Upload::open(file, MAX_PHOTO).await
        {
            match self.api.upload("sendPhoto", parameters.clone(), "photo", photo).await {
                Err(Refusal { code: Some(400), moved_to: None, .. }) => {}
                sent => return sent,
            }
        }
        self.api.upload("sendDocument", parameters, "document", Upload::open(file, MAX_UPLOAD).await?).await
    }
}
