//! The session's view of its runner: offering it turns, and what follows when one ends badly.

use std::time::Duration;

use nacelle_schema::{Error, Result, Timestamp, UserId, db::Durability, message::Outcome};
use rusqlite::Connection;

use super::{
    Session, Stop,
    agenda::{Offer, Wanted, Work},
    ledger,
};
use crate::{
    adapter::Presence,
    container::{self, Exit},
    envelope::Place,
    policy::retry::backoff,
    store::{batch::Job, incoming},
};

/// One failed start can be chance, so the sender hears of the third.
const STARTS_BEFORE_NOTICE: u32 = 3;

pub(super) enum Runner {
    Away,
    /// Asked for, or still handing over.
    Coming,
    Ready,
    Busy(Box<Busy>),
}

pub(super) struct Busy {
    offer: Offer,
    interrupted: bool,
}

impl Runner {
    pub fn wanted(&self) -> Wanted {
        match self {
            Self::Away | Self::Coming => Wanted::Whether,
            Self::Ready => Wanted::Turn,
            Self::Busy(busy) if busy.interrupted => Wanted::Nothing,
            Self::Busy(busy) => busy.offer.wanted(),
        }
    }
}

/// Work that must wait until this time for a sandbox.
#[derive(Clone, Copy)]
pub(super) enum Hold {
    /// The session stays open, since it counts the failed starts.
    Open(Timestamp),
    /// The queue for sandboxes is full, so the session waits on disk.
    Closed(Timestamp),
}

impl Session {
    /// `by` is unset for an admin.
    pub(super) fn interrupt(&mut self, by: Option<UserId>) -> Stop {
        let Runner::Busy(busy) = &mut self.runner else { return Stop::NothingRunning };
        if by.is_some_and(|user| busy.offer.starter != user.as_str()) {
            return Stop::Denied;
        }
        if !std::mem::replace(&mut busy.interrupted, true) {
            self.container.tell(container::Mail::Interrupt);
        }
        Stop::Stopped
    }

    /// A write whose loss only means that it is done again, since the next survey finds the same rows.
    fn write(&mut self, work: impl FnOnce(&Connection, Timestamp) -> Result<()> + Send + 'static) {
        let (now, id) = (self.hub.clock.now(), self.record.id.clone());
        let log = move |result: Result<()>| {
            result.unwrap_or_else(|error| tracing::error!(session = %id, "{error}"))
        };
        self.batch.push(Job::new(Durability::PowerLoss, move |db| work(db, now), log));
    }

    fn change(&mut self, runner: Runner) -> Runner {
        self.epoch += 1;
        std::mem::replace(&mut self.runner, runner)
    }

    pub(super) fn ready(&mut self) {
        if self.setbacks.take().is_some() {
            self.hub.resolved(self.start_problem());
        }
        if let Runner::Busy(busy) = self.change(Runner::Ready) {
            // Rows that joined were the runner's to leave.
            let Busy { offer, interrupted } = *busy;
            self.end_turn(&offer.rows, interrupted, "the runner left it unanswered".into());
            if let Some(up_to) = offer.context_up_to {
                self.write(move |db, _| incoming::consume_context(db, up_to));
            }
        }
    }

    pub(super) fn exited(&mut self, exit: Exit) {
        match (self.change(Runner::Away), exit) {
            (Runner::Busy(busy), Exit::Crashed(why)) => {
                let rows = [busy.offer.rows, busy.offer.joined].concat();
                self.end_turn(&rows, busy.interrupted, why);
            }
            (Runner::Busy(busy), _) if busy.interrupted => {
                self.end_turn(&busy.offer.rows, true, String::new())
            }
            (_, Exit::NotStarted(error)) => self.setback(error),
            _ => {}
        }
    }

    /// Deals with those of the rows that the runner did not settle.
    fn end_turn(&mut self, rows: &[i64], interrupted: bool, why: String) {
        let (rows, unit) = (rows.to_vec(), self.hub.tuning.retry_delay);
        match interrupted {
            true => self.write(move |db, now| ledger::settle_rest(db, &rows, Outcome::Stopped, now)),
            false => self.write(move |db, now| ledger::charge(db, &rows, &why, unit, now)),
        }
    }

    fn setback(&mut self, error: Error) {
        let failures = self.setbacks.map_or(1, |(failures, _)| failures + 1);
        self.setbacks = Some((failures, self.hub.clock.now()));
        self.hub.problem(self.start_problem(), error);
        if failures >= STARTS_BEFORE_NOTICE {
            self.write(ledger::tell_of_delay);
        }
    }

    fn start_problem(&self) -> String {
        let agent = self.record.agent_id.as_ref().and_then(|id| self.hub.directory.folder(id));
        format!("a sandbox for {} cannot start", agent.as_deref().unwrap_or("an agent"))
    }

    /// Gives the container what there is to do. Says so if a start must wait.
    pub(super) fn dispatch(&mut self, work: Work, now: Timestamp) -> Option<Hold> {
        match (&mut self.runner, work) {
            (Runner::Away, Work::Waiting { .. })
                if self.hub.seats.occupancy().queued >= self.hub.tuning.max_queued =>
            {
                // Spread out, so that those that wait do not all come back at once.
                return Some(Hold::Closed(now + Duration::from_millis(fastrand::u64(5_000..30_000))));
            }
            (Runner::Away, Work::Waiting { urgency, place, untold }) => {
                if let Some((failures, at)) = self.setbacks {
                    // A new sender hears within a second, however long the back-off has grown.
                    let wait =
                        backoff(Duration::from_millis(100), if untold { failures.min(4) } else { failures });
                    if now < at + wait {
                        self.show(None);
                        return Some(Hold::Open(at + wait));
                    }
                } else {
                    self.show(place);
                }
                self.runner = Runner::Coming;
                self.container.tell(container::Mail::Wake(urgency));
            }
            (Runner::Ready, Work::Turn(turn, offer)) => {
                self.show(offer.origin.audience().cloned());
                self.container.tell(container::Mail::Offer(turn, Box::new(offer.origin.clone())));
                self.change(Runner::Busy(Box::new(Busy { offer: *offer, interrupted: false })));
            }
            (Runner::Busy(busy), Work::Join { rows, open }) if !busy.interrupted => {
                busy.offer.join(&rows, open);
                if !rows.is_empty() {
                    self.container.tell(container::Mail::Join(rows));
                }
            }
            (Runner::Ready, Work::None) => {
                self.show(None);
                self.container.tell(container::Mail::Rest);
            }
            (Runner::Away, Work::None) => self.show(None),
            _ => {}
        }
        None
    }

    /// Where the agent is shown as working.
    pub(super) fn show(&mut self, place: Option<Place>) {
        if self.showing != place {
            self.showing.iter().for_each(|place| _ = self.hub.show(&self.record.id, place, Presence::Done));
            place.iter().for_each(|place| _ = self.hub.show(&self.record.id, place, Presence::Working));
            self.showing = place;
        }
    }
}
