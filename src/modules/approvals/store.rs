//! Requests and their states: pending, then approved and applied, or denied, expired or failed.

use std::time::Duration;

use nacelle_actors::{envelope::Origin, store::timers};
use nacelle_schema::{
    AgentId, ChatId, Result, SessionId, Timestamp, UserId,
    db::{Record, Sql},
    ids::random_id,
    keyword,
    message::{Card, CardOption},
    record, refuse,
};
use rusqlite::{Connection, params};
use serde::{Serialize, de::DeserializeOwned};

use crate::{app::App, command::no_such};

pub(super) const TIMER: &str = "approval";
pub const ALLOW: &str = "allow";
pub const DENY: &str = "deny";
/// An option with this value asks the approver for a name before it counts.
pub const NEW: &str = "new";
const KEPT_FOR: Duration = Duration::from_secs(90 * 24 * 3600);
const MAX_PENDING_PER_SESSION: usize = 20;

keyword! {
    pub enum Status {
        Pending = "pending",
        /// Decided, and not yet applied
        Approved = "approved",
        Applied = "applied",
        Denied = "denied",
        Expired = "expired",
        /// Approved, but it could not be applied
        Failed = "failed",
    }
}

record! {
    pub struct Approval in "approvals" {
        pub id: String,
        /// Names its handler.
        pub action: String,
        pub subject: String,
        /// The agent whose admins may decide. Unset: only global admins and owners.
        #[serde(rename = "agent_group_id")]
        pub agent_id: Option<AgentId>,
        pub status: Status,
        pub card: Card,
        pub text: String,
        /// JSON for the handler, dropped once it has run. The card shows it with secrets masked.
        #[serde(skip)]
        pub payload: String,
        /// The session that is told the outcome.
        #[serde(rename = "session_id")]
        pub requester: Option<SessionId>,
        #[serde(skip)]
        pub origin: Option<Origin>,
        pub approver: Option<UserId>,
        #[serde(skip)]
        pub platform: Option<String>,
        /// No card is sent: it is only in `ncl approvals`.
        #[serde(skip)]
        pub silent: bool,
        #[serde(skip)]
        pub card_chat_id: Option<ChatId>,
        pub choice: Option<String>,
        /// The name that [`NEW`] asked for.
        #[serde(skip)]
        pub typed: Option<String>,
        pub decided_by: Option<UserId>,
        /// Set once nothing is left to do.
        pub result: Option<String>,
        pub created_at: Timestamp,
        pub expires_at: Timestamp,
    }
}

pub fn option(value: impl Into<String>, label: impl Into<String>) -> CardOption {
    CardOption { value: value.into(), label: label.into() }
}

impl Approval {
    /// An Allow/Deny request. `text` shows all that will be applied.
    pub fn new(
        app: &App,
        action: &str,
        subject: String,
        title: String,
        text: String,
        payload: &impl Serialize,
    ) -> Result<Self> {
        let (id, now) = (random_id("ap", 10), app.hub.clock.now());
        Ok(Self {
            card: Card { id: id.clone(), title, options: vec![option(ALLOW, "Allow"), option(DENY, "Deny")] },
            id,
            action: action.to_owned(),
            subject,
            agent_id: None,
            status: Status::Pending,
            text,
            payload: serde_json::to_string(payload)?,
            requester: None,
            origin: None,
            approver: None,
            platform: None,
            silent: false,
            card_chat_id: None,
            choice: None,
            typed: None,
            decided_by: None,
            result: None,
            created_at: now,
            expires_at: now + app.settings.approvals.expire_after,
        })
    }

    /// The same, asked by an agent's session while it answered the row with this origin.
    pub fn asked_by(self, app: &App, session: SessionId, origin: Option<Origin>) -> Self {
        let chat =
            origin.as_ref().and_then(Origin::own_chat).and_then(|place| app.hub.directory.chat(&place.chat));
        Self {
            requester: Some(session),
            origin,
            platform: chat.map(|entry| entry.chat.channel_type.clone()),
            ..self
        }
    }

    pub fn payload<T: DeserializeOwned>(&self) -> Result<T> {
        Ok(serde_json::from_str(&self.payload)?)
    }

    /// Stores it, and has its card sent. Returns its id.
    pub fn open(self, db: &Connection) -> Result<String> {
        let sql = "SELECT count(*) FROM approvals WHERE status = 'pending' AND requester = ?";
        if db.value::<usize>(sql, [&self.requester])? >= Some(MAX_PENDING_PER_SESSION) {
            refuse!(
                Forbidden,
                "{MAX_PENDING_PER_SESSION} of this session's requests await approval: wait for their outcomes"
            );
        }
        if !self.insert(db)? {
            refuse!(Unavailable, "a new request's id was taken: try again");
        }
        timers::set(db, TIMER, &self.id, self.created_at)?;
        Ok(self.id)
    }

    /// The option that a plain "approve" means, if there is just one.
    pub(super) fn plain_yes(&self) -> Option<&CardOption> {
        let mut yes = self.card.options.iter().filter(|option| ![DENY, NEW].contains(&option.value.as_str()));
        yes.next().filter(|_| yes.next().is_none())
    }

    pub(super) fn choices(&self) -> String {
        self.card.options.iter().map(|option| option.value.as_str()).collect::<Vec<_>>().join(", ")
    }
}

pub fn get(db: &Connection, id: &str) -> Result<Option<Approval>> {
    Approval::find(db, "WHERE id = ?", [id])
}

pub(super) fn list(db: &Connection, status: Option<Status>) -> Result<Vec<Approval>> {
    Approval::select(db, "WHERE status = ifnull(?, status) ORDER BY rowid", [status])
}

/// The newest request on this subject that is pending, or decided and not yet applied.
pub fn open_about(db: &Connection, subject: &str) -> Result<Option<Approval>> {
    Approval::find(db, "WHERE subject = ? AND result IS NULL ORDER BY rowid DESC", [subject])
}

pub(super) fn pending_in(db: &Connection, chat: &ChatId) -> Result<Vec<Approval>> {
    Approval::select(db, "WHERE status = 'pending' AND card_chat_id = ?", [chat])
}

pub(super) fn awaiting_name_from(db: &Connection, user: &UserId) -> Result<Option<Approval>> {
    Approval::find(db, "WHERE status = 'pending' AND choice = ? AND decided_by = ?", params![NEW, user])
}

/// Of requests that no agent made: how many are pending, and how many had a card since then.
pub fn by_strangers(db: &Connection, since: Timestamp) -> Result<(usize, usize)> {
    let pending =
        db.value("SELECT count(*) FROM approvals WHERE status = 'pending' AND requester IS NULL", [])?;
    let cards = db.value(
        "SELECT count(*) FROM approvals WHERE created_at > ? AND requester IS NULL AND NOT silent",
        [since],
    )?;
    Ok((pending.unwrap_or(0), cards.unwrap_or(0)))
}

fn change(
    db: &Connection,
    id: &str,
    edit: impl FnOnce(&mut Approval) -> Result<()>,
) -> Result<Option<Approval>> {
    let Some(before) = get(db, id)? else { return Ok(None) };
    let mut approval = before.clone();
    edit(&mut approval)?;
    if approval != before {
        approval.update(db)?;
    }
    Ok(Some(approval))
}

pub(super) fn expire_if_due(db: &Connection, id: &str, now: Timestamp) -> Result<Option<Approval>> {
    change(db, id, |approval| {
        if approval.status == Status::Pending && approval.expires_at <= now {
            approval.status = Status::Expired;
        }
        Ok(())
    })
}

pub(super) fn set_card_chat(db: &Connection, id: &str, chat: &ChatId) -> Result<()> {
    db.run("UPDATE approvals SET card_chat_id = ? WHERE id = ?", params![chat, id]).map(drop)
}

pub(super) fn card_sent(db: &Connection, id: &str) -> Result<Option<Approval>> {
    change(db, id, |approval| {
        // If it was decided meanwhile, its timer is set to apply that.
        if approval.status == Status::Pending {
            timers::set(db, TIMER, id, approval.expires_at)
        } else {
            Ok(())
        }
    })
}

pub(super) struct Decision {
    pub choice: String,
    pub name: Option<String>,
    pub by: UserId,
    pub at: Timestamp,
    /// When the timer applies it.
    pub apply_at: Timestamp,
}

/// The first decision stands. [`NEW`] without a name leaves the request pending.
pub(super) fn decide(db: &Connection, id: &str, decision: Decision) -> Result<Approval> {
    let decided = change(db, id, |approval| {
        let expired = approval.status == Status::Pending && approval.expires_at <= decision.at;
        if expired || approval.status != Status::Pending {
            refuse!(
                Conflict,
                "request {id} is already {}",
                if expired { Status::Expired } else { approval.status }
            );
        }
        approval.status = match decision.choice.as_str() {
            DENY => Status::Denied,
            NEW if decision.name.is_none() => Status::Pending,
            _ => Status::Approved,
        };
        (approval.choice, approval.typed, approval.decided_by) =
            (Some(decision.choice), decision.name, Some(decision.by));
        // Never the time that it was first set for, which a firing under way would take for its own.
        let apply_at = decision.apply_at.max(approval.created_at + Duration::from_millis(1));
        if approval.status == Status::Pending { Ok(()) } else { timers::set(db, TIMER, id, apply_at) }
    });
    decided?.ok_or_else(|| no_such("request", id, "approvals"))
}

pub(super) fn concluded(
    db: &Connection,
    id: &str,
    status: Status,
    result: String,
) -> Result<Option<Approval>> {
    timers::clear(db, TIMER, id)?;
    change(db, id, |approval| {
        if approval.result.is_none() {
            (approval.status, approval.result, approval.payload) = (status, Some(result), "null".into());
        }
        Ok(())
    })
}

pub(super) fn prune(db: &Connection, now: Timestamp) -> Result<()> {
    db.run("DELETE FROM approvals WHERE created_at < ? AND result IS NOT NULL", [now - KEPT_FOR]).map(drop)
}
