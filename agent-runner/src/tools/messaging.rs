//! Tools that send. The broker decides what may go where; a refusal comes back later as a notice.

use std::{path::Path, time::Duration};

use http::Method;
use nacelle_schema::{
    Result,
    link::{FILES, MAX_FILE, MAX_TEXT, Setup},
    message::{Amendment, Body, Content, File, To},
    refuse,
    text::preview,
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio_util::io::ReaderStream;
use uuid::Uuid;

use super::{
    Output,
    definition::{Invocation, Tool},
    files,
};
use crate::{link, prompt::internal, runner::Runner};

/// A setup that lists this many destinations may have left some out.
const LISTED_DESTINATIONS: usize = 50;

pub fn destination(setup: &Setup, name: Option<&str>) -> Result<To> {
    let Some(name) = name.map(str::trim).filter(|name| !name.is_empty()) else { return Ok(To::OwnChat) };
    let known: Vec<_> = setup.destinations.iter().map(|(known, _)| known.as_str()).collect();
    if !known.contains(&name) && known.len() < LISTED_DESTINATIONS {
        refuse!(
            NotFound,
            "you have no destination {:?}. Leave `to` out for this chat, or use one of [{}]. An admin can add \
             one with `ncl destinations add`.",
            preview(name, 80),
            known.join(", ")
        );
    }
    Ok(To::Named(name.into()))
}

/// Without `<internal>` spans, and within the limit on a message.
pub fn public_text(text: &str) -> Result<String> {
    if text.len() > MAX_TEXT {
        refuse!(Invalid, "the text is over {} KiB: put it in a file and use send_file", MAX_TEXT >> 10);
    }
    Ok(internal::strip(text))
}

fn required_text(text: &str) -> Result<Content> {
    match public_text(text)? {
        text if text.is_empty() => refuse!(Invalid, "there is no text to send"),
        text => Ok(Content::text(text)),
    }
}

pub fn post(call: &Invocation<'_>, to: To, content: Content) -> Result<Output> {
    // The broker would refuse it too, but only once the run is over and its message is lost.
    if call.turn.lacks_chat && to == To::OwnChat && content.amends.is_none() {
        let known: Vec<_> = call.turn.setup.destinations.iter().map(|(name, _)| name.as_str()).collect();
        refuse!(
            Invalid,
            "this task has no chat of its own: send with `to` set to one of [{}]",
            known.join(", ")
        );
    }
    call.send(Body::Message { to, content }).map(|()| Output::sent(call.id))
}

/// The file is on the broker's disk when this returns.
pub async fn upload(runner: &Runner, path: &Path, name: String) -> Result<File> {
    let file = tokio::fs::File::open(path).await.map_err(files::about(path))?;
    let size = file.metadata().await?.len();
    if size > MAX_FILE {
        refuse!(Invalid, "{} is over {} MiB: compress or split it", path.display(), MAX_FILE >> 20);
    }
    let (id, body) =
        (Uuid::new_v4(), link::streamed(ReaderStream::with_capacity(file.take(size), 128 << 10)));
    link::expect_success(
        runner.link.request(link::to_broker(Method::PUT, &format!("{FILES}{id}"), body)?).await?,
    )
    .await?;
    Ok(File { id, name })
}

/// Send a message now, while you go on working, or to another chat or agent.
#[derive(Deserialize, JsonSchema)]
pub struct SendMessage {
    text: String,
    /// A destination. Default: this chat.
    to: Option<String>,
}

impl Tool for SendMessage {
    const NAME: &'static str = "send_message";

    fn summary(&self) -> String {
        self.to.clone().unwrap_or_default()
    }

    async fn run(self, call: &Invocation<'_>) -> Result<Output> {
        post(call, destination(&call.turn.setup, self.to.as_deref())?, required_text(&self.text)?)
    }
}

/// Send a file.
#[derive(Deserialize, JsonSchema)]
pub struct SendFile {
    path: String,
    /// A caption
    text: Option<String>,
    /// A destination. Default: this chat.
    to: Option<String>,
}

impl Tool for SendFile {
    const NAME: &'static str = "send_file";

    fn summary(&self) -> String {
        self.path.clone()
    }

    fn time(&self) -> Duration {
        Duration::from_secs(300)
    }

    async fn run(self, call: &Invocation<'_>) -> Result<Output> {
        let to = destination(&call.turn.setup, self.to.as_deref())?;
        let caption = Content::text(public_text(&self.text.unwrap_or_default())?);
        let (path, _) = files::existing(call, &self.path)?;
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        post(call, to, Content { files: vec![upload(&call.turn.runner, &path, name).await?], ..caption })
    }
}

/// Replace the text of a message that you sent with a tool.
#[derive(Deserialize, JsonSchema)]
pub struct EditMessage {
    /// The id that the tool returned
    id: String,
    text: String,
}

impl Tool for EditMessage {
    const NAME: &'static str = "edit_message";

    fn summary(&self) -> String {
        self.id.clone()
    }

    async fn run(self, call: &Invocation<'_>) -> Result<Output> {
        let Ok(message) = self.id.trim().parse() else {
            refuse!(Invalid, "`id` must be the one that send_message returned, not a message's number");
        };
        let content = Content { amends: Some(Amendment::Edit { message }), ..required_text(&self.text)? };
        post(call, To::OwnChat, content).map(|_| Output::text("Edited."))
    }
}

/// React to a message that you received.
#[derive(Deserialize, JsonSchema)]
pub struct AddReaction {
    /// The message's number
    number: i64,
    emoji: String,
}

impl Tool for AddReaction {
    const NAME: &'static str = "add_reaction";

    fn summary(&self) -> String {
        self.emoji.clone()
    }

    async fn run(self, call: &Invocation<'_>) -> Result<Output> {
        if !(1..=64).contains(&self.emoji.trim().len()) {
            refuse!(Invalid, "`emoji` must be one emoji, such as 👍");
        }
        let amends = Some(Amendment::React { seq: self.number, emoji: self.emoji.trim().into() });
        post(call, To::OwnChat, Content { amends, ..Content::default() }).map(|_| Output::text("Reacted."))
    }
}

/// Ask an admin to create another agent, which becomes a destination of yours.
#[derive(Deserialize, JsonSchema)]
pub struct CreateAgent {
    name: String,
    instructions: Option<String>,
}

impl Tool for CreateAgent {
    const NAME: &'static str = "create_agent";

    fn summary(&self) -> String {
        self.name.clone()
    }

    async fn run(self, call: &Invocation<'_>) -> Result<Output> {
        let mut args = json!({"name": self.name});
        if let Some(instructions) = self.instructions {
            args["instructions"] = instructions.into();
        }
        call.send(Body::Action { name: Self::NAME.into(), args })?;
        Ok(Output::text(
            "Requested. Nothing exists until an admin approves. A notice will tell you the outcome.",
        ))
    }
}
