//! `ncl sessions`: conversations.

use nacelle_actors::{
    envelope::Load,
    store::{chats, incoming, outgoing, sessions},
};
use nacelle_schema::{
    ChatId, Result, SessionId, Timestamp,
    entities::{Session, SessionStatus, Wiring},
    refuse,
};
use rusqlite::Connection;
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    arguments,
    command::{ByGroup, ById, Call, Commands, Reach, no_such},
};

pub fn declare(commands: &mut Commands) {
    const ID: &str = "s-7d20c6b1e4f9";
    commands.resource("sessions", "Conversations, each with its own mailbox and sandbox");
    commands
        .verb("sessions list", "List sessions", list)
        .columns(&["id", "agent", "chat", "thread_id", "status", "live", "created_at"])
        .reach(Reach::Own);
    commands.verb("sessions get", "Show a session", get).example(ID).reach(Reach::Own);
    commands
        .verb("sessions history", "Show a session's latest messages, oldest first", history)
        .example(ID)
        .columns(&["at", "direction", "sender", "status", "text"])
        .reach(Reach::Own);
    commands
        .verb(
            "sessions close",
            "Close a session: it finishes its work, and the next message starts afresh",
            close,
        )
        .example(ID)
        .reach(Reach::Own);
    commands
        .verb("sessions delete", "Stop a session and erase its conversation and attachments", delete)
        .example(ID)
        .reach(Reach::Own);
}

arguments! {
    struct History {
        id: String,
        /// How many messages [default: 50]
        #[arg(long)]
        limit: Option<usize>,
    }
}

#[derive(Serialize)]
struct Named {
    #[serde(flatten)]
    session: Session,
    agent: Option<String>,
    chat: Option<String>,
}

fn named(call: &Call, session: Session) -> Named {
    let directory = &call.hub().directory;
    let agent = session.agent_id.as_ref().and_then(|id| directory.folder(id));
    Named { agent, chat: session.chat_id.as_ref().and_then(|id| directory.title(id)), session }
}

async fn find(call: &Call, id: &str) -> Result<Session> {
    let sought = id.to_owned();
    let session = call.read(move |db| sessions::get(db, &sought)).await?;
    let visible = |session: &Session| session.agent_id.as_ref().is_some_and(|agent| call.sees(agent));
    session.filter(visible).ok_or_else(|| no_such("session", id, "sessions"))
}

async fn list(call: Call, args: ByGroup) -> Result<Vec<Named>> {
    let agent = call.filter(args.group.as_deref())?;
    let sessions = call.read(move |db| sessions::list(db, agent.as_ref(), None)).await?;
    Ok(sessions.into_iter().map(|session| named(&call, session)).collect())
}

async fn get(call: Call, args: ById) -> Result<Named> {
    Ok(named(&call, find(&call, &args.id).await?))
}

#[derive(Serialize)]
struct Said {
    at: Timestamp,
    direction: &'static str,
    sender: String,
    status: &'static str,
    text: String,
}

/// `None` if the caller may read all of the session, else the one chat whose messages it may read there.
async fn readable_chat(call: &Call, session: &Session) -> Result<Option<ChatId>> {
    let Some(audience) = call.audience().await? else { return Ok(None) };
    // A session that spans chats is read one chat at a time, even by itself.
    let is_own = audience.session.id == session.id && (session.chat_id.is_some() || session.thread.is_some());
    if is_own || audience.by_operator || audience.administers(call, session.agent_id.as_ref()) {
        return Ok(None);
    }
    match audience.place {
        Some(own) if session.chat_id.as_ref().is_none_or(|chat| *chat == own.chat) => Ok(Some(own.chat)),
        _ => refuse!(
            Forbidden,
            "that session belongs to another chat, whose history is not for the people in this one: \
             an admin can ask you for it in their direct chat"
        ),
    }
}

async fn history(call: Call, args: History) -> Result<Vec<Said>> {
    let Named { session, agent, .. } = named(&call, find(&call, &args.id).await?);
    let only = readable_chat(&call, &session).await?;
    let limit = args.limit.unwrap_or(50).min(10_000);
    // One chat's messages can lie behind many of others'.
    let depth = if only.is_some() && session.chat_id.is_none() { limit.max(1000) } else { limit };
    let rows = call
        .hub()
        .session(session.id)
        .read(move |db| Ok((incoming::newest(db, depth)?, outgoing::newest(db, depth)?)));
    let (mut received, mut sent) = rows.await?;
    if let Some(chat) = only {
        received.retain(|stored| stored.origin.own_chat().is_some_and(|place| place.chat == chat));
        // A lane is named after its chat, also for a message that was sent to a destination.
        sent.retain(|delivery| {
            delivery.lane == chat.as_str() && delivery.status == outgoing::Status::Delivered
        });
    }
    let received = received.into_iter().rev().map(|stored| {
        let status = if stored.trigger {
            stored.outcome.map_or("pending", |outcome| outcome.as_str())
        } else {
            "context"
        };
        Said {
            at: stored.row.at,
            direction: "in",
            sender: stored.row.message.sender.id,
            status,
            text: stored.row.message.text,
        }
    });
    let sent = sent.into_iter().rev().filter_map(|delivery| {
        let Load::Message { content, .. } = delivery.parcel.load else { return None };
        let (sender, status) = (format!("agent:{}", agent.as_deref()?), delivery.status.as_str());
        Some(Said { at: delivery.at, direction: "out", sender, status, text: content.text })
    });
    let mut said: Vec<_> = received.chain(sent).collect();
    said.sort_by_key(|said| said.at);
    Ok(said.split_off(said.len().saturating_sub(limit)))
}

async fn close(call: Call, args: ById) -> Result<Named> {
    let session = find(&call, &args.id).await?;
    let session = call.write(move |db| sessions::close(db, &session).map(|()| session)).await?;
    call.hub().retire_session(session.id.clone());
    Ok(named(&call, Session { status: SessionStatus::Closed, ..session }))
}

async fn delete(call: Call, args: ById) -> Result<Value> {
    let (session, now) = (find(&call, &args.id).await?, call.now());
    let id = call.write(move |db| sessions::delete(db, &session, now).map(|()| session.id)).await?;
    call.hub().erase_session(id.clone()).await?;
    Ok(json!({ "deleted": id }))
}

/// Returns the sessions that must then be erased.
pub(super) fn remove_dependants(
    db: &Connection,
    wirings: &[Wiring],
    doomed: Vec<Session>,
    now: Timestamp,
) -> Result<Vec<SessionId>> {
    wirings.iter().try_for_each(|wiring| chats::unwire(db, wiring))?;
    doomed.into_iter().map(|session| sessions::delete(db, &session, now).map(|()| session.id)).collect()
}
