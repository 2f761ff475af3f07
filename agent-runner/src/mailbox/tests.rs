//! Orders of crashes and offers that a real broker produces only by chance. The far end of the link
//! is played by the test; `tests/it` has the same runner under the real broker.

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
    message::{Body, Echo, Message, Outcome, RowKey, Sender},
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{io::AsyncWriteExt, sync::oneshot};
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

#[tokio::test]
async fn a_reply_is_resent_until_confirmed_and_never_asked_for_again() {
    let dir = tempfile::tempdir().unwrap();
    let (mut life, _) = Life::start(dir.path(), Provider::Native).await;
    life.offer(&[(1, "hi")]);
    life.prompt().await;
    let reply = life.model_replies("hello").await;
    assert_eq!((texts(&reply), acks(&reply)), (vec!["hello"], vec![(1, Outcome::Answered)]));
    drop(life);

    let (mut life, resent) = Life::start(dir.path(), Provider::Native).await;
    assert_eq!(resent, reply);
    life.send(&ToRunner::Confirm(reply[0].id));
    // As a broker would whose file was rolled back.
    life.offer(&[(1, "hi")]);
    assert_eq!(life.until_ready().await, reply);
    assert!(life.asked.is_empty());
    drop(life);
    assert_eq!(Life::start(dir.path(), Provider::Native).await.1, []);
}

#[tokio::test]
async fn rows_offered_singly_after_a_crash_are_seen_once_and_an_abandoned_one_never() {
    let dir = tempfile::tempdir().unwrap();
    let (mut life, _) = Life::start(dir.path(), Provider::Native).await;
    let echoes = vec![Echo { at: Timestamp(0), sender: "bob".into(), text: "ECHO".into() }];
    let turn = |rows: &[_]| {
        let (rows, context) = (rows.iter().map(row).collect(), vec![row(&(1, "CONTEXT"))]);
        ToRunner::Turn(link::Turn { rows, context, echoes: echoes.clone() })
    };
    let counts = |prompt: &str| {
        ["CONTEXT", "ECHO", "FIRST", "POISON", "THIRD"].map(|word| prompt.matches(word).count())
    };
    life.send(&turn(&[(2, "FIRST"), (3, "POISON"), (4, "THIRD")]));
    let prompt = life.prompt().await;
    assert_eq!(counts(&prompt), [1, 1, 1, 1, 1]);
    assert!(prompt.contains(r"ECHO</said>\n</cross-session-context>\n<context><message"), "{prompt}");
    drop(life);

    let (mut life, _) = Life::start(dir.path(), Provider::Native).await;
    life.send(&turn(&[(2, "FIRST")]));
    assert_eq!(counts(&life.prompt().await), [1, 1, 1, 0, 0]);
    assert_eq!(acks(&life.model_replies("one").await), [(2, Outcome::Answered)]);
    life.send(&turn(&[(4, "THIRD")]));
    let prompt = life.prompt().await;
    assert_eq!(counts(&prompt), [1, 1, 1, 0, 1]);
    assert!(prompt.find("\"one\"") < prompt.find("THIRD"), "{prompt}");
}

#[tokio::test]
async fn a_resumed_turn_repeats_no_tool_and_no_message() {
    let dir = tempfile::tempdir().unwrap();
    let (mut life, _) = Life::start(dir.path(), Provider::Native).await;
    life.offer(&[(1, "go")]);
    life.prompt().await;
    let calls = [
        ("send_message", json!({"text": "done"})),
        ("shell", json!({"command": "echo ran >> log; sleep 100"})),
        ("shell", json!({"command": "echo never >> log"})),
    ];
    let calls = calls.iter().zip(0..).map(
        |((name, input), index)| json!({"index": index, "function": {"name": name, "arguments": input}}),
    );
    life.model_says(json!({"tool_calls": calls.collect::<Vec<_>>()}));
    until_exists(&dir.path().join("log")).await;
    drop(life);

    let (mut life, resent) = Life::start(dir.path(), Provider::Native).await;
    assert_eq!(texts(&resent), ["done"]);
    life.offer(&[(1, "go")]);
    let prompt = life.prompt().await;
    let results =
        ["Sent, with id", "Outcome unknown", "Not run."].map(|result| prompt.find(result).expect(result));
    assert!(results.is_sorted(), "{prompt}");
    let end = life.model_replies("done").await;
    assert_eq!((texts(&end), acks(&end)), (vec![], vec![(1, Outcome::Answered)]));
    assert!(!std::fs::read_to_string(dir.path().join("log")).unwrap().contains("never"));
}

#[tokio::test]
async fn echoes_share_a_commit_and_a_command_that_was_cut_off_is_not_run_again() {
    let dir = tempfile::tempdir().unwrap();
    let (life, _) = Life::start(dir.path(), Provider::Basic).await;
    let command = (3, "!touch started; sleep 100");
    life.offer(&[(1, "a"), (2, " <internal>b"), command]);
    until_exists(&dir.path().join("started")).await;
    drop(life);

    let (mut life, resent) = Life::start(dir.path(), Provider::Basic).await;
    assert_eq!((resent.len(), texts(&resent)), (1, vec!["a", " <internal>b"]));
    life.offer(&[command]);
    assert_eq!(texts(&life.until_ready().await), [crate::shell::OUTCOME_UNKNOWN]);
}

#[tokio::test]
async fn the_longest_texts_fit_their_frames() {
    let dir = tempfile::tempdir().unwrap();
    let (mut life, _) = Life::start(dir.path(), Provider::Basic).await;
    let text = "\u{1}".repeat(link::MAX_TEXT);
    life.offer(&[(1, &text), (2, &text)]);
    assert!(texts(&life.until_ready().await) == [&text, &text]);
}

#[tokio::test]
async fn a_call_repeated_after_a_crash_keeps_its_id_once() {
    let dir = tempfile::tempdir().unwrap();
    let mut ids = Vec::new();
    for calls in [1, 2] {
        let (mut life, _) = Life::start(dir.path(), Provider::Native).await;
        life.offer(&[(1, "go")]);
        life.prompt().await;
        for _ in 0..calls {
            let mut socket = tokio::net::UnixStream::connect(dir.path().join("ncl.sock")).await.unwrap();
            socket
                .write_all(&encode(&json!({"id": 1, "command": "tasks create", "args": {}})))
                .await
                .unwrap();
            ids.push(life.request().await["id"].clone());
        }
    }
    assert!(ids[0].is_string() && ids[0] == ids[1] && ids[1] != ids[2], "{ids:?}");
}

#[tokio::test]
async fn a_corrupt_journal_is_set_aside() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("outbound.db"), "not a database ".repeat(999)).unwrap();
    let (mut life, _) = Life::start(dir.path(), Provider::Basic).await;
    life.offer(&[(1, "hi")]);
    assert_eq!(texts(&life.until_ready().await), ["hi"]);
    assert!(dir.path().join("outbound.corrupt.db").exists());
}
