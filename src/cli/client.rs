//! Reaching a broker: the one that runs, or one started for this command's duration.

use std::{os::unix::net::UnixStream, path::PathBuf, time::Duration};

use futures_util::StreamExt;
use nacelle_actors::home::Home;
use nacelle_schema::{
    Code, Result,
    link::{Frames, MAX_FRAME, encode},
    refuse,
    socket::{Line, Request},
};
use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio_util::codec::FramedRead;

use crate::{
    broker::{Broker, Lock, Mode, Options},
    command::{self, Caller},
    socket::with_short_path,
};

pub struct Client {
    socket: PathBuf,
    own: Option<(Mode, Broker)>,
}

pub fn is_served(home: &Home) -> bool {
    with_short_path(&home.socket(), |path| UnixStream::connect(path)).is_ok()
}

/// The home's lock, or `None` once another broker serves it. A holder that does not listen is
/// starting, stopping or running one command, and is waited for.
pub async fn lock_unless_served(home: &Home) -> Result<Option<Lock>> {
    let deadline = tokio::time::Instant::now() + Duration::from_secs(15);
    while !is_served(home) {
        match Lock::take(home) {
            Err(error) if error.code == Code::Conflict && tokio::time::Instant::now() < deadline => {}
            taken => return taken.map(Some),
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(None)
}

impl Client {
    pub fn at(socket: PathBuf) -> Self {
        Self { socket, own: None }
    }

    pub fn of_running(home: &Home) -> Result<Self> {
        if !is_served(home) {
            refuse!(
                Unavailable,
                "no broker is running on {}: start one with `ncl serve`",
                home.root().display()
            );
        }
        Ok(Self::at(home.socket()))
    }

    /// Starts a broker in this mode if none runs.
    pub async fn open(home: &Home, mode: Mode) -> Result<Self> {
        let own = match lock_unless_served(home).await? {
            Some(lock) => Some((mode, Broker::start(Options::new(home.clone(), mode)?, lock)?)),
            None => None,
        };
        Ok(Self { socket: home.socket(), own })
    }

    pub fn runs_its_own(&self) -> bool {
        self.own.is_some()
    }

    pub async fn close(self) {
        if let Some((_, broker)) = self.own {
            broker.stop().await;
        }
    }

    pub async fn call(&self, command: &str, args: Value) -> Result<Value> {
        self.stream(command, args, |_| Ok(())).await
    }

    pub async fn stream(
        &self,
        command: &str,
        args: Value,
        mut on_event: impl FnMut(Value) -> Result<()>,
    ) -> Result<Value> {
        let request = Request { id: 1.into(), command: command.to_owned(), args, answers: None };
        if let Some((Mode::OneCommand, broker)) = &self.own {
            return command::run(&broker.app, Caller::Operator, request, None).await;
        }
        let line = encode(&request);
        if line.len() > MAX_FRAME {
            refuse!(Invalid, "a command can be {} MiB at most", MAX_FRAME >> 20);
        }
        let stream = with_short_path(&self.socket, |path| UnixStream::connect(path)).map_err(|error| {
            Code::Unavailable
                .because(format!("cannot reach the broker at {}: {error}", self.socket.display()))
        })?;
        stream.set_nonblocking(true)?;
        let mut stream = tokio::net::UnixStream::from_std(stream)?;
        stream.write_all(&line).await?;
        let mut lines = FramedRead::new(stream, Frames::<Line>::up_to(usize::MAX));
        while let Some(line) = lines.next().await.transpose()? {
            match line {
                Line::Event { event, .. } => on_event(event)?,
                Line::Response(response) => return response.into_result(),
            }
        }
        refuse!(
            Unavailable,
            "the broker stopped before it answered: what it had accepted resumes when it is back"
        )
    }
}
