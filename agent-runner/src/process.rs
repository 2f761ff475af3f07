//! Starting a program for the agent, and ending it with all that it started.

use std::{
    collections::HashMap,
    ffi::OsStr,
    fs, io,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use nacelle_schema::link::SANDBOX_SOCKET_ENV;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tokio::{
    io::AsyncReadExt,
    net::unix::pipe,
    process::{Child, ChildStdin, ChildStdout, Command},
    sync::watch,
    time::timeout,
};

use crate::{clip::Ends, turn::Turn};

/// Runs in the workspace and the agent's time zone, with the proxy and the `ncl` socket in its environment.
pub fn command(turn: &Turn, program: impl AsRef<OsStr>) -> Command {
    let places = &turn.runner.places;
    let mut command = leader(program);
    let proxy = format!("http://{}", places.proxy);
    command
        .current_dir(&places.workspace)
        .env("TZ", turn.setup.timezone.name())
        .env(SANDBOX_SOCKET_ENV, &places.socket)
        .envs(["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"].map(|name| (name, &proxy)));
    command
}

/// A program that [`Tree`] can end with all its descendants.
pub fn leader(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.process_group(0);
    #[cfg(target_os = "linux")]
    #[expect(unsafe_code, reason = "the child itself must ask for its orphans")]
    // SAFETY: two system calls, with no allocation or lock.
    unsafe {
        // A descendant that leaves the group and loses its parent stays findable under the child.
        command.pre_exec(|| Ok(rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?));
    }
    command
}

/// A program that is spoken to on its standard input and output.
pub struct Piped {
    pub tree: Tree,
    pub input: ChildStdin,
    pub output: ChildStdout,
    pub errors: ErrorTail,
}

impl Piped {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        let (errors, sink) = ErrorTail::capture()?;
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(sink).spawn();
        // The command would otherwise keep the pipe open after the program has ended.
        command.stderr(Stdio::null());
        let name = command.as_std().get_program().display();
        let mut child = spawned.map_err(|error| io::Error::other(format!("cannot start {name}: {error}")))?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        Ok(Self { tree: Tree(child), input, output, errors })
    }
}

/// The ends of what a program writes to standard error, to explain its failure.
pub struct ErrorTail(watch::Receiver<Ends>);

impl ErrorTail {
    pub fn capture() -> io::Result<(Self, Stdio)> {
        let (reader, writer) = io::pipe()?;
        let mut reader = pipe::Receiver::from_owned_fd(reader.into())?;
        let (ends, tail) = watch::channel(Ends::up_to(600));
        tokio::spawn(async move {
            let mut chunk = vec![0; 4096];
            while let Ok(length @ 1..) = reader.read(&mut chunk).await {
                ends.send_modify(|ends| ends.push(&chunk[..length]));
            }
        });
        Ok((Self(tail), writer.into()))
    }

    pub async fn text(&self) -> String {
        let mut tail = self.0.clone();
        // A process left in the background may never close the pipe, and then this is what there is.
        let _ = timeout(Duration::from_millis(200), tail.wait_for(|_| false)).await;
        tail.borrow().text().trim().to_owned()
    }
}

/// A child whose descendants are killed with it if this is dropped while it runs.
pub struct Tree(pub Child);

impl Tree {
    /// What it left running in the background lives on.
    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        self.0.wait().await
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        let Some(root) = self.0.id().and_then(|id| Pid::from_raw(id.cast_signed())) else { return };
        // A signal fails only when its target has already gone.
        let _ = kill_process_group(root, Signal::STOP);
        let mut killed = Vec::new();
        loop {
            // One may fork between the listing and its signal, so list until nothing is new.
            let found: Vec<_> = descendants(root).into_iter().filter(|pid| !killed.contains(pid)).collect();
            if found.is_empty() {
                break;
            }
            for pid in found {
                let _ = kill_process(pid, Signal::KILL);
                killed.push(pid);
            }
        }
        let _ = kill_process_group(root, Signal::KILL);
    }
}

/// A process that exits during the walk is skipped.
fn descendants(root: Pid) -> Vec<Pid> {
    let mut children = HashMap::<Pid, Vec<Pid>>::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let pid = entry.file_name().to_str().and_then(parse_pid);
        if let Some((pid, parent)) = pid.and_then(|pid| Some((pid, parent_of(pid)?))) {
            children.entry(parent).or_default().push(pid);
        }
    }
    let (mut found, mut parents) = (Vec::new(), vec![root]);
    while let Some(parent) = parents.pop() {
        let direct = children.remove(&parent).unwrap_or_default();
        found.extend(&direct);
        parents.extend(direct);
    }
    found
}

fn parent_of(pid: Pid) -> Option<Pid> {
    let stat = fs::read(format!("/proc/{}/stat", pid.as_raw_nonzero())).ok()?;
    // The name, in parentheses, may hold anything. The state and the parent follow it.
    parse_pid(String::from_utf8_lossy(&stat).rsplit_once(')')?.1.split_whitespace().nth(1)?)
}

fn parse_pid(digits: &str) -> Option<Pid> {
    Pid::from_raw(digits.parse().ok()?)
}
