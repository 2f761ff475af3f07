//! Keeping the conversation inside the model's window, by summarising its start.

use std::{borrow::Cow, collections::HashMap};

use nacelle_schema::link::Model;

use super::asking::{Asking, Trouble};
use crate::{
    clip::clip,
    conversation::{BYTES_PER_TOKEN, Entry, Item},
    model::{self, Cause, Request},
    providers::SUMMARY_REQUEST,
};

/// The conversation gets this much however small the window seems, and the server has the last word.
const MIN_ROOM: usize = 400;
/// Of one message or tool result, in what the summariser reads.
const SUMMARISED_BYTES: usize = 4000;
const LOST: &str = "More was said that could not be summarised. search_memory finds it.";

/// The largest request for each model, in estimated tokens. The settings give a first guess, and
/// the server's own counts and refusals lower it.
#[derive(Default)]
pub struct Ceiling(HashMap<(String, u64), usize>);

impl Ceiling {
    pub fn of(&self, model: &Model) -> usize {
        self.0.get(&(model.model.clone(), model.context_window)).copied().unwrap_or_else(|| declared(model))
    }

    pub fn overflowed(&mut self, model: &Model, estimated: usize) {
        self.lower(model, estimated.min(self.of(model)) * 3 / 5);
    }

    pub fn measured(&mut self, model: &Model, estimated: usize, counted: u64) {
        let counted = usize::try_from(counted).unwrap_or(usize::MAX).min(3 * estimated);
        if counted > estimated {
            self.lower(model, declared(model).saturating_mul(estimated) / counted);
        }
    }

    fn lower(&mut self, model: &Model, tokens: usize) {
        self.0.insert((model.model.clone(), model.context_window), tokens.min(self.of(model)));
    }
}

fn declared(model: &Model) -> usize {
    let for_answer = model.max_tokens.min(model.context_window / 2);
    usize::try_from((model.context_window - for_answer).min(1 << 30)).unwrap_or(usize::MAX)
}

impl Asking<'_> {
    /// For the conversation, in tokens.
    pub fn room(&self) -> usize {
        self.ceiling.of(self.model).saturating_sub(self.prefix_tokens()).max(MIN_ROOM)
    }

    /// For one message or tool result, in bytes.
    pub fn piece_limit(&self) -> usize {
        self.room() * BYTES_PER_TOKEN / 2
    }

    fn summary_limit(&self) -> usize {
        self.piece_limit() / 2
    }

    /// Frees most of the room at once, so that the cached prefix changes seldom.
    pub async fn make_room(&mut self) -> Result<(), Trouble> {
        let room = self.room();
        if self.conversation.tokens() <= room {
            return Ok(());
        }
        self.summarise(old_entries(self.conversation.entries(), room / 4)).await?;
        if self.conversation.tokens() > room {
            let journal = &self.turn.runner.journal;
            if let Cow::Owned(shorter) = clip(self.conversation.summary(), self.summary_limit()) {
                self.conversation.archive(journal, &[], Some(&shorter))?;
            }
            let each = room / 2 / self.conversation.entries().len().max(1);
            self.conversation.rewrite(journal, |entry| {
                let too_large = entry.tokens > each;
                if too_large {
                    entry.item.shrink(each);
                }
                too_large
            })?;
        }
        Ok(())
    }

    /// Replaces the first `count` entries, except the questions that are still to be answered.
    pub async fn summarise(&mut self, count: usize) -> Result<(), Trouble> {
        let is_question =
            |entry: &Entry| !entry.owners.is_empty() && matches!(entry.item, Item::Input { .. });
        let old: Vec<_> =
            self.conversation.entries().iter().take(count).filter(|entry| !is_question(entry)).collect();
        if old.is_empty() {
            return Ok(());
        }
        let ids: Vec<_> = old.iter().map(|entry| entry.id).collect();
        let earlier = self.conversation.summary().to_owned();
        let transcript: String = old.iter().map(|entry| entry.item.transcript(SUMMARISED_BYTES)).collect();
        let summary = self.write_summary(&format!("{earlier}\n\n{transcript}")).await?;
        let summary = summary.unwrap_or_else(|| format!("{earlier}\n{LOST}"));
        let summary = clip(&summary, self.summary_limit());
        Ok(self.conversation.archive(&self.turn.runner.journal, &ids, Some(&summary))?)
    }

    /// `None` if the model will not write one. An outage is an error, so that it costs no history.
    async fn write_summary(&mut self, transcript: &str) -> Result<Option<String>, Trouble> {
        let words = (self.room() / 10).clamp(50, 1500);
        let mut bytes = self.ceiling.of(self.model).max(MIN_ROOM) * BYTES_PER_TOKEN * 9 / 10;
        for _ in 0..3 {
            let text = format!("{}\n\n{SUMMARY_REQUEST} At most {words} words.", clip(transcript, bytes));
            let input = Item::Input { text, images: Vec::new() };
            let system =
                "You summarise the transcript of an assistant's conversation. You do not take part in it.";
            let request =
                Request { model: self.model, system, tools: &[], items: vec![&input], public: false };
            match model::ask(self.turn, &request).await {
                Ok(reply) => {
                    self.spent += reply.usage;
                    return Ok(Some(reply.step.text()).filter(|summary| !summary.trim().is_empty()));
                }
                Err(failure) if failure.cause == Cause::Overflow => bytes = bytes.min(transcript.len()) / 2,
                Err(failure) if failure.cause == Cause::Rejected => break,
                Err(failure) => return Err(Trouble::Model(failure)),
            }
        }
        Ok(None)
    }
}

/// How many entries come before the newest `kept` tokens. The last one is always kept.
fn old_entries(entries: &[Entry], kept: usize) -> usize {
    let mut tokens = 0;
    let recent = entries.iter().rev().take_while(|entry| {
        tokens += entry.tokens;
        tokens <= kept
    });
    entries.len().saturating_sub(recent.count().max(1))
}
