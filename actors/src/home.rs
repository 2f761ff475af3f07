//! Where things are in a Nacelle home.

use std::path::{Path, PathBuf};

use nacelle_schema::{Folder, SessionId};

/// The id of the broker's own session. Its cards quote strangers, so it is kept apart from agents' sessions.
pub const OUTBOX: &str = "outbox";

/// An absolute path.
#[derive(Debug, Clone)]
pub struct Home(PathBuf);

impl Home {
    pub fn at(path: &Path) -> std::io::Result<Self> {
        std::path::absolute(path).map(Self)
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    pub fn settings(&self) -> PathBuf {
        self.0.join("nacelle.toml")
    }

    pub fn secrets(&self) -> PathBuf {
        self.0.join(".env")
    }

    pub fn socket(&self) -> PathBuf {
        self.0.join("ncl.sock")
    }

    pub fn central(&self) -> PathBuf {
        self.0.join("central.db")
    }

    /// Adapters keep their own state here, under their instance's name.
    pub fn channels(&self) -> PathBuf {
        self.0.join("channels")
    }

    /// The gateway's secrets and its certificate authority. It is as private as `.env`.
    pub fn gateway(&self) -> PathBuf {
        self.0.join("gateway")
    }

    /// What the runtimes bring into sandboxes. It is made again when missing, so no backup needs it.
    pub fn runtime(&self) -> PathBuf {
        self.0.join("runtime")
    }

    /// Sandboxes write here, so the broker opens nothing inside it.
    pub fn workspace(&self, folder: &Folder) -> PathBuf {
        self.0.join("groups").join(folder.as_str())
    }

    pub fn session(&self, id: &SessionId) -> SessionDir {
        let parent = if id.as_str() == OUTBOX { self.0.clone() } else { self.0.join("sessions") };
        SessionDir(parent.join(id.as_str()))
    }
}

#[derive(Debug, Clone)]
pub struct SessionDir(PathBuf);

impl SessionDir {
    pub fn root(&self) -> &Path {
        &self.0
    }

    pub fn inbound(&self) -> PathBuf {
        self.0.join("inbound.db")
    }

    /// Attachments. The sandbox can read them but not write here.
    pub fn inbox(&self) -> PathBuf {
        self.0.join("inbox")
    }

    /// Files that the runner has uploaded for sending. The sandbox cannot see them.
    pub fn outbox(&self) -> PathBuf {
        self.0.join("outbox")
    }

    /// The runner's journal. The sandbox writes here, so the broker opens nothing inside it.
    pub fn runner(&self) -> PathBuf {
        self.0.join("runner")
    }
}
