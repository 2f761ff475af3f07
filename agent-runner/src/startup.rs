//! What the process does before it has a runtime: hide the link from its own children.

use std::{fs::File, io, os::fd::OwnedFd};

use rustix::{
    io::{fcntl_dupfd_cloexec, ioctl_fionbio},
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
    Ok(link)
}
