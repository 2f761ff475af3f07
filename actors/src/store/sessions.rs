//! The list of sessions, and the marks that say which may hold unfinished work.

use nacelle_schema::{
    AgentId, ChatId, Code, Result, SessionId, Timestamp,
    db::{Record, Sql},
    entities::{Session, SessionKey, SessionStatus},
};
use rusqlite::{Connection, params};

use super::timers;
use crate::{home::OUTBOX, session::Address};

pub(crate) const WAKE_TIMER: &str = "session";
pub(crate) const ERASE_TIMER: &str = "erase";

pub fn get(db: &Connection, id: &str) -> Result<Option<Session>> {
    Session::find(db, "WHERE id = ?", [id])
}

pub fn active(db: &Connection, key: &SessionKey) -> Result<Option<Session>> {
    let clause = "WHERE ifnull(agent_id, '') = ifnull(?, '') AND ifnull(chat_id, '') = ifnull(?, '')
                  AND ifnull(thread, '') = ifnull(?, '') AND status = 'active'";
    Session::find(db, clause, params![key.agent, key.chat, key.thread])
}

/// Agents' sessions, oldest first. An unset filter matches all.
pub fn list(db: &Connection, agent: Option<&AgentId>, chat: Option<&ChatId>) -> Result<Vec<Session>> {
    let clause = "WHERE agent_id = ifnull(?1, agent_id) AND (?2 IS NULL OR chat_id = ?2) ORDER BY rowid";
    Session::select(db, clause, params![agent, chat])
}

pub fn live(db: &Connection) -> Result<Vec<Session>> {
    Session::select(db, "WHERE live", [])
}

/// Those that are live or wait for a due time: no other has anything pending.
pub fn unfinished(db: &Connection) -> Result<Vec<SessionId>> {
    let sql = "SELECT id FROM sessions WHERE live UNION SELECT key FROM timers WHERE kind = ?";
    db.rows(sql, [WAKE_TIMER], |row| row.get(0))
}

/// Marks a session live. An address by key makes the session if there is none.
pub(crate) fn open(db: &Connection, address: &Address, now: Timestamp) -> Result<Session> {
    let session = match address {
        Address::Id(id) => get(db, id.as_str())?
            .ok_or_else(|| Code::NotFound.because(format!("session {id} has been deleted")))?,
        Address::Key(key) => match active(db, key)? {
            Some(session) => session,
            None => return create(db, key.clone(), now),
        },
    };
    db.run("UPDATE sessions SET live = 1 WHERE id = ? AND NOT live", [&session.id])?;
    timers::clear(db, WAKE_TIMER, session.id.as_str())?;
    Ok(Session { live: true, ..session })
}

fn create(db: &Connection, key: SessionKey, now: Timestamp) -> Result<Session> {
    let SessionKey { agent: agent_id, chat: chat_id, thread } = key;
    let status = SessionStatus::Active;
    let id = if agent_id.is_some() { SessionId::random() } else { OUTBOX.parse()? };
    let session = Session { id, agent_id, chat_id, thread, status, live: true, created_at: now };
    match session.insert(db)? {
        true => Ok(session),
        false => Err(Code::Unavailable.because("a new session's id was taken: try again")),
    }
}

/// Clears the live mark, and in the same transaction stores when to look again.
pub(crate) fn release(db: &Connection, id: &SessionId, due: Option<Timestamp>) -> Result<()> {
    let exists = db.run("UPDATE sessions SET live = 0 WHERE id = ?", [id])? > 0;
    due.filter(|_| exists).map_or(Ok(()), |due| timers::set(db, WAKE_TIMER, id.as_str(), due))
}

/// Follow with [`crate::Hub::retire_session`].
pub fn close(db: &Connection, session: &Session) -> Result<()> {
    if db.run("UPDATE sessions SET status = 'closed' WHERE id = ? AND status = 'active'", [&session.id])? > 0
    {
        let sql = "DELETE FROM engaged_threads WHERE thread = ifnull(?3, thread)
                   AND wiring_id IN (SELECT id FROM wirings WHERE agent_id = ?1 AND chat_id = ifnull(?2, chat_id))";
        db.run(sql, params![session.agent_id, session.chat_id, session.thread])?;
    }
    Ok(())
}

/// Follow with [`crate::Hub::erase_session`]; a timer does so if that is cut short.
pub fn delete(db: &Connection, session: &Session, now: Timestamp) -> Result<()> {
    close(db, session)?;
    db.run("DELETE FROM sessions WHERE id = ?", [&session.id])?;
    timers::clear(db, WAKE_TIMER, session.id.as_str())?;
    timers::set(db, ERASE_TIMER, session.id.as_str(), now + std::time::Duration::from_secs(60))
}

pub(crate) fn note_failed_delivery(db: &Connection, session: &SessionId) -> Result<()> {
    db.run("INSERT INTO failed_deliveries VALUES (?) ON CONFLICT DO NOTHING", [session]).map(drop)
}

/// Those in which a delivery has ever failed.
pub fn with_failed_deliveries(db: &Connection) -> Result<Vec<SessionId>> {
    db.rows("SELECT session_id FROM failed_deliveries", [], |row| row.get(0))
}
