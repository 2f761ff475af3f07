//! The JSON lines between the broker and a channel's program. `docs/channels/external.md` documents them.

use std::{path::PathBuf, time::Duration};

use nacelle_actors::adapter::{Class, Event, Failure};
use nacelle_schema::message::Card;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum FromProgram {
    Connected,
    /// Read in a second step, so that a malformed one can still be answered.
    Event(Value),
    Result {
        request: u64,
        #[serde(flatten)]
        outcome: Value,
    },
    Down(Trouble),
}

/// No result is skipped as malformed, since its request would be made again and again.
pub fn result(mut outcome: Value) -> Result<Option<String>, Trouble> {
    if !outcome["error"].is_null() {
        let malformed = |_| Trouble { error: outcome.to_string(), permanent: true, retry_after: None };
        return Err(Trouble::deserialize(&outcome).unwrap_or_else(malformed));
    }
    Ok(match outcome["value"].take() {
        Value::Null => None,
        Value::String(text) => Some(text),
        other => Some(other.to_string()),
    })
}

#[derive(Deserialize)]
pub struct Trouble {
    pub error: String,
    #[serde(default)]
    permanent: bool,
    /// In seconds.
    retry_after: Option<f64>,
}

impl From<Trouble> for Failure {
    fn from(trouble: Trouble) -> Self {
        let retry_after =
            trouble.retry_after.map(|seconds| Duration::from_secs_f64(seconds.clamp(0.1, 86_400.0)));
        let class = if trouble.permanent { Class::Permanent } else { Class::Transient { retry_after } };
        Self { class, cause: trouble.error }
    }
}

/// Fields that the program leaves out have their defaults.
pub fn event(given: &Value) -> serde_json::Result<Event> {
    let mut all = serde_json::to_value(Event::default())?;
    for (key, value) in given.as_object().into_iter().flatten() {
        all[key] = value.clone();
    }
    serde_json::from_value(all)
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Notification {
    Ack { chat: Value, id: Value, outcome: &'static str, reason: Option<String> },
    Typing { chat: String, thread: Option<String> },
}

#[derive(Serialize)]
pub struct Numbered {
    pub request: u64,
    #[serde(flatten)]
    pub body: Request,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Request {
    Post {
        in_reply_to: Option<String>,
        #[serde(flatten)]
        content: Content,
    },
    Edit {
        message: String,
        #[serde(flatten)]
        content: Content,
    },
    React {
        chat: String,
        message: String,
        emoji: String,
    },
    Fetch {
        reference: String,
    },
    OpenDirect {
        user: String,
    },
}

#[derive(Serialize)]
pub struct Content {
    pub key: String,
    pub chat: String,
    pub thread: Option<String>,
    pub agent: Option<String>,
    pub text: String,
    pub files: Vec<File>,
    pub card: Option<Card>,
    pub extra: Map<String, Value>,
}

#[derive(Serialize)]
pub struct File {
    pub name: String,
    pub path: PathBuf,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_result_of_another_shape_is_neither_skipped_nor_a_false_success() {
        assert_eq!(result(json!({ "value": 42, "error": null })).ok(), Some(Some("42".into())));
        assert!(result(json!({ "error": { "code": 7 } })).is_err_and(|trouble| trouble.permanent));
    }
}
