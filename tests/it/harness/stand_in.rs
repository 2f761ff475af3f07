//! A runtime whose runner is the test itself, speaking the link's real HTTP/2.

use std::{convert::Infallible, sync::Arc};

use async_trait::async_trait;
use axum::body::Body;
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream::BoxStream};
use http_body_util::BodyExt;
use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use nacelle_actors::runtime::{Runtime, Sandbox, SandboxSpec};
use nacelle_schema::{
    Code, Result,
    link::{self, Ack, Commit, Frames, FromRunner, ToRunner, Turn},
    message::{self, Content, Outcome, Outgoing, Row, To},
};
use serde_json::Value;
use tokio::{
    io::DuplexStream,
    sync::{mpsc, oneshot},
};
use tokio_util::{codec::FramedRead, io::StreamReader, sync::CancellationToken};
use uuid::Uuid;

use super::Broker;

type Start = (CancellationToken, oneshot::Sender<DuplexStream>);

/// The sandboxes that the broker asks for.
pub struct Starts(mpsc::UnboundedReceiver<Start>);

struct StandIn(mpsc::UnboundedSender<Start>);

#[async_trait]
impl Runtime for StandIn {
    async fn start(&self, _: SandboxSpec, kill: CancellationToken) -> Result<Sandbox> {
        let ((reply, link), ended) = (oneshot::channel(), kill.child_token());
        // If the test is over, the reply is dropped and the start fails.
        let _ = self.0.send((ended.clone(), reply));
        let link = kill.run_until_cancelled(link).await.and_then(Result::ok);
        let link = link.ok_or_else(|| Code::Unavailable.because("the stand-in runtime is down"))?;
        Ok(Sandbox {
            link: Box::new(link),
            exit: ended.cancelled_owned().map(|()| "it ended".into()).boxed(),
        })
    }
}

impl Broker {
    pub async fn with_stand_in(settings: &str) -> (Self, Starts) {
        let (mut broker, (sender, starts)) = (Self::new(settings).await, mpsc::unbounded_channel());
        broker.embed_with(|options| options.runtime = Some(Arc::new(StandIn(sender))), |_| {}).await;
        (broker, Starts(starts))
    }
}

impl Starts {
    async fn asked(&mut self) -> Start {
        tokio::time::timeout(super::PATIENCE, self.0.recv()).await.expect("no sandbox was asked for").unwrap()
    }

    pub async fn refuse(&mut self) {
        self.asked().await;
    }

    /// The next sandbox's runner, which has opened its mailbox and not yet said that it is ready.
    pub async fn next(&mut self) -> Runner {
        let ((ended, reply), (ours, theirs)) = (self.asked().await, tokio::io::duplex(1 << 16));
        reply.send(theirs).unwrap();
        let (mut sender, connection) =
            http2::handshake(TokioExecutor::new(), TokioIo::new(ours)).await.unwrap();
        tokio::spawn(ended.clone().run_until_cancelled_owned(connection));
        let (up, mut lines) = mpsc::unbounded_channel();
        let body = Body::from_stream(
            futures_util::stream::poll_fn(move |cx| lines.poll_recv(cx)).map(Ok::<_, Infallible>),
        );
        let down =
            sender.send_request(post(link::MAILBOX, body)).await.unwrap().into_body().into_data_stream();
        let down = FramedRead::new(
            StreamReader::new(down.map_err(std::io::Error::other)),
            Frames::up_to(usize::MAX),
        );
        Runner { sender, up, down: down.boxed(), ended }
    }

    /// The next runner, ready and with its first turn.
    pub async fn turn(&mut self) -> (Runner, Turn) {
        let mut runner = self.next().await;
        let turn = runner.turn().await;
        (runner, turn)
    }
}

fn post(path: &str, body: Body) -> http::Request<Body> {
    http::Request::post(format!("http://{}{path}", link::BROKER)).body(body).unwrap()
}

/// Dropping it is its death.
pub struct Runner {
    sender: SendRequest<Body>,
    up: mpsc::UnboundedSender<Bytes>,
    down: BoxStream<'static, Result<ToRunner>>,
    ended: CancellationToken,
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.ended.cancel();
    }
}

pub fn message(row: &Row, to: To, text: &str) -> Outgoing {
    let body = message::Body::Message { to, content: Content::text(text) };
    Outgoing { id: Uuid::new_v4(), answers: row.key, body, deliver_after: None }
}

/// A reply with the row's own text, and its acknowledgement.
pub fn echo(row: &Row) -> Commit {
    let acks = vec![Ack { row: row.key, outcome: Outcome::Answered }];
    Commit { id: Uuid::new_v4(), outgoing: vec![message(row, To::Asker, &row.message.text)], acks }
}

impl Runner {
    pub fn write(&self, bytes: impl Into<Bytes>) {
        // The broker may have killed it, which is for the test to look at.
        let _ = self.up.send(bytes.into());
    }

    pub fn send(&self, frame: FromRunner) {
        self.write(link::encode(&frame));
    }

    pub async fn frame(&mut self) -> ToRunner {
        tokio::time::timeout(super::PATIENCE, self.down.next())
            .await
            .expect("no frame came")
            .unwrap()
            .unwrap()
    }

    /// Says that it is ready, and waits for a turn.
    pub async fn turn(&mut self) -> Turn {
        self.send(FromRunner::Ready);
        loop {
            if let ToRunner::Turn(turn) = self.frame().await {
                return turn;
            }
        }
    }

    /// Waits for the confirmation.
    pub async fn commit(&mut self, commit: Commit) {
        let confirmation = ToRunner::Confirm(commit.id);
        self.send(FromRunner::Commit(commit));
        while self.frame().await != confirmation {}
    }

    pub async fn call(&mut self, request: Value) -> Value {
        let response = self.sender.send_request(post(link::CALL, request.to_string().into())).await.unwrap();
        serde_json::from_slice(&response.into_body().collect().await.unwrap().to_bytes()).unwrap()
    }

    pub fn is_killed(&self) -> bool {
        self.ended.is_cancelled()
    }

    pub async fn killed(&self) {
        tokio::time::timeout(super::PATIENCE, self.ended.cancelled()).await.expect("it was not killed");
    }
}
