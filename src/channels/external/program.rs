//! One run of a channel's program, from its start to its end.

use std::{
    path::PathBuf,
    process::Stdio,
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use dashmap::DashMap;
use futures_util::{FutureExt, SinkExt, StreamExt, future::maybe_done, stream::FuturesOrdered};
use nacelle_actors::{
    adapter::{Class, Failure},
    channel::Intake,
};
use nacelle_schema::{Code, link::MAX_FILE, text::preview};
use secrecy::{ExposeSecret, SecretString};
use serde::Serialize;
use serde_json::Value;
use tokio::{
    io::AsyncRead,
    process::{Child, ChildStdin, ChildStdout, Command},
    sync::{Semaphore, SemaphorePermit, mpsc, oneshot},
    time::timeout,
};
use tokio_util::codec::{AnyDelimiterCodec, FramedRead, FramedWrite, LinesCodec};

use super::protocol::{self, FromProgram, Notification, Numbered, Request, Trouble};

/// Room for the largest attachment in base64.
const MAX_LINE: usize = MAX_FILE as usize * 3 / 2;
/// Events that have been read but not acknowledged. Past either bound, the program's output waits.
const WINDOW: usize = 256;
const WINDOW_BYTES: usize = MAX_LINE;
const CONNECT_WITHIN: Duration = Duration::from_secs(120);
const LAST_WORDS_WITHIN: Duration = Duration::from_secs(2);
const INHERITED: [&str; 5] = ["PATH", "LANG", "TZ", "SSL_CERT_FILE", "SSL_CERT_DIR"];

pub struct Program {
    pub instance: String,
    pub executable: String,
    pub arguments: Vec<String>,
    /// Its working directory and `HOME`.
    pub folder: PathBuf,
    pub secrets: Vec<Secret>,
}

pub struct Secret {
    /// In the program's environment.
    pub name: String,
    /// In `.env`.
    pub source: String,
    pub value: SecretString,
}

/// The way to a running program.
pub struct Line {
    output: mpsc::Sender<String>,
    waiting: DashMap<u64, oneshot::Sender<Result<Option<String>, Failure>>>,
    requests: AtomicU64,
}

impl Line {
    pub fn new() -> (Self, mpsc::Receiver<String>) {
        let (output, lines) = mpsc::channel(WINDOW);
        (Self { output, waiting: DashMap::new(), requests: AtomicU64::new(1) }, lines)
    }

    pub async fn send(&self, message: impl Serialize) -> Result<(), Failure> {
        let line = serde_json::to_string(&message).map_err(Failure::permanent)?;
        self.output.send(line).await.map_err(|_| ended())
    }

    pub async fn ask(&self, body: Request) -> Result<Option<String>, Failure> {
        // Callers that gave up have left their entries behind.
        self.waiting.retain(|_, caller| !caller.is_closed());
        let (request, (reply, answer)) = (self.requests.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        self.waiting.insert(request, reply);
        self.send(Numbered { request, body }).await?;
        tokio::select! {
            biased;
            answer = answer => answer.map_err(|_| ended())?,
            () = self.output.closed() => Err(ended()),
        }
    }
}

pub fn ended() -> Failure {
    Failure::transient("the channel's program is not running")
}

fn lines(output: impl AsyncRead, limit: usize) -> FramedRead<impl AsyncRead, AnyDelimiterCodec> {
    FramedRead::new(output, AnyDelimiterCodec::new_with_max_length(b"\n".into(), Vec::new(), limit))
}

impl Program {
    /// Dropping the future kills the program.
    pub async fn run(&self, intake: &Intake, line: &Line, outgoing: mpsc::Receiver<String>) -> Failure {
        let mut child = match self.start().await {
            Ok(child) => child,
            Err(error) => {
                return Failure::permanent(format!(
                    "cannot start {}: {error}. Correct `command`",
                    self.executable
                ));
            }
        };
        let (Some(input), Some(output), Some(errors)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return ended();
        };
        let (mut last_words, room) = (String::new(), Semaphore::new(WINDOW_BYTES));
        let (events, arrivals) = mpsc::channel(WINDOW);
        // It is awaited twice, and may end the first time.
        let mut log = Box::pin(maybe_done(async {
            let mut errors = lines(errors, MAX_LINE);
            while let Some(Ok(text)) = errors.next().await {
                last_words = self.redact(&String::from_utf8_lossy(&text));
                tracing::info!(channel = self.instance, "{last_words}");
            }
        }));
        let stated = tokio::select! {
            stated = self.read(output, intake, line, &room, events) => stated,
            () = async {
                tokio::join!(&mut log, write(input, outgoing), acknowledge(intake, line, arrivals));
            } => None,
            // A process that it has left behind may keep its output open.
            () = child.wait().then(|_| tokio::time::sleep(LAST_WORDS_WITHIN)) => None,
        };
        if let Some(failure) = stated {
            return failure;
        }
        let exit = timeout(LAST_WORDS_WITHIN, async { tokio::join!(&mut log, child.wait()).1 }).await;
        drop(log);
        Failure::transient(match exit {
            Ok(Ok(status)) => format!("the program ended with {status}: {last_words}"),
            _ => "the program ended, or closed its standard output".to_owned(),
        })
    }

    async fn start(&self) -> std::io::Result<Child> {
        tokio::fs::create_dir_all(&self.folder).await?;
        Command::new(&self.executable)
            .args(&self.arguments)
            .current_dir(&self.folder)
            .env_clear()
            .envs(INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?))))
            .env("HOME", &self.folder)
            .envs(self.secrets.iter().map(|secret| (&secret.name, secret.value.expose_secret())))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
    }

    /// Until the output ends, or there is a failure to report.
    async fn read<'a>(
        &self,
        output: ChildStdout,
        intake: &Intake,
        line: &Line,
        room: &'a Semaphore,
        events: mpsc::Sender<(Value, SemaphorePermit<'a>)>,
    ) -> Option<Failure> {
        let (mut output, mut connected) = (lines(output, MAX_LINE), false);
        let mut deadline = std::pin::pin!(tokio::time::sleep(CONNECT_WITHIN));
        loop {
            let text = tokio::select! {
                text = output.next() => text?,
                () = &mut deadline, if !connected => {
                    return Some(Failure::transient(r#"the program never wrote {"type":"connected"}: does it flush its output?"#));
                }
            };
            let Ok(text) = text else {
                return Some(Failure::transient(format!(
                    "the program wrote a line of over {MAX_LINE} bytes"
                )));
            };
            match serde_json::from_slice(&text) {
                Ok(FromProgram::Connected) => {
                    connected = true;
                    intake.connected();
                }
                Ok(FromProgram::Event(event)) => {
                    let permit = room.acquire_many(text.len().min(WINDOW_BYTES) as u32).await.ok()?;
                    events.send((event, permit)).await.ok()?;
                }
                Ok(FromProgram::Result { request, outcome }) => {
                    let result = protocol::result(outcome).map_err(|trouble| self.failure(trouble));
                    // The caller may have given up.
                    line.waiting.remove(&request).map(|(_, caller)| caller.send(result));
                }
                Ok(FromProgram::Down(trouble)) => return Some(self.down(trouble)),
                Err(_) if text.trim_ascii().is_empty() => {}
                Err(error) => {
                    tracing::warn!(
                        channel = self.instance,
                        "skipped a line: {}",
                        self.redact(&error.to_string())
                    );
                }
            }
        }
    }

    fn failure(&self, mut trouble: Trouble) -> Failure {
        trouble.error = self.redact(&trouble.error);
        trouble.into()
    }

    /// The program does not know where its secrets come from.
    fn down(&self, trouble: Trouble) -> Failure {
        let mut failure = self.failure(trouble);
        if failure.class == Class::Permanent {
            let source = |secret: &Secret| format!(" ({} is {} in .env)", secret.name, secret.source);
            failure.cause.extend(self.secrets.iter().map(source));
        }
        failure
    }

    /// A stack trace or a library's error may quote a token.
    fn redact(&self, text: &str) -> String {
        let hide = |text: String, secret: &Secret| text.replace(secret.value.expose_secret(), "[secret]");
        preview(self.secrets.iter().fold(text.to_owned(), hide).trim_end(), 500).into_owned()
    }
}

/// A program that has stopped reading is ending, which its output shows.
async fn write(input: ChildStdin, mut outgoing: mpsc::Receiver<String>) {
    let mut input = FramedWrite::new(input, LinesCodec::new());
    while let Some(line) = outgoing.recv().await
        && input.send(line).await.is_ok()
    {}
}

/// Events are queued in order and share their commits.
async fn acknowledge(
    intake: &Intake,
    line: &Line,
    mut arrivals: mpsc::Receiver<(Value, SemaphorePermit<'_>)>,
) {
    let mut acks = FuturesOrdered::new();
    loop {
        tokio::select! {
            Some((mut given, permit)) = arrivals.recv(), if acks.len() < WINDOW => {
                let queued = match protocol::event(&given) {
                    Ok(event) => intake.queue(event).await,
                    Err(error) => Err(Code::Invalid.because(error.to_string())),
                };
                acks.push_back(async move {
                    let (outcome, reason) = match async { queued?.await }.await {
                        Ok(receipt) => (receipt.outcome.as_str(), receipt.reason.map(str::to_owned)),
                        Err(error) if error.code == Code::Invalid => ("invalid", Some(error.message)),
                        Err(error) => ("retry", Some(error.message)),
                    };
                    drop(permit);
                    Notification::Ack { chat: given["chat"].take(), id: given["id"].take(), outcome, reason }
                });
            }
            Some(ack) = acks.next() => {
                if line.send(ack).await.is_err() {
                    return;
                }
            }
            else => return,
        }
    }
}
