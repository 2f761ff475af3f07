//! No model: runs an admin's or a task's `!command`, and sends any other text back unchanged.

use std::time::Duration;

use async_trait::async_trait;
use nacelle_schema::{
    Result,
    db::Durability,
    link::{Commit, MAX_TEXT},
    message::{AdminCommand, Kind, RowKey},
};
use serde_json::Value;

use super::Provider;
use crate::{
    commands,
    journal::Step,
    shell::{self, Limits},
    tools,
    turn::{Ending, Turn},
};

const COMMAND_TIME: Duration = Duration::from_secs(600);
const COMMAND_OUTPUT: usize = 64 << 10;

pub struct Basic;

#[async_trait]
impl Provider for Basic {
    async fn answer(&mut self, turn: &Turn, data: Value) -> Result<()> {
        if let Kind::Command(command) = turn.kind {
            turn.take_waiting();
            let ending = match command {
                AdminCommand::Files => commands::files(&turn.runner.places.workspace),
                AdminCommand::Cost => commands::cost(turn).await?,
                _ => Ending::reply("This agent has no model, and so keeps no conversation."),
            };
            return turn.settle(ending, |_| Ok(()));
        }
        let mut echoes = Echoes::default();
        while let Some(row) = turn.take_next() {
            let text = row.message.text;
            match text.strip_prefix('!').filter(|_| row.message.sender.admin || turn.is_task()) {
                Some(command) => {
                    echoes.flush(turn)?;
                    turn.settle(run(turn, row.key, command, &data).await?, |_| Ok(()))?;
                }
                None => echoes.add(turn, text)?,
            }
        }
        echoes.flush(turn)
    }
}

/// Consecutive echoes share a commit, and so a sync on each side of the link.
#[derive(Default)]
struct Echoes {
    commit: Option<Commit>,
    bytes: usize,
}

impl Echoes {
    fn add(&mut self, turn: &Turn, text: String) -> Result<()> {
        // This much text fits a frame even if JSON escapes every byte.
        if self.bytes + text.len() > MAX_TEXT {
            self.flush(turn)?;
        }
        self.bytes += text.len();
        let next = turn.conclude(Ending::reply(text))?;
        match &mut self.commit {
            Some(commit) => {
                commit.outgoing.extend(next.outgoing);
                commit.acks.extend(next.acks);
            }
            None => self.commit = Some(next),
        }
        Ok(())
    }

    fn flush(&mut self, turn: &Turn) -> Result<()> {
        std::mem::take(self).commit.map_or(Ok(()), |commit| turn.runner.commit(commit, |_| Ok(())))
    }
}

async fn run(turn: &Turn, row: RowKey, text: &str, data: &Value) -> Result<Ending> {
    let runner = &turn.runner;
    if runner.journal.read(|store| store.marked::<()>(row, &Step::Command))?.is_some() {
        return Ok(Ending::failed(shell::OUTCOME_UNKNOWN));
    }
    runner.journal.write(Durability::PowerLoss, |store| store.mark(row, &Step::Command, &()))?;
    tools::announce(runner, "shell", text, COMMAND_TIME);
    let mut command = shell::script(turn, text);
    if !data.is_null() {
        command.env("NCL_TASK_DATA", data.to_string());
    }
    Ok(match shell::run(command, &Limits::lenient(COMMAND_TIME, COMMAND_OUTPUT)).await {
        Ok(run) if turn.is_task() && !run.end.is_success() => Ending::failed(run.report()),
        Ok(run) => Ending::reply(run.report()),
        Err(error) => Ending::failed(format!("The command could not start: {error}")),
    })
}
