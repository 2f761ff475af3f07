//! Chats and their wirings.

use nacelle_schema::{
    AgentId, ChatId, Result, Timestamp, UserId, WiringId,
    db::{Record, Sql},
    entities::{Chat, TargetType, UnknownSenderPolicy, Wiring},
    refuse,
    text::slug,
};
use rusqlite::{Connection, params};

use super::agents;

/// A direct chat that asks before admitting a stranger.
pub fn new(channel_type: &str, instance: &str, platform_id: &str, now: Timestamp) -> Chat {
    Chat {
        id: ChatId::random(),
        channel_type: channel_type.to_owned(),
        instance: instance.to_owned(),
        platform_id: platform_id.to_owned(),
        name: None,
        is_group: false,
        peer: None,
        unknown_sender_policy: UnknownSenderPolicy::RequestApproval,
        rejected: false,
        created_at: now,
    }
}

pub fn all(db: &Connection) -> Result<Vec<Chat>> {
    Chat::select(db, "ORDER BY rowid", [])
}

pub fn get(db: &Connection, id: &ChatId) -> Result<Option<Chat>> {
    Chat::find(db, "WHERE id = ?", [id])
}

pub fn at(db: &Connection, instance: &str, platform_id: &str) -> Result<Option<Chat>> {
    Chat::find(db, "WHERE instance = ? AND platform_id = ?", [instance, platform_id])
}

/// The chat at this one's address, which is this one if there was none.
pub fn ensure(db: &Connection, chat: Chat) -> Result<Chat> {
    chat.insert(db)?;
    Ok(at(db, &chat.instance, &chat.platform_id)?.unwrap_or(chat))
}

/// Gives a chat the platform's new id for it, with its wirings and sessions. An unwired record that an
/// early message made at the new id takes the old one; a wired one is the operator's choice, and stays.
pub fn readdress(db: &Connection, instance: &str, old: &str, new: &str) -> Result<()> {
    let Some(chat) = at(db, instance, old)? else { return Ok(()) };
    let place = |chat: &Chat, platform_id: &str| {
        db.run("UPDATE chats SET platform_id = ? WHERE id = ?", params![platform_id, chat.id]).map(drop)
    };
    match at(db, instance, new)? {
        None => place(&chat, new),
        Some(early) if wirings_of(db, &early.id)?.is_empty() && !wirings_of(db, &chat.id)?.is_empty() => {
            place(&early, early.id.as_str())?;
            place(&chat, new)?;
            place(&early, old)
        }
        Some(_) => Ok(()),
    }
}

pub fn adopt_peer(db: &Connection, id: &ChatId, peer: &UserId) -> Result<()> {
    db.run("UPDATE chats SET peer = ? WHERE id = ? AND peer IS NULL", params![peer, id]).map(drop)
}

/// Oldest first.
pub fn direct_with(db: &Connection, user: &UserId) -> Result<Vec<Chat>> {
    Chat::select(db, "WHERE peer = ? AND NOT is_group ORDER BY rowid", [user])
}

/// Its wirings and sessions must be gone already.
pub fn delete(db: &Connection, id: &ChatId) -> Result<()> {
    agents::remove_destinations_to(db, id.as_str())?;
    db.run("DELETE FROM chats WHERE id = ?", [id]).map(drop)
}

/// `None` lists every agent's.
pub fn wirings(db: &Connection, agent: Option<&AgentId>) -> Result<Vec<Wiring>> {
    Wiring::select(db, "WHERE ?1 IS NULL OR agent_id = ?1 ORDER BY rowid", [agent])
}

pub fn wirings_of(db: &Connection, chat: &ChatId) -> Result<Vec<Wiring>> {
    Wiring::select(db, "WHERE chat_id = ?", [chat])
}

pub fn wiring(db: &Connection, id: &str) -> Result<Option<Wiring>> {
    Wiring::find(db, "WHERE id = ?", [id])
}

pub fn wiring_between(db: &Connection, chat: &ChatId, agent: &AgentId) -> Result<Option<Wiring>> {
    Wiring::find(db, "WHERE chat_id = ? AND agent_id = ?", params![chat, agent])
}

/// Also gives the agent a destination, named after the chat.
pub fn wire(db: &Connection, chat: &Chat, wiring: &Wiring) -> Result<()> {
    if let Some(Wiring { id, .. }) = wiring_between(db, &chat.id, &wiring.agent_id)? {
        refuse!(
            Conflict,
            "this chat and agent are wired already: change that with `ncl wirings update {id}`"
        );
    }
    wiring.insert(db)?;
    if chat.rejected {
        Chat { rejected: false, ..chat.clone() }.update(db)?;
    }
    let name = slug(chat.name.as_ref().unwrap_or(&chat.platform_id), &chat.channel_type);
    let target = (TargetType::Channel, chat.id.as_str());
    agents::ensure_destination(db, &wiring.agent_id, &name, target, wiring.created_at).map(drop)
}

/// Wires the two unless they are wired already.
pub fn ensure_wired(db: &Connection, chat: &Chat, wiring: &Wiring) -> Result<()> {
    if wiring_between(db, &chat.id, &wiring.agent_id)?.is_none() {
        wire(db, chat, wiring)?;
    }
    Ok(())
}

/// The agent also loses its destinations to that chat.
pub fn unwire(db: &Connection, wiring: &Wiring) -> Result<()> {
    let pair = params![wiring.agent_id, wiring.chat_id];
    db.run(
        "DELETE FROM destinations INDEXED BY destinations_by_target WHERE agent_id = ? AND target_id = ?",
        pair,
    )?;
    db.run("DELETE FROM wirings WHERE id = ?", [&wiring.id]).map(drop)
}

pub fn is_engaged(db: &Connection, wiring: &WiringId, thread: &str) -> Result<bool> {
    db.exists("SELECT 1 FROM engaged_threads WHERE wiring_id = ? AND thread = ?", params![wiring, thread])
}

pub fn engage(db: &Connection, wiring: &WiringId, thread: &str) -> Result<()> {
    db.run("INSERT INTO engaged_threads VALUES (?, ?) ON CONFLICT DO NOTHING", params![wiring, thread])
        .map(drop)
}
