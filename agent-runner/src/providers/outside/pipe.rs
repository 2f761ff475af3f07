//! A program that speaks one JSON value a line on its standard input and output.

use std::time::Duration;

use futures_util::StreamExt;
use nacelle_schema::{Code, Error, Result, link::encode, refuse};
use serde_json::Value;
use tokio::{
    io::AsyncWriteExt,
    process::{ChildStdin, ChildStdout, Command},
    time::timeout,
};
use tokio_util::codec::{FramedRead, LinesCodec};

use crate::process::{ErrorTail, Piped, Tree};

const MAX_LINE: usize = 64 << 20;
const START_TIME: Duration = Duration::from_secs(120);

pub struct Pipe {
    name: String,
    tree: Tree,
    input: ChildStdin,
    lines: FramedRead<ChildStdout, LinesCodec>,
    errors: ErrorTail,
}

impl Pipe {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let name = command.as_std().get_program().to_string_lossy().into_owned();
        let Piped { tree, input, output, errors } = Piped::spawn(command).map_err(|error| {
            Code::Unavailable.because(format!(
                "{error}. Install it under /usr or in the agent's image, or name it with \
                 `ncl groups config update --command`."
            ))
        })?;
        let lines = FramedRead::new(output, LinesCodec::new_with_max_length(MAX_LINE));
        Ok(Self { name, tree, input, lines, errors })
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.tree.0.try_wait(), Ok(None))
    }

    pub async fn send(&mut self, message: &Value) -> Result<()> {
        match self.input.write_all(&encode(message)).await {
            Ok(()) => Ok(()),
            Err(_closed) => Err(self.gone().await),
        }
    }

    /// Skips lines that are not JSON, such as a launcher's banner.
    pub async fn receive(&mut self) -> Result<Value> {
        loop {
            match self.lines.next().await {
                Some(Ok(line)) => {
                    if let Ok(message) = serde_json::from_str(&line) {
                        return Ok(message);
                    }
                }
                Some(Err(error)) => refuse!(Invalid, "{} wrote something unreadable: {error}", self.name),
                None => return Err(self.gone().await),
            }
        }
    }

    async fn gone(&mut self) -> Error {
        let status = timeout(Duration::from_secs(1), self.tree.wait()).await.ok().and_then(Result::ok);
        let how = status.map_or("closed its output".into(), |status| format!("ended ({status})"));
        Code::Internal.because(format!("{} {how}. {}", self.name, self.errors.text().await).trim())
    }
}

/// Bounds a program's opening exchange.
pub async fn greeting<T>(exchange: impl Future<Output = Result<T>>) -> Result<T> {
    match timeout(START_TIME, exchange).await {
        Ok(result) => result,
        Err(_) => {
            refuse!(Unavailable, "the agent's program did not start within {} s.", START_TIME.as_secs())
        }
    }
}
