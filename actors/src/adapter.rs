//! The contract between the broker and a chat platform.

use std::{path::PathBuf, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use nacelle_schema::{
    Code, Error,
    link::Activity,
    message::{Card, CardOption, Quote},
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{
    channel::Intake,
    policy::split::{self, Limit},
};

#[async_trait]
pub trait Adapter: Send + Sync {
    fn capabilities(&self) -> Capabilities;

    /// Connects, calls [`Intake::connected`], and hands over events until the connection fails.
    /// It acknowledges an event to the platform only once it has the receipt. The channel calls
    /// this again after a back-off, and drops the future to tear down.
    async fn run(&self, intake: Intake) -> Failure;

    /// Returns the platform's id of the message.
    async fn deliver(&self, part: Part) -> Result<String, Failure>;

    /// The bytes of an attachment, by the reference that its event gave.
    async fn fetch(&self, _reference: &str) -> Result<Bytes, Failure> {
        Err(Failure::permanent("this channel has no attachments"))
    }

    /// The platform's id of the direct chat with this person.
    async fn open_direct(&self, _handle: &str) -> Result<String, Failure> {
        Err(Failure::permanent("this channel cannot start a direct chat"))
    }

    /// Best effort: it must return at once.
    fn show(&self, _chat: &str, _thread: Option<&str>, _presence: Presence) {}

    /// Shows the bot as typing. Called as often as [`Capabilities::typing`] says.
    async fn typing(&self, _chat: &str, _thread: Option<&str>) -> Result<(), Failure> {
        Ok(())
    }

    /// For a platform on which typing does not end by itself within seconds.
    async fn stop_typing(&self, _chat: &str, _thread: Option<&str>) -> Result<(), Failure> {
        Ok(())
    }

    /// Deletes one of the bot's messages. An adapter that declares [`Capabilities::stream`] needs it.
    async fn retract(&self, _chat: &str, _message: &str) -> Result<(), Failure> {
        Err(Failure::permanent("this channel cannot delete a message"))
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Capabilities {
    pub threads: Threads,
    pub edits: bool,
    pub reactions: bool,
    /// Without them, a card says what to type.
    pub buttons: bool,
    /// A card with more options than this says what to type instead.
    pub max_buttons: Option<usize>,
    /// Delivering a key twice posts once, so the record of a delivery needs no sync of its own.
    pub idempotent: bool,
    /// With a limit, a card's title is sent as the start of its text, where it can be counted.
    pub limit: Option<Limit>,
    /// What a piece of Markdown counts against the limit once it is rendered.
    pub measure: Option<fn(&str) -> usize>,
    /// Each file is a part of its own, without text, so that a crash can repeat only one request.
    pub separate_files: bool,
    pub pace: Option<Pace>,
    /// How often [`Adapter::typing`] is called while an agent works.
    pub typing: Option<Duration>,
    /// How often a reply that is still being written is shown, by posting and then editing a draft.
    pub stream: Option<Duration>,
}

impl Capabilities {
    /// The text as messages that fit, one at least.
    pub fn parts(self, text: &str) -> impl Iterator<Item = String> {
        let rendered = move |part: &str| self.measure.map_or(0, |measure| measure(part));
        let cut = self.limit.map(|limit| split::parts(text, limit, rendered));
        cut.into_iter().flatten().chain(self.limit.is_none().then(|| text.to_owned()))
    }
}

/// The time between two sends that a platform tolerates in the long run. A few may come at once.
#[derive(Debug, Clone, Copy, Default)]
pub struct Pace {
    pub direct: Duration,
    pub group: Duration,
    /// Over all chats.
    pub overall: Duration,
}

impl Pace {
    pub const fn per_chat(interval: Duration) -> Self {
        Self { direct: interval, group: interval, overall: Duration::ZERO }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Threads {
    #[default]
    Unsupported,
    /// Only for a wiring that asks for them.
    OffByDefault,
    OnByDefault,
}

/// A message or a click, in the platform's own ids.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// Unique in its chat, and the same if the platform delivers it again.
    pub id: String,
    pub chat: String,
    pub chat_name: Option<String>,
    pub thread: Option<String>,
    pub sender: String,
    pub sender_name: Option<String>,
    pub text: String,
    /// The platform's own signal, never a match on the bot's name.
    pub mention: bool,
    pub direct: bool,
    pub quote: Option<Quote>,
    pub attachments: Vec<Enclosure>,
    pub click: Option<Click>,
}

impl Event {
    pub fn is_addressed(&self) -> bool {
        self.mention || self.direct
    }

    pub fn bytes(&self) -> usize {
        let quote = self.quote.as_ref().map_or(0, |quote| quote.text.len());
        self.text.len() + quote + self.attachments.iter().map(|file| file.reference.len()).sum::<usize>()
    }
}

/// An attachment that has not been fetched.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Enclosure {
    pub name: String,
    pub media_type: Option<String>,
    /// Whatever [`Adapter::fetch`] needs. It may be stored, so it holds no secret.
    pub reference: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Click {
    pub card: String,
    pub option: String,
}

impl Click {
    /// What a button carries: under 64 ASCII bytes, however long the option. [`Click::typed`] reads it.
    pub fn payload(card: &Card, option: &CardOption) -> String {
        format!("{} {}", card.id, option.digest())
    }

    /// Reads `<card id> <option>`, which stands in for a button on any platform.
    pub fn typed(text: &str) -> Option<Self> {
        let (card, option) = text.trim().trim_matches('`').split_once(char::is_whitespace)?;
        let (kind, digits) = card.split_once('-')?;
        let is_id = (1..=2).contains(&kind.len())
            && digits.len() >= 8
            && digits.chars().all(|c| c.is_ascii_hexdigit());
        is_id.then(|| Self { card: card.to_ascii_lowercase(), option: option.trim().to_owned() })
    }
}

/// One send to a platform.
#[derive(Debug, Clone)]
pub struct Part {
    /// The same on every attempt.
    pub key: String,
    pub chat: String,
    /// Whether the chat has more than one person in it.
    pub group: bool,
    pub thread: Option<String>,
    /// The folder of the agent that speaks; unset for the broker.
    pub agent: Option<String>,
    pub operation: Operation,
    /// Markdown, within the declared limit.
    pub text: String,
    pub files: Vec<PartFile>,
    pub card: Option<Card>,
    /// From a tool extension, unchanged.
    pub extra: Map<String, Value>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Operation {
    Post { in_reply_to: Option<String> },
    Edit { message: String },
    React { message: String, emoji: String },
}

#[derive(Debug, Clone)]
pub struct PartFile {
    pub name: String,
    pub path: PathBuf,
}

/// What an agent is doing in a chat.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Presence {
    Working,
    Done,
    #[serde(untagged)]
    Activity(Activity),
}

/// Its cause is shown to people and logged, so it holds no secret.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("{cause}")]
pub struct Failure {
    pub class: Class,
    pub cause: String,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Class {
    /// The network, 429 or 5xx.
    Transient {
        retry_after: Option<Duration>,
    },
    Permanent,
    Unclassified,
}

impl Failure {
    pub fn transient(cause: impl ToString) -> Self {
        Self { class: Class::Transient { retry_after: None }, cause: cause.to_string() }
    }

    pub fn throttled(wait: Duration, cause: impl ToString) -> Self {
        Self { class: Class::Transient { retry_after: Some(wait) }, cause: cause.to_string() }
    }

    pub fn permanent(cause: impl ToString) -> Self {
        Self { class: Class::Permanent, cause: cause.to_string() }
    }

    pub fn unclassified(cause: impl ToString) -> Self {
        Self { class: Class::Unclassified, cause: cause.to_string() }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error.code {
            Code::Unavailable => Self::transient(error),
            Code::Internal | Code::Corrupt => Self::unclassified(error),
            _ => Self::permanent(error),
        }
    }
}
