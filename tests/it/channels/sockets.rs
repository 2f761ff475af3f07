//! The WebSocket side of a fake.

use futures_util::{SinkExt, StreamExt};
use serde_json::Value;
use tokio::{net::TcpListener, sync::mpsc};
use tokio_tungstenite::tungstenite::{
    Message,
    handshake::server::{Request, Response},
    protocol::CloseFrame,
};

/// One client. Dropping every copy cuts its connection.
#[derive(Clone)]
pub struct Line(mpsc::UnboundedSender<Message>);

impl Line {
    /// Like any send to a client that has gone, it is lost without a word.
    pub fn send(&self, text: impl ToString) {
        let _ = self.0.send(Message::text(text.to_string()));
    }

    pub fn close(&self, code: u16) {
        let _ = self.0.send(Message::Close(Some(CloseFrame { code: code.into(), reason: "".into() })));
    }
}

/// Calls `opened` with each client's path and query, and what that returns with each of its frames.
pub fn serve<F: FnMut(Value) + Send + 'static>(
    listener: TcpListener,
    opened: impl Fn(String, Line) -> F + Send + 'static,
) {
    tokio::spawn(async move {
        loop {
            let (stream, mut target) = (listener.accept().await.unwrap().0, String::new());
            let note = |request: &Request, response: Response| {
                target = request.uri().to_string();
                Ok(response)
            };
            let Ok(mut socket) = tokio_tungstenite::accept_hdr_async(stream, note).await else { continue };
            let (line, mut outgoing) = mpsc::unbounded_channel();
            let mut heard = opened(target, Line(line));
            tokio::spawn(async move {
                loop {
                    tokio::select! {
                        message = outgoing.recv() => match message {
                            Some(message) => drop(socket.send(message).await),
                            None => return,
                        },
                        message = socket.next() => match message {
                            Some(Ok(Message::Text(text))) => heard(serde_json::from_str(&text).unwrap()),
                            Some(Ok(_)) => {}
                            _ => return,
                        },
                    }
                }
            });
        }
    });
}
