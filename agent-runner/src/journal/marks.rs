//! Effects cannot share a transaction with the journal, so each is marked before it starts.

use nacelle_schema::{Result, db::Sql, message::RowKey};
use rusqlite::params;
use serde::{Serialize, de::DeserializeOwned};

use super::{Store, decode};

/// Something done on behalf of one row. Its mark goes when the row is settled.
#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Step<'a> {
    /// The row's `!command`.
    Command,
    /// The task's script.
    Script,
    /// An `ncl` command, with its arguments.
    Call(&'a str, &'a serde_json::Value),
}

impl Store<'_> {
    pub fn mark(&self, row: RowKey, step: &Step<'_>, value: &impl Serialize) -> Result<()> {
        let (step, value) = (serde_json::to_string(step)?, serde_json::to_string(value)?);
        self.0
            .run("REPLACE INTO marks VALUES (?, ?, ?, ?)", params![row.seq, row.nonce, step, value])
            .map(drop)
    }

    pub fn marked<T: DeserializeOwned>(&self, row: RowKey, step: &Step<'_>) -> Result<Option<T>> {
        let value: Option<String> = self.0.value(
            "SELECT value FROM marks WHERE row_seq = ? AND row_nonce = ? AND step = ?",
            params![row.seq, row.nonce, serde_json::to_string(step)?],
        )?;
        value.as_deref().map(decode).transpose()
    }

    pub(super) fn clear_marks(&self, row: RowKey) -> Result<()> {
        self.0.run("DELETE FROM marks WHERE row_seq = ? AND row_nonce = ?", [row.seq, row.nonce]).map(drop)
    }
}
