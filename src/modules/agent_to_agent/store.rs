//! Per-pair policies, and how many messages each chain has had.

use std::time::Duration;

use nacelle_schema::{
    AgentId, Result, Timestamp, UserId,
    db::{Record, Sql},
    record,
};
use rusqlite::{Connection, params};
use uuid::Uuid;

record! {
    /// Each message from one agent to the other needs this person's approval.
    pub(super) struct Policy in "agent_policies" {
        pub from_agent_id: AgentId,
        pub to_agent_id: AgentId,
        pub approver: UserId,
    }
}

pub(super) fn policies(db: &Connection) -> Result<Vec<Policy>> {
    Policy::select(db, "", [])
}

pub(super) fn policy(db: &Connection, from: &AgentId, to: &AgentId) -> Result<Option<Policy>> {
    Policy::find(db, "WHERE from_agent_id = ? AND to_agent_id = ?", [from, to])
}

pub(super) fn remove_policy(db: &Connection, from: &AgentId, to: &AgentId) -> Result<bool> {
    Ok(db.run("DELETE FROM agent_policies WHERE from_agent_id = ? AND to_agent_id = ?", [from, to])? > 0)
}

/// Returns the chain's count, this message included.
pub(super) fn count_message(db: &Connection, chain: Uuid, now: Timestamp) -> Result<u32> {
    let sql = "INSERT INTO agent_chains VALUES (?1, 1, ?2)
               ON CONFLICT DO UPDATE SET messages = messages + 1, last_at = ?2 RETURNING messages";
    Ok(db.value(sql, params![chain.to_string(), now])?.unwrap_or(1))
}

pub(super) fn prune_chains(db: &Connection, now: Timestamp) -> Result<()> {
    db.run("DELETE FROM agent_chains WHERE last_at < ?", [now - Duration::from_secs(30 * 24 * 3600)])
        .map(drop)
}
