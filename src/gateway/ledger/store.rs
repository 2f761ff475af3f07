//! The tables `usage` and `audit` of `central.db`.

use nacelle_schema::{
    AgentId, Result, SessionId, Timestamp,
    db::{Record, Sql},
    keyword, record,
};
use rusqlite::{Connection, params, params_from_iter};

/// What one model call used. Each token is in exactly one field.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Tokens {
    pub input: u32,
    pub output: u32,
    pub cache_write: u32,
    pub cache_read: u32,
}

impl Tokens {
    /// What the budget counts.
    pub fn counted(self) -> u64 {
        [self.input, self.output, self.cache_write].map(u64::from).iter().sum()
    }
}

record! {
    pub struct Usage in "usage" {
        pub day: String,
        #[serde(rename = "agent_group_id")]
        pub agent_id: AgentId,
        pub model: String,
        pub calls: u64,
        pub input_tokens: u64,
        pub output_tokens: u64,
        pub cache_write_tokens: u64,
        pub cache_read_tokens: u64,
    }
}

impl Usage {
    pub fn of_call(day: &str, agent: &AgentId, model: &str, tokens: Tokens) -> Self {
        Self {
            day: day.into(),
            agent_id: agent.clone(),
            model: model.into(),
            calls: 1,
            input_tokens: tokens.input.into(),
            output_tokens: tokens.output.into(),
            cache_write_tokens: tokens.cache_write.into(),
            cache_read_tokens: tokens.cache_read.into(),
        }
    }

    pub fn add(&mut self, more: &Self) {
        self.calls += more.calls;
        self.input_tokens += more.input_tokens;
        self.output_tokens += more.output_tokens;
        self.cache_write_tokens += more.cache_write_tokens;
        self.cache_read_tokens += more.cache_read_tokens;
    }
}

pub fn add_usage(db: &Connection, usage: &Usage) -> Result<()> {
    let key = params![usage.day, usage.agent_id, usage.model];
    let mut sum = usage.clone();
    Usage::find(db, "WHERE day = ? AND agent_id = ? AND model = ?", key)?.inspect(|earlier| sum.add(earlier));
    db.run("REPLACE INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?)", params_from_iter(sum.values())).map(drop)
}

pub fn spent(db: &Connection, agent: &AgentId, day: &str) -> Result<u64> {
    let sql = "SELECT sum(input_tokens + output_tokens + cache_write_tokens) FROM usage WHERE day = ? AND agent_id = ?";
    Ok(db.value(sql, params![day, agent])?.unwrap_or(0))
}

pub fn usage_since(db: &Connection, day: &str, agent: Option<&AgentId>) -> Result<Vec<Usage>> {
    Usage::select(
        db,
        "WHERE day >= ?1 AND (?2 IS NULL OR agent_id = ?2) ORDER BY day, agent_id, model",
        params![day, agent],
    )
}

keyword! {
    pub enum Kind {
        /// A model call
        Model = "model",
        /// An outside connection or request
        Web = "web",
        /// A tool call, as the sandbox reported it
        Tool = "tool",
        /// A request for approval, or its outcome
        Approval = "approval",
    }
}

record! {
    pub struct Entry in "audit" {
        pub at: Timestamp,
        #[serde(rename = "agent_group_id")]
        pub agent_id: Option<AgentId>,
        pub session_id: Option<SessionId>,
        pub kind: Kind,
        pub subject: String,
        pub outcome: String,
    }
}

/// Keeps the newest `keep` entries of each agent and kind, so that a flood of one kind erases
/// neither another kind nor another agent's.
pub fn append<'a>(
    db: &Connection,
    agent: &AgentId,
    entries: impl Iterator<Item = &'a Entry>,
    keep: u64,
) -> Result<()> {
    let mut kinds = std::collections::BTreeSet::new();
    for entry in entries {
        entry.insert(db)?;
        kinds.insert(entry.kind);
    }
    kinds.into_iter().try_for_each(|kind| trim(db, Some(agent), kind, keep))
}

/// Approvals are entered by a trigger, and so are trimmed apart from [`append`].
pub fn trim_approvals(db: &Connection, keep: u64) -> Result<()> {
    let agents =
        db.rows("SELECT DISTINCT agent_id FROM audit", [], |row| row.get::<_, Option<AgentId>>(0))?;
    agents.iter().try_for_each(|agent| trim(db, agent.as_ref(), Kind::Approval, keep))
}

fn trim(db: &Connection, agent: Option<&AgentId>, kind: Kind, keep: u64) -> Result<()> {
    let sql = "DELETE FROM audit WHERE agent_id IS ?1 AND kind = ?2 AND id <= \
               (SELECT id FROM audit WHERE agent_id IS ?1 AND kind = ?2 ORDER BY id DESC LIMIT 1 OFFSET ?3)";
    db.run(sql, params![agent, kind, keep]).map(drop)
}

/// The newest `limit`, oldest first.
pub fn entries(
    db: &Connection,
    agent: Option<&AgentId>,
    kind: Option<Kind>,
    limit: u32,
) -> Result<Vec<Entry>> {
    let clause =
        "WHERE (?1 IS NULL OR agent_id = ?1) AND (?2 IS NULL OR kind = ?2) ORDER BY id DESC LIMIT ?3";
    let mut entries = Entry::select(db, clause, params![agent, kind, limit])?;
    entries.reverse();
    entries.sort_by_key(|entry| entry.at);
    Ok(entries)
}
