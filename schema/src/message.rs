//! What goes into a session and what comes out of it.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use uuid::Uuid;

use crate::{Timestamp, json_column, keyword};

/// Names an incoming row. The nonce is random, so a runner can name only rows that it was given,
/// and a key from before `inbound.db` was lost matches nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RowKey {
    /// Its number in the session, which the prompt shows.
    pub seq: i64,
    pub nonce: i64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub key: RowKey,
    pub at: Timestamp,
    pub message: Message,
}

/// All that an agent learns of one incoming row.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Message {
    pub kind: Kind,
    pub sender: Sender,
    /// The title of the chat that it came from, or empty.
    pub source: String,
    pub text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quote: Option<Quote>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub attachments: Vec<Attachment>,
}

impl Message {
    pub fn notice(text: impl Into<String>) -> Self {
        let sender = Sender { id: "system".into(), name: None, admin: false };
        Self { kind: Kind::Notice, sender, text: text.into(), ..Self::default() }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// From a person.
    #[default]
    Chat,
    /// From an admin, parsed by the broker. It is alone in its turn.
    Command(AdminCommand),
    /// From another agent, to which the final text returns.
    Agent,
    /// From the broker: an approval's outcome, or a failed delivery.
    Notice,
    /// A click on the card that was sent as this outgoing row. The text is the chosen option.
    Answer { question: Uuid },
    /// An occurrence of a scheduled task, whose prompt is the text. It is alone in its turn.
    Task { series: String, script: Option<String>, late: bool },
}

impl Kind {
    pub fn runs_alone(&self) -> bool {
        matches!(self, Self::Command(_) | Self::Task { .. })
    }
}

keyword! {
    pub enum AdminCommand {
        Clear = "clear",
        Compact = "compact",
        Context = "context",
        Cost = "cost",
        Files = "files",
        // The broker routes this row's replies to the admin's direct chat.
        UploadTrace = "upload-trace",
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Sender {
    /// A user id, `agent:<folder>`, `task:<series>` or `system`.
    pub id: String,
    /// Chosen by the sender, so it proves nothing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// An owner, or an admin of this agent, when the message arrived.
    pub admin: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Quote {
    #[serde(default)]
    pub sender: Option<String>,
    pub text: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Attachment {
    /// `<message>/<name>`, under [`crate::link::INBOX`].
    pub path: String,
    pub size: u64,
    /// What the platform said it is.
    pub media_type: Option<String>,
}

/// Something said in the same chat outside this session.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Echo {
    pub at: Timestamp,
    pub sender: String,
    pub text: String,
}

keyword! {
    /// How a triggering row ended.
    pub enum Outcome {
        Answered = "answered",
        Silent = "silent",
        // Whoever settles a row so also sends the notice.
        Failed = "failed",
        Stopped = "stopped",
        // A task's script said not to wake the agent.
        Gated = "gated",
        ScriptFailed = "script_failed",
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Outgoing {
    /// The broker ignores an id that it has.
    pub id: Uuid,
    /// The row being answered. It decides the route, which the runner never sees.
    pub answers: RowKey,
    pub body: Body,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deliver_after: Option<Timestamp>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Body {
    Message {
        to: To,
        content: Content,
    },
    /// A system action, dispatched through the registry. It takes effect once.
    Action {
        name: String,
        args: Value,
    },
    /// A line for the run log of the task being answered. It is never sent.
    TaskLog {
        text: String,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum To {
    /// The chat or agent that the answered row came from: where final text goes.
    Asker,
    /// The answered row's chat, else the session's, else the asker: where a send tool goes by default.
    OwnChat,
    /// One of the agent's destinations.
    Named(String),
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Content {
    /// Markdown.
    #[serde(default)]
    pub text: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<File>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub card: Option<Card>,
    /// Changes an earlier message instead of posting one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub amends: Option<Amendment>,
    /// Whatever a tool extension adds. It reaches the adapter unchanged.
    #[serde(flatten)]
    pub extra: Map<String, Value>,
}

impl Content {
    pub fn text(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Amendment {
    /// Replaces the text of the outgoing row that has this id, in the chat where it went.
    Edit { message: Uuid },
    /// Reacts to the incoming row that has this number, in the chat where it arrived.
    React { seq: i64, emoji: String },
}

/// A file that the runner has uploaded under this id.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct File {
    pub id: Uuid,
    pub name: String,
}

/// The content's text is the card's body.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Card {
    /// What a click or a typed answer names. The broker sets it, so an agent cannot pose as an approval.
    #[serde(default)]
    pub id: String,
    pub title: String,
    #[serde(default)]
    pub options: Vec<CardOption>,
}

impl Card {
    /// By digest, or by value or label in any letter case.
    pub fn option(&self, answer: &str) -> Option<&CardOption> {
        let answer = answer.trim().to_lowercase();
        let by = |field: fn(&CardOption) -> &String| {
            self.options.iter().find(|option| field(option).to_lowercase() == answer)
        };
        let by_digest = self.options.iter().find(|option| option.digest() == answer);
        by_digest.or_else(|| by(|option| &option.value)).or_else(|| by(|option| &option.label))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CardOption {
    pub value: String,
    pub label: String,
}

impl CardOption {
    /// Stands for the value where a platform leaves a button little room.
    pub fn digest(&self) -> String {
        format!("~{:.12}", Uuid::new_v5(&Uuid::NAMESPACE_OID, self.value.as_bytes()).simple().to_string())
    }
}

json_column!(Message, Content, Card);
