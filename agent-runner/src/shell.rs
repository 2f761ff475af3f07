//! Running a shell command with bounds on its time and its output.

use std::{
    fmt, io,
    os::unix::process::ExitStatusExt,
    path::Path,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use tokio::{io::AsyncReadExt, net::unix::pipe, process::Command};

use crate::{
    clip::Ends,
    process::{self, Tree},
    turn::Turn,
};

pub const OUTCOME_UNKNOWN: &str = "Outcome unknown: the sandbox stopped while this was running. It was not \
                                   run again, so check what it did before repeating it.";

pub struct Limits {
    pub time: Duration,
    /// This much of the output is kept.
    pub kept: usize,
    /// The command is ended once it has printed more than this.
    pub printed: usize,
}

impl Limits {
    /// Output is clipped, and ends the command only when it looks endless.
    pub fn lenient(time: Duration, kept: usize) -> Self {
        Self { time, kept, printed: 256 << 20 }
    }
}

pub struct Run {
    pub output: String,
    pub end: End,
}

#[derive(Debug, PartialEq)]
pub enum End {
    Exited(ExitStatus),
    TimedOut(Duration),
    PrintedOver(usize),
}

impl End {
    pub fn is_success(&self) -> bool {
        matches!(self, Self::Exited(status) if status.success())
    }
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited(status) => match status.code() {
                Some(code) => write!(f, "exit status {code}"),
                None => write!(f, "killed by signal {}", status.signal().unwrap_or_default()),
            },
            Self::TimedOut(limit) => write!(f, "ended after its limit of {} s", limit.as_secs()),
            Self::PrintedOver(limit) => write!(f, "ended after printing more than {limit} bytes"),
        }
    }
}

impl Run {
    /// The output, and how the command ended unless it succeeded.
    pub fn report(&self) -> String {
        match self.output.trim_end() {
            output if self.end.is_success() => output.to_owned(),
            "" => format!("[{}]", self.end),
            output => format!("{output}\n[{}]", self.end),
        }
    }
}

pub fn script(turn: &Turn, text: &str) -> Command {
    let mut command =
        process::command(turn, if Path::new("/bin/bash").exists() { "/bin/bash" } else { "sh" });
    command.args(["-c", "--", text]);
    command
}

/// Standard error is mixed into the output.
pub async fn run(command: Command, limits: &Limits) -> io::Result<Run> {
    run_with_errors_to(command, None, limits).await
}

/// Dropping the future ends the command and all that it started.
pub async fn run_with_errors_to(
    mut command: Command,
    errors: Option<Stdio>,
    limits: &Limits,
) -> io::Result<Run> {
    let (reader, writer) = io::pipe()?;
    let errors = errors.map_or_else(|| writer.try_clone().map(Stdio::from), Ok)?;
    let mut tree = Tree(command.stdin(Stdio::null()).stdout(writer).stderr(errors).spawn()?);
    drop(command);
    let mut reader = pipe::Receiver::from_owned_fd(reader.into())?;
    let (mut output, mut chunk, mut open) = (Ends::up_to(limits.kept), vec![0; 64 << 10], true);
    let mut deadline = std::pin::pin!(tokio::time::sleep(limits.time));
    let mut end = loop {
        tokio::select! {
            status = tree.wait() => break End::Exited(status?),
            () = &mut deadline => break End::TimedOut(limits.time),
            read = reader.read(&mut chunk), if open => match read? {
                0 => open = false,
                length => output.push(&chunk[..length]),
            },
        }
        if output.total() > limits.printed {
            break End::PrintedOver(limits.printed);
        }
    };
    drop(tree);
    // Only what is in the pipe now: a process left in the background may hold it open for ever.
    let mut rest = vec![0; usize::try_from(rustix::io::ioctl_fionread(&reader)?).unwrap_or_default()];
    reader.read_exact(&mut rest).await?;
    output.push(&rest);
    if output.total() > limits.printed {
        end = End::PrintedOver(limits.printed);
    }
    // With no reader, such a process would die of its next write.
    tokio::spawn(async move { tokio::io::copy(&mut reader, &mut tokio::io::sink()).await });
    Ok(Run { output: output.text(), end })
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn check(text: &str, limits: Limits) -> Run {
        let mut command = process::leader("sh");
        command.args(["-c", text]);
        run(command, &limits).await.unwrap()
    }

    fn patient() -> Limits {
        Limits::lenient(Duration::from_secs(60), 1000)
    }

    #[tokio::test]
    async fn both_streams_and_a_failure_are_reported() {
        assert_eq!(check("echo a; echo b >&2; exit 3", patient()).await.report(), "a\nb\n[exit status 3]");
    }

    #[tokio::test]
    async fn a_background_process_does_not_hold_up_the_result() {
        let run = check("sleep 100 & echo $!", patient()).await;
        let pid = rustix::process::Pid::from_raw(run.report().parse().unwrap()).unwrap();
        rustix::process::kill_process(pid, rustix::process::Signal::KILL).expect("it is still running");
    }

    #[tokio::test]
    async fn endless_output_ends_the_command() {
        let run = check("yes", Limits { printed: 1 << 20, ..patient() }).await;
        assert_eq!(run.end, End::PrintedOver(1 << 20));
        assert!(run.output.len() <= 1000);
    }

    #[cfg(target_os = "linux")]
    #[tokio::test]
    async fn a_timeout_ends_even_a_process_that_left_its_group_and_parent() {
        let time = Duration::from_secs(2);
        let run =
            check("(setsid sh -c 'echo $$; exec sleep 100' &); sleep 100", Limits { time, ..patient() })
                .await;
        assert_eq!(run.end, End::TimedOut(time));
        let stat = format!("/proc/{}/stat", run.output.trim().parse::<u32>().unwrap());
        let gone = async {
            while std::fs::read_to_string(&stat).is_ok_and(|stat| !stat.contains(") Z ")) {
                tokio::task::yield_now().await;
            }
        };
        tokio::time::timeout(Duration::from_secs(20), gone).await.expect("the escaped process lives on");
    }
}
