//! The directory of live sessions: opening them, forwarding their mail and evicting them.
//!
//! A session is marked live, durably, before its actors start, and the mark is cleared only after they
//! have closed its file. Both go through `central.db`'s one queue, so they cannot pass each other.

use std::{collections::HashMap, sync::Arc, time::Duration};

use nacelle_schema::{
    Code, Result, SessionId, Timestamp,
    db::Durability,
    entities::{Session, SessionKey, SessionStatus},
};
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::AbortOnDropHandle,
};

use super::Mail;
use crate::{
    Hub,
    policy::retry::backoff,
    session::{self, Address, Request},
    status::ActorKind,
    store::{batch::Job, sessions},
    supervise::{Postbox, Reply},
};

struct Live {
    key: SessionKey,
    postbox: Postbox<session::Mail>,
    sent: u64,
    state: State,
    /// Mail that arrived while it was closing.
    held: Vec<(Address, Request)>,
    halts: Vec<Reply<()>>,
}

enum State {
    Running { _stop: DropGuard },
    Evicted { due: Option<Timestamp> },
    Halted,
}

pub(super) struct LiveSessions {
    hub: Hub,
    live: HashMap<SessionId, Live>,
    active: HashMap<SessionKey, SessionId>,
    /// Mail for sessions that are being looked up and marked.
    opening: HashMap<Address, Vec<Request>>,
    /// Crashes in a row, and the one task that opens the session again.
    crashes: HashMap<SessionId, (u32, AbortOnDropHandle<()>)>,
    drains: Vec<Reply<()>>,
}

impl LiveSessions {
    pub fn new(hub: Hub) -> Self {
        let (live, active, opening, crashes) = Default::default();
        Self { hub, live, active, opening, crashes, drains: Vec::new() }
    }

    pub fn forward(&mut self, address: Address, request: Request) {
        if let Some(waiting) = self.opening.get_mut(&address) {
            return waiting.push(request);
        }
        let id = match &address {
            Address::Id(id) => Some(id),
            Address::Key(key) => self.active.get(key),
        };
        match id.and_then(|id| self.live.get_mut(id)) {
            Some(live) => live.post(address, request),
            None => self.open(address, request),
        }
    }

    fn open(&mut self, address: Address, request: Request) {
        self.opening.insert(address.clone(), vec![request]);
        let (sought, now) = (address.clone(), self.hub.clock.now());
        let report = Report { router: self.hub.router.clone(), address: Some(address) };
        let mark = move |db: &rusqlite::Connection| sessions::open(db, &sought, now);
        self.hub
            .central
            .submit(Job::new(Durability::PowerLoss, mark, move |session| { report }.send(session)));
    }

    pub fn opened(&mut self, address: Address, session: Result<Session>) {
        let waiting = self.opening.remove(&address).unwrap_or_default();
        match session {
            Ok(session) => {
                if session.status == SessionStatus::Active {
                    self.active.insert(session.key(), session.id.clone());
                }
                let live =
                    self.live.entry(session.id.clone()).or_insert_with(|| Live::start(&self.hub, session));
                waiting.into_iter().for_each(|request| live.post(address.clone(), request));
            }
            Err(error) => waiting.into_iter().for_each(|request| request.refuse(error.clone())),
        }
    }

    /// Only if the session had seen all that was sent to it when it found itself idle.
    pub fn evict(&mut self, id: &SessionId, received: u64, due: Option<Timestamp>) {
        if let Some(live) = self.live.get_mut(id)
            && matches!(live.state, State::Running { .. })
            && live.sent == received
        {
            live.state = State::Evicted { due };
        }
    }

    pub fn retire(&mut self, id: &SessionId) {
        if let Some(live) = self.live.get(id).filter(|live| self.active.get(&live.key) == Some(id)) {
            self.active.remove(&live.key);
        }
    }

    pub fn halt(&mut self, id: &SessionId, reply: Reply<()>) {
        self.retire(id);
        let Some(live) = self.live.get_mut(id) else { return reply.send(Ok(())) };
        live.state = State::Halted;
        live.halts.push(reply);
    }

    pub fn ended(&mut self, id: SessionId) {
        self.retire(&id);
        let Some(Live { state, held, halts, .. }) = self.live.remove(&id) else { return };
        let crashes = self.crashes.remove(&id).map_or(0, |(crashes, _)| crashes);
        match state {
            State::Evicted { due } => {
                self.hub.central.write_unwatched(move |db| sessions::release(db, &id, due))
            }
            State::Halted => {}
            State::Running { .. } => self.restart(id, crashes + 1),
        }
        halts.into_iter().for_each(|reply| reply.send(Ok(())));
        held.into_iter().for_each(|(address, request)| self.forward(address, request));
        self.answer_drains();
    }

    /// New mail opens it sooner.
    fn restart(&mut self, id: SessionId, crashes: u32) {
        let (hub, crashed) = (self.hub.clone(), id.clone());
        let reopening = actix_rt::spawn(async move {
            for failures in crashes.. {
                tokio::time::sleep(backoff(Duration::from_millis(50), failures)).await;
                hub.metrics.of(ActorKind::Session).restarted();
                // Any other error means that it has been deleted.
                if !hub.session(id.clone()).wake().await.is_err_and(|error| error.code == Code::Unavailable) {
                    return;
                }
            }
        });
        self.crashes.insert(crashed, (crashes, AbortOnDropHandle::new(reopening)));
    }

    pub fn drain(&mut self, reply: Reply<()>) {
        self.live.values().for_each(|live| live.postbox.tell(session::Mail::Look));
        self.drains.push(reply);
        self.answer_drains();
    }

    fn answer_drains(&mut self) {
        if self.live.is_empty() {
            self.drains.drain(..).for_each(|reply| reply.send(Ok(())));
        }
    }
}

impl Live {
    fn start(hub: &Hub, session: Session) -> Self {
        let (key, stop) = (session.key(), CancellationToken::new());
        let postbox = session::start(hub, Arc::new(session), stop.clone());
        let state = State::Running { _stop: stop.drop_guard() };
        Self { key, postbox, sent: 0, state, held: Vec::new(), halts: Vec::new() }
    }

    fn post(&mut self, address: Address, request: Request) {
        if matches!(self.state, State::Running { .. }) {
            self.sent += 1;
            self.postbox.tell(session::Mail::Routed(request));
        } else {
            self.held.push((address, request));
        }
    }
}

/// Tells the router how an opening went, even if the database's actor crashes on it.
struct Report {
    router: Postbox<Mail>,
    address: Option<Address>,
}

impl Report {
    fn send(&mut self, session: Result<Session>) {
        if let Some(address) = self.address.take() {
            self.router.tell(Mail::Opened(address, session));
        }
    }
}

impl Drop for Report {
    fn drop(&mut self) {
        self.send(Err(Code::Unavailable.because("the session could not be opened: try again")));
    }
}
