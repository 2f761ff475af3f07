//! What the mailbox, the running turn, the socket and the proxy share.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    sync::Arc,
};

use nacelle_schema::{
    Code, Result,
    db::Durability,
    link::{self, Activity, Commit, FromRunner},
};
use parking_lot::Mutex;
use uuid::Uuid;

use crate::{
    journal::{Journal, Store},
    link::Link,
    turn::Turn,
};

/// Fixed, so that an outside agent's own settings file can name it. Each sandbox has its own loopback.
const PROXY_PORT: u16 = 7480;

#[derive(Debug, Clone)]
pub struct Places {
    pub workspace: PathBuf,
    pub session: PathBuf,
    pub socket: PathBuf,
    pub proxy: SocketAddr,
}

impl Places {
    pub fn of_sandbox() -> Self {
        Self {
            workspace: link::WORKSPACE.into(),
            session: link::SESSION_DIR.into(),
            socket: link::SANDBOX_SOCKET.into(),
            proxy: (Ipv4Addr::LOCALHOST, PROXY_PORT).into(),
        }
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
}

impl Runner {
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
