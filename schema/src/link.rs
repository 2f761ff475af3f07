//! The link: HTTP/2 over a sandbox's standard input and output, with the runner as client.
//!
//! | Request | Carries |
//! |---|---|
//! | `POST /mailbox` | [`FromRunner`] up and [`ToRunner`] down, one JSON line each, until either side ends |
//! | `POST /call` | one [`crate::socket::Request`], answered by its [`crate::socket::Response`] |
//! | `PUT /files/<uuid>` | a file to send; it is on disk when the answer is 204 |
//! | `/models/<name>/…` | a model call, such as `/models/default/v1/messages` |
//! | `CONNECT`, or any other authority | web traffic |

use std::{collections::BTreeMap, marker::PhantomData};

use bytes::{Bytes, BytesMut};
use chrono_tz::Tz;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio_util::codec::{Decoder, LinesCodec, LinesCodecError};
use uuid::Uuid;

use crate::{
    Code, Error, Result,
    entities::{CliScope, McpServer, Provider, TargetType},
    keyword,
    message::{Echo, Outcome, Outgoing, Row, RowKey},
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToRunner {
    /// The first frame, and again before a turn whenever something in it has changed.
    Setup(Box<Setup>),
    /// Sent only after [`FromRunner::Ready`].
    Turn(Turn),
    /// Rows of the running turn's route. Those that the turn does not settle are offered again.
    Join(Vec<Row>),
    /// End the running turn now, and settle its rows as stopped.
    Interrupt,
    /// This commit is on the broker's disk.
    Confirm(Uuid),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FromRunner {
    /// Journalled first, and resent by every new runner until confirmed.
    Commit(Commit),
    /// No turn is running, and every commit so far has been sent. An offered row that is still
    /// unsettled at this point has used up one of its tries.
    Ready,
    Activity(Activity),
    Heartbeat,
}

/// Rows that share one reply route.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Turn {
    /// To be settled, oldest first.
    pub rows: Vec<Row>,
    /// Messages that did not engage the agent. They need no acknowledgement.
    pub context: Vec<Row>,
    pub echoes: Vec<Echo>,
}

/// The broker stores all of it in one transaction.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Commit {
    pub id: Uuid,
    pub outgoing: Vec<Outgoing>,
    pub acks: Vec<Ack>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Ack {
    pub row: RowKey,
    pub outcome: Outcome,
}

/// Progress, shown where a channel can and never stored as a message.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    /// A model call starts, and any text streamed before it is void.
    Thinking,
    /// More of the reply's text.
    Text(String),
    /// A tool starts. It may be quiet for `timeout_secs` without counting as a hang.
    Tool { name: String, summary: String, timeout_secs: u64 },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    pub agent_name: String,
    pub instructions: String,
    pub timezone: Tz,
    pub provider: Provider,
    pub model: Option<Model>,
    pub fallback_model: Option<Model>,
    pub transcription_model: Option<Model>,
    pub max_steps: u32,
    pub command: Vec<String>,
    pub mcp_servers: BTreeMap<String, McpServer>,
    pub cli_scope: CliScope,
    /// The first 50. `ncl destinations list` has all.
    pub destinations: Vec<(String, TargetType)>,
    pub heartbeat_millis: u64,
}

/// What the runner may know of a `[models.*]` table: neither its address nor its key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Model {
    /// The table's name, for the gateway's path.
    pub name: String,
    pub api: Api,
    /// The model's id at its server.
    pub model: String,
    pub context_window: u64,
    pub max_tokens: u64,
    pub vision: bool,
}

keyword! {
    pub enum Api {
        Anthropic = "anthropic",
        OpenAi = "openai",
    }
}

/// The authority of requests meant for the broker itself. `.invalid` never resolves.
pub const BROKER: &str = "broker.invalid";
pub const MAILBOX: &str = "/mailbox";
pub const CALL: &str = "/call";
pub const FILES: &str = "/files/";
pub const MODELS: &str = "/models/";

/// The longest frame that the broker reads.
pub const MAX_FRAME: usize = 4 << 20;
/// The longest text of one message, in bytes, in either direction.
pub const MAX_TEXT: usize = 512 << 10;
/// The largest file, in either direction.
pub const MAX_FILE: u64 = 50 << 20;
/// Each stream's flow-control window is a small part of the connection's, so that stalled
/// transfers leave room for the mailbox.
pub const STREAM_WINDOW: u32 = 256 << 10;
pub const MAX_STREAMS: u32 = 128;
pub const CONNECTION_WINDOW: u32 = STREAM_WINDOW * (MAX_STREAMS + 1);

/// The agent's workspace, shared by its sessions, and the working directory.
pub const WORKSPACE: &str = "/workspace/agent";
/// Attachments, read-only.
pub const INBOX: &str = "/workspace/inbox";
/// The session's own folder, with `outbound.db`.
pub const SESSION_DIR: &str = "/workspace/session";
/// Set inside a sandbox, to the socket on which the runner answers `ncl`.
pub const SANDBOX_SOCKET_ENV: &str = "NCL_SANDBOX_SOCKET";
pub const SANDBOX_SOCKET: &str = "/tmp/ncl.sock";

/// One JSON line.
pub fn encode(frame: &impl Serialize) -> Bytes {
    let mut line = serde_json::to_vec(frame).expect("frames have string keys only");
    line.push(b'\n');
    line.into()
}

/// Reads what [`encode`] writes.
pub struct Frames<T> {
    lines: LinesCodec,
    frame: PhantomData<fn() -> T>,
}

impl<T> Frames<T> {
    pub fn up_to(bytes: usize) -> Self {
        Self { lines: LinesCodec::new_with_max_length(bytes), frame: PhantomData }
    }
}

impl<T: DeserializeOwned> Decoder for Frames<T> {
    type Item = T;
    type Error = Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> Result<Option<T>> {
        let malformed = |why: String| Code::Usage.because(format!("malformed frame: {why:.300}"));
        let line = self.lines.decode(buffer).map_err(|error| match error {
            LinesCodecError::MaxLineLengthExceeded => {
                malformed(format!("over {} bytes", self.lines.max_length()))
            }
            LinesCodecError::Io(error) => malformed(error.to_string()),
        })?;
        line.map(|line| serde_json::from_str(&line).map_err(|error| malformed(error.to_string()))).transpose()
    }
}
