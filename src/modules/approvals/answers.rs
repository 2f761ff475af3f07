//! Decisions that arrive from a chat: a click, a typed answer, or a new agent's name.

use std::sync::Arc;

use nacelle_actors::{
    adapter::Click,
    envelope::Place,
    router::{Disposition, Inbound, Receipt},
    store::{agents, effects},
};
use nacelle_schema::{Code, Result};

use super::store::{self, Approval, DENY, Decision, NEW, Status};
use crate::app::App;

const REASON: &str = "approval_answer";

/// A bare option names no card, so if it is delivered again it must not answer the next one.
fn effect_of(inbound: &Inbound) -> String {
    format!("answer {:?}", (&inbound.instance, &inbound.event.chat, &inbound.event.id))
}

/// Anyone else's answer is left unclaimed, so that they learn nothing.
pub(super) async fn clicked(app: App, (inbound, click): (Arc<Inbound>, Click)) -> Result<Option<Receipt>> {
    let approval = app.hub.central.read(move |db| store::get(db, &click.card)).await?;
    let Some(approval) = approval.filter(|approval| approval.may_be_decided_by(&app, &inbound.user)) else {
        return Ok(None);
    };
    let option = match click.option.to_lowercase().as_str() {
        "yes" | "approve" => approval.plain_yes(),
        "no" => approval.card.option(DENY),
        answer => approval.card.option(answer),
    };
    match option {
        Some(option) => decide(&app, &inbound, &approval, &option.value, None).await,
        None => {
            reply(&app, &inbound, &format!("Answer {} with one of: {}.", approval.id, approval.choices()))
                .await
        }
    }
}

/// An admin's direct message that is a name which was asked for, or just an option of the one open card.
pub(super) async fn typed(app: App, inbound: Arc<Inbound>) -> Result<Option<Receipt>> {
    let (event, user) = (&inbound.event, inbound.user.clone());
    let text = event.text.trim();
    if !event.direct
        || !app.hub.directory.has_role(&user)
        || text.starts_with('/')
        || agents::check(text, "").is_err()
    {
        return Ok(None);
    }
    let Some(entry) = app.hub.directory.chat_at(&inbound.instance, &event.chat) else { return Ok(None) };
    let effect = effect_of(&inbound);
    let open = move |db: &rusqlite::Connection| {
        let repeated = effects::has_happened(db, &effect)?;
        Ok((repeated, store::awaiting_name_from(db, &user)?, store::pending_in(db, &entry.chat.id)?))
    };
    let (repeated, unnamed, mut cards) = app.hub.central.read(open).await?;
    if repeated {
        return Ok(Some(Receipt::new(Disposition::Duplicate, REASON)));
    }
    cards.retain(|card| card.may_be_decided_by(&app, &inbound.user));
    if let [card] = cards.as_slice()
        && let Some(option) = card.card.option(text)
    {
        return decide(&app, &inbound, card, &option.value, None).await;
    }
    match unnamed.filter(|approval| approval.may_be_decided_by(&app, &inbound.user)) {
        Some(approval) => decide(&app, &inbound, &approval, NEW, Some(text.to_owned())).await,
        None => Ok(None),
    }
}

/// The timer applies it: a replay from here could wait for the very chat that is being routed.
async fn decide(
    app: &App,
    inbound: &Inbound,
    approval: &Approval,
    choice: &str,
    name: Option<String>,
) -> Result<Option<Receipt>> {
    let (id, now) = (approval.id.clone(), app.hub.clock.now());
    let decision =
        Decision { choice: choice.to_owned(), name, by: inbound.user.clone(), at: now, apply_at: now };
    let effect = effect_of(inbound);
    let record = move |db: &rusqlite::Connection| {
        effects::once(db, &effect, now, |_| Ok(()))?;
        store::decide(db, &id, decision)
    };
    let text = match app.hub.central.write(record).await {
        Ok(Approval { status: Status::Pending, .. }) => {
            "What shall the new agent be called? Send its name as a direct message.".into()
        }
        Ok(Approval { status: Status::Denied, card, .. }) => format!("Denied: {}", card.title),
        Ok(Approval { card, .. }) => format!("Approved: {}", card.title),
        Err(error) if error.code == Code::Conflict => format!("Nothing changed: {error}."),
        Err(error) => return Err(error),
    };
    reply(app, inbound, &text).await
}

async fn reply(app: &App, inbound: &Inbound, text: &str) -> Result<Option<Receipt>> {
    match app.hub.directory.chat_at(&inbound.instance, &inbound.event.chat) {
        Some(entry) => {
            let place = Place { chat: entry.chat.id.clone(), thread: inbound.event.thread.clone() };
            app.hub.answer(inbound, place, REASON, text).await.map(Some)
        }
        None => Ok(Some(Receipt::new(Disposition::Handled, REASON))),
    }
}
