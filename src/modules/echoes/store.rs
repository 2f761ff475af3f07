//! The logs, and how far each session has read.

use std::time::Duration;

use nacelle_schema::{
    AgentId, ChatId, Result, Timestamp,
    db::Sql,
    entities::{Session, SessionKey, Wiring},
    message::{Echo, RowKey},
};
use rusqlite::{Connection, params};

const KEPT: usize = 50;
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);
const FOR_A_NEW_SESSION: usize = 12;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Log {
    pub agent: AgentId,
    pub chat: ChatId,
}

impl Log {
    pub fn of(wiring: &Wiring) -> Self {
        Self { agent: wiring.agent_id.clone(), chat: wiring.chat_id.clone() }
    }
}

pub(super) struct Entry {
    pub log: Log,
    /// Adding an id again does nothing.
    pub id: String,
    pub from: SessionKey,
    pub echo: Echo,
}

pub(super) fn append(db: &Connection, Entry { log, id, from, echo }: &Entry) -> Result<()> {
    let sql = "INSERT INTO echoes (agent_id, chat_id, id, from_chat, from_thread, at, sender, text)
               VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING";
    db.run(sql, params![log.agent, log.chat, id, from.chat, from.thread, echo.at, echo.sender, echo.text])?;
    let sql = "DELETE FROM echoes WHERE agent_id = ?1 AND chat_id = ?2 AND seq <=
               (SELECT seq FROM echoes WHERE agent_id = ?1 AND chat_id = ?2 ORDER BY seq DESC LIMIT 1 OFFSET ?3)";
    db.run(sql, params![log.agent, log.chat, KEPT]).map(drop)
}

/// What others have added since the session's last turn, oldest first. The same turn gets them again.
pub(super) fn take(
    db: &Connection,
    log: &Log,
    session: &Session,
    turn: RowKey,
    now: Timestamp,
) -> Result<Vec<Echo>> {
    let sql = "SELECT iif(turn = ?, after, up_to) FROM echo_cursors WHERE session_id = ? AND chat_id = ?";
    let cursor: Option<i64> = db.value(sql, params![turn.nonce, session.id, log.chat])?;
    let sql =
        "SELECT seq, at, sender, text FROM echoes WHERE agent_id = ? AND chat_id = ? AND seq > ? AND at > ?
               AND NOT (from_chat IS ? AND from_thread IS ?) ORDER BY seq";
    let values =
        params![log.agent, log.chat, cursor.unwrap_or(0), now - KEPT_FOR, session.chat_id, session.thread];
    let mut entries: Vec<(i64, Echo)> = db.rows(sql, values, |row| {
        Ok((row.get(0)?, Echo { at: row.get(1)?, sender: row.get(2)?, text: row.get(3)? }))
    })?;
    if cursor.is_none() {
        // An older session has no cursor either, if its log was empty at each of its turns.
        let older =
            entries.iter().take_while(|(_, echo)| turn.seq == 1 || echo.at < session.created_at).count();
        entries.drain(..older.min(entries.len().saturating_sub(FOR_A_NEW_SESSION)));
    }
    if let (Some((first, _)), Some((last, _))) = (entries.first(), entries.last()) {
        let sql = "INSERT OR REPLACE INTO echo_cursors VALUES (?, ?, ?, ?, ?)";
        db.run(sql, params![session.id, log.chat, turn.nonce, first - 1, last])?;
    }
    Ok(entries.into_iter().map(|(_, echo)| echo).collect())
}

pub(super) fn prune(db: &Connection, now: Timestamp) -> Result<()> {
    db.run("DELETE FROM echoes WHERE at <= ?", [now - KEPT_FOR]).map(drop)
}
