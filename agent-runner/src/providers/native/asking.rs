//! Getting the next step out of a model, with each remedy that its failure allows.

use nacelle_schema::{Error, link::Model};

use super::compaction::Ceiling;
use crate::{
    conversation::{BYTES_PER_TOKEN, Conversation},
    model::{self, Cause, Failure, Reply, Request, Usage},
    prompt::system,
    tools::{self, Catalogue},
    turn::Turn,
};

/// Each lowers the ceiling by two fifths, so this many find a window a twentieth of what was tried.
const MAX_OVERFLOWS: u32 = 6;

pub enum Trouble {
    Model(Failure),
    Journal(Error),
}

impl From<Error> for Trouble {
    fn from(error: Error) -> Self {
        Self::Journal(error)
    }
}

/// One turn's dealings with its model.
pub struct Asking<'a> {
    pub turn: &'a Turn,
    /// The fallback, for the rest of the turn, once the first choice has failed.
    pub model: &'a Model,
    pub conversation: &'a mut Conversation,
    pub ceiling: &'a mut Ceiling,
    pub spent: Usage,
    system: String,
    tools: Catalogue,
}

impl<'a> Asking<'a> {
    pub async fn new(
        turn: &'a Turn,
        model: &'a Model,
        conversation: &'a mut Conversation,
        ceiling: &'a mut Ceiling,
    ) -> Self {
        let tools = tools::catalogue(turn).await;
        let system = system::build(turn, ceiling.of(model), &tools.troubles);
        Self { turn, model, conversation, ceiling, spent: Usage::default(), system, tools }
    }

    /// What every request holds before the conversation.
    pub fn prefix_tokens(&self) -> usize {
        (self.system.len() + self.tools.specs.iter().map(|spec| spec.bytes).sum::<usize>()) / BYTES_PER_TOKEN
    }

    pub async fn ask(&mut self) -> Result<Reply, Trouble> {
        let mut overflows = 0;
        loop {
            let failure = match self.ask_once().await {
                Err(Trouble::Model(failure)) => failure,
                other => return other,
            };
            let remedied = match failure.cause {
                Cause::Transient(_) => self.fall_back(),
                Cause::Overflow if overflows < MAX_OVERFLOWS => {
                    overflows += 1;
                    self.ceiling.overflowed(self.model, self.prefix_tokens() + self.conversation.tokens());
                    true
                }
                Cause::Rejected => self.drop_images()? || self.drop_mcp_tools(),
                Cause::Overflow | Cause::Denied => false,
            };
            if !remedied {
                return Err(Trouble::Model(failure));
            }
        }
    }

    async fn ask_once(&mut self) -> Result<Reply, Trouble> {
        if self.prefix_tokens() > self.ceiling.of(self.model) {
            self.drop_mcp_tools();
        }
        self.make_room().await?;
        let (system, tools, items) = (&self.system, &self.tools.specs, self.conversation.items().collect());
        let request = Request { model: self.model, system, tools, items, public: true };
        let reply = model::ask(self.turn, &request).await.map_err(Trouble::Model)?;
        self.spent += reply.usage;
        let counted = reply.usage.input.saturating_add(reply.usage.cached);
        self.ceiling.measured(self.model, self.prefix_tokens() + self.conversation.tokens(), counted);
        Ok(reply)
    }

    fn fall_back(&mut self) -> bool {
        let fallback = self.turn.setup.fallback_model.as_ref().filter(|fallback| *fallback != self.model);
        fallback.map(|fallback| self.model = fallback).is_some()
    }

    /// For good: a model that refuses an image once would refuse it in every later turn.
    fn drop_images(&mut self) -> Result<bool, Error> {
        let mut dropped = false;
        self.conversation.rewrite(&self.turn.runner.journal, |entry| {
            let has_images = entry.item.images().next().is_some();
            entry.item.drop_images();
            dropped |= has_images;
            has_images
        })?;
        Ok(dropped)
    }

    fn drop_mcp_tools(&mut self) -> bool {
        let Catalogue { specs, built_in, troubles } = &mut self.tools;
        if specs.len() == *built_in {
            return false;
        }
        specs.truncate(*built_in);
        troubles
            .push("The MCP servers' tools: this model does not accept them, or has no room for them.".into());
        self.system = system::build(self.turn, self.ceiling.of(self.model), troubles);
        true
    }
}
