//! Agents' cards with options: an answer becomes a row in the session that asked.

mod store;

use std::sync::Arc;

use nacelle_actors::{
    adapter::Click,
    drainer::Posting,
    envelope::Asker,
    policy::engage::Standing,
    registry::hook,
    router::{Disposition, Inbound, Receipt},
    session::Awaited,
    store::{incoming::NewRow, sessions},
};
use nacelle_schema::{
    Result,
    db::Record,
    message::{Kind, Message, Quote},
};

use self::store::Question;
use crate::app::{App, Module};

pub const MODULE: Module = Module {
    commands: |_| {},
    install: |app, registry, _| {
        registry.before_delivery.push(hook(app, remember));
        registry.responses.push(hook(app, answered));
        registry.housekeeping.push(hook(app, |app: App, ()| {
            let now = app.hub.clock.now();
            app.hub.central.write_lazily(move |db| store::prune(db, now))
        }));
    },
};

/// Before the card is sent, so that no click can come first.
async fn remember(app: App, posting: Arc<Posting>) -> Result<()> {
    let card = posting.content.card.clone().filter(|card| !card.options.is_empty());
    let (Some(card), Some(agent_id)) = (card, posting.session.agent_id.clone()) else { return Ok(()) };
    let question = Question {
        id: card.id.clone(),
        outgoing_id: posting.id,
        session_id: posting.session.id.clone(),
        place: posting.place.clone(),
        created_at: app.hub.clock.now(),
        agent_id,
        card,
    };
    app.hub.central.write(move |db| question.insert(db)).await.map(drop)
}

/// The first answer counts, from anyone who could write to the agent in the card's chat.
async fn answered(app: App, (inbound, click): (Arc<Inbound>, Click)) -> Result<Option<Receipt>> {
    let hub = &app.hub;
    let Some(entry) = hub.directory.chat_at(&inbound.instance, &inbound.event.chat) else { return Ok(None) };
    let find = move |db: &rusqlite::Connection| match store::get(db, &click.card)? {
        Some(question) => {
            Ok(sessions::get(db, question.session_id.as_str())?.map(|session| (question, session)))
        }
        None => Ok(None),
    };
    let found = hub.central.read(find).await?.filter(|(question, _)| question.place.chat == entry.chat.id);
    let Some((question, session)) = found else { return Ok(None) };
    let Some(option) = question.card.option(&click.option) else { return Ok(None) };

    let standing = hub.standing(&inbound.user, &question.agent_id).await?;
    let wiring =
        entry.rules.iter().map(|rule| &rule.wiring).find(|wiring| wiring.agent_id == question.agent_id);
    let admitted = match wiring {
        Some(wiring) => hub.registry().gates.refusal(&entry.chat, wiring, standing).is_none(),
        None => standing != Standing::Stranger,
    };
    if !admitted {
        return Ok(None);
    }
    let id = format!("answer:{}", question.id);
    let message = Message {
        kind: Kind::Answer { question: question.outgoing_id },
        // The agent wrote the option, so it must not run as an admin's command.
        sender: inbound.sender(false),
        source: entry.chat.title(),
        text: option.value.clone(),
        quote: Some(Quote { sender: None, text: question.card.title.clone() }),
        attachments: Vec::new(),
    };
    let origin = Asker::Chat(question.place).into();
    let new =
        hub.session(session.key()).store(NewRow { id: id.clone(), trigger: true, origin, message }).await?;
    let outcome = if new { Disposition::Stored } else { Disposition::Duplicate };
    Ok(Some(Receipt {
        awaited: vec![(session.key().into(), Awaited::Row(id))],
        ..Receipt::new(outcome, "answer")
    }))
}
