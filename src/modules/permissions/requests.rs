//! Asking about a stranger or a new chat, and replaying the held message once it is let in.

use std::time::Duration;

use nacelle_actors::{
    router::{Inbound, Request},
    store::{agents, chats, effects, people},
};
use nacelle_schema::{
    AgentId, ChatId, Code, Result,
    db::Record,
    entities::{Chat, Member, UnknownSenderPolicy, Wiring},
    message::CardOption,
    text::{fenced, preview},
};
use rusqlite::Connection;
use serde::{Deserialize, Serialize};

use super::store;
use crate::{
    app::App,
    command::no_such,
    modules::approvals::{
        Applied, Approval, Status,
        store::{self as approvals, DENY, NEW, option},
    },
};

pub(super) const SENDER: &str = "unknown_sender";
pub(super) const CHAT: &str = "new_chat";
const CONNECT: &str = "connect:";
/// Past this, strangers' requests are only listed in `ncl approvals`.
const CARDS_PER_HOUR: usize = 10;
/// Past this, strangers' messages are only counted in `ncl dropped-messages`.
const MAX_PENDING: usize = 200;
const HELD_CHARS: usize = 16_000;
const HELD_BYTES: usize = 256 << 10;
const AGENTS_ON_CARD: usize = 8;

#[derive(Serialize, Deserialize)]
struct Held {
    chat: ChatId,
    inbound: Inbound,
}

/// Whether this very message is now held. A request holds only the first.
pub(super) async fn ask(app: App, Request { inbound, chat, agent }: Request) -> Result<bool> {
    let held = Held { chat: chat.id.clone(), inbound: capped(&inbound) };
    let (name, said) = (inbound.sender(false).name.unwrap_or_default(), preview(&inbound.event.text, 300));
    let text = fenced(&format!("chat: {}\nfrom: {} {name}\n\n{said}", chat.title(), inbound.user));
    let mut approval = match agent {
        Some(_) if chat.unknown_sender_policy != UnknownSenderPolicy::RequestApproval => return Ok(false),
        Some(agent) => {
            let title =
                format!("A new sender wants to talk to agent {}", app.hub.directory.agent(&agent)?.folder);
            let subject = format!("sender {} {}", chat.id, inbound.user);
            Approval { agent_id: Some(agent), ..Approval::new(&app, SENDER, subject, title, text, &held)? }
        }
        None => {
            let title =
                format!("A new {} chat wants an agent", if chat.is_group { "group" } else { "direct" });
            let text = format!(
                "{text}\nConnecting admits this sender. An agent's memory is shared by all its chats."
            );
            let mut approval = Approval::new(&app, CHAT, format!("chat {}", chat.id), title, text, &held)?;
            approval.card.options = chat_options(&app, &chat);
            approval
        }
    };
    approval.platform = Some(chat.channel_type);
    let open = move |db: &Connection| {
        if let Some(open) = approvals::open_about(db, &approval.subject)? {
            let is_held = open.payload::<Held>()?.inbound.event.id == inbound.event.id;
            // Its replay can engage a second agent, whose admins have yet to be asked.
            if !is_held || open.status != Status::Approved {
                return Ok(is_held && open.status == Status::Pending);
            }
        }
        let (pending, cards) = approvals::by_strangers(db, approval.created_at - Duration::from_secs(3600))?;
        let rejected = chats::get(db, &chat.id)?.is_none_or(|chat| chat.rejected);
        if pending >= MAX_PENDING || rejected || store::is_denied(db, &chat.id, &inbound.user)? {
            return Ok(false);
        }
        Approval { silent: cards >= CARDS_PER_HOUR, ..approval }.open(db).map(|_| true)
    };
    app.hub.central.write(open).await
}

fn capped(inbound: &Inbound) -> Inbound {
    let mut inbound = inbound.clone();
    let event = &mut inbound.event;
    event.text = preview(&event.text, HELD_CHARS).into_owned();
    if serde_json::to_vec(event).map_or(true, |json| json.len() > HELD_BYTES) {
        (event.attachments, event.quote, event.sender_name, event.chat_name) = Default::default();
        event.text += "\n[What came with this message was too large to hold for approval.]";
    }
    inbound
}

/// A group is another audience, so it is offered an agent of its own first.
fn chat_options(app: &App, chat: &Chat) -> Vec<CardOption> {
    let agents = app.hub.directory.agents().into_iter().take(AGENTS_ON_CARD);
    let mut options: Vec<_> = agents
        .map(|agent| option(format!("{CONNECT}{}", agent.folder), format!("Connect to {}", agent.folder)))
        .collect();
    options.insert(if chat.is_group { 0 } else { options.len() }, option(NEW, "Create a new agent"));
    options.push(option(DENY, "Reject"));
    options
}

fn admit(db: &Connection, inbound: &Inbound, agent_id: AgentId, approval: &Approval) -> Result<()> {
    let created_at = approval.created_at;
    people::ensure_user(db, &inbound.user, inbound.sender(false).name.as_deref(), created_at)?;
    people::add_member(db, &Member { user_id: inbound.user.clone(), agent_id, created_at }).map(drop)
}

/// Makes the change once, and replays the held message if it was approved.
async fn conclude(
    app: &App,
    approval: Approval,
    change: impl FnOnce(&Connection, &Approval, &Held) -> Result<String> + Send + 'static,
) -> Result<Applied> {
    let (held, status, now) = (approval.payload::<Held>()?, approval.status, app.hub.clock.now());
    if status == Status::Expired {
        return Ok(Applied::default());
    }
    let inbound = held.inbound.clone();
    let result = app
        .hub
        .central
        .write(move |db| effects::once(db, &approval.id, now, |db| change(db, &approval, &held)))
        .await?;
    if status == Status::Approved {
        app.hub.replay(inbound).await?;
    }
    Ok(Applied { result, quiet: true })
}

pub(super) async fn admit_sender(app: App, approval: Approval) -> Result<Applied> {
    conclude(&app, approval, |db, approval, Held { chat, inbound }| match approval.agent_id.clone() {
        Some(agent) if approval.status == Status::Approved => {
            admit(db, inbound, agent, approval).map(|()| format!("{} is now a member.", inbound.user))
        }
        _ => store::deny(db, chat, &inbound.user)
            .map(|()| "They cause no more cards; `ncl members add` admits them.".into()),
    })
    .await
}

pub(super) async fn connect_chat(app: App, approval: Approval) -> Result<Applied> {
    let (directory, now) = (app.hub.directory.clone(), app.hub.clock.now());
    conclude(&app, approval, move |db, approval, held| {
        let chat =
            chats::get(db, &held.chat)?.ok_or_else(|| Code::NotFound.because("the chat has been deleted"))?;
        let folder = approval.choice.as_deref().and_then(|choice| choice.strip_prefix(CONNECT));
        let agent = match (folder, &approval.typed) {
            (Some(folder), _) => {
                directory.agent_named(folder).ok_or_else(|| no_such("agent", folder, "groups"))?
            }
            (None, Some(name)) => agents::create_named(db, name, now)?.into(),
            (None, None) if !chats::wirings_of(db, &chat.id)?.is_empty() => {
                return Ok("The message is dropped. The chat has been wired meanwhile, and stays so.".into());
            }
            (None, None) => {
                return Chat { rejected: true, ..chat }.update(db).map(|()| "The chat is silenced.".into());
            }
        };
        let wiring = Wiring::new(chat.id.clone(), agent.id.clone(), now);
        chats::ensure_wired(db, &chat, &if chat.is_group { wiring } else { wiring.always() })?;
        admit(db, &held.inbound, agent.id.clone(), approval)
            .map(|()| format!("Connected to agent {}.", agent.folder))
    })
    .await
}
