//! The session actor: one per live session.
//!
//! Owns `inbound.db`. After every batch of writes it asks that file what is due, and offers it to its
//! container and drainer, so no work depends on a message in memory. Its queue is bounded by the
//! channels' permits and by callers that wait for their answers. A crash loses only writes that nobody
//! was told of, and costs no row a try.

mod agenda;
mod cell;
mod handle;
mod ledger;

use std::{collections::HashSet, sync::Arc, time::Duration};

use actix::{
    Actor, ActorContext, ActorFutureExt, AsyncContext, Context, Handler, SpawnHandle, WrapFuture, fut,
};
use nacelle_schema::{Code, Error, Result, Timestamp, UserId, db::Durability, entities, message::Outcome};
use rusqlite::Connection;
use tokio::{sync::oneshot, time::Instant};

pub use self::handle::{Address, Awaited, Ending, SessionHandle, Stop};
use self::{
    agenda::{Agenda, Offer, Survey, Wanted, Work},
    cell::Inbound,
};
pub(crate) use self::{
    cell::start,
    handle::Request,
    ledger::{commit, fail_delivery},
};
use crate::{
    Duty, Hub,
    adapter::Presence,
    container::{self, Exit},
    drainer,
    envelope::Place,
    policy::retry::backoff,
    router,
    store::batch::{Batch, Job},
    supervise::{Letter, Postbox, Reply, blocking},
};

/// A session with no sandbox and nothing due stays open this long, in case more mail follows.
const LINGER: Duration = Duration::from_secs(2);
/// One failed start can be chance, so the sender hears of the third.
const STARTS_BEFORE_NOTICE: u32 = 3;

pub(crate) enum Mail {
    Routed(Request),
    /// From its own container or drainer.
    Job(Job),
    Ready,
    Exited(Exit),
    LaneReturned(String),
    Look,
}

enum Runner {
    Away,
    /// Asked for, or still handing over.
    Coming,
    Ready,
    Busy(Box<Busy>),
}

struct Busy {
    offer: Offer,
    interrupted: bool,
}

pub(crate) struct Session {
    hub: Hub,
    record: Arc<entities::Session>,
    batch: Batch<Inbound>,
    own: Postbox<Mail>,
    container: Postbox<container::Mail>,
    drainer: Postbox<drainer::Mail>,
    corrupt: Option<oneshot::Sender<Error>>,
    runner: Runner,
    /// Counts changes of `runner`, so that a survey from before one is not acted on.
    epoch: u64,
    /// Failed starts in a row, and the time of the last.
    setbacks: Option<(u32, Timestamp)>,
    /// Lanes whose rows the drainer has.
    lent: HashSet<String>,
    watches: Vec<(Awaited, Reply<Ending>)>,
    showing: Option<Place>,
    received: u64,
    last_request: Instant,
    alarm: Option<SpawnHandle>,
}

impl Session {
    fn request(&mut self, request: Request) {
        self.received += 1;
        self.last_request = Instant::now();
        match request {
            Request::Job(job) => self.batch.push(job),
            Request::Wake(reply) => reply.send(Ok(self.record.clone())),
            Request::Watch(awaited, reply) => self.watches.push((awaited, reply)),
            Request::Interrupt(by, reply) => reply.send(Ok(self.interrupt(by))),
            Request::Restart(reply) => {
                self.container.tell(container::Mail::Stop);
                reply.send(Ok(()));
            }
        }
    }

    /// `by` is unset for an admin.
    fn interrupt(&mut self, by: Option<UserId>) -> Stop {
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

    fn ready(&mut self) {
        if self.setbacks.take().is_some() {
            self.hub.resolved(self.start_problem());
        }
        if let Runner::Busy(busy) = self.change(Runner::Ready) {
            // Rows that joined were the runner's to leave.
            let Busy { offer, interrupted } = *busy;
            self.end_turn(&offer.rows, interrupted, "the runner left it unanswered".into());
            if let Some(up_to) = offer.context_up_to {
                self.write(move |db, _| crate::store::incoming::consume_context(db, up_to));
            }
        }
    }

    fn exited(&mut self, exit: Exit) {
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

    fn flush(&mut self, ctx: &mut Context<Self>) {
        let Some((mut inbound, jobs)) = self.batch.lend() else { return };
        self.watches.retain(|(_, reply)| !reply.is_abandoned());
        let survey = Survey {
            now: self.hub.clock.now(),
            wanted: match &self.runner {
                Runner::Away | Runner::Coming => Wanted::Whether,
                Runner::Ready => Wanted::Turn,
                Runner::Busy(busy) if busy.interrupted => Wanted::Nothing,
                Runner::Busy(busy) => busy.offer.wanted(),
            },
            lent: self.lent.clone(),
            watched: self.watches.iter().map(|(awaited, _)| awaited.clone()).collect(),
        };
        let epoch = self.epoch;
        let flushed = blocking(move || {
            let agenda = inbound.commit_then(jobs, |db| survey.take(db));
            (inbound, agenda)
        });
        ctx.spawn(flushed.into_actor(self).map(move |(inbound, agenda), session, ctx| {
            let again = session.batch.give_back(inbound);
            match agenda {
                Ok(agenda) => session.follow(agenda, epoch, ctx),
                Err(error) => session.stumble(error, ctx),
            }
            if again {
                session.flush(ctx);
            }
        }));
    }

    fn stumble(&mut self, error: Error, ctx: &mut Context<Self>) {
        if error.code != Code::Corrupt {
            tracing::error!(session = %self.record.id, "cannot write: {error}");
            return self.set_alarm(Some(self.hub.clock.now() + Duration::from_secs(1)), ctx);
        }
        if let Some(report) = self.corrupt.take() {
            // The cell may be ending already, and then finds the damage when it opens the file again.
            let _ = report.send(error);
        }
        ctx.stop();
    }

    fn follow(&mut self, agenda: Agenda, epoch: u64, ctx: &mut Context<Self>) {
        let now = self.hub.clock.now();
        let stopping = self.hub.stopping.is_cancelled() || self.hub.duty == Duty::OnRequest;
        let has_work = !matches!(agenda.work, Work::None);
        let unfinished = has_work || !agenda.lanes.is_empty();
        for (awaited, ending) in agenda.endings {
            let done = self.watches.extract_if(.., |(watched, _)| *watched == awaited);
            done.for_each(|(_, reply)| reply.send(Ok(ending)));
        }
        let mut due = agenda.due;
        if stopping {
            self.watches.clear();
            self.container.tell(container::Mail::Stop);
            due = if unfinished { Some(now) } else { due };
        } else {
            for (lane, rows) in agenda.lanes {
                self.lent.insert(lane.clone());
                self.drainer.tell(drainer::Mail { lane, rows });
            }
            if epoch == self.epoch {
                due = [due, self.dispatch(agenda.work, now)].into_iter().flatten().min();
            }
        }
        let quiet = matches!(self.runner, Runner::Away) && self.lent.is_empty() && self.watches.is_empty();
        let linger = LINGER.saturating_sub(self.last_request.elapsed());
        if !quiet || !self.batch.is_idle() || (has_work && !stopping) {
            self.set_alarm(due.filter(|_| !stopping), ctx);
        } else if linger.is_zero() || stopping {
            self.hub.router.tell(router::Mail::Idle {
                id: self.record.id.clone(),
                received: self.received,
                due,
            });
        } else {
            self.set_alarm(
                [due, Some(now + linger + Duration::from_millis(1))].into_iter().flatten().min(),
                ctx,
            );
        }
    }

    /// Gives the container what there is to do. Returns when to look again, if a start must wait.
    fn dispatch(&mut self, work: Work, now: Timestamp) -> Option<Timestamp> {
        match (&mut self.runner, work) {
            (Runner::Away, Work::Waiting { urgency, place, untold }) => {
                if let Some((failures, at)) = self.setbacks {
                    // A new sender hears within a second, however long the back-off has grown.
                    let wait =
                        backoff(Duration::from_millis(100), if untold { failures.min(4) } else { failures });
                    if now < at + wait {
                        self.show(None);
                        return Some(at + wait);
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
    fn show(&mut self, place: Option<Place>) {
        if self.showing != place {
            self.showing.iter().for_each(|place| _ = self.hub.show(&self.record.id, place, Presence::Done));
            place.iter().for_each(|place| _ = self.hub.show(&self.record.id, place, Presence::Working));
            self.showing = place;
        }
    }

    fn set_alarm(&mut self, due: Option<Timestamp>, ctx: &mut Context<Self>) {
        if let Some(old) = self.alarm.take() {
            ctx.cancel_future(old);
        }
        self.alarm = due.map(|due| {
            let (clock, own) = (self.hub.clock.clone(), self.own.clone());
            let alarm = async move {
                clock.sleep_until(due).await;
                own.tell(Mail::Look);
            };
            ctx.spawn(alarm.into_actor(self))
        });
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.show(None);
    }
}

impl Actor for Session {
    type Context = Context<Self>;
}

impl Handler<Letter<Mail>> for Session {
    type Result = ();

    fn handle(&mut self, letter: Letter<Mail>, ctx: &mut Context<Self>) {
        letter.open(|mail| {
            match mail {
                Mail::Routed(request) => self.request(request),
                Mail::Job(job) => self.batch.push(job),
                Mail::Ready => self.ready(),
                Mail::Exited(exit) => self.exited(exit),
                Mail::LaneReturned(lane) => drop(self.lent.remove(&lane)),
                Mail::Look => {}
            }
            if self.batch.want_flush() {
                // This runs once the mailbox is empty, so a backlog becomes one commit.
                ctx.spawn(fut::ready(()).map(|(), session: &mut Self, ctx| session.flush(ctx)));
            }
        });
    }
}
