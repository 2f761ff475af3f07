//! The `builtin` runtime: Linux namespaces, with nothing to install.
//!
//! The broker has threads and must not fork, so it starts `ncl sandbox launch` ([`launcher`]),
//! which builds the sandbox, waits for it and clears up, whether or not the broker is still there.

mod cgroup;
pub mod launcher;
mod privileges;

use std::{
    path::PathBuf,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use futures_util::StreamExt;
use nacelle_actors::runtime::{Sandbox, SandboxSpec};
use nacelle_schema::{Code, Result, ids::random_id};
use rustix::process::{Pid, Signal, kill_process_group};
use serde::{Deserialize, Serialize};
use tokio::process::{Child, ChildStderr, Command};
use tokio_util::{io::ReaderStream, sync::CancellationToken};

use super::{host::Root, kit::Kit, stderr::Tail};

/// The launcher's only variable. An argument would show in every process list.
const PLAN_ENV: &str = "NCL_SANDBOX_PLAN";

#[derive(Serialize, Deserialize)]
struct Plan {
    root: Root,
    /// An empty folder, over which each launcher privately builds its sandbox's root.
    scaffold: PathBuf,
    cgroup: String,
    env: Vec<(String, String)>,
    memory_bytes: u64,
    max_processes: u64,
}

pub fn start(kit: &Kit, spec: SandboxSpec, root: Root, kill: CancellationToken) -> Result<Sandbox> {
    let SandboxSpec { session, env, memory_bytes, max_processes, .. } = spec;
    let (scaffold, cgroup) = (kit.home().runtime().join("root"), random_id("nacelle", 12));
    let plan = Plan { root, scaffold, cgroup, env, memory_bytes, max_processes };
    let mut launcher = Command::new(&plan.root.binary)
        .args(["sandbox", "launch", session.as_str()])
        .env_clear()
        .env(PLAN_ENV, serde_json::to_string(&plan)?)
        // Ctrl-C in the broker's terminal is for the broker alone.
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .map_err(|error| {
            let remedy = match error.kind() {
                std::io::ErrorKind::PermissionDenied => "; move the Nacelle home off a noexec file system",
                _ => "",
            };
            Code::Unavailable.because(format!("cannot run {}: {error}{remedy}", plan.root.binary.display()))
        })?;
    let (Some(input), Some(output), Some(stderr)) =
        (launcher.stdin.take(), launcher.stdout.take(), launcher.stderr.take())
    else {
        unreachable!("all three are piped")
    };
    let cgroup = plan.cgroup;
    let exit = async move {
        let (status, tail) = tokio::join!(wait(&mut launcher, kill), read_to_end(stderr));
        match status {
            Ok(status) => match status.code() {
                Some(code) => tail.after(format_args!("exit status {code}")),
                None => {
                    cgroup::remove_abandoned(&cgroup).await;
                    tail.after(status)
                }
            },
            Err(error) => tail.after(error),
        }
    };
    Ok(Sandbox { link: Box::new(tokio::io::join(output, input)), exit: Box::pin(exit) })
}

async fn wait(launcher: &mut Child, kill: CancellationToken) -> std::io::Result<ExitStatus> {
    if let Some(status) = kill.run_until_cancelled(launcher.wait()).await {
        return status;
    }
    // Of the launcher's group only the sandbox's first process heeds this signal, so the launcher
    // outlasts the sandbox. The signal is repeated because that process may not exist yet.
    loop {
        if let Some(group) = launcher.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            // It fails only if the group is gone, which the wait reports.
            let _ = kill_process_group(group, Signal::TERM);
        }
        if let Ok(status) = tokio::time::timeout(Duration::from_millis(20), launcher.wait()).await {
            return status;
        }
    }
}

async fn read_to_end(stderr: ChildStderr) -> Tail {
    let (mut chunks, mut tail) = (ReaderStream::new(stderr), Tail::default());
    while let Some(Ok(chunk)) = chunks.next().await {
        tail.push(&chunk);
    }
    tail
}
