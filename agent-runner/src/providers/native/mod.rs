//! The runner's own loop: ask the model, run the tools it calls, and ask again.

mod asking;
mod compaction;

use async_trait::async_trait;
use nacelle_schema::{Result, db::Durability, link::Model};
use serde_json::Value;

use self::{
    asking::{Asking, Trouble},
    compaction::Ceiling,
};
use super::{Converser, failure};
use crate::{
    clip::clip,
    commands,
    conversation::{Conversation, Item},
    model::{Cause, Reply, Stop},
    tools::{self, Output},
    turn::{Ending, Turn},
};

const NO_MODEL: &str = "this agent has no model. Add a [models.default] table to nacelle.toml, or name another \
                        with `ncl groups config update --model`.";

pub struct Native {
    conversation: Conversation,
    ceiling: Ceiling,
}

impl Native {
    pub fn new(conversation: Conversation) -> Self {
        Self { conversation, ceiling: Ceiling::default() }
    }

    async fn asking<'a>(&'a mut self, turn: &'a Turn, model: &'a Model) -> Asking<'a> {
        Asking::new(turn, model, &mut self.conversation, &mut self.ceiling).await
    }
}

#[async_trait]
impl Converser for Native {
    fn conversation(&mut self) -> &mut Conversation {
        &mut self.conversation
    }

    async fn converse(&mut self, turn: &Turn, data: Value) -> Result<()> {
        let Some(model) = &turn.setup.model else {
            turn.take_waiting();
            return turn.settle(failure(NO_MODEL).1, |_| Ok(()));
        };
        let mut asking = self.asking(turn, model).await;
        let limit = asking.piece_limit();
        asking.conversation.begin(turn, &data, limit).await?;
        let (last, ending) = run_steps(&mut asking).await?;
        asking.conversation.finish(turn, last, ending, |store| commands::count(store, asking.spent))
    }

    async fn compact(&mut self, turn: &Turn) -> Result<Ending> {
        let Some(model) = &turn.setup.model else { return Ok(failure(NO_MODEL).1) };
        let before = self.conversation.tokens();
        let mut asking = self.asking(turn, model).await;
        let everything = asking.conversation.entries().len();
        let compacted = asking.summarise(everything).await;
        turn.runner.journal.write(Durability::Crash, |store| commands::count(store, asking.spent))?;
        match compacted {
            Ok(()) => {
                let after = self.conversation.tokens();
                Ok(Ending::reply(format!("Compacted from about {before} tokens to about {after}.")))
            }
            Err(Trouble::Model(why)) => Ok(Ending::failed(format!("Nothing was compacted: {}", why.message))),
            Err(Trouble::Journal(error)) => Err(error),
        }
    }

    async fn size(&mut self, turn: &Turn) -> String {
        let Some(model) = &turn.setup.model else { return failure(NO_MODEL).1.text };
        let asking = self.asking(turn, model).await;
        format!(
            "The conversation is about {} tokens, and is compacted at {}. Instructions and tools add about {}. \
             The window of {} is {}.",
            asking.conversation.tokens(),
            asking.room(),
            asking.prefix_tokens(),
            model.model,
            model.context_window
        )
    }
}

/// The conversation's last item, and how the turn ends.
async fn run_steps(asking: &mut Asking<'_>) -> Result<(Item, Ending)> {
    let (turn, max_steps) = (asking.turn, asking.turn.setup.max_steps);
    for _ in 0..max_steps {
        let Reply { step, stop, .. } = match asking.ask().await {
            Ok(reply) => reply,
            Err(Trouble::Journal(error)) => return Err(error),
            Err(Trouble::Model(why)) => {
                if matches!(why.cause, Cause::Rejected | Cause::Overflow) {
                    withdraw(asking)?;
                }
                let remedy = match why.cause {
                    Cause::Overflow => "\nSet its `context_window` to the real size.",
                    Cause::Rejected => "\nIf every message fails so, an admin can send /clear.",
                    Cause::Transient(_) | Cause::Denied => "",
                };
                return Ok(failure(&format!(
                    "the model {} failed: {}{remedy}",
                    asking.model.model, why.message
                )));
            }
        };
        let text = step.text();
        match stop {
            Stop::Refused => {
                withdraw(asking)?;
                return Ok(failure("the model declined this request."));
            }
            _ if step.calls().next().is_some() => asking.conversation.add_step(turn, step)?,
            Stop::Done => return Ok((step, Ending::reply(text))),
            Stop::Length if text.trim().is_empty() => {
                return Ok(failure(
                    "the model reached its length limit before it wrote anything. Raise `max_tokens`.",
                ));
            }
            Stop::Length => return Ok((step, Ending::reply(text + "\n\n[Cut off at the length limit.]"))),
        }
        let limit = asking.piece_limit();
        run_tools(turn, asking.conversation, limit).await?;
        asking.conversation.admit_joined(turn, limit).await?;
    }
    Ok(failure(&format!(
        "I reached my limit of {max_steps} steps in one turn. Tell me to continue if I should."
    )))
}

/// One at a time, so that after a crash only one has an unknown outcome.
async fn run_tools(turn: &Turn, conversation: &mut Conversation, limit: usize) -> Result<()> {
    while let Some(call) = conversation.next_call() {
        let called = tools::call(turn, call.effect, &call.name, call.input.clone()).await;
        let output = called.unwrap_or_else(|error| Output::error(error.message));
        conversation.add_result(turn, Output { text: clip(&output.text, limit).into_owned(), ..output })?;
    }
    Ok(())
}

/// Takes this turn out of the model's sight, or it would refuse every later turn too.
fn withdraw(asking: &mut Asking<'_>) -> Result<()> {
    let open = asking.conversation.entries().iter().filter(|entry| !entry.owners.is_empty());
    let ids: Vec<_> = open.map(|entry| entry.id).collect();
    asking.conversation.archive(&asking.turn.runner.journal, &ids, None)
}
