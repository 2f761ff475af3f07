//! Taking one agent's message to another's session.

use std::fs::File;

use nacelle_actors::{
    Hub, blocking,
    envelope::{Asker, Chain, Origin, ReturnPath, ToAgent},
    registry::Action,
    session::Address,
    store::{agents, effects, files::NewFile, incoming::NewRow, sessions},
};
use nacelle_schema::{
    Code, Result,
    entities::SessionKey,
    message::{Kind, Message, Sender},
    refuse,
    text::fenced,
};
use rusqlite::Connection;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::store;
use crate::{
    app::App,
    modules::approvals::{Applied, Approval, Status},
};

pub(super) const ACTION: &str = "agent_message";
const MAX_HOPS: u32 = 10;
const MAX_MESSAGES: u32 = 50;

#[derive(Clone, Serialize, Deserialize)]
struct Letter {
    id: Uuid,
    from: ReturnPath,
    to: ToAgent,
    chain: Chain,
}

/// The drainer has checked that the sender has a destination, or is replying.
pub(super) async fn send(app: App, Action { id, session, origin, args }: Action) -> Result<()> {
    let (hub, now) = (&app.hub, app.hub.clock.now());
    let to: ToAgent = serde_json::from_value(args)?;
    let Some(agent) = session.agent_id.clone() else {
        refuse!(Forbidden, "the outbox cannot write to an agent")
    };
    if to.content.amends.is_some() {
        refuse!(Invalid, "a message to an agent cannot be edited: send a new one");
    }
    let (sender, receiver) = (hub.directory.agent(&agent)?, hub.directory.agent(&to.agent)?);
    let on_behalf_of = origin.as_ref().and_then(Origin::own_chat).cloned();
    let chain = Origin::chain(origin.as_ref(), &session.id, now);
    let chain = Chain { hops: chain.hops + 1, ..chain };
    let letter =
        Letter { id, from: ReturnPath { agent, session: session.id.clone(), on_behalf_of }, to, chain };

    let title = format!("Agent {} wants to write to agent {}", sender.folder, receiver.folder);
    let files: String =
        letter.to.content.files.iter().map(|file| format!("\n[file: {}]", file.name)).collect();
    let text = fenced(&(letter.to.content.text.clone() + &files));
    let approval = Approval::new(&app, ACTION, id.to_string(), title, text, &letter)?.asked_by(
        &app,
        session.id.clone(),
        origin,
    );
    let admit = move |db: &Connection| {
        if chain.hops > MAX_HOPS || store::count_message(db, chain.id, now)? > MAX_MESSAGES {
            refuse!(
                Forbidden,
                "the loop limit stopped it: agents may exchange {MAX_HOPS} hops or {MAX_MESSAGES} messages until a person speaks again"
            );
        }
        match store::policy(db, &sender.id, &receiver.id)? {
            Some(policy) => Approval { approver: Some(policy.approver), ..approval }.open(db).map(|_| false),
            None => Ok(true),
        }
    };
    match hub.central.write(move |db| effects::once(db, &id.to_string(), now, admit)).await? {
        true => deliver(hub, letter).await,
        false => Ok(()),
    }
}

pub(super) async fn release(app: App, approval: Approval) -> Result<Applied> {
    let approved = approval.status == Status::Approved;
    if approved {
        let letter: Letter = approval.payload()?;
        let (from, to) = (letter.from.agent.clone(), letter.to.agent.clone());
        let destination =
            app.hub.central.read(move |db| agents::destination_to(db, &from, to.as_str())).await?;
        if destination.is_none() && letter.to.path.is_none() {
            refuse!(Forbidden, "the sender no longer has a destination for that agent");
        }
        deliver(&app.hub, letter).await?;
    }
    Ok(Applied { result: String::new(), quiet: approved })
}

/// A reply goes to the session that asked, or to its successor. All else goes to a session kept for
/// the pair, never to one of a human chat.
async fn deliver(hub: &Hub, Letter { id, from, to, chain }: Letter) -> Result<()> {
    let sender = hub.directory.agent(&from.agent)?;
    let asked = match to.path.clone() {
        Some(path) => hub.central.read(move |db| sessions::get(db, path.session.as_str())).await?,
        None => None,
    };
    let on_behalf_of = to.path.filter(|_| asked.is_some()).and_then(|path| path.on_behalf_of);
    let pair = || SessionKey::system(to.agent, "agent", from.agent.as_str());
    let mut address = Address::Key(asked.map_or_else(pair, |session| session.key()));
    let outbox = hub.home.session(&from.session).outbox();
    let mut row = NewRow {
        id: format!("agent:{id}"),
        trigger: true,
        origin: Origin { on_behalf_of, chain: Some(chain), ..Asker::Agent(from).into() },
        message: Message {
            kind: Kind::Agent,
            sender: Sender {
                id: format!("agent:{}", sender.folder),
                name: Some(sender.name.clone()),
                admin: false,
            },
            text: to.content.text,
            ..Message::default()
        },
    };
    if !to.content.files.is_empty() {
        let open =
            move |file: nacelle_schema::message::File| match File::open(outbox.join(file.id.to_string())) {
                Ok(bytes) => Ok(NewFile { name: file.name, media_type: None, bytes: Box::new(bytes) }),
                Err(error) => {
                    Err(Code::NotFound.because(format!("a file of the message cannot be read: {error}")))
                }
            };
        let files = blocking(move || to.content.files.into_iter().map(open).collect());
        address = hub.session(address).enclose(&mut row, files).await?;
    }
    hub.session(address).store(row).await.map(drop)
}
