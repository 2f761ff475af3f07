//! Drives the real broker as its users do: `ncl`, the socket and the HTTP channel.

mod chat;
mod process;
pub mod stand_in;

use std::{
    path::{Path, PathBuf},
    process::{Output, Stdio},
    time::Duration,
};

use nacelle_broker::{app::App, broker};
use nacelle_schema::Clock;
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
    process::{Child, Command},
    sync::oneshot,
};

pub use self::{
    chat::{ADMIN, texts},
    process::*,
};

pub const NCL: &str = env!("CARGO_BIN_EXE_ncl");
pub const TOKEN: &str = "test-token";
/// Only a bound on a hang: no test asserts on speed.
const PATIENCE: Duration = Duration::from_secs(120);

/// Polls until `look` finds something.
pub async fn eventually<T>(what: &str, mut look: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = tokio::time::Instant::now() + PATIENCE;
    for wait in (1..20).chain(std::iter::repeat(20)) {
        if let Some(found) = look().await {
            return found;
        }
        assert!(tokio::time::Instant::now() < deadline, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(wait)).await;
    }
    unreachable!()
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    eventually(what, async || holds().await.then_some(())).await
}

/// A home in a temporary folder, and the broker on it. Its log is printed if the test fails.
pub struct Broker {
    pub dir: tempfile::TempDir,
    pub home: PathBuf,
    /// The whole environment of each `ncl`, besides `PATH`.
    pub env: Vec<(String, String)>,
    /// Only an embedded broker reads it.
    pub clock: Clock,
    pub url: String,
    pub http: reqwest::Client,
    running: Option<Running>,
}

enum Running {
    Process(Child),
    Embedded { app: App, stop: oneshot::Sender<()>, stopped: oneshot::Receiver<()> },
}

fn merge(base: &mut toml::Table, more: toml::Table) {
    for (key, value) in more {
        match (base.get_mut(&key), value) {
            (Some(toml::Value::Table(base)), toml::Value::Table(more)) => merge(base, more),
            (_, value) => drop(base.insert(key, value)),
        }
    }
}

impl Broker {
    /// No home exists yet.
    pub fn blank() -> Self {
        // An error means that another test has installed it.
        #[expect(deprecated, reason = "the tests speak plain HTTP to the broker")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let dir = tempfile::tempdir().unwrap();
        let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        let home = dir.path().join("home");
        Self { dir, home, env: Vec::new(), clock: Clock::default(), url: String::new(), http, running: None }
    }

    /// A home as `ncl init` makes it, with builtin sandboxes, a free port, and [`ADMIN`] as a global
    /// admin. `settings` is TOML laid over that. Nothing runs yet.
    pub async fn new(settings: &str) -> Self {
        let broker = Self::blank();
        std::fs::create_dir(&broker.home).unwrap();
        std::fs::write(broker.home.join(".env"), format!("NCL_HTTP_TOKEN={TOKEN}\n")).unwrap();
        broker.configure(settings);
        broker.ncl("init").await;
        broker.ncl(&format!("roles grant --user http:{ADMIN} --role admin")).await;
        broker
    }

    pub async fn start(settings: &str) -> Self {
        let mut broker = Self::new(settings).await;
        broker.serve().await;
        broker
    }

    /// Replaces the settings. They apply from the next start.
    pub fn configure(&self, settings: &str) {
        let mut all =
            "timezone = 'UTC'\nruntime.kind = 'builtin'\nhttp.listen = '127.0.0.1:0'\nwebhooks.listen = '127.0.0.1:0'".parse().unwrap();
        merge(&mut all, settings.parse().unwrap());
        std::fs::write(self.home.join("nacelle.toml"), all.to_string()).unwrap();
    }

    /// Adds a line to `.env`.
    pub fn secret(&self, name: &str, value: &str) {
        let path = self.home.join(".env");
        std::fs::write(&path, format!("{}{name}={value}\n", std::fs::read_to_string(&path).unwrap()))
            .unwrap();
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(NCL);
        command
            .env_clear()
            .env("PATH", "/usr/local/bin:/usr/bin:/bin")
            .env("NCL_HOME", &self.home)
            .envs(self.env.clone());
        command.args(shlex::split(line).unwrap()).stdin(Stdio::null()).kill_on_drop(true);
        command
    }

    /// Starts `ncl serve` and waits until it is ready.
    pub async fn serve(&mut self) {
        self.serve_with(self.command("serve --no-backoff")).await;
    }

    pub async fn serve_with(&mut self, mut command: Command) {
        assert!(self.running.is_none(), "it is running already");
        let log =
            std::fs::File::options().create(true).append(true).open(self.dir.path().join("log")).unwrap();
        let mut child = command.stderr(log).spawn().unwrap();
        let status = eventually("the broker", async || {
            assert!(child.try_wait().unwrap().is_none(), "the broker exited");
            self.try_call("status", Value::Null).await.ok()
        });
        self.url = format!("http://{}", status.await["http"].as_str().unwrap_or_default());
        self.running = Some(Running::Process(child));
    }

    /// Runs the broker on a thread of this process, where a test can move [`Broker::clock`] and, in
    /// `started`, add a channel of its own.
    pub async fn embed(&mut self, started: impl FnOnce(&App) + Send + 'static) {
        self.embed_with(|_| {}, started).await;
    }

    pub async fn embed_with(
        &mut self,
        adjust: impl FnOnce(&mut broker::Options),
        started: impl FnOnce(&App) + Send + 'static,
    ) {
        assert!(self.running.is_none(), "it is running already");
        let home = nacelle_actors::home::Home::at(&self.home).unwrap();
        let options = broker::Options::new(home, broker::Mode::Serve).unwrap();
        let mut options = broker::Options { clock: self.clock.clone(), ncl: NCL.into(), ..options };
        adjust(&mut options);
        // A child that another test is starting can hold the last broker's lock for an instant.
        let lock = eventually("the lock", async || broker::Lock::take(&options.home).ok()).await;
        let ((ready, app), (stop, stopping), (done, stopped)) =
            (oneshot::channel(), oneshot::channel(), oneshot::channel());
        std::thread::spawn(move || {
            let system = actix_rt::System::new();
            system.block_on(async {
                let broker = broker::Broker::start(options, lock).unwrap();
                started(&broker.app);
                assert!(ready.send(broker.app.clone()).is_ok());
                // Asked to stop, or dropped.
                let _ = stopping.await;
                broker.stop().await;
                actix_rt::System::current().stop();
            });
            system.run().unwrap();
            let _ = done.send(());
        });
        let app: App = app.await.expect("the broker did not start");
        self.url = format!("http://{}", app.http.unwrap());
        self.running = Some(Running::Embedded { app, stop, stopped });
    }

    /// Of an embedded broker.
    pub fn app(&self) -> &App {
        let Some(Running::Embedded { app, .. }) = &self.running else { panic!("it is not embedded") };
        app
    }

    pub fn pid(&self) -> u32 {
        match self.running.as_ref().expect("it is not running") {
            Running::Process(child) => child.id().unwrap(),
            Running::Embedded { .. } => std::process::id(),
        }
    }

    /// `kill -9`.
    pub async fn kill(&mut self) {
        let Some(Running::Process(mut child)) = self.running.take() else { panic!("it is not a process") };
        child.kill().await.unwrap();
    }

    /// A clean stop.
    pub async fn stop(&mut self) {
        match self.running.take().expect("it is not running") {
            Running::Process(mut child) => {
                signal(child.id().unwrap(), Signal::TERM);
                assert!(child.wait().await.unwrap().success());
            }
            Running::Embedded { stop, stopped, .. } => {
                drop(stop);
                stopped.await.unwrap();
            }
        }
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.dir.path().join("log")).unwrap_or_default()
    }

    pub fn workspace(&self, folder: &str) -> PathBuf {
        self.home.join("groups").join(folder)
    }

    pub async fn output(&self, line: &str) -> Output {
        tokio::time::timeout(PATIENCE, self.command(line).output()).await.expect(line).unwrap()
    }

    /// Runs `ncl --json <line>`, split as a shell would, and expects success.
    pub async fn ncl(&self, line: &str) -> Value {
        serde_json::from_str(&self.text(&format!("--json {line}")).await).unwrap()
    }

    /// What a person sees.
    pub async fn text(&self, line: &str) -> String {
        let output = self.output(line).await;
        assert!(output.status.success(), "ncl {line}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Expects this exit code, and an error that contains `cause`.
    pub async fn refuses(&self, line: &str, code: i32, cause: &str) {
        let output = self.output(line).await;
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(code) && error.contains(cause),
            "ncl {line}: {}: {error}",
            output.status
        );
        assert!(output.stdout.is_empty(), "ncl {line} wrote to standard output");
    }

    pub async fn list(&self, line: &str) -> Vec<Value> {
        serde_json::from_value(self.ncl(line).await).unwrap()
    }

    /// One line to the socket, and its first answer.
    pub async fn raw(&self, line: &str) -> std::io::Result<Value> {
        let mut stream = BufReader::new(UnixStream::connect(self.home.join("ncl.sock")).await?);
        stream.write_all(format!("{line}\n").as_bytes()).await?;
        let mut answer = String::new();
        stream.read_line(&mut answer).await?;
        Ok(serde_json::from_str(&answer)?)
    }

    /// A command over the socket, which is quicker than starting `ncl`.
    pub async fn try_call(&self, command: &str, args: Value) -> Result<Value, String> {
        let request = serde_json::json!({ "id": 1, "command": command, "args": args });
        let mut answer = self.raw(&request.to_string()).await.map_err(|error| error.to_string())?;
        if answer["ok"] == true { Ok(answer["data"].take()) } else { Err(answer["error"].to_string()) }
    }

    pub async fn call(&self, command: &str, args: Value) -> Value {
        self.try_call(command, args).await.unwrap_or_else(|error| panic!("{command}: {error}"))
    }

    pub async fn status(&self) -> Value {
        self.call("status", Value::Null).await
    }

    /// A figure of `ncl status` for one kind of actor.
    pub async fn actors(&self, kind: &str, figure: &str) -> u64 {
        let status = self.status().await;
        status["actors"].as_array().unwrap().iter().find(|actor| actor["kind"] == kind).unwrap()[figure]
            .as_u64()
            .unwrap()
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the broker's log ---\n{}", self.log());
        }
    }
}

/// The files under `dir` whose bytes contain `marker`.
pub fn files_with(dir: &Path, marker: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(dir).into_iter().flatten().flatten();
    let holds =
        |path: &Path| std::fs::read(path).is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(marker));
    entries
        .flat_map(|entry| match entry.file_type() {
            Ok(kind) if kind.is_dir() => files_with(&entry.path(), marker),
            Ok(kind) if kind.is_file() && holds(&entry.path()) => vec![entry.path()],
            _ => Vec::new(),
        })
        .collect()
}
