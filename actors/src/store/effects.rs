//! Making a change once, however often it is asked for.

use nacelle_schema::{Result, Timestamp, db::Sql};
use rusqlite::{Connection, params};
use serde::{Serialize, de::DeserializeOwned};

/// Runs `change` and records its result under `id` in the same transaction. If `id` is known, returns
/// the recorded result instead.
pub fn once<T: Serialize + DeserializeOwned>(
    db: &Connection,
    id: &str,
    now: Timestamp,
    change: impl FnOnce(&Connection) -> Result<T>,
) -> Result<T> {
    if let Some(result) = db.value::<String>("SELECT result FROM effects WHERE id = ?", [id])? {
        return Ok(serde_json::from_str(&result)?);
    }
    let result = change(db)?;
    db.run("INSERT INTO effects VALUES (?, ?, ?)", params![id, serde_json::to_string(&result)?, now])?;
    Ok(result)
}

pub fn has_happened(db: &Connection, id: &str) -> Result<bool> {
    db.exists("SELECT 1 FROM effects WHERE id = ?", [id])
}

pub(crate) fn prune(db: &Connection, before: Timestamp) -> Result<()> {
    db.run("DELETE FROM effects WHERE at < ?", [before]).map(drop)
}
