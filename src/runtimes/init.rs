//! The first process of every sandbox. When it exits the kernel ends all the others, and nothing
//! inside can stop or trace it. So a sandbox never outlives its runner or its link.

use std::{
    io::{self, stdin},
    os::unix::process::CommandExt,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use nix::sys::{
    signal::{SigSet, Signal},
    signalfd::{SfdFlags, SignalFd},
};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{self, DumpableBehavior, Pid, Resource, Rlimit, WaitOptions},
};

use super::{memory_watch, seccomp};

/// How long the runner has to close its journal once the link is gone.
const GRACE: Duration = Duration::from_secs(1);
const KILLED: u8 = 128 + Signal::SIGKILL as u8;

/// Runs `<ncl> runner`, and returns its exit status as a shell would. `watched_memory` is the limit
/// to keep where the kernel keeps none.
pub fn run(ncl: &[String], watched_memory: Option<u64>) -> Result<u8> {
    ensure!(process::getpid().is_init(), "`ncl sandbox init` runs only as the first process of a sandbox");
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    seccomp::apply().context("cannot filter system calls: the kernel needs seccomp")?;
    let watched = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM]);
    watched.thread_block()?;
    let signals = SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC)?;
    let runner = spawn_runner(ncl)?;

    let link = stdin();
    let mut deadline: Option<Instant> = None;
    loop {
        let timeout = match deadline {
            Some(deadline) => Some(deadline.saturating_duration_since(Instant::now())),
            None => watched_memory.map(memory_watch::enforce).transpose()?,
        };
        // Only a hang-up of the link wakes this process. Its bytes are left to the runner.
        let mut events = [PollFd::new(&signals, PollFlags::IN), PollFd::new(&link, PollFlags::RDHUP)];
        let polled = if deadline.is_some() { &mut events[..1] } else { &mut events };
        let timeout = timeout.map(Timespec::try_from).transpose()?;
        rustix::io::retry_on_intr(|| poll(polled, timeout.as_ref()))?;
        let [signalled, hung_up] = events.map(|event| !event.revents().is_empty());

        if signalled && signals.read_signal()?.is_some_and(|info| info.ssi_signo == Signal::SIGTERM as u32) {
            return Ok(KILLED);
        }
        while let Some((child, status)) = process::wait(WaitOptions::NOHANG)? {
            if child == runner {
                let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
                return Ok(code.map_or(KILLED, |code| code as u8));
            }
        }
        if hung_up {
            deadline = Some(Instant::now() + GRACE);
        }
        if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            return Ok(KILLED);
        }
    }
}

#[expect(unsafe_code, reason = "`pre_exec`")]
fn spawn_runner(ncl: &[String]) -> Result<Pid> {
    let (program, arguments) = ncl.split_first().context("no runner was named")?;
    let mut command = Command::new(program);
    command.args(arguments).arg("runner").env_remove("HOSTNAME");
    let detach = || -> io::Result<()> {
        // Its own session has no terminal, and no process group in common with the launcher.
        process::setsid()?;
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: this process has one thread, and the closure makes two system calls.
    let runner =
        unsafe { command.pre_exec(detach) }.spawn().with_context(|| format!("cannot run {program}"))?;
    Ok(Pid::from_child(&runner))
}
