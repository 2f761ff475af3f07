//! One kept-alive HTTP connection, light enough to leave the cores to the broker.

use std::{cell::Cell, time::Instant};

use bytes::Bytes;
use futures_util::future::join_all;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1;
use serde_json::{Value, json};

use crate::harness::{Broker, TOKEN};

pub struct Client {
    sender: http1::SendRequest<Full<Bytes>>,
    cursor: u64,
}

impl Client {
    pub async fn to(broker: &Broker) -> Self {
        let stream = tokio::net::TcpStream::connect(broker.url.trim_start_matches("http://")).await.unwrap();
        stream.set_nodelay(true).unwrap();
        let (sender, connection) = http1::handshake(hyper_util::rt::TokioIo::new(stream)).await.unwrap();
        tokio::spawn(connection);
        Self { sender, cursor: 0 }
    }

    pub async fn send(&mut self, path: &str, body: Option<String>) -> Bytes {
        let request = if body.is_some() { http::Request::post(path) } else { http::Request::get(path) };
        let request = request.header("host", "broker").header("authorization", format!("Bearer {TOKEN}"));
        self.sender.ready().await.unwrap();
        let response =
            self.sender.send_request(request.body(body.unwrap_or_default().into()).unwrap()).await.unwrap();
        assert!(response.status().is_success(), "{path}: {}", response.status());
        response.into_body().collect().await.unwrap().to_bytes()
    }

    /// Checks that the receipt has this outcome.
    pub async fn post(&mut self, chat: &str, sender: &str, thread: usize, outcome: &str) {
        let text = "What is on my calendar tomorrow, and do I need to leave early for any of it?";
        let body = format!(r#"{{"chat":"{chat}","sender":"{sender}","thread":"t{thread}","text":"{text}"}}"#);
        let receipt = self.send("/v1/messages", Some(body)).await;
        assert!(String::from_utf8_lossy(&receipt).contains(outcome), "{receipt:?}");
    }

    /// From posting a message to having its reply.
    pub async fn round_trip(&mut self, chat: &str, sender: &str, thread: usize) {
        self.post(chat, sender, thread, "stored").await;
        let page = self.send(&format!("/v1/chats/{chat}/messages?after={}&wait=60", self.cursor), None).await;
        let page: Value = serde_json::from_slice(&page).unwrap();
        let [reply] = page["messages"].as_array().unwrap().as_slice() else {
            panic!("not one reply: {page}")
        };
        self.cursor = reply["cursor"].as_u64().unwrap();
    }

    /// Passes over all that the chat has had so far.
    pub async fn catch_up(&mut self, broker: &Broker, chat: &str) {
        self.cursor = broker.messages(chat).await.last().map_or(0, |last| last["cursor"].as_u64().unwrap());
    }
}

/// Steps a second, over `count` steps on `connections` connections. A step gets its connection's
/// number and its own.
pub async fn rate(
    broker: &Broker,
    connections: usize,
    count: usize,
    step: impl AsyncFn(&mut Client, usize, usize),
) -> f64 {
    let clients = join_all((0..connections).map(|_| Client::to(broker))).await;
    let (next, step, started) = (&Cell::new(0), &step, Instant::now());
    let work = |(connection, mut client)| async move {
        while next.get() < count {
            step(&mut client, connection, next.replace(next.get() + 1)).await;
        }
    };
    let mut working: futures_util::stream::FuturesUnordered<_> =
        clients.into_iter().enumerate().map(work).collect();
    while futures_util::StreamExt::next(&mut working).await.is_some() {}
    count as f64 / started.elapsed().as_secs_f64()
}

/// A public chat, wired to agent `main` with these arguments.
pub async fn wired(broker: &Broker, chat: &str, mut wiring: Value) {
    let address = json!({ "channel_type": "http", "platform_id": chat, "unknown_sender_policy": "public" });
    broker.call("messaging-groups create", address).await;
    (wiring["channel_type"], wiring["platform_id"], wiring["agent_group"]) =
        ("http".into(), chat.into(), "main".into());
    broker.call("wirings create", wiring).await;
}

/// Each thread has its own session, and every message engages.
pub fn answering() -> Value {
    json!({ "engage_pattern": ".", "session_mode": "per-thread" })
}

/// Each thread has its own session, which stores messages and starts no sandbox.
pub fn listening() -> Value {
    json!({ "ignored_message_policy": "accumulate", "session_mode": "per-thread" })
}
