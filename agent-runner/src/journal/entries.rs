//! The stored conversation.

use nacelle_schema::{Result, db::Sql, message::RowKey};
use rusqlite::params;
use serde::{Serialize, de::DeserializeOwned};
use uuid::Uuid;

use super::{Store, decode};
use crate::conversation::{Entry, Item};

const OVERHEARD_KEPT: i64 = 1000;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Fact {
    /// Of the archived entries.
    Summary,
    Usage,
    /// What resumes an outside agent's conversation.
    Outside,
}

impl Store<'_> {
    pub fn add_entry(&self, item: Item, owners: Vec<RowKey>) -> Result<Entry> {
        let json = serde_json::to_string(&item)?;
        self.0.run(
            "INSERT INTO entries (item, owners) VALUES (?, ?)",
            [&json, &serde_json::to_string(&owners)?],
        )?;
        Ok(Entry { id: self.0.last_insert_rowid(), tokens: item.tokens(&json), item, owners })
    }

    /// Also brings its size up to date.
    pub fn update_entry(&self, entry: &mut Entry) -> Result<()> {
        let (json, owners) = (serde_json::to_string(&entry.item)?, serde_json::to_string(&entry.owners)?);
        entry.tokens = entry.item.tokens(&json);
        self.0
            .run("UPDATE entries SET item = ?, owners = ? WHERE id = ?", params![json, owners, entry.id])
            .map(drop)
    }

    pub fn close_entry(&self, id: i64) -> Result<()> {
        self.0.run("UPDATE entries SET owners = '[]' WHERE id = ?", [id]).map(drop)
    }

    pub fn archive_entry(&self, id: i64) -> Result<()> {
        self.0.run("UPDATE entries SET archived = 1, owners = '[]' WHERE id = ?", [id]).map(drop)
    }

    pub fn remove_entry(&self, id: i64) -> Result<()> {
        self.0.run("DELETE FROM entries WHERE id = ?", [id]).map(drop)
    }

    pub fn live_entries(&self) -> Result<Vec<Entry>> {
        self.entries("WHERE NOT archived ORDER BY id")
    }

    /// The newest 5,000, archived or not, oldest first.
    pub fn history(&self) -> Result<Vec<Entry>> {
        self.entries("WHERE id > (SELECT max(id) FROM entries) - 5000 ORDER BY id")
    }

    pub(super) fn entries(&self, clause: &str) -> Result<Vec<Entry>> {
        let sql = format!("SELECT id, item, owners FROM entries {clause}");
        let stored: Vec<(i64, String, String)> = self.0.rows(&sql, [], |row| row.try_into())?;
        let entry = |(id, json, owners): (i64, String, String)| {
            let item: Item = decode(&json)?;
            Ok(Entry { id, tokens: item.tokens(&json), item, owners: decode(&owners)? })
        };
        stored.into_iter().map(entry).collect()
    }

    pub fn forget_conversation(&self) -> Result<()> {
        self.0.execute_batch("DELETE FROM entries; DELETE FROM facts; DELETE FROM passages")?;
        Ok(())
    }

    pub fn was_overheard(&self, fingerprint: Uuid) -> Result<bool> {
        self.0.exists("SELECT 1 FROM overheard WHERE fingerprint = ?", [fingerprint.to_string()])
    }

    pub fn add_overheard(&self, fingerprint: Uuid) -> Result<()> {
        self.0.run("REPLACE INTO overheard (fingerprint) VALUES (?)", [fingerprint.to_string()])?;
        self.0
            .run("DELETE FROM overheard WHERE seq <= ?", [self.0.last_insert_rowid() - OVERHEARD_KEPT])
            .map(drop)
    }

    pub fn fact<T: DeserializeOwned + Default>(&self, fact: Fact) -> Result<T> {
        let name = serde_json::to_string(&fact)?;
        let value: Option<String> = self.0.value("SELECT value FROM facts WHERE name = ?", [name])?;
        value.map_or_else(|| Ok(T::default()), |value| decode(&value))
    }

    pub fn set_fact(&self, fact: Fact, value: &impl Serialize) -> Result<()> {
        let (name, value) = (serde_json::to_string(&fact)?, serde_json::to_string(value)?);
        self.0.run("REPLACE INTO facts VALUES (?, ?)", [name, value]).map(drop)
    }
}
