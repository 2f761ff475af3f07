//! Agents and their destinations.

use nacelle_schema::{
    AgentId, Folder, Result, Timestamp,
    db::{Record, Sql},
    entities::{Agent, AgentConfig, Destination, TargetType},
    ids::random_id,
    refuse,
    text::slug,
};
use rusqlite::{Connection, params};

const MAX_INSTRUCTIONS: usize = 100 << 10;

pub fn all(db: &Connection) -> Result<Vec<Agent>> {
    Agent::select(db, "ORDER BY rowid", [])
}

pub fn get(db: &Connection, id: &AgentId) -> Result<Option<Agent>> {
    Agent::find(db, "WHERE id = ?", [id])
}

pub fn check(name: &str, instructions: &str) -> Result<()> {
    if name.trim().is_empty() || name.chars().count() > 100 || name.contains(char::is_control) {
        refuse!(Invalid, "an agent's name must be one line of 1 to 100 characters");
    }
    if instructions.len() > MAX_INSTRUCTIONS {
        refuse!(
            Invalid,
            "instructions can be {} KiB at most: put the rest in the workspace",
            MAX_INSTRUCTIONS >> 10
        );
    }
    Ok(())
}

pub fn save(db: &Connection, agent: &Agent) -> Result<()> {
    check(&agent.name, &agent.instructions)?;
    agent.update(db)
}

pub fn create(db: &Connection, name: String, folder: Folder, now: Timestamp) -> Result<Agent> {
    check(&name, "")?;
    let (instructions, config) = (String::new(), AgentConfig::default());
    let agent = Agent { id: AgentId::random(), name, folder, instructions, config, created_at: now };
    if !agent.insert(db)? {
        refuse!(Conflict, "an agent with the folder {} exists already: choose another folder", agent.folder);
    }
    Ok(agent)
}

/// With a folder made from its name and four random digits.
pub fn create_named(db: &Connection, name: &str, now: Timestamp) -> Result<Agent> {
    // A deleted agent's workspace stays, and must not become this one's by a match of names.
    create(db, name.to_owned(), random_id(&slug(name, "agent"), 4).parse()?, now)
}

/// Its wirings and sessions must be gone already.
pub fn delete(db: &Connection, id: &AgentId) -> Result<()> {
    remove_destinations_to(db, id.as_str())?;
    db.run("DELETE FROM agents WHERE id = ?", [id]).map(drop)
}

/// `None` lists every agent's.
pub fn destinations(db: &Connection, agent: Option<&AgentId>) -> Result<Vec<Destination>> {
    Destination::select(db, "WHERE ?1 IS NULL OR agent_id = ?1", [agent])
}

pub fn first_destinations(db: &Connection, agent: &AgentId, limit: usize) -> Result<Vec<Destination>> {
    Destination::select(db, "WHERE agent_id = ? LIMIT ?", params![agent, limit])
}

pub fn destination(db: &Connection, agent: &AgentId, name: &str) -> Result<Option<Destination>> {
    Destination::find(db, "WHERE agent_id = ? AND local_name = ?", params![agent, name])
}

pub fn destination_to(db: &Connection, agent: &AgentId, target: &str) -> Result<Option<Destination>> {
    Destination::find(
        db,
        "INDEXED BY destinations_by_target WHERE agent_id = ? AND target_id = ?",
        params![agent, target],
    )
}

/// The agent's destination for this target, made under a free name like `name` if it has none.
pub fn ensure_destination(
    db: &Connection,
    agent: &AgentId,
    name: &str,
    (target_type, target): (TargetType, &str),
    now: Timestamp,
) -> Result<Destination> {
    if let Some(known) = destination_to(db, agent, target)? {
        return Ok(known);
    }
    let mut destination = Destination {
        agent_id: agent.clone(),
        local_name: name.to_owned(),
        target_type,
        target_id: target.to_owned(),
        created_at: now,
    };
    while !destination.insert(db)? {
        destination.local_name = random_id(name, 4);
    }
    Ok(destination)
}

pub fn remove_destination(db: &Connection, agent: &AgentId, name: &str) -> Result<bool> {
    Ok(db.run("DELETE FROM destinations WHERE agent_id = ? AND local_name = ?", params![agent, name])? > 0)
}

pub(super) fn remove_destinations_to(db: &Connection, target: &str) -> Result<()> {
    db.run("DELETE FROM destinations WHERE target_id = ?", [target]).map(drop)
}
