//! The container actor: one per live session.
//!
//! Owns the session's sandbox, through `Stopped → Queued → Starting → Running → Stopping`. Its mail is
//! bounded: the session sends one turn at a time, and the link at most one `Ready` per turn. A crash
//! kills the sandbox, and its rows are offered again.

mod attend;
mod pace;
mod seats;

use std::{sync::Arc, time::Duration};

use actix::{Actor, AsyncContext, Context, Handler, SpawnHandle};
use async_trait::async_trait;
use futures_util::{future::BoxFuture, stream::BoxStream};
use nacelle_schema::{
    Error, Result,
    entities::{Agent, Session},
    link::{FromRunner, Setup, ToRunner, Turn},
    message::Row,
};
use tokio::sync::mpsc;
use tokio_util::sync::{CancellationToken, DropGuard};

use self::attend::{Attendant, Order};
pub(crate) use self::seats::Seats;
pub use self::{pace::Pace, seats::Occupancy};
use crate::{
    Hub, Peer,
    envelope::Origin,
    policy::fairness::Urgency,
    session,
    supervise::{Letter, Postbox},
};

/// A runner that has not ended its turn this long after `/stop` is killed.
const INTERRUPT_GRACE: Duration = Duration::from_secs(5);

/// Starts sandboxes and speaks the link's HTTP, so that the core sees only frames.
#[async_trait]
pub trait Launcher: Send + Sync {
    /// Cancelling `kill` ends the sandbox.
    async fn launch(&self, peer: Peer, kill: CancellationToken) -> Result<Launched>;

    async fn setup(&self, agent: &Agent) -> Result<Setup>;
}

pub struct Launched {
    pub frames: BoxStream<'static, Result<FromRunner>>,
    pub outbox: mpsc::Sender<ToRunner>,
    /// See [`crate::runtime::Sandbox::exit`].
    pub exit: BoxFuture<'static, String>,
}

pub(crate) enum Exit {
    /// The broker stopped it, which costs no try.
    Stopped,
    Crashed(String),
    /// It never became ready.
    NotStarted(Error),
}

pub(crate) enum Mail {
    Wake(Urgency),
    Offer(Turn, Box<Origin>),
    Join(Vec<Row>),
    Interrupt,
    /// The session has nothing for it.
    Rest,
    Stop,
    /// Others wait for its seat.
    Yield,
    Seated,
    Ready,
    Gone(Exit),
}

enum State {
    Stopped,
    Queued(Hold),
    Starting(Hold),
    Running(Hold, Doing),
    Stopping,
}

#[derive(Clone, Copy, PartialEq)]
enum Doing {
    /// It has said that it is ready, and the session has yet to answer.
    Awaiting,
    Turn,
    Resting,
}

/// Dropping this ends the sandbox, or its wait for a seat.
struct Hold {
    orders: mpsc::UnboundedSender<Order>,
    _stop: DropGuard,
}

impl Hold {
    fn order(&self, order: Order) {
        // If the attendant has ended, its `Gone` is on the way.
        let _ = self.orders.send(order);
    }
}

pub(crate) struct Container {
    hub: Hub,
    record: Arc<Session>,
    own: Postbox<Mail>,
    session: Postbox<session::Mail>,
    state: State,
    /// When to stop: after resting too long, or ignoring an interrupt.
    deadline: Option<SpawnHandle>,
}

impl Container {
    pub fn new(hub: Hub, record: Arc<Session>, own: Postbox<Mail>, session: Postbox<session::Mail>) -> Self {
        Self { hub, record, own, session, state: State::Stopped, deadline: None }
    }

    fn attend(&self, urgency: Urgency) -> Hold {
        let ((orders, received), stop) = (mpsc::unbounded_channel(), CancellationToken::new());
        let attendant = Attendant {
            hub: self.hub.clone(),
            record: self.record.clone(),
            container: self.own.clone(),
            session: self.session.clone(),
            stop: stop.clone(),
        };
        // It outlives this actor if need be, and keeps the seat until the process is gone.
        actix_rt::spawn(attendant.run(urgency, received));
        Hold { orders, _stop: stop.drop_guard() }
    }

    fn stop_after(&mut self, wait: Option<Duration>, ctx: &mut Context<Self>) {
        if let Some(old) = self.deadline.take() {
            ctx.cancel_future(old);
        }
        self.deadline =
            wait.map(|wait| ctx.run_later(wait, |container, ctx| container.step(Mail::Stop, ctx)));
    }

    fn step(&mut self, mail: Mail, ctx: &mut Context<Self>) {
        use State::*;
        let (seats, id) = (self.hub.seats.clone(), self.record.id.clone());
        self.state = match (std::mem::replace(&mut self.state, Stopped), mail) {
            (Stopped, Mail::Wake(urgency)) => Queued(self.attend(urgency)),
            (Queued(hold), Mail::Seated) => Starting(hold),
            (Starting(hold) | Running(hold, Doing::Turn), Mail::Ready) => {
                self.stop_after(None, ctx);
                self.session.tell(session::Mail::Ready);
                Running(hold, Doing::Awaiting)
            }
            (Running(..), Mail::Offer(..)) if seats.is_overdue(&id) => Stopping,
            (Running(hold, _), Mail::Offer(turn, origin)) => {
                self.stop_after(None, ctx);
                seats.set_idle(&id, false);
                hold.order(Order::Turn(turn, origin));
                Running(hold, Doing::Turn)
            }
            (Running(hold, Doing::Turn), Mail::Join(rows)) => {
                hold.order(Order::Frame(ToRunner::Join(rows)));
                Running(hold, Doing::Turn)
            }
            (Running(hold, Doing::Turn), Mail::Interrupt) => {
                self.stop_after(Some(INTERRUPT_GRACE), ctx);
                hold.order(Order::Frame(ToRunner::Interrupt));
                Running(hold, Doing::Turn)
            }
            (Running(hold, Doing::Awaiting), Mail::Rest) => {
                self.stop_after(Some(self.hub.tuning.idle_timeout), ctx);
                seats.set_idle(&id, true);
                Running(hold, Doing::Resting)
            }
            (Running(_, Doing::Resting), Mail::Yield)
            | (Queued(_) | Starting(_) | Running(..), Mail::Stop) => Stopping,
            (_, Mail::Gone(exit)) => {
                self.stop_after(None, ctx);
                self.session.tell(session::Mail::Exited(exit));
                Stopped
            }
            // Any other mail crossed a change of state. After `Exited` the session wakes it again.
            (state, _) => state,
        };
    }
}

impl Actor for Container {
    type Context = Context<Self>;
}

impl Handler<Letter<Mail>> for Container {
    type Result = ();

    fn handle(&mut self, letter: Letter<Mail>, ctx: &mut Context<Self>) {
        letter.open(|mail| self.step(mail, ctx));
    }
}
