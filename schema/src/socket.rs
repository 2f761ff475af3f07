//! The operator's socket: one JSON line each way. A streaming command sends event lines first.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Error, Result, message::RowKey};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Request {
    /// Comes back in the answer. From a sandbox it also makes a change take effect once.
    #[serde(default)]
    pub id: Value,
    /// The words of the command, such as `groups config get`.
    pub command: String,
    /// The flags, with snake_case keys.
    #[serde(default)]
    pub args: Value,
    /// From a sandbox: the row being answered, to whose route an approval's outcome returns.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub answers: Option<RowKey>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Response {
    pub id: Value,
    pub ok: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data: Option<Value>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<Error>,
}

impl Response {
    pub fn new(id: Value, result: Result<Value>) -> Self {
        match result {
            Ok(data) => Self { id, ok: true, data: Some(data), error: None },
            Err(error) => Self { id, ok: false, data: None, error: Some(error) },
        }
    }

    pub fn into_result(self) -> Result<Value> {
        self.error.map_or(Ok(self.data.unwrap_or_default()), Err)
    }
}

/// Whatever the broker writes to the socket.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Line {
    Event { id: Value, event: Value },
    Response(Response),
}
