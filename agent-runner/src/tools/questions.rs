//! Cards with buttons, and waiting for the answer.

use std::time::Duration;

use nacelle_schema::{
    Result,
    message::{Card, CardOption, Content, Kind, Row, To},
    refuse,
    text::preview,
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::{
    Output,
    definition::{Invocation, Tool},
    messaging::{destination, post, public_text},
};

const MAX_OPTIONS: usize = 10;
/// In characters: the shortest that a platform allows a button.
const MAX_OPTION: usize = 75;
const PATIENCE: Duration = Duration::from_secs(300);

fn card(title: &str, text: &str, options: Vec<String>) -> Result<Content> {
    let fits = |option: &String| (1..=MAX_OPTION).contains(&option.trim().chars().count());
    if options.len() > MAX_OPTIONS || !options.iter().all(fits) {
        refuse!(Invalid, "give at most {MAX_OPTIONS} options, each of 1 to {MAX_OPTION} characters");
    }
    let options = options.into_iter().map(|label| CardOption { value: label.clone(), label }).collect();
    let card = Card { id: String::new(), title: preview(&public_text(title)?, 150).into(), options };
    Ok(Content { card: Some(card), ..Content::text(public_text(text)?) })
}

/// Send a card without waiting. A click reaches you later as an <answer>.
#[derive(Deserialize, JsonSchema)]
pub struct SendCard {
    title: String,
    text: String,
    /// Buttons
    options: Option<Vec<String>>,
    /// A destination. Default: this chat.
    to: Option<String>,
}

impl Tool for SendCard {
    const NAME: &'static str = "send_card";

    fn summary(&self) -> String {
        self.to.clone().unwrap_or_default()
    }

    async fn run(self, call: &Invocation<'_>) -> Result<Output> {
        let to = destination(&call.turn.setup, self.to.as_deref())?;
        post(call, to, card(&self.title, &self.text, self.options.unwrap_or_default())?)
    }
}

/// Ask the people in this chat, with buttons, and wait up to 5 minutes for the answer.
#[derive(Deserialize, JsonSchema)]
pub struct AskUserQuestion {
    question: String,
    options: Vec<String>,
}

impl Tool for AskUserQuestion {
    const NAME: &'static str = "ask_user_question";

    fn summary(&self) -> String {
        String::new()
    }

    fn time(&self) -> Duration {
        PATIENCE
    }

    async fn run(self, call: &Invocation<'_>) -> Result<Output> {
        // What was typed before the question was put is no answer to it.
        let asked_after = call.turn.newest_seq();
        post(call, To::OwnChat, card("Question", &self.question, self.options)?)?;
        let answers = |row: &Row| match row.message.kind {
            Kind::Answer { question } => question == call.id,
            Kind::Chat => row.key.seq > asked_after && row.message.attachments.is_empty(),
            _ => false,
        };
        // An answer joins only a turn that came from the same chat.
        let patience =
            if matches!(call.turn.kind, Kind::Task { .. } | Kind::Agent) { Duration::ZERO } else { PATIENCE };
        Ok(Output::text(match tokio::time::timeout(patience, call.turn.take_first(answers)).await {
            Ok(Some(row)) => json!({"answer": row.message.text, "from": row.message.sender.id}).to_string(),
            Ok(None) | Err(_) => {
                format!("No answer yet. One may still come, as an <answer> to question {}", call.id)
            }
        }))
    }
}
