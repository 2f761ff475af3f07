//! What every sandbox runtime does: given a specification, return a link and an exit.

use std::path::PathBuf;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use nacelle_schema::{Result, SessionId};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::sync::CancellationToken;

#[async_trait]
pub trait Runtime: Send + Sync {
    /// Starts the runner in a new sandbox, which cancelling `kill` ends at once. An error names
    /// the cause and the remedy, and leaves nothing running.
    async fn start(&self, spec: SandboxSpec, kill: CancellationToken) -> Result<Sandbox>;
}

/// All that differs between sandboxes. Every one has no network but loopback, no capability and a
/// read-only root, and is never real root.
#[derive(Debug, Clone)]
pub struct SandboxSpec {
    pub session: SessionId,
    /// Unset: the host's tools, read-only.
    pub image: Option<String>,
    pub mounts: Vec<Mount>,
    pub env: Vec<(String, String)>,
    pub memory_bytes: u64,
    pub max_processes: u64,
}

#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct Mount {
    pub source: PathBuf,
    pub target: PathBuf,
    pub writable: bool,
}

pub struct Sandbox {
    /// The runner's standard input and output. The runner exits when this is dropped.
    pub link: Box<dyn Link>,
    /// Resolves once no process of the sandbox is left, with how it ended: the exit status and the
    /// end of its standard error. The caller polls it from the start and to the end.
    pub exit: BoxFuture<'static, String>,
}

pub trait Link: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Link for T {}
