//! A WebSocket that carries JSON, and notices when the other end has gone silent.

use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use nacelle_actors::{adapter::Failure, channel::Intake};
use reqwest::Upgraded;
use serde_json::Value;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        Message,
        protocol::{Role, WebSocketConfig},
    },
};

/// How many frames an adapter reads ahead of the disk.
pub const BACKLOG: usize = 512;
/// After this much silence comes a ping, and after as much again the connection counts as dead.
const QUIET: Duration = Duration::from_secs(30);
const MAX_FRAME: usize = 16 << 20;

pub struct Wire {
    socket: WebSocketStream<Upgraded>,
    heard: Instant,
    pinged: bool,
    /// The code with which the other end closed it.
    pub closed_with: Option<u16>,
}

fn lost(cause: impl std::fmt::Display) -> Failure {
    Failure::transient(format!("the connection was lost: {cause}"))
}

impl Wire {
    pub(super) async fn over(stream: Upgraded) -> Self {
        let config = WebSocketConfig::default().read_buffer_size(16 << 10).max_message_size(Some(MAX_FRAME));
        let socket = WebSocketStream::from_raw_socket(stream, Role::Client, Some(config)).await;
        Self { socket, heard: Instant::now(), pinged: false, closed_with: None }
    }

    pub async fn send(&mut self, frame: Value) -> Result<(), Failure> {
        self.write(Message::text(frame.to_string())).await
    }

    async fn write(&mut self, message: Message) -> Result<(), Failure> {
        timeout(QUIET, self.socket.send(message)).await.map_err(lost)?.map_err(lost)
    }

    /// The next frame that is JSON. Dropping the future loses none.
    pub async fn receive(&mut self, intake: &Intake) -> Result<Value, Failure> {
        loop {
            let Ok(message) = timeout_at(self.heard + QUIET, self.socket.next()).await else {
                if std::mem::replace(&mut self.pinged, true) {
                    return Err(lost("no answer to a ping"));
                }
                self.heard = Instant::now();
                self.write(Message::Ping(Default::default())).await?;
                continue;
            };
            (self.heard, self.pinged) = (Instant::now(), false);
            match message.ok_or_else(|| lost("it was closed"))?.map_err(lost)? {
                Message::Text(text) => match serde_json::from_str(&text) {
                    Ok(frame) => return Ok(frame),
                    Err(error) => intake.skipped(error),
                },
                Message::Close(frame) => {
                    self.closed_with = frame.map(|frame| frame.code.into());
                    return Err(lost(format!(
                        "it was closed with code {}",
                        self.closed_with.unwrap_or(1005)
                    )));
                }
                _ => {}
            }
        }
    }
}
