//! Which rows of `central.db` have changed, noted by triggers on the writing connection.

use nacelle_schema::{AgentId, ChatId, Result, UserId, db::Sql};
use rusqlite::Connection;

pub enum Change {
    Agent(AgentId),
    /// The chat itself, or one of its wirings.
    Chat(ChatId),
    Roles(UserId),
    Timers,
}

pub fn track(db: &Connection) -> Result<()> {
    let mut sql =
        "CREATE TEMP TABLE changed (kind TEXT, key TEXT, PRIMARY KEY (kind, key)) WITHOUT ROWID;".to_owned();
    for (table, kind, key) in [
        ("agents", "agent", "id"),
        ("destinations", "agent", "agent_id"),
        ("chats", "chat", "id"),
        ("wirings", "chat", "chat_id"),
        ("roles", "roles", "user_id"),
        ("timers", "timers", "kind"),
    ] {
        for (event, row) in [("INSERT", "new"), ("UPDATE", "new"), ("DELETE", "old")] {
            sql += &format!(
                "CREATE TEMP TRIGGER {table}_{event} AFTER {event} ON main.{table}
                 BEGIN INSERT INTO changed VALUES ('{kind}', {row}.{key}) ON CONFLICT DO NOTHING; END;"
            );
        }
    }
    Ok(db.execute_batch(&sql)?)
}

/// Forgets the changes only if `apply` succeeds for all.
pub fn take(db: &Connection, apply: impl FnMut(Change) -> Result<()>) -> Result<()> {
    let changes = db.rows("SELECT kind, key FROM changed", [], |row| {
        Ok(match row.get_ref(0)?.as_str()? {
            "agent" => Change::Agent(row.get(1)?),
            "chat" => Change::Chat(row.get(1)?),
            "roles" => Change::Roles(row.get(1)?),
            _ => Change::Timers,
        })
    })?;
    if changes.is_empty() {
        return Ok(());
    }
    changes.into_iter().try_for_each(apply)?;
    db.run("DELETE FROM changed", []).map(drop)
}
