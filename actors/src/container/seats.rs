//! The cap on running sandboxes: a semaphore whose order is [`crate::policy::fairness`].
//!
//! A session has at most one seat, and a seat is held until its process is gone. So a successor never
//! starts beside its predecessor, even when the session's actors have crashed in between.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use nacelle_schema::{AgentId, SessionId};
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, oneshot};

use crate::{
    Peer,
    policy::fairness::{Claim, Idler, SLICE, Urgency, WARM},
};

#[derive(Debug, Serialize, Deserialize)]
pub struct Occupancy {
    pub running: usize,
    pub queued: usize,
    pub max: usize,
}

#[derive(Clone)]
pub struct Seats(Arc<Shared>);

struct Shared {
    capacity: usize,
    room: Mutex<Room>,
    freed: Notify,
}

#[derive(Default)]
struct Room {
    seated: HashMap<SessionId, Guest>,
    queue: Vec<(Guest, oneshot::Sender<Seat>)>,
}

struct Guest {
    peer: Peer,
    urgency: Urgency,
    /// When it joined the queue, got its seat, or last began or ended a rest.
    since: Instant,
    state: Use,
    ask_to_yield: Box<dyn Fn() + Send>,
}

#[derive(PartialEq)]
enum Use {
    Busy,
    Idle,
    AskedToYield,
}

pub struct Seat(Seats, SessionId);

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.change(|room| drop(room.seated.remove(&self.1)));
        self.0.0.freed.notify_waiters();
    }
}

impl Seats {
    pub fn new(capacity: usize) -> Self {
        Self(Arc::new(Shared { capacity, room: Mutex::default(), freed: Notify::new() }))
    }

    fn room(&self) -> MutexGuard<'_, Room> {
        self.0.room.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub async fn take(&self, peer: Peer, urgency: Urgency, ask_to_yield: Box<dyn Fn() + Send>) -> Seat {
        let (grant, mut granted) = oneshot::channel();
        let guest = Guest { peer, urgency, since: Instant::now(), state: Use::Busy, ask_to_yield };
        self.change(|room| room.queue.push((guest, grant)));
        loop {
            match tokio::time::timeout(WARM, &mut granted).await {
                Ok(seat) => {
                    return seat.expect("a place in the queue is kept until it is granted or given up");
                }
                // Time alone changes who must yield to a task.
                Err(_) if urgency == Urgency::Task => self.change(|_| {}),
                Err(_) => {}
            }
        }
    }

    pub fn set_idle(&self, session: &SessionId, idle: bool) {
        self.change(|room| {
            if let Some(guest) =
                room.seated.get_mut(session).filter(|guest| idle == (guest.state == Use::Busy))
            {
                (guest.state, guest.since) = (if idle { Use::Idle } else { Use::Busy }, Instant::now());
            }
        });
    }

    /// It has been busy for a whole slice, and someone else has been waiting that long.
    pub fn is_overdue(&self, session: &SessionId) -> bool {
        let room = self.room();
        let long = |guest: &Guest| guest.state == Use::Busy && guest.since.elapsed() > SLICE;
        room.seated.get(session).is_some_and(long)
            && room.queue.iter().any(|(guest, grant)| !grant.is_closed() && long(guest))
    }

    /// Waits until this session has no sandbox.
    pub async fn vacated(&self, session: &SessionId) {
        loop {
            let freed = self.0.freed.notified();
            if !self.room().seated.contains_key(session) {
                return;
            }
            freed.await;
        }
    }

    pub fn occupancy(&self) -> Occupancy {
        let room = self.room();
        let queued = room.queue.iter().filter(|(_, grant)| !grant.is_closed()).count();
        Occupancy { running: room.seated.len(), queued, max: self.0.capacity }
    }

    fn change(&self, change: impl FnOnce(&mut Room)) {
        let mut room = self.room();
        change(&mut room);
        room.queue.retain(|(_, grant)| !grant.is_closed());
        let grants: Vec<_> = std::iter::from_fn(|| room.seat_next(self.0.capacity)).collect();
        room.make_way();
        drop(room);
        for (session, grant) in grants {
            // If the guest has just left, dropping the seat frees it again. That needs the lock.
            let _ = grant.send(Seat(self.clone(), session));
        }
    }
}

impl Room {
    /// Each queued guest that could sit now, by its place in the queue.
    fn claims(&self) -> Vec<(usize, Claim)> {
        if self.queue.is_empty() {
            return Vec::new();
        }
        let (mut held, now) = (HashMap::<&AgentId, usize>::new(), Instant::now());
        self.seated.values().for_each(|guest| *held.entry(&guest.peer.agent).or_default() += 1);
        let claim = |guest: &Guest| Claim {
            urgency: guest.urgency,
            waited: now - guest.since,
            held: held.get(&guest.peer.agent).copied().unwrap_or(0),
        };
        let free = self
            .queue
            .iter()
            .enumerate()
            .filter(|(_, (guest, _))| !self.seated.contains_key(&guest.peer.session));
        free.map(|(place, (guest, _))| (place, claim(guest))).collect()
    }

    fn seat_next(&mut self, capacity: usize) -> Option<(SessionId, oneshot::Sender<Seat>)> {
        if self.seated.len() >= capacity {
            return None;
        }
        let (place, _) = self.claims().into_iter().min_by_key(|(_, claim)| claim.rank())?;
        let (guest, grant) = self.queue.swap_remove(place);
        let session = guest.peer.session.clone();
        self.seated.insert(session.clone(), Guest { since: Instant::now(), ..guest });
        Some((session, grant))
    }

    /// Asks one idle guest to leave for each who waits, beyond those asked already.
    fn make_way(&mut self) {
        let mut waiting: Vec<_> = self.claims().iter().map(|(_, claim)| claim.urgency()).collect();
        waiting.sort();
        let asked = self.seated.values().filter(|guest| guest.state == Use::AskedToYield).count();
        for urgency in waiting.into_iter().skip(asked) {
            let idler = |guest: &Guest| Idler { urgency: guest.urgency, idle: guest.since.elapsed() };
            let idle = self
                .seated
                .values_mut()
                .filter(|guest| guest.state == Use::Idle && idler(guest).yields_to(urgency));
            let Some(guest) = idle.max_by_key(|guest| idler(guest).rank()) else { return };
            guest.state = Use::AskedToYield;
            (guest.ask_to_yield)();
        }
    }
}
