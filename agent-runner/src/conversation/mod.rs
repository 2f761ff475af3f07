//! The conversation as the model sees it, kept in step with the journal.
//!
//! An entry is *open* while the rows that it belongs to are unsettled. Open entries show only in a
//! turn that was offered one of those rows. So a crashed turn resumes where it was, and a row that
//! the broker has given up on troubles no later turn.

mod item;

use std::fs;

use nacelle_schema::{
    Result,
    db::Durability,
    message::{Row, RowKey},
};
use serde_json::Value;

pub use self::item::{BYTES_PER_TOKEN, Call, Entry, Item, Part};
use crate::{
    journal::{Fact, Journal, Store},
    prompt::{frame, internal},
    runner::Runner,
    shell::OUTCOME_UNKNOWN,
    tools::Output,
    turn::{Ending, Turn},
};

/// Nothing says that the broker has given up on a row, so its entries go once this many are newer.
const MAX_PARKED: usize = 200;

pub struct Conversation {
    /// Stands for the archived entries: as it was written, and as the model reads it.
    summary: Option<(String, Item)>,
    entries: Vec<Entry>,
    /// Open entries of other turns.
    parked: Vec<Entry>,
}

impl Conversation {
    pub fn load(journal: &Journal) -> Result<Self> {
        journal.read(|store| {
            let (entries, parked) =
                store.live_entries()?.into_iter().partition(|entry| entry.owners.is_empty());
            let summary: Option<String> = store.fact(Fact::Summary)?;
            Ok(Self { summary: summary.map(framed), entries, parked })
        })
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// Empty if there is none.
    pub fn summary(&self) -> &str {
        self.summary.as_ref().map_or("", |(text, _)| text)
    }

    pub fn items(&self) -> impl Iterator<Item = &Item> {
        self.summary.iter().map(|(_, item)| item).chain(self.entries.iter().map(|entry| &entry.item))
    }

    /// The running turn's.
    pub fn open_items(&self) -> impl Iterator<Item = &Item> {
        self.entries.iter().filter(|entry| !entry.owners.is_empty()).map(|entry| &entry.item)
    }

    pub fn tokens(&self) -> usize {
        self.summary().len() / BYTES_PER_TOKEN + self.entries.iter().map(|entry| entry.tokens).sum::<usize>()
    }

    /// Takes the offered rows, and says whether a runner before this one had started on them.
    /// No text longer than `limit` bytes goes in.
    pub async fn begin(&mut self, turn: &Turn, data: &Value, limit: usize) -> Result<bool> {
        let rows = turn.take_waiting();
        let resumed = self.resume(turn)?;
        let (background, fingerprints) =
            turn.runner.journal.read(|store| frame::background(turn, store, limit))?;
        let background = background.map(|item| (item, turn.taken()));
        let inputs = self.inputs(turn, &rows, data, limit).await?;
        turn.runner.journal.write(Durability::Crash, |store| {
            fingerprints.into_iter().try_for_each(|fingerprint| store.add_overheard(fingerprint))?;
            self.append(store, background.into_iter().chain(inputs))
        })?;
        Ok(resumed)
    }

    /// Takes the rows that have arrived since.
    pub async fn admit_joined(&mut self, turn: &Turn, limit: usize) -> Result<()> {
        let rows = turn.take_joined();
        if rows.is_empty() {
            return Ok(());
        }
        self.resume(turn)?;
        let inputs = self.inputs(turn, &rows, &Value::Null, limit).await?;
        turn.runner.journal.write(Durability::Crash, |store| self.append(store, inputs))
    }

    /// Of the rows that are not in the conversation yet.
    async fn inputs(
        &self,
        turn: &Turn,
        rows: &[Row],
        data: &Value,
        limit: usize,
    ) -> Result<Vec<(Item, Vec<RowKey>)>> {
        let mut inputs = Vec::new();
        for row in rows {
            if !self.entries.iter().any(|entry| entry.owners.contains(&row.key)) {
                inputs.push((frame::row(turn, row, data, limit).await?, vec![row.key]));
            }
        }
        Ok(inputs)
    }

    fn append(
        &mut self,
        store: &Store<'_>,
        items: impl IntoIterator<Item = (Item, Vec<RowKey>)>,
    ) -> Result<()> {
        for (item, owners) in items {
            self.entries.push(store.add_entry(item, owners)?);
        }
        Ok(())
    }

    /// Moves the parked entries of the taken rows to the end.
    fn resume(&mut self, turn: &Turn) -> Result<bool> {
        let taken = turn.taken();
        let is_ours = |entry: &mut Entry| entry.owners.iter().any(|row| taken.contains(row));
        let resumed: Vec<_> = self.parked.extract_if(.., is_ours).collect();
        if resumed.is_empty() {
            return Ok(false);
        }
        turn.runner.journal.write(Durability::Crash, |store| {
            for Entry { id, mut item, owners, .. } in resumed {
                close_calls(store, &mut item, OUTCOME_UNKNOWN)?;
                store.remove_entry(id)?;
                self.append(store, [(item, owners)])?;
            }
            Ok(true)
        })
    }

    /// A model's tool calls, synced before any of them runs.
    pub fn add_step(&mut self, turn: &Turn, step: Item) -> Result<()> {
        turn.runner.journal.write(Durability::PowerLoss, |store| self.append(store, [(step, turn.taken())]))
    }

    /// The first call of the last step that has no result yet.
    pub fn next_call(&self) -> Option<&Call> {
        self.entries.last()?.item.calls().find(|call| call.result.is_none())
    }

    /// Of [`Self::next_call`].
    pub fn add_result(&mut self, turn: &Turn, result: Output) -> Result<()> {
        let Some(entry) = self.entries.last_mut() else { return Ok(()) };
        let mut waiting = entry.item.calls_mut().filter(|call| call.result.is_none());
        if let Some(call) = waiting.next() {
            call.result = Some(result);
        }
        // If the next call started and this result were lost, that call would be taken for not run.
        let durability = if waiting.next().is_some() { Durability::PowerLoss } else { Durability::Crash };
        drop(waiting);
        entry.owners = turn.taken();
        turn.runner.journal.write(durability, |store| store.update_entry(entry))
    }

    /// Settles the turn and closes its entries with `last`, in one transaction with `also`.
    pub fn finish(
        &mut self,
        turn: &Turn,
        last: Item,
        ending: Ending,
        also: impl FnOnce(&Store<'_>) -> Result<()>,
    ) -> Result<()> {
        let ending = Ending { text: internal::strip(&ending.text), ..ending };
        turn.settle(ending, |store| {
            for entry in self.entries.iter_mut().filter(|entry| !entry.owners.is_empty()) {
                entry.owners.clear();
                if close_calls(store, &mut entry.item, "Stopped before it finished.")? {
                    store.update_entry(entry)?;
                } else {
                    store.close_entry(entry.id)?;
                }
            }
            self.append(store, [(last, Vec::new())])?;
            also(store)
        })
    }

    /// Changes each entry for which `change` returns true.
    pub fn rewrite(&mut self, journal: &Journal, mut change: impl FnMut(&mut Entry) -> bool) -> Result<()> {
        journal.write(Durability::Crash, |store| {
            self.entries
                .iter_mut()
                .try_for_each(|entry| if change(entry) { store.update_entry(entry) } else { Ok(()) })
        })
    }

    /// Takes these entries out of the model's sight. A new summary replaces the old one.
    pub fn archive(&mut self, journal: &Journal, ids: &[i64], summary: Option<&str>) -> Result<()> {
        journal.write(Durability::Crash, |store| {
            self.entries.retain(|entry| !ids.contains(&entry.id));
            ids.iter().try_for_each(|id| store.archive_entry(*id))?;
            let stale = self.parked.len().saturating_sub(MAX_PARKED);
            self.parked.drain(..stale).try_for_each(|entry| store.remove_entry(entry.id))?;
            let Some(summary) = summary else { return Ok(()) };
            self.summary = Some(framed(summary.into()));
            store.set_fact(Fact::Summary, &summary)
        })
    }

    pub fn clear(&mut self, runner: &Runner) -> Result<()> {
        *self = Self { summary: None, entries: Vec::new(), parked: Vec::new() };
        runner.journal.write(Durability::Crash, |store| store.forget_conversation())?;
        let kept = runner.places.kept();
        if kept.exists() {
            fs::remove_dir_all(kept)?;
        }
        Ok(())
    }
}

fn framed(summary: String) -> (String, Item) {
    let item = frame::summary(&summary);
    (summary, item)
}

/// Gives a result to each call that lacks one, and says whether any did. Only the first can have started.
fn close_calls(store: &Store<'_>, item: &mut Item, cut_off: &str) -> Result<bool> {
    let mut closed = false;
    for call in item.calls_mut().filter(|call| call.result.is_none()) {
        call.result = Some(match () {
            () if closed => Output::error("Not run."),
            () if store.has_commit(call.effect)? => Output::sent(call.effect),
            () => Output::error(cut_off),
        });
        closed = true;
    }
    Ok(closed)
}
