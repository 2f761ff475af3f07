//! Approvals: the one way in which anything waits for a person's consent.
//!
//! A request is a row and a timer, written together. The timer sends the card, later expires the
//! request, and after a decision applies it. Each step can be repeated, so a crash loses none.

mod answers;
mod commands;
mod held_commands;
pub mod store;

use nacelle_actors::{
    envelope::{Asker, Place, stable_id},
    registry::hook,
    store::{incoming::NewRow, sessions},
};
use nacelle_schema::{
    Code, Result, UserId,
    entities::Role,
    message::{Content, Message},
};

pub use self::store::{Approval, Status};
use crate::{
    app::{App, Module},
    channels::terminal,
};

pub const MODULE: Module = Module {
    commands: commands::declare,
    install: |app, registry, extensions| {
        registry.timers.insert(
            store::TIMER,
            hook(app, |app: App, id: String| async move { advance(&app, id).await.map(drop) }),
        );
        registry.responses.push(hook(app, answers::clicked));
        registry.interceptors.push(hook(app, answers::typed));
        registry.housekeeping.push(hook(app, |app: App, ()| {
            let now = app.hub.clock.now();
            app.hub.central.write_lazily(move |db| store::prune(db, now))
        }));
        extensions.command_approval = Some(hook(app, held_commands::ask));
        extensions.approval_handlers.insert(held_commands::ACTION, hook(app, held_commands::apply));
    },
};

/// What an approval's handler did.
#[derive(Default)]
pub struct Applied {
    /// For the agent that asked, and for `ncl approvals`.
    pub result: String,
    /// The agent learns of it at its next turn, and is not woken for it.
    pub quiet: bool,
}

impl Approval {
    /// Only the named approver, if there is one.
    fn may_be_decided_by(&self, app: &App, user: &UserId) -> bool {
        match &self.approver {
            Some(approver) => approver == user,
            None => app.hub.directory.is_admin(user, self.agent_id.as_ref()),
        }
    }

    /// The agent's admins, global admins, then owners; those on the request's platform first. The
    /// terminal comes last: it can always be written to, but may not be looked at for days.
    fn approvers(&self, app: &App) -> Vec<UserId> {
        let mut grants = app.hub.directory.grants();
        grants.retain(|grant| grant.agent_id.is_none() || grant.agent_id == self.agent_id);
        grants.sort_by_key(|grant| {
            let platform = grant.user_id.channel_type();
            let elsewhere = self.platform.as_deref() != Some(platform);
            (elsewhere, platform == terminal::CHANNEL, grant.agent_id.is_none(), grant.role == Role::Owner)
        });
        self.approver
            .clone()
            .map_or_else(|| grants.into_iter().map(|grant| grant.user_id).collect(), |named| vec![named])
    }
}

/// Takes a request as far as it can go now.
async fn advance(app: &App, id: String) -> Result<Option<Approval>> {
    let now = app.hub.clock.now();
    let Some(approval) = app.hub.central.write(move |db| store::expire_if_due(db, &id, now)).await? else {
        return Ok(None);
    };
    match approval.status {
        Status::Pending => {
            send_card(app, &approval).await?;
            app.hub.central.write(move |db| store::card_sent(db, &approval.id)).await
        }
        _ if approval.result.is_some() => Ok(Some(approval)),
        _ => conclude(app, approval).await,
    }
}

async fn send_card(app: &App, approval: &Approval) -> Result<()> {
    if approval.silent {
        return Ok(());
    }
    let is_up = |place: &Place| {
        let channel =
            app.hub.directory.chat(&place.chat).and_then(|entry| app.hub.channels.get(&entry.chat.instance));
        channel.is_some_and(|channel| !channel.is_down())
    };
    for approver in approval.approvers(app) {
        if let Some(place) = app.hub.direct_chat(&approver).await?.filter(is_up) {
            // First, since a bare answer finds its card by the chat.
            let (id, chat) = (approval.id.clone(), place.chat.clone());
            app.hub.central.write(move |db| store::set_card_chat(db, &id, &chat)).await?;
            let card = Content { card: Some(approval.card.clone()), ..Content::text(&approval.text) };
            return app.hub.say(stable_id(&["card", &approval.id]), place, None, card).await;
        }
    }
    tracing::warn!("no approver can be reached for {}: see `ncl approvals list`", approval.id);
    Ok(())
}

/// Applies a decision or an expiry, and tells the agent that asked.
async fn conclude(app: &App, approval: Approval) -> Result<Option<Approval>> {
    let handled = match app.extensions().approval_handlers.get(approval.action.as_str()) {
        Some(handler) => handler(approval.clone()).await,
        None => Err(Code::NotFound.because("no module handles it")),
    };
    let (status, applied) = match handled {
        Err(error) if error.code == Code::Unavailable => return Err(error),
        Err(error) => (Status::Failed, Applied { result: error.message, quiet: false }),
        Ok(applied) if approval.status == Status::Approved => (Status::Applied, applied),
        Ok(applied) => (approval.status, applied),
    };
    tell_requester(app, &approval, status, &applied).await?;
    if let Some(chat) = approval.card_chat_id.clone().filter(|_| status == Status::Failed) {
        let text = format!("{} was approved, but failed: {}", approval.id, applied.result);
        app.hub.say(stable_id(&["failed", &approval.id]), chat.into(), None, Content::text(text)).await?;
    }
    app.hub.central.write(move |db| store::concluded(db, &approval.id, status, applied.result)).await
}

async fn tell_requester(app: &App, approval: &Approval, status: Status, applied: &Applied) -> Result<()> {
    let Some(id) = approval.requester.clone() else { return Ok(()) };
    let Some(session) = app.hub.central.read(move |db| sessions::get(db, id.as_str())).await? else {
        return Ok(());
    };
    let own_chat = session
        .chat_id
        .clone()
        .map(|chat| Asker::Chat(Place { chat, thread: session.thread.clone() }).into());
    let Some(origin) = approval.origin.clone().or(own_chat) else { return Ok(()) };
    let outcome = match status {
        Status::Denied => "was denied",
        Status::Expired => "expired unanswered",
        Status::Failed => "was approved, but failed",
        Status::Pending | Status::Approved | Status::Applied => "was approved",
    };
    let text =
        format!("Your request {} ({}) {outcome}. {}", approval.id, approval.card.title, applied.result);
    let row = NewRow {
        id: format!("approval:{}", approval.id),
        trigger: !applied.quiet,
        origin,
        message: Message::notice(text.trim_end()),
    };
    app.hub.session(session.key()).store(row).await.map(drop)
}
