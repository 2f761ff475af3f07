//! Users, their roles and memberships, and the record of whose messages were dropped.

use nacelle_schema::{
    AgentId, ChatId, Result, Timestamp, UserId,
    db::{Record, Sql},
    entities::{Grant, Member, Role, User},
    keyword, record,
};
use rusqlite::{Connection, params};

pub fn users(db: &Connection) -> Result<Vec<User>> {
    User::select(db, "", [])
}

pub fn user(db: &Connection, id: &UserId) -> Result<Option<User>> {
    User::find(db, "WHERE id = ?", [id])
}

/// A name that is known already stays.
pub fn ensure_user(db: &Connection, id: &UserId, name: Option<&str>, now: Timestamp) -> Result<()> {
    let sql = "INSERT INTO users VALUES (?1, ?2, ?3)
               ON CONFLICT DO UPDATE SET name = ?2 WHERE name IS NULL AND ?2 IS NOT NULL";
    db.run(sql, params![id, name, now]).map(drop)
}

pub fn grants(db: &Connection) -> Result<Vec<Grant>> {
    Grant::select(db, "ORDER BY rowid", [])
}

pub fn grants_of(db: &Connection, user: &UserId) -> Result<Vec<Grant>> {
    Grant::select(db, "WHERE user_id = ?", [user])
}

/// Creates the user if new. False if they had the role already.
pub fn grant(db: &Connection, grant: &Grant) -> Result<bool> {
    ensure_user(db, &grant.user_id, None, grant.created_at)?;
    grant.insert(db)
}

pub fn revoke(db: &Connection, user: &UserId, role: Role, agent: Option<&AgentId>) -> Result<bool> {
    Ok(db.run(
        "DELETE FROM roles WHERE user_id = ? AND role = ? AND agent_id IS ?",
        params![user, role, agent],
    )? > 0)
}

/// `None` lists every agent's.
pub fn members(db: &Connection, agent: Option<&AgentId>) -> Result<Vec<Member>> {
    Member::select(db, "WHERE ?1 IS NULL OR agent_id = ?1", [agent])
}

pub fn is_member(db: &Connection, user: &UserId, agent: &AgentId) -> Result<bool> {
    db.exists("SELECT 1 FROM members WHERE user_id = ? AND agent_id = ?", params![user, agent])
}

/// Creates the user if new. False if they were a member already.
pub fn add_member(db: &Connection, member: &Member) -> Result<bool> {
    ensure_user(db, &member.user_id, None, member.created_at)?;
    member.insert(db)
}

pub fn remove_member(db: &Connection, user: &UserId, agent: &AgentId) -> Result<bool> {
    Ok(db.run("DELETE FROM members WHERE user_id = ? AND agent_id = ?", params![user, agent])? > 0)
}

keyword! {
    pub enum DropReason {
        NoAgentWired = "no_agent_wired",
        ChatRejected = "chat_rejected",
        UnknownSender = "unknown_sender",
        SenderScope = "sender_scope",
    }
}

record! {
    pub struct Dropped in "dropped_messages" {
        #[serde(rename = "messaging_group_id")]
        pub chat_id: ChatId,
        pub user_id: UserId,
        pub reason: DropReason,
        pub count: i64,
        pub first_at: Timestamp,
        pub last_at: Timestamp,
    }
}

pub fn record_dropped(
    db: &Connection,
    chat: &ChatId,
    user: &UserId,
    reason: DropReason,
    now: Timestamp,
) -> Result<()> {
    let sql = "INSERT INTO dropped_messages VALUES (?1, ?2, ?3, 1, ?4, ?4)
               ON CONFLICT DO UPDATE SET count = count + 1, last_at = ?4";
    db.run(sql, params![chat, user, reason, now]).map(drop)
}

/// Newest first.
pub fn dropped(db: &Connection) -> Result<Vec<Dropped>> {
    Dropped::select(db, "ORDER BY last_at DESC", [])
}

/// Also keeps no more than the newest 10,000 or so.
pub(crate) fn prune_dropped(db: &Connection, before: Timestamp) -> Result<()> {
    let sql = "DELETE FROM dropped_messages WHERE last_at < ?
               OR last_at < (SELECT last_at FROM dropped_messages ORDER BY last_at DESC LIMIT 1 OFFSET 10000)";
    db.run(sql, [before]).map(drop)
}
