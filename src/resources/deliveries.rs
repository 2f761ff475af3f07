//! `ncl deliveries` and `ncl dropped-messages`: what did not get out, and what did not get in.

use std::collections::BTreeSet;

use nacelle_actors::{
    Hub,
    envelope::Load,
    store::{
        outgoing::{self, Delivery, Status},
        people::{self, Dropped},
        sessions,
    },
};
use nacelle_schema::{Code, Result, SessionId, Timestamp, refuse, text::preview};
use serde::Serialize;
use uuid::Uuid;

use crate::{
    arguments,
    command::{ById, Call, Commands, Nothing, Reach, no_such},
};

pub fn declare(commands: &mut Commands) {
    commands.resource("deliveries", "Outgoing messages that are pending or have failed");
    commands
        .verb("deliveries list", "List pending and failed deliveries", list)
        .example("--status failed")
        .columns(&["id", "status", "what", "attempts", "error", "created_at"])
        .reach(Reach::Global);
    commands
        .verb("deliveries retry", "Send a failed delivery again, from the part where it stopped", retry)
        .example("0199c2f1-7a4e-7c31-9d52-3be8a6f04d17")
        .offline_note("It is sent once `ncl serve` runs.")
        .reach(Reach::Global);

    commands.resource("dropped-messages", "Whose messages were refused, and why");
    commands
        .verb("dropped-messages list", "List them, counted by chat, sender and reason", dropped)
        .columns(&["chat", "user_id", "reason", "count", "last_at"])
        .reach(Reach::Global);
}

arguments! {
    struct List {
        #[arg(long)]
        status: Option<Status>,
    }
}

#[derive(Serialize)]
struct Listed {
    id: Uuid,
    session_id: SessionId,
    status: Status,
    what: String,
    /// Its beginning. Agents are not shown it, since it may be for another chat.
    text: Option<String>,
    attempts: u32,
    error: Option<String>,
    created_at: Timestamp,
    retry_at: Option<Timestamp>,
}

fn listed(call: &Call, session_id: SessionId, delivery: Delivery) -> Listed {
    let Delivery { id, at, status, progress, retry_at, deliver_after, parcel, .. } = delivery;
    let text = match &parcel.load {
        Load::Message { content, .. } if call.peer().is_none() => {
            Some(preview(&content.text, 200).into_owned())
        }
        _ => None,
    };
    Listed {
        what: call.hub().describe(&parcel.load),
        attempts: progress.failures,
        error: progress.error,
        created_at: at,
        retry_at: retry_at.or(deliver_after),
        id,
        session_id,
        status,
        text,
    }
}

/// Stands for a session's rows, so that one broken file neither hides them nor fails the whole list.
fn unreadable(call: &Call, session_id: SessionId) -> Listed {
    Listed {
        id: Uuid::nil(),
        status: Status::Pending,
        what: format!("Whatever session {session_id} holds"),
        text: None,
        attempts: 0,
        error: Some("it cannot be read: `ncl status` says why".into()),
        created_at: call.now(),
        retry_at: None,
        session_id,
    }
}

/// Each session that may have undelivered rows. One that failed just now is still live.
async fn candidates(hub: &Hub) -> Result<BTreeSet<SessionId>> {
    hub.central
        .read(|db| {
            Ok(sessions::unfinished(db)?.into_iter().chain(sessions::with_failed_deliveries(db)?).collect())
        })
        .await
}

async fn list(call: Call, args: List) -> Result<Vec<Listed>> {
    if args.status == Some(Status::Delivered) {
        refuse!(Invalid, "delivered messages are listed by session: use `ncl sessions history`");
    }
    let mut all = Vec::new();
    for id in candidates(call.hub()).await? {
        match call.hub().session(id.clone()).read(outgoing::undelivered).await {
            Ok(rows) => all.extend(rows.into_iter().map(|row| listed(&call, id.clone(), row))),
            Err(error) if error.code == Code::NotFound => {}
            Err(_) => all.push(unreadable(&call, id)),
        }
    }
    all.retain(|listed| args.status.is_none_or(|status| status == listed.status));
    all.sort_by_key(|listed| listed.created_at);
    Ok(all)
}

async fn retry(call: Call, args: ById) -> Result<Listed> {
    let failed = list(call.clone(), List { status: Some(Status::Failed) }).await?;
    let found = failed.into_iter().find(|listed| listed.id.to_string() == args.id.to_lowercase());
    let Listed { id, session_id, .. } =
        found.ok_or_else(|| no_such("failed delivery", &args.id, "deliveries"))?;
    call.permit()?;
    let now = call.now();
    match call.hub().session(session_id.clone()).write(move |db| outgoing::revive(db, id, now)).await? {
        Some(delivery) => Ok(listed(&call, session_id, delivery)),
        None => refuse!(Conflict, "it is being retried already"),
    }
}

#[derive(Serialize)]
struct InChat {
    #[serde(flatten)]
    dropped: Dropped,
    chat: Option<String>,
}

async fn dropped(call: Call, _: Nothing) -> Result<Vec<InChat>> {
    let in_chat = |dropped: Dropped| InChat { chat: call.hub().directory.title(&dropped.chat_id), dropped };
    Ok(call.read(people::dropped).await?.into_iter().map(in_chat).collect())
}
