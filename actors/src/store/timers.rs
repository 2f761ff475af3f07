//! Due times. A module sets one in the transaction that makes it necessary, and registers a handler
//! for its kind.

use nacelle_schema::{
    Result, Timestamp,
    db::{Record, Sql},
    record,
};
use rusqlite::{Connection, params};

record! {
    pub struct Timer in "timers" {
        pub kind: String,
        pub key: String,
        pub due_at: Timestamp,
    }
}

/// Replaces any timer of this kind and key.
pub fn set(db: &Connection, kind: &str, key: &str, due_at: Timestamp) -> Result<()> {
    let sql = "INSERT INTO timers VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET due_at = ?3";
    db.run(sql, params![kind, key, due_at]).map(drop)
}

pub fn clear(db: &Connection, kind: &str, key: &str) -> Result<()> {
    db.run("DELETE FROM timers WHERE kind = ? AND key = ?", [kind, key]).map(drop)
}

pub(crate) fn earliest(db: &Connection, limit: usize) -> Result<Vec<Timer>> {
    Timer::select(db, "ORDER BY due_at LIMIT ?", [limit])
}

/// Removes or postpones a timer that has fired, unless it has been set anew since.
pub(crate) fn finish(db: &Connection, fired: &Timer, retry_at: Option<Timestamp>) -> Result<()> {
    let sql = "DELETE FROM timers WHERE kind = ? AND key = ? AND due_at = ?";
    let untouched = db.run(sql, params![fired.kind, fired.key, fired.due_at])? > 0;
    retry_at.filter(|_| untouched).map_or(Ok(()), |due| set(db, &fired.kind, &fired.key, due))
}
