//! What the mailbox, the running turn, the socket and the proxy share.

use std::{
    fs, io,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    sync::Arc,
};

use nacelle_schema::{
    Code, Result,
    db::Durability,
    ids::random_id,
    link::{self, Activity, Commit, FromRunner},
};
use parking_lot::Mutex;
use tokio::net::{UnixListener, UnixStream};
use uuid::Uuid;

use crate::{
    journal::{Journal, Store},
    link::Link,
    tools::Servers,
    turn::Turn,
};

/// Fixed, so that an outside agent's own settings file can name it. Each sandbox has its own loopback.
const PROXY_PORT: u16 = 7480;

#[derive(Debug, Clone)]
pub struct Places {
    pub workspace: PathBuf,
    pub inbox: PathBuf,
    pub session: PathBuf,
    pub socket: PathBuf,
    pub proxy: SocketAddr,
}

impl Places {
    pub fn of_sandbox() -> Self {
        Self {
            workspace: link::WORKSPACE.into(),
            inbox: link::INBOX.into(),
            session: link::SESSION_DIR.into(),
            socket: link::SANDBOX_SOCKET.into(),
            proxy: (Ipv4Addr::LOCALHOST, PROXY_PORT).into(),
        }
    }

    /// Holds what the conversation refers to and is too large to go in it.
    pub fn kept(&self) -> PathBuf {
        self.session.join("kept")
    }

    pub fn keep(&self, extension: &str, bytes: &[u8]) -> io::Result<PathBuf> {
        let path = self.kept().join(random_id("file", 12)).with_extension(extension);
        fs::create_dir_all(self.kept())?;
        fs::write(&path, bytes).map(|()| path)
    }
}

pub struct Runner {
    /// Tells this process's marks from those of the runners before it.
    pub id: Uuid,
    pub places: Places,
    pub link: Link,
    pub journal: Journal,
    /// The running turn, or else the last one: a script that it left behind still speaks for it.
    pub latest_turn: Mutex<Option<Arc<Turn>>>,
    pub mcp: Servers,
    listening: Mutex<Vec<PathBuf>>,
}

impl Runner {
    pub fn new(places: Places, link: Link, journal: Journal) -> Arc<Self> {
        let (latest_turn, mcp, listening) = Default::default();
        Arc::new(Self { id: Uuid::new_v4(), places, link, journal, latest_turn, mcp, listening })
    }

    /// Serves each connection to a new Unix socket in a task of its own.
    pub fn listen<F>(self: &Arc<Self>, path: &Path, serve: fn(Arc<Self>, UnixStream) -> F) -> Result<()>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        if path.exists() {
            fs::remove_file(path)?;
        }
        let refusal =
            |error| Code::Unavailable.because(format!("cannot listen on {}: {error}", path.display()));
        let (listener, runner) = (UnixListener::bind(path).map_err(refusal)?, self.clone());
        tokio::spawn(async move {
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => drop(tokio::spawn(serve(runner.clone(), stream))),
                    Err(error) => pause_after(error).await,
                }
            }
        });
        Ok(())
    }

    /// For a socket that few agents need. It lies beside the one for `ncl`.
    pub fn listen_once<F>(
        self: &Arc<Self>,
        name: &str,
        serve: fn(Arc<Self>, UnixStream) -> F,
    ) -> Result<PathBuf>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let (path, mut listening) =
            (self.places.socket.with_extension(format!("{name}.sock")), self.listening.lock());
        if !listening.contains(&path) {
            self.listen(&path, serve)?;
            listening.push(path.clone());
        }
        Ok(path)
    }

    pub fn turn(&self) -> Result<Arc<Turn>> {
        let turn = self.latest_turn.lock().clone();
        turn.ok_or_else(|| Code::Unavailable.because("this sandbox has had no message yet: send it one"))
    }

    /// Syncs the commit in one transaction with whatever `also` writes, then hands it to the broker.
    pub fn commit(&self, commit: Commit, also: impl FnOnce(&Store<'_>) -> Result<()>) -> Result<()> {
        self.journal
            .write(Durability::PowerLoss, |store| store.add_commit(&commit).and_then(|()| also(store)))?;
        self.link.send(&FromRunner::Commit(commit));
        Ok(())
    }

    pub fn show(&self, activity: Activity) {
        self.link.send(&FromRunner::Activity(activity));
    }
}

/// Accepting fails when descriptors run out, which passes.
pub async fn pause_after(error: io::Error) {
    eprintln!("runner: cannot accept a connection: {error}");
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
}
