//! The router: the one actor through which events and all outside mail reach sessions.
//!
//! Owns the order of each chat's events and the directory of live sessions. Events are bounded by
//! their channels' permits, and other mail by callers that wait for their answers. A crash ends every
//! live session with it; nothing unanswered was acknowledged, and the marked sessions open again.

mod attachments;
mod live;
mod receipt;
mod route;

use std::{collections::HashMap, sync::Arc};

use actix::{Actor, Context, Handler};
use nacelle_schema::{Result, SessionId, Timestamp, UserId, entities::Session};
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedSemaphorePermit;

use self::live::LiveSessions;
pub use self::{
    receipt::{Disposition, Receipt},
    route::Request,
};
use crate::{
    Duty, Hub,
    adapter::Event,
    session::{self, Address},
    store::{files, sessions},
    supervise::{Letter, Postbox, Reply, blocking},
};

/// An event, stamped by its channel.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Inbound {
    pub instance: String,
    pub user: UserId,
    pub event: Event,
}

pub(crate) struct Arrival {
    inbound: Arc<Inbound>,
    /// A replay has none: it was let in once already, and skips the interceptors.
    permit: Option<OwnedSemaphorePermit>,
    reply: Reply<Receipt>,
}

impl Arrival {
    pub fn new(inbound: Inbound, permit: OwnedSemaphorePermit, reply: Reply<Receipt>) -> Self {
        Self { inbound: Arc::new(inbound), permit: Some(permit), reply }
    }
}

/// A chat's instance and platform id.
type Lane = (String, String);

pub(crate) enum Mail {
    Route(Arrival),
    LaneDone(Lane),
    Forward(Address, session::Request),
    Opened(Address, Result<Session>),
    /// The session has handled this many requests and has nothing to do before `due`.
    Idle {
        id: SessionId,
        received: u64,
        due: Option<Timestamp>,
    },
    Ended(SessionId),
    /// New messages no longer go to this session.
    Retire(SessionId),
    /// Answered once the session's actors are gone.
    Halt(SessionId, Reply<()>),
    /// Answered once no session is live.
    Drain(Reply<()>),
}

impl Hub {
    /// Routes a held event again, under its original id and without the interceptors.
    pub async fn replay(&self, inbound: Inbound) -> Result<Receipt> {
        self.router
            .ask(|reply| Mail::Route(Arrival { inbound: Arc::new(inbound), permit: None, reply }))
            .await
    }

    /// Call after [`sessions::close`].
    pub fn retire_session(&self, id: SessionId) {
        self.router.tell(Mail::Retire(id));
    }

    /// Call after [`sessions::delete`]. Ends its actors and its sandbox, and removes its files.
    pub async fn erase_session(&self, id: SessionId) -> Result<()> {
        self.router.ask(|reply| Mail::Halt(id.clone(), reply)).await?;
        self.seats.vacated(&id).await;
        let dir = self.home.session(&id);
        Ok(blocking(move || files::remove_dir(dir.root())).await?)
    }
}

pub(crate) struct Router {
    hub: Hub,
    /// Chats whose events are being routed, each with those that arrived meanwhile.
    lanes: HashMap<Lane, Vec<Arrival>>,
    sessions: LiveSessions,
}

impl Router {
    pub fn new(hub: Hub) -> Self {
        Self { sessions: LiveSessions::new(hub.clone()), lanes: HashMap::new(), hub }
    }

    fn route(&mut self, arrival: Arrival) {
        let lane = (arrival.inbound.instance.clone(), arrival.inbound.event.chat.clone());
        match self.lanes.get_mut(&lane) {
            Some(waiting) => waiting.push(arrival),
            None => self.run_lane(lane, vec![arrival]),
        }
    }

    /// Routing can wait on a lookup or a download, so each chat has a task and holds up no other.
    fn run_lane(&mut self, lane: Lane, arrivals: Vec<Arrival>) {
        self.lanes.insert(lane.clone(), Vec::new());
        let (hub, done) = (self.hub.clone(), LaneGuard(self.hub.router.clone(), lane));
        actix_rt::spawn(async move {
            route::in_order(&hub, arrivals).await;
            drop(done);
        });
    }
}

/// Frees the lane even if a module's hook panics.
struct LaneGuard(Postbox<Mail>, Lane);

impl Drop for LaneGuard {
    fn drop(&mut self) {
        self.0.tell(Mail::LaneDone(std::mem::take(&mut self.1)));
    }
}

async fn resume_marked(hub: Hub) -> Result<()> {
    for session in hub.central.read(sessions::live).await? {
        // One at a time, so that a large backlog does not crowd out new messages. A failure is reported
        // and retried where it happens.
        let _ = hub.session(session.id).wake().await;
    }
    Ok(())
}

impl Actor for Router {
    type Context = Context<Self>;

    fn started(&mut self, _: &mut Context<Self>) {
        if self.hub.duty == Duty::Full {
            let hub = self.hub.clone();
            actix_rt::spawn(async move {
                resume_marked(hub.clone())
                    .await
                    .unwrap_or_else(|error| hub.problem("unfinished sessions", error));
            });
        }
    }
}

impl Handler<Letter<Mail>> for Router {
    type Result = ();

    fn handle(&mut self, letter: Letter<Mail>, _: &mut Context<Self>) {
        letter.open(|mail| match mail {
            Mail::Route(arrival) => self.route(arrival),
            Mail::LaneDone(lane) => {
                if let Some(waiting) = self.lanes.remove(&lane).filter(|waiting| !waiting.is_empty()) {
                    self.run_lane(lane, waiting);
                }
            }
            Mail::Forward(address, request) => self.sessions.forward(address, request),
            Mail::Opened(address, session) => self.sessions.opened(address, session),
            Mail::Idle { id, received, due } => self.sessions.evict(&id, received, due),
            Mail::Ended(id) => self.sessions.ended(id),
            Mail::Retire(id) => self.sessions.retire(&id),
            Mail::Halt(id, reply) => self.sessions.halt(&id, reply),
            Mail::Drain(reply) => self.sessions.drain(reply),
        });
    }
}
