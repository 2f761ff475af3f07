//! What the broker keeps beside a message and never shows a runner: where it came from, and where
//! it goes.

use nacelle_schema::{
    AgentId, ChatId, SessionId, Timestamp, json_column,
    message::{Content, Outcome},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

/// A chat, or a thread in it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub chat: ChatId,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub thread: Option<String>,
}

impl From<ChatId> for Place {
    fn from(chat: ChatId) -> Self {
        Self { chat, thread: None }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub asker: Asker,
    /// The platform's id of the message.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message_id: Option<String>,
    /// When the asker is not a chat: the chat on whose behalf the work is done.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub on_behalf_of: Option<Place>,
    /// The messages between agents that led here since a person last spoke.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chain: Option<Chain>,
    /// The row reports a failed delivery, so an answer that fails too is not reported to the agent.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reports_failure: bool,
}

impl From<Asker> for Origin {
    fn from(asker: Asker) -> Self {
        Self { asker, message_id: None, on_behalf_of: None, chain: None, reports_failure: false }
    }
}

impl Origin {
    pub fn own_chat(&self) -> Option<&Place> {
        match &self.asker {
            Asker::Chat(place) => Some(place),
            Asker::Agent(_) | Asker::Task { .. } => self.on_behalf_of.as_ref(),
        }
    }

    /// The chat that gets the final text, and so may watch it being written.
    pub fn audience(&self) -> Option<&Place> {
        self.own_chat().filter(|_| matches!(self.asker, Asker::Chat(_)))
    }

    /// The chain that a message sent in answer to this row continues. Without a person's message to
    /// begin at, a session gets one chain an hour.
    pub fn chain(origin: Option<&Self>, session: &SessionId, now: Timestamp) -> Chain {
        origin.and_then(|origin| origin.chain).unwrap_or_else(|| {
            let root = origin.and_then(|origin| origin.message_id.clone());
            let root = root.unwrap_or_else(|| (now.0 / 3_600_000).to_string());
            Chain { id: stable_id(&[session.as_str(), &root]), hops: 0 }
        })
    }

    /// Equal for rows that one reply can answer.
    pub(crate) fn route(&self) -> String {
        let thread = self.own_chat().and_then(|place| place.thread.as_deref()).unwrap_or_default();
        let chat = self.own_chat().map_or("", |place| place.chat.as_str());
        match &self.asker {
            Asker::Chat(_) => format!("{chat}/{thread}"),
            Asker::Agent(path) => format!("{}:{:?}:{chat}/{thread}", path.session, path.on_behalf_of),
            Asker::Task { series, .. } => format!("task:{series}"),
        }
    }
}

/// Who gets the final text.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Asker {
    Chat(Place),
    Agent(ReturnPath),
    /// Nobody: the final text goes to the series' run log.
    Task {
        series: String,
    },
}

/// The session that asked, and the chat for which it did.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ReturnPath {
    pub agent: AgentId,
    pub session: SessionId,
    pub on_behalf_of: Option<Place>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Chain {
    pub id: Uuid,
    pub hops: u32,
}

/// An outgoing row's payload.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Parcel {
    /// Of the row that it answers.
    pub origin: Option<Origin>,
    pub load: Load,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(clippy::large_enum_variant, reason = "nearly every load is a message")]
pub enum Load {
    Message {
        target: Target,
        content: Content,
    },
    Action {
        name: String,
        args: Value,
    },
    /// Tells the owners that the outgoing row with this id has failed, once per subject.
    Report {
        failed: Uuid,
        summary: String,
        subject: String,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// A chat that needs no destination. `about` is the platform's id of the message answered.
    Chat { place: Place, about: Option<String> },
    /// A destination, looked up at each attempt.
    Named(String),
    /// The agent that asked.
    Return(ReturnPath),
    /// Refused when it was stored, for this reason.
    Nowhere(String),
}

/// The actions that the core itself emits. A runner cannot name one with this prefix.
pub const BROKER_ACTIONS: &str = "broker.";
/// Its arguments are a [`ToAgent`].
pub const TO_AGENT: &str = "broker.to_agent";
/// Its arguments are a [`TaskLog`].
pub const TASK_LOG: &str = "broker.task_log";
/// Emitted in the transaction that settles a task's row. Its arguments are a [`TaskSettled`].
pub const TASK_SETTLED: &str = "broker.task_settled";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ToAgent {
    pub agent: AgentId,
    /// Set for a reply.
    pub path: Option<ReturnPath>,
    pub content: Content,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TaskLog {
    pub series: String,
    pub text: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TaskSettled {
    pub series: String,
    /// The id under which the row was stored.
    pub row: String,
    pub outcome: Outcome,
}

json_column!(Origin, Parcel, Place);

/// The same id for the same parts, so that doing a thing again stores nothing new.
pub fn stable_id(parts: &[&str]) -> Uuid {
    Uuid::new_v5(&Uuid::NAMESPACE_OID, parts.join("\0").as_bytes())
}
