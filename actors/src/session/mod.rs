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
mod turns;

use std::{collections::HashSet, sync::Arc, time::Duration};

use actix::{
    Actor, ActorContext, ActorFutureExt, AsyncContext, Context, Handler, SpawnHandle, WrapFuture, fut,
};
use nacelle_schema::{Code, Error, Timestamp, entities};
use tokio::{sync::oneshot, time::Instant};

pub use self::handle::{Address, Awaited, Ending, SessionHandle, Stop};
use self::{
    agenda::{Agenda, Survey, Work},
    cell::Inbound,
    turns::{Hold, Runner},
};
pub(crate) use self::{
    cell::start,
    handle::Request,
    ledger::{commit, fail_delivery},
};
use crate::{
    Duty, Hub,
    container::{self, Exit},
    drainer,
    envelope::Place,
    router,
    store::batch::{Batch, Job},
    supervise::{Letter, Postbox, Reply, blocking},
};

/// A session with no sandbox and nothing due stays open this long, in case more mail follows.
const LINGER: Duration = Duration::from_secs(2);

pub(crate) enum Mail {
    Routed(Request),
    /// From its own container or drainer.
    Job(Job),
    Ready,
    Exited(Exit),
    LaneReturned(String),
    Look,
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

    fn flush(&mut self, ctx: &mut Context<Self>) {
        let Some((mut inbound, jobs)) = self.batch.lend() else { return };
        self.watches.retain(|(_, reply)| !reply.is_abandoned());
        let survey = Survey {
            now: self.hub.clock.now(),
            wanted: self.runner.wanted(),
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
        let Agenda { work, lanes, endings, due } = agenda;
        for (awaited, ending) in endings {
            let done = self.watches.extract_if(.., |(watched, _)| *watched == awaited);
            done.for_each(|(_, reply)| reply.send(Ok(ending)));
        }
        let now = self.hub.clock.now();
        if self.hub.stopping.is_cancelled() || self.hub.duty == Duty::OnRequest {
            self.watches.clear();
            self.container.tell(container::Mail::Stop);
            let finished = matches!(work, Work::None) && lanes.is_empty();
            return self.report_if_idle(if finished { due } else { Some(now) });
        }
        for (lane, rows) in lanes {
            self.lent.insert(lane.clone());
            self.drainer.tell(drainer::Mail { lane, rows });
        }
        let hold = if epoch == self.epoch { self.dispatch(work, now) } else { None };
        let due = due.into_iter().chain(hold.map(|(Hold::Open(until) | Hold::Closed(until))| until)).min();
        let may_close = self.is_idle() && !matches!(hold, Some(Hold::Open(_)));
        let lingers = LINGER.checked_sub(self.last_request.elapsed()).filter(|_| may_close);
        self.set_alarm(
            due.into_iter().chain(lingers.map(|left| now + left + Duration::from_millis(1))).min(),
            ctx,
        );
        if may_close && lingers.is_none() {
            self.report_if_idle(due);
        }
    }

    fn is_idle(&self) -> bool {
        matches!(self.runner, Runner::Away)
            && self.lent.is_empty()
            && self.watches.is_empty()
            && self.batch.is_idle()
    }

    fn report_if_idle(&self, due: Option<Timestamp>) {
        if self.is_idle() {
            self.hub.router.tell(router::Mail::Idle {
                id: self.record.id.clone(),
                received: self.received,
                due,
            });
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
