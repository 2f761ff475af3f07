//! Tools that run a program.

use std::time::Duration;

use nacelle_schema::{Code, Result, entities::CliScope, link::Setup};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::process::Command;

use super::{
    MAX_OUTPUT, Output,
    definition::{Invocation, Tool},
};
use crate::{
    process,
    shell::{self, Limits},
};

const LONGEST: u64 = 6 * 60 * 60;

/// Run a bash command in the workspace. Long output loses its middle.
#[derive(Deserialize, JsonSchema)]
pub struct Shell {
    command: String,
    /// Default 120. Then it is ended, with all that it started.
    timeout_secs: Option<u64>,
}

impl Tool for Shell {
    const NAME: &'static str = "shell";

    fn summary(&self) -> String {
        self.command.clone()
    }

    fn time(&self) -> Duration {
        Duration::from_secs(self.timeout_secs.filter(|seconds| *seconds > 0).unwrap_or(120).min(LONGEST))
    }

    async fn run(self, call: &Invocation<'_>) -> Result<Output> {
        run(shell::script(call.turn, &self.command), self.time()).await
    }
}

/// Run the broker's command line. ["--help"] lists what it can do.
#[derive(Deserialize, JsonSchema)]
pub struct Ncl {
    /// Such as ["destinations", "list"]
    args: Vec<String>,
}

impl Tool for Ncl {
    const NAME: &'static str = "ncl";

    fn offered(setup: &Setup) -> bool {
        setup.cli_scope != CliScope::Disabled
    }

    fn summary(&self) -> String {
        self.args
            .iter()
            .map(String::as_str)
            .take_while(|word| !word.starts_with('-'))
            .collect::<Vec<_>>()
            .join(" ")
    }

    async fn run(self, call: &Invocation<'_>) -> Result<Output> {
        let mut command = process::command(call.turn, "ncl");
        command.args(&self.args);
        run(command, self.time()).await
    }
}

async fn run(command: Command, time: Duration) -> Result<Output> {
    // Leaves room for the line that says how it ended.
    let run = shell::run(command, &Limits::lenient(time, MAX_OUTPUT - 100)).await;
    let run = run.map_err(|error| Code::Unavailable.because(format!("it could not start: {error}")))?;
    Ok(Output { is_error: !run.end.is_success(), ..Output::text(run.report()) })
}
