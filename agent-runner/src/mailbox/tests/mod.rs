//! Orders of crashes and offers that a real broker produces only by chance. The far end of the link
//! is played by the test; `tests/it` has the same runner under the real broker.

mod recovery;
mod tasks;

use std::{collections::VecDeque, convert::Infallible, path::Path};

use bytes::Bytes;
use futures_util::{TryStreamExt, stream};
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use nacelle_schema::{
    Timestamp,
    entities::{CliScope, Provider},
    link::{Api, Commit, Frames, Model, encode},
    message::{Body, Message, Outcome, RowKey, Sender},
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::oneshot;
use tokio_util::{codec::FramedRead, io::StreamReader};

use super::*;
use crate::link::{full, streamed};

/// What the runner asked of the model or the broker, and where the answer goes.
type Asked = (Value, oneshot::Sender<String>);

/// One life of a runner, on a runtime of its own so that dropping it ends everything at once.
struct Life {
    down: mpsc::UnboundedSender<Bytes>,
    up: mpsc::UnboundedReceiver<FromRunner>,
    asked: mpsc::UnboundedReceiver<Asked>,
    unanswered: VecDeque<oneshot::Sender<String>>,
    kill: Option<(oneshot::Sender<()>, std::thread::JoinHandle<()>)>,
}

impl Drop for Life {
    fn drop(&mut self) {
        let (kill, thread) = self.kill.take().unwrap();
        drop(kill);
        thread.join().unwrap();
    }
}

impl Life {
    /// With the commits that it handed over before it was ready.
    async fn start(folder: &Path, provider: Provider) -> (Self, Vec<Commit>) {
        let (near, far) = tokio::io::duplex(1 << 20);
        let places = Places {
            workspace: folder.into(),
            inbox: folder.into(),
            session: folder.into(),
            socket: folder.join("ncl.sock"),
            proxy: ([127, 0, 0, 1], 0).into(),
        };
        let (kill, killed) = oneshot::channel::<()>();
        let thread = std::thread::spawn(move || {
            crate::block_on(async {
                tokio::select! { ended = serve(near, places) => ended, _ = killed => Ok(()) }
            })
            .unwrap();
        });
        let ((down, queued), (frames, up), (asks, asked)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let queued = Mutex::new(Some(queued));
        let service = service_fn(move |request: Request<Incoming>| {
            let mailbox = queued.lock().take();
            answer(request, mailbox, frames.clone(), asks.clone())
        });
        tokio::spawn(http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(far), service));
        let mut life = Self { down, up, asked, unanswered: VecDeque::new(), kill: Some((kill, thread)) };
        life.send(&ToRunner::Setup(setup(provider).into()));
        let commits = life.until_ready().await;
        (life, commits)
    }

    fn send(&self, frame: &ToRunner) {
        self.down.send(encode(frame)).unwrap();
    }

    fn offer(&self, rows: &[(i64, &str)]) {
        self.send(&ToRunner::Turn(link::Turn {
            rows: rows.iter().map(row).collect(),
            ..link::Turn::default()
        }));
    }

    async fn until_ready(&mut self) -> Vec<Commit> {
        let mut commits = Vec::new();
        loop {
            match soon(self.up.recv()).await {
                FromRunner::Ready => return commits,
                FromRunner::Commit(commit) => commits.push(commit),
                FromRunner::Activity(_) | FromRunner::Heartbeat => {}
            }
        }
    }

    async fn request(&mut self) -> Value {
        let (request, answer) = soon(self.asked.recv()).await;
        self.unanswered.push_back(answer);
        request
    }

    /// The messages of the next model call, without the system prompt.
    async fn prompt(&mut self) -> String {
        Value::from(self.request().await["messages"].as_array().unwrap()[1..].to_vec()).to_string()
    }

    fn model_says(&mut self, delta: Value) {
        let chunk = json!({"choices": [{"delta": delta, "finish_reason": "stop"}]});
        self.unanswered.pop_front().unwrap().send(format!("data: {chunk}\n\n")).unwrap();
    }

    async fn model_replies(&mut self, text: &str) -> Vec<Commit> {
        self.model_says(json!({"content": text}));
        self.until_ready().await
    }
}

async fn soon<T>(next: impl Future<Output = Option<T>>) -> T {
    tokio::time::timeout(Duration::from_secs(30), next).await.expect("the runner is silent").unwrap()
}

/// The first request is the mailbox.
async fn answer(
    request: Request<Incoming>,
    mailbox: Option<mpsc::UnboundedReceiver<Bytes>>,
    frames: mpsc::UnboundedSender<FromRunner>,
    asks: mpsc::UnboundedSender<Asked>,
) -> Result<Response<crate::link::Body>, Infallible> {
    let Some(mut queued) = mailbox else {
        let (answer, answered) = oneshot::channel();
        let body = request.into_body().collect().await.unwrap().to_bytes();
        asks.send((serde_json::from_slice(&body).unwrap(), answer)).unwrap();
        return Ok(Response::new(full(answered.await.unwrap_or_default())));
    };
    let bytes = StreamReader::new(request.into_body().into_data_stream().map_err(std::io::Error::other));
    let mut up = FramedRead::new(bytes, Frames::<FromRunner>::up_to(link::MAX_FRAME));
    tokio::spawn(async move {
        while up.next().await.and_then(Result::ok).is_some_and(|frame| frames.send(frame).is_ok()) {}
    });
    Ok(Response::new(streamed(stream::poll_fn(move |context| queued.poll_recv(context)).map(Ok))))
}

fn setup(provider: Provider) -> Setup {
    let model = Model {
        name: "m".into(),
        api: Api::OpenAi,
        model: "m".into(),
        context_window: 99_000,
        max_tokens: 99,
        vision: true,
    };
    Setup {
        agent_name: "main".into(),
        instructions: String::new(),
        timezone: chrono_tz::UTC,
        provider,
        model: Some(model),
        fallback_model: None,
        transcription_model: None,
        max_steps: 9,
        command: Vec::new(),
        mcp_servers: Default::default(),
        cli_scope: CliScope::Group,
        destinations: Vec::new(),
        heartbeat_millis: 60_000,
    }
}

fn row(&(seq, text): &(i64, &str)) -> Row {
    let sender = Sender { id: "cli:operator".into(), name: None, admin: true };
    Row {
        key: RowKey { seq, nonce: 1 },
        at: Timestamp(0),
        message: Message { sender, text: text.into(), ..Message::default() },
    }
}

fn texts(commits: &[Commit]) -> Vec<&str> {
    let bodies = commits.iter().flat_map(|commit| &commit.outgoing).map(|outgoing| &outgoing.body);
    bodies
        .filter_map(|body| if let Body::Message { content, .. } = body { Some(&*content.text) } else { None })
        .collect()
}

fn acks(commits: &[Commit]) -> Vec<(i64, Outcome)> {
    commits.iter().flat_map(|commit| &commit.acks).map(|ack| (ack.row.seq, ack.outcome)).collect()
}

async fn until_exists(path: &Path) {
    soon(async {
        while !path.exists() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Some(())
    })
    .await;
}
