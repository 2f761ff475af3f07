//! Who answers a turn. A provider is a file or folder here, and a line in [`create`].

mod basic;
mod native;
mod outside;

use async_trait::async_trait;
use nacelle_schema::{
    Result, entities,
    message::{AdminCommand, Kind, Outcome},
};
use serde_json::Value;

pub use self::outside::tool_server::run_bridge;
use crate::{
    commands,
    conversation::{Conversation, Item},
    gate::{self, Gate},
    turn::{Ending, Turn},
};

/// An error ends the runner, and the broker tries the turn again. A failure that trying again
/// would not cure is an [`Ending`].
#[async_trait]
trait Provider: Send {
    /// Settles every row that the turn was offered. `data` is what a task's script passed on.
    async fn answer(&mut self, turn: &Turn, data: Value) -> Result<()>;

    /// Settles the taken rows as stopped, after the future of [`Self::answer`] has been dropped.
    async fn stopped(&mut self, turn: &Turn) -> Result<()> {
        turn.settle(Ending::quiet(Outcome::Stopped), |_| Ok(()))
    }
}

/// A provider that keeps a conversation, and so has the admin commands.
#[async_trait]
trait Converser: Send {
    fn conversation(&mut self) -> &mut Conversation;

    async fn converse(&mut self, turn: &Turn, data: Value) -> Result<()>;

    /// `/compact`.
    async fn compact(&mut self, turn: &Turn) -> Result<Ending>;

    /// `/context`.
    async fn size(&mut self, turn: &Turn) -> String;

    /// Lets go of what a dropped turn was doing.
    async fn interrupt(&mut self) {}
}

#[async_trait]
impl<C: Converser> Provider for C {
    async fn answer(&mut self, turn: &Turn, data: Value) -> Result<()> {
        let Kind::Command(command) = turn.kind else { return self.converse(turn, data).await };
        turn.take_waiting();
        let ending = match command {
            AdminCommand::Clear => {
                self.conversation().clear(&turn.runner)?;
                Ending::reply("The conversation is forgotten. Memory and files stay.")
            }
            AdminCommand::Compact if self.conversation().entries().is_empty() => {
                Ending::reply("There is nothing to compact.")
            }
            AdminCommand::Compact => self.compact(turn).await?,
            AdminCommand::Context => Ending::reply(self.size(turn).await),
            AdminCommand::Cost => commands::cost(turn).await?,
            AdminCommand::Files => commands::files(&turn.runner.places.workspace),
            AdminCommand::UploadTrace => commands::upload_trace(turn).await?,
        };
        turn.settle(ending, |_| Ok(()))
    }

    async fn stopped(&mut self, turn: &Turn) -> Result<()> {
        self.interrupt().await;
        let note = Item::note("That turn was stopped on purpose. Do not go on with it unless asked.");
        self.conversation().finish(turn, note, Ending::quiet(Outcome::Stopped), |_| Ok(()))
    }
}

fn create(turn: &Turn) -> Result<Box<dyn Provider>> {
    let conversation = || Conversation::load(&turn.runner.journal);
    Ok(match turn.setup.provider {
        entities::Provider::Basic => Box::new(basic::Basic),
        entities::Provider::Native => Box::new(native::Native::new(conversation()?)),
        entities::Provider::Claude => Box::new(outside::Outside::<outside::Claude>::new(conversation()?)),
        entities::Provider::Acp => Box::new(outside::Outside::<outside::Acp>::new(conversation()?)),
    })
}

/// Keeps the provider, and so its conversation or its process, from one turn to the next.
#[derive(Default)]
pub struct Providers(Option<(entities::Provider, Box<dyn Provider>)>);

impl Providers {
    pub async fn run(&mut self, turn: &Turn) -> Result<()> {
        let wanted = turn.setup.provider;
        let provider = match &mut self.0 {
            Some((kind, provider)) if *kind == wanted => provider,
            other => &mut other.insert((wanted, create(turn)?)).1,
        };
        match turn.stop.run_until_cancelled(answer(provider.as_mut(), turn)).await {
            Some(answered) => answered,
            None => {
                turn.take_waiting();
                provider.stopped(turn).await
            }
        }
    }
}

async fn answer(provider: &mut dyn Provider, turn: &Turn) -> Result<()> {
    match gate::pass(turn).await? {
        Gate::Open(data) => provider.answer(turn, data).await,
        Gate::Shut(ending) => {
            turn.take_waiting();
            turn.settle(ending, |_| Ok(()))
        }
    }
}

/// The one notice of a turn that failed, and what the agent is told of it afterwards.
fn failure(why: &str) -> (Item, Ending) {
    let note = Item::note("That turn failed before you could finish it, and the sender was told.");
    (note, Ending::failed(format!("I could not answer: {why}")))
}

const SUMMARY_REQUEST: &str = "Write a summary that will replace this conversation. Keep who said what, requests \
    that are still open, decisions, facts, preferences, file paths, ids and what has already been done. Use \
    the conversation's language. Use no tools, and write only the summary.";
