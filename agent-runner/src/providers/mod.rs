//! Who answers a turn. A provider is a file here and a line in [`create`].

mod basic;

use async_trait::async_trait;
use nacelle_schema::{Result, entities, message::Outcome};
use serde_json::Value;

use crate::{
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

fn create(_kind: entities::Provider) -> Box<dyn Provider> {
    Box::new(basic::Basic)
}

/// Keeps the provider, and so its conversation or its process, from one turn to the next.
#[derive(Default)]
pub struct Providers(Option<(entities::Provider, Box<dyn Provider>)>);

impl Providers {
    pub async fn run(&mut self, turn: &Turn) -> Result<()> {
        let wanted = turn.setup.provider;
        self.0.take_if(|(kind, _)| *kind != wanted);
        let (_, provider) = self.0.get_or_insert_with(|| (wanted, create(wanted)));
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
