//! Remembered denials, and pairing codes.

use nacelle_schema::{AgentId, ChatId, Result, Timestamp, UserId, db::Sql};
use rusqlite::{Connection, params};

pub(super) fn deny(db: &Connection, chat: &ChatId, user: &UserId) -> Result<()> {
    let sql = "INSERT INTO denied_senders SELECT id, ? FROM chats WHERE id = ? ON CONFLICT DO NOTHING";
    db.run(sql, params![user, chat]).map(drop)
}

pub(super) fn is_denied(db: &Connection, chat: &ChatId, user: &UserId) -> Result<bool> {
    db.exists("SELECT 1 FROM denied_senders WHERE chat_id = ? AND user_id = ?", params![chat, user])
}

pub(super) fn add_code(
    db: &Connection,
    code: &str,
    agent: &AgentId,
    now: Timestamp,
    expires_at: Timestamp,
) -> Result<()> {
    db.run("DELETE FROM pairing_codes WHERE expires_at <= ?", [now])?;
    db.run("INSERT INTO pairing_codes VALUES (?, ?, ?)", params![code, agent, expires_at]).map(drop)
}

/// Uses the code up, and returns the agent that it was made for.
pub(super) fn redeem(db: &Connection, code: &str, now: Timestamp) -> Result<Option<AgentId>> {
    db.value(
        "DELETE FROM pairing_codes WHERE code = ? AND expires_at > ? RETURNING agent_id",
        params![code, now],
    )
}
