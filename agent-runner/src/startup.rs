//! What the process does before it has a runtime: hide the link, and reap orphans if nobody else will.

use std::{fs::File, io, os::fd::OwnedFd};

use rustix::{
    io::{Errno, fcntl_dupfd_cloexec, ioctl_fionbio},
    process::{WaitOptions, getpid, wait},
    stdio,
};
use tokio::{
    io::Join,
    net::unix::pipe::{Receiver, Sender},
};

/// What standard input and output were.
pub struct Stdio {
    input: OwnedFd,
    output: OwnedFd,
}

impl Stdio {
    /// Unchecked, because a runtime may hand over sockets instead of pipes.
    pub fn into_stream(self) -> io::Result<Join<Receiver, Sender>> {
        ioctl_fionbio(&self.input, true)?;
        ioctl_fionbio(&self.output, true)?;
        let input = Receiver::from_owned_fd_unchecked(self.input)?;
        Ok(tokio::io::join(input, Sender::from_owned_fd_unchecked(self.output)?))
    }
}

/// Moves the link to descriptors that a tool process can neither inherit nor open through `/proc`.
pub fn take_stdio() -> io::Result<Stdio> {
    #[cfg(target_os = "linux")]
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
    let link = Stdio {
        input: fcntl_dupfd_cloexec(stdio::stdin(), 3)?,
        output: fcntl_dupfd_cloexec(stdio::stdout(), 3)?,
    };
    let null = File::options().read(true).write(true).open("/dev/null")?;
    stdio::dup2_stdin(&null)?;
    stdio::dup2_stdout(&null)?;
    if getpid().is_init()
        && let Some(runner) = fork()?
    {
        drop(link);
        std::process::exit(reap_until(runner)?);
    }
    Ok(link)
}

/// The child's id in the parent. Waiting for any child in the runner itself would take the exit
/// statuses that its own commands wait for.
#[expect(unsafe_code, reason = "a second exec would cost the start-up time and memory of a process")]
fn fork() -> io::Result<Option<i32>> {
    // SAFETY: the process has one thread, so the child inherits no lock that another holds.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        0 => Ok(None),
        child => Ok(Some(child)),
    }
}

/// The runner's exit status, as a shell would report it.
fn reap_until(runner: i32) -> io::Result<i32> {
    loop {
        match wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid.as_raw_nonzero().get() == runner => {
                return Ok(status.exit_status().unwrap_or(128 + status.terminating_signal().unwrap_or(0)));
            }
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}
