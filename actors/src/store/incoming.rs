//! A session's incoming rows, in `inbound.db`.

use nacelle_schema::{
    Result, Timestamp,
    db::Sql,
    message::{Message, Outcome, Row, RowKey},
};
use rusqlite::{Connection, params};

use crate::{envelope::Origin, policy::turn::Candidate};

pub struct NewRow {
    /// Storing an id again does nothing.
    pub id: String,
    /// False for context, which wakes nothing.
    pub trigger: bool,
    pub origin: Origin,
    pub message: Message,
}

pub struct Stored {
    pub id: String,
    pub row: Row,
    pub origin: Origin,
    pub trigger: bool,
    pub outcome: Option<Outcome>,
    pub tries: u32,
    pub told: bool,
}

fn select(db: &Connection, clause: &str, params: impl rusqlite::Params) -> Result<Vec<Stored>> {
    let sql = format!(
        "SELECT id, seq, nonce, at, message, origin, trigger, outcome, tries, told FROM incoming {clause}"
    );
    db.rows(&sql, params, |row| {
        let key = RowKey { seq: row.get(1)?, nonce: row.get(2)? };
        Ok(Stored {
            id: row.get(0)?,
            row: Row { key, at: row.get(3)?, message: row.get(4)? },
            origin: row.get(5)?,
            trigger: row.get(6)?,
            outcome: row.get(7)?,
            tries: row.get(8)?,
            told: row.get(9)?,
        })
    })
}

/// False if the id was there already.
pub fn insert(db: &Connection, row: &NewRow, now: Timestamp) -> Result<bool> {
    // 53 bits, so that the nonce survives any JSON library.
    let sql = "INSERT INTO incoming (nonce, id, at, trigger, route, alone, origin, message)
               VALUES (random() >> 11, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING";
    let (route, alone) = (row.origin.route(), row.message.kind.runs_alone());
    Ok(db.run(sql, params![row.id, now, row.trigger, route, alone, row.origin, row.message])? > 0)
}

/// For a message that the broker itself handles. False if the id was there already.
pub(crate) fn insert_settled(db: &Connection, row: &NewRow, now: Timestamp) -> Result<bool> {
    let new = insert(db, row, now)?;
    if new {
        set_outcome(db, db.last_insert_rowid(), Outcome::Silent)?;
    }
    Ok(new)
}

/// Settles one sender's pending triggers on a chat's route. False if there were none.
pub(crate) fn stop_waiting(db: &Connection, route: &str, sender: &str) -> Result<bool> {
    let sql = "UPDATE incoming SET outcome = 'stopped'
               WHERE outcome IS NULL AND trigger = 1 AND route = ? AND message ->> '$.sender.id' = ?";
    Ok(db.run(sql, [route, sender])? > 0)
}

pub fn by_id(db: &Connection, id: &str) -> Result<Option<Stored>> {
    Ok(select(db, "WHERE id = ?", [id])?.pop())
}

pub fn by_seq(db: &Connection, seq: i64) -> Result<Option<Stored>> {
    Ok(select(db, "WHERE seq = ?", [seq])?.pop())
}

pub(crate) fn pending(db: &Connection, seq: i64) -> Result<Option<Stored>> {
    Ok(select(db, "WHERE seq = ? AND outcome IS NULL", [seq])?.pop())
}

pub fn by_key(db: &Connection, key: RowKey) -> Result<Option<Stored>> {
    Ok(by_seq(db, key.seq)?.filter(|stored| stored.row.key == key))
}

/// Newest first.
pub fn newest(db: &Connection, limit: usize) -> Result<Vec<Stored>> {
    select(db, "ORDER BY seq DESC LIMIT ?", [limit])
}

/// Removes the settled rows that are not among the newest `kept`. Their ids can then be stored again.
pub fn forget_settled(db: &Connection, kept: usize) -> Result<()> {
    let sql = "DELETE FROM incoming WHERE seq <= (SELECT max(seq) FROM incoming) - ? AND outcome IS NOT NULL";
    db.run(sql, [kept]).map(drop)
}

/// The oldest pending triggers after `seq`, leaving out every route that waits for a retry.
pub(crate) fn candidates(db: &Connection, after: i64, now: Timestamp) -> Result<Vec<Candidate>> {
    let sql = "SELECT seq, route, alone, tries, octet_length(message) FROM incoming INDEXED BY incoming_pending
               WHERE outcome IS NULL AND trigger = 1 AND seq > ? AND route NOT IN
                   (SELECT route FROM incoming INDEXED BY incoming_waiting WHERE outcome IS NULL AND retry_at > ?)
               ORDER BY seq LIMIT 32";
    db.rows(sql, params![after, now], |row| {
        Ok(Candidate {
            seq: row.get(0)?,
            route: row.get(1)?,
            alone: row.get(2)?,
            tries: row.get(3)?,
            bytes: row.get(4)?,
        })
    })
}

/// Newest first.
pub(crate) fn context(db: &Connection, limit: usize) -> Result<Vec<Stored>> {
    select(db, "WHERE outcome IS NULL AND trigger = 0 ORDER BY seq DESC LIMIT ?", [limit])
}

pub(crate) fn consume_context(db: &Connection, up_to: i64) -> Result<()> {
    db.run(
        "UPDATE incoming SET outcome = 'silent' WHERE outcome IS NULL AND trigger = 0 AND seq <= ?",
        [up_to],
    )
    .map(drop)
}

pub(crate) fn next_retry(db: &Connection, now: Timestamp) -> Result<Option<Timestamp>> {
    db.value("SELECT min(retry_at) FROM incoming WHERE outcome IS NULL AND retry_at > ?", [now])
}

pub(crate) fn set_outcome(db: &Connection, seq: i64, outcome: Outcome) -> Result<()> {
    db.run("UPDATE incoming SET outcome = ? WHERE seq = ?", params![outcome, seq]).map(drop)
}

pub(crate) fn count_try(db: &Connection, seq: i64, retry_at: Timestamp) -> Result<()> {
    db.run("UPDATE incoming SET tries = tries + 1, retry_at = ? WHERE seq = ?", params![retry_at, seq])
        .map(drop)
}

/// Whether the sender of the newest pending trigger has yet to hear of a delay.
pub(crate) fn has_untold(db: &Connection) -> Result<bool> {
    let sql = "SELECT NOT told FROM incoming WHERE outcome IS NULL AND trigger = 1 ORDER BY seq DESC LIMIT 1";
    Ok(db.value(sql, [])?.unwrap_or(false))
}

/// Marks every pending trigger as told, and returns the oldest of each route where none was.
pub(crate) fn take_untold(db: &Connection) -> Result<Vec<Stored>> {
    let clause = "WHERE seq IN (SELECT min(seq) FROM incoming WHERE outcome IS NULL AND trigger = 1
                                GROUP BY route HAVING NOT max(told))";
    let untold = select(db, clause, [])?;
    db.run("UPDATE incoming SET told = 1 WHERE outcome IS NULL AND trigger = 1 AND NOT told", [])?;
    Ok(untold)
}
