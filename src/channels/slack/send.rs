//! Posts, edits, files and reactions.

use nacelle_actors::adapter::{Click, Failure, Operation, Part, PartFile};
use nacelle_schema::{link::MAX_FILE, message::Card, text::preview};
use reqwest::header::CONTENT_LENGTH;
use serde_json::{Value, json};

use super::{
    Slack,
    api::{Form, Refusal, text_at},
    emoji,
};
use crate::channels::{
    markdown::{Dialect, render},
    web::Upload,
};

const MAX_LABEL: usize = 75;

/// Even with its marks off, Slack reads angle brackets.
pub fn unmarked(markdown: &str) -> String {
    Dialect::Slack.text(&render(markdown, Dialect::Plain))
}

fn blocks(card: &Card, text: Value) -> String {
    let button = |(index, option): (usize, &nacelle_schema::message::CardOption)| {
        let label = json!({ "type": "plain_text", "text": preview(&option.label, MAX_LABEL) });
        json!({ "type": "button", "action_id": index.to_string(), "text": label, "value": Click::payload(card, option) })
    };
    let buttons: Value = card.options.iter().enumerate().map(button).collect();
    json!([{ "type": "section", "text": text }, { "type": "actions", "elements": buttons }]).to_string()
}

impl Slack {
    pub(super) async fn send(&self, part: &Part) -> Result<String, Refusal> {
        let channel = ("channel", part.chat.as_str());
        match (&part.operation, part.files.first()) {
            (Operation::Post { .. }, Some(file)) => self.upload(part, file).await,
            (Operation::Post { .. }, None) => {
                // To unfurl a link Slack would fetch an address of the agent's choosing, past its egress policy.
                let mut form = vec![channel, ("unfurl_links", "false"), ("unfurl_media", "false")];
                form.extend(part.thread.as_deref().map(|thread| ("thread_ts", thread)));
                self.write("chat.postMessage", &form, part).await
            }
            (Operation::Edit { message }, _) => {
                self.write("chat.update", &[channel, ("ts", message), ("parse", "none")], part).await
            }
            (Operation::React { message, emoji }, _) => {
                let unknown = || Failure::permanent("Slack needs that emoji's name, such as :tada:");
                let form =
                    [channel, ("timestamp", message), ("name", emoji::name(emoji).ok_or_else(unknown)?)];
                match self.api.call("reactions.add", &form).await {
                    Err(refusal) if refusal.error != "already_reacted" => Err(refusal),
                    _ => Ok(message.clone()),
                }
            }
        }
    }

    async fn write(&self, method: &str, form: &Form<'_>, part: &Part) -> Result<String, Refusal> {
        let attempt = async |text: String, section: Value| {
            let card = part.card.as_ref().filter(|card| !card.options.is_empty());
            let marks = (section["type"] == "plain_text").then_some(("mrkdwn", "false"));
            let blocks = card.map(|card| blocks(card, section));
            let mut form = [form, &[("text", &text)]].concat();
            form.extend(blocks.as_deref().map(|blocks| ("blocks", blocks)).into_iter().chain(marks));
            Ok::<_, Refusal>(text_at(&self.api.call(method, &form).await?, "/ts")?)
        };
        let text = render(&part.text, Dialect::Slack);
        // Unless it is verbatim, a section makes mentions of bare names.
        match attempt(text.clone(), json!({ "type": "mrkdwn", "text": text, "verbatim": true })).await {
            Err(refusal) if refusal.error.starts_with("invalid_blocks") => {
                let text = unmarked(&part.text);
                attempt(text.clone(), json!({ "type": "plain_text", "text": text })).await
            }
            sent => sent,
        }
    }

    /// Nobody sees the file before the last of the three requests.
    async fn upload(&self, part: &Part, file: &PartFile) -> Result<String, Refusal> {
        let Upload { name, size, body } = Upload::open(file, MAX_FILE).await?;
        let form = [("filename", name.as_str()), ("length", &size.to_string())];
        let slot = self.api.call("files.getUploadURLExternal", &form).await?;
        let (address, id) = (text_at(&slot, "/upload_url")?, text_at(&slot, "/file_id")?);
        let stored =
            self.api.web.send(|client| client.post(address).header(CONTENT_LENGTH, size).body(body)).await?;
        if !stored.status.is_success() {
            return Err(Failure {
                class: stored.class(),
                cause: format!("the upload was answered {}", stored.status),
            }
            .into());
        }
        let files = json!([{ "id": id, "title": name }]).to_string();
        let mut form = vec![("files", files.as_str()), ("channel_id", &part.chat)];
        form.extend(part.thread.as_deref().map(|thread| ("thread_ts", thread)));
        self.api.call("files.completeUploadExternal", &form).await.map(|_| id.clone())
    }
}
