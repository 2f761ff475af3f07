//! Sandboxes: one specification, and the runtimes that carry it out.
//!
//! In every runtime the first process is [`init`], which starts the runner and ends the sandbox
//! when the runner exits or the link closes.

#[cfg(target_os = "linux")]
mod builtin;
mod docker;
mod host;
#[cfg(target_os = "linux")]
mod init;
mod kit;
#[cfg(target_os = "linux")]
mod memory_watch;
mod ownership;
#[cfg(target_os = "linux")]
mod seccomp;
mod stderr;

use std::{path::Path, process::ExitCode, sync::Arc, time::Duration};

use async_trait::async_trait;
use nacelle_actors::{
    blocking,
    home::Home,
    runtime::{Mount, Runtime, Sandbox, SandboxSpec},
};
use nacelle_schema::{
    Result, SessionId,
    entities::Agent,
    link::{INBOX, SANDBOX_SOCKET, SANDBOX_SOCKET_ENV, SESSION_DIR, WORKSPACE},
    refuse,
};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio_util::sync::CancellationToken;

use self::{docker::Docker, kit::Kit};
use crate::{
    config::{RuntimeKind, RuntimeSettings},
    gateway::trust,
};

/// How long a new sandbox's runner may take to say its first word.
const START_TIMEOUT: Duration = Duration::from_secs(60);
const HOSTNAME: &str = "sandbox";

/// Does no work until a sandbox is started, beyond holding on to the file `ncl`.
pub fn open(settings: &RuntimeSettings, home: &Home, ncl: &Path) -> Arc<dyn Runtime> {
    Arc::new(Sandboxes::new(settings, Kit::new(home, ncl).replacing_older()))
}

/// The one place that says what a session's sandbox holds.
pub fn spec(settings: &RuntimeSettings, home: &Home, agent: &Agent, session: &SessionId) -> SandboxSpec {
    let folder = home.session(session);
    let mut spec =
        spec_with(settings, session, &home.workspace(&agent.folder), &folder.inbox(), &folder.runner());
    spec.mounts.push(trust::bundle_mount(home));
    spec.env.extend(trust::BUNDLE_VARIABLES.map(|name| (name.to_owned(), trust::BUNDLE.to_owned())));
    SandboxSpec { image: agent.config.image.clone(), ..spec }
}

fn spec_with(
    settings: &RuntimeSettings,
    session: &SessionId,
    workspace: &Path,
    inbox: &Path,
    journal: &Path,
) -> SandboxSpec {
    let mounts = [(workspace, WORKSPACE, true), (inbox, INBOX, false), (journal, SESSION_DIR, true)];
    let path = format!(
        "{}:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:{WORKSPACE}/.local/bin",
        kit::BIN
    );
    let env =
        [("HOME", WORKSPACE), ("PATH", &path), ("LANG", "C.UTF-8"), (SANDBOX_SOCKET_ENV, SANDBOX_SOCKET)];
    SandboxSpec {
        session: session.clone(),
        image: None,
        mounts: mounts
            .map(|(source, target, writable)| Mount {
                source: source.into(),
                target: target.into(),
                writable,
            })
            .into(),
        env: env.map(|(name, value)| (name.to_owned(), value.to_owned())).into(),
        memory_bytes: u64::from(settings.memory_mb.get()) << 20,
        max_processes: settings.max_processes.get().into(),
    }
}

/// Starts a runner in a sandbox and stops it again. A broker may be running on the same home.
pub async fn probe(settings: &RuntimeSettings, home: &Home, ncl: &Path) -> Result<()> {
    let session = SessionId::random();
    let scratch = home.runtime().join(format!("probe-{session}"));
    let [workspace, inbox, journal] = ["agent", "inbox", "runner"].map(|name| scratch.join(name));
    let spec = spec_with(settings, &session, &workspace, &inbox, &journal);
    let kill = CancellationToken::new();
    let outcome = match Sandboxes::new(settings, Kit::new(home, ncl)).start(spec, kill.clone()).await {
        Ok(sandbox) => {
            kill.cancel();
            sandbox.exit.await;
            Ok(())
        }
        Err(error) => Err(error),
    };
    let removed = tokio::fs::remove_dir_all(&scratch).await;
    outcome.and(removed.map_err(Into::into))
}

/// `ncl sandbox …`: the broker's own processes around a runner. It forks, so call it before any
/// thread is started. `args` are the words after `sandbox`.
pub fn launcher_main(args: &[String]) -> ExitCode {
    let outcome: anyhow::Result<u8> = match args {
        #[cfg(target_os = "linux")]
        [role, _session] if role == "launch" => builtin::launcher::run(),
        #[cfg(target_os = "linux")]
        [role, runner @ ..] if role == "init" => init::run(runner, None),
        _ => Err(anyhow::anyhow!("only the broker runs `ncl sandbox`; see `ncl --help`")),
    };
    exit_code(outcome).into()
}

fn exit_code(outcome: anyhow::Result<u8>) -> u8 {
    outcome.unwrap_or_else(|error| {
        eprintln!("{error:#}");
        125
    })
}

struct Sandboxes {
    engine: Engine,
    kit: Arc<Kit>,
}

enum Engine {
    Docker(Box<Docker>),
    Builtin,
}

impl Sandboxes {
    fn new(settings: &RuntimeSettings, kit: Kit) -> Self {
        let engine = match settings.kind {
            RuntimeKind::Docker => {
                Engine::Docker(Docker::new(settings.docker_host.clone(), kit.home()).into())
            }
            RuntimeKind::Builtin => Engine::Builtin,
        };
        Self { engine, kit: Arc::new(kit) }
    }

    async fn launch(&self, spec: SandboxSpec, kill: CancellationToken) -> Result<Sandbox> {
        if cfg!(not(target_os = "linux")) {
            refuse!(Invalid, "sandboxes need a Linux host: run Nacelle in a Linux virtual machine");
        }
        if let (Engine::Builtin, Some(image)) = (&self.engine, &spec.image) {
            refuse!(
                Invalid,
                "the builtin runtime cannot run the image {image}: set kind = \"docker\" under [runtime] in \
                 nacelle.toml, or unset the agent's image"
            );
        }
        let kit = self.kit.clone();
        let (spec, root) = blocking(move || {
            ownership::prepare(kit.home(), &spec.mounts)?;
            host::Root::assemble(&kit, &spec).map(|root| (spec, root))
        })
        .await?;
        match &self.engine {
            Engine::Docker(docker) => docker.start(&spec, &root, kill).await,
            #[cfg(target_os = "linux")]
            Engine::Builtin => builtin::start(&self.kit, spec, root, kill),
            #[cfg(not(target_os = "linux"))]
            Engine::Builtin => unreachable!("refused above"),
        }
    }
}

#[async_trait]
impl Runtime for Sandboxes {
    /// A sandbox has started once its runner has written to the link. Whatever goes wrong before
    /// that is the runtime's failure, and costs no message a try.
    async fn start(&self, spec: SandboxSpec, kill: CancellationToken) -> Result<Sandbox> {
        let kill = kill.child_token();
        let Sandbox { link, mut exit } = self.launch(spec, kill.clone()).await?;
        let mut link = BufReader::new(link);
        let spoke = async {
            if !link.fill_buf().await.is_ok_and(|bytes| !bytes.is_empty()) {
                // The exit says why the link closed.
                std::future::pending().await
            }
        };
        tokio::select! {
            () = spoke => Ok(Sandbox { link: Box::new(link), exit }),
            how = &mut exit => refuse!(Unavailable, "the sandbox did not start: {how}"),
            () = tokio::time::sleep(START_TIMEOUT) => {
                kill.cancel();
                refuse!(Unavailable, "the sandbox did not start within {START_TIMEOUT:?}: {}", exit.await)
            }
        }
    }
}

/// Files in `/tmp` are memory, and no process can be ended to free them.
fn tmp_bytes(memory_bytes: u64) -> u64 {
    memory_bytes / 2
}
