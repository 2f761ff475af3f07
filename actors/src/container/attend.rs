//! One sandbox from its place in the queue to its exit: the task that listens and speaks on its link.

use std::{
    cell::RefCell, collections::HashMap, convert::Infallible, panic::AssertUnwindSafe, sync::Arc,
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, stream::BoxStream};
use nacelle_schema::{
    AgentId, Code, Error, Result,
    db::Durability,
    entities::Session,
    link::{Activity, Commit, FromRunner, ToRunner, Turn},
    message::{Body, Echo, To},
    refuse,
};
use tokio::{
    sync::mpsc,
    time::{Instant, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{Exit, Launched, Mail};
use crate::{
    Hub, Peer,
    adapter::Presence,
    envelope::{Origin, Place},
    policy::fairness::Urgency,
    session,
    store::{agents, batch::Job},
    supervise::Postbox,
};

const START_TIMEOUT: Duration = Duration::from_secs(120);
/// The longest that a running tool may declare for itself.
const MAX_DECLARED: Duration = Duration::from_secs(24 * 3600);

pub(super) enum Order {
    Turn(Turn, Box<Origin>),
    Frame(ToRunner),
}

pub(super) struct Attendant {
    pub hub: Hub,
    pub record: Arc<Session>,
    pub container: Postbox<Mail>,
    pub session: Postbox<session::Mail>,
    pub stop: CancellationToken,
}

/// What the runner owes the broker.
enum Phase {
    /// Its predecessor's commits, and then `Ready`, by this time.
    Handover(Instant),
    Idle,
    /// Progress by this time.
    Turn(Instant, Option<Place>),
}

impl Attendant {
    pub async fn run(self, urgency: Urgency, orders: mpsc::UnboundedReceiver<Order>) {
        let exit = AssertUnwindSafe(self.attend(urgency, orders)).catch_unwind().await;
        let exit = exit
            .unwrap_or_else(|_| Exit::NotStarted(Code::Internal.because("the broker panicked on its link")));
        self.container.tell(Mail::Gone(exit));
    }

    async fn attend(&self, urgency: Urgency, orders: mpsc::UnboundedReceiver<Order>) -> Exit {
        let Some(agent) = self.record.agent_id.clone() else {
            return Exit::NotStarted(Code::Internal.because("the outbox has no agent"));
        };
        let peer = Peer { session: self.record.id.clone(), agent };
        let container = self.container.clone();
        let seat = self.hub.seats.take(peer.clone(), urgency, Box::new(move || container.tell(Mail::Yield)));
        let Some(_seat) = self.stop.run_until_cancelled(seat).await else { return Exit::Stopped };
        self.container.tell(Mail::Seated);

        let kill = self.stop.child_token();
        let _kill_on_panic = kill.clone().drop_guard();
        let launch = self.launch(&peer, &kill);
        let launched = if urgency == Urgency::Task { self.hub.pace.run(launch).await } else { launch.await };
        let Launched { frames, outbox, mut exit } = match launched {
            Ok(launched) => launched,
            Err(_) if self.stop.is_cancelled() => return Exit::Stopped,
            Err(error) => return Exit::NotStarted(error),
        };
        self.hub.metrics.count("sandboxes_started");
        let phase = RefCell::new(Phase::Handover(Instant::now() + START_TIMEOUT));
        let (fault, status) = tokio::select! {
            biased;
            () = self.stop.cancelled() => (None, None),
            ended = self.listen(frames, &outbox, &phase) => (ended.err(), None),
            Err(error) = self.speak(&peer.agent, orders, &outbox, &phase) => (Some(error), None),
            status = &mut exit => (None, Some(status)),
        };
        // A runner that closed its link is exiting, and its own status says more than a kill's.
        let grace = if fault.is_none() && !self.stop.is_cancelled() {
            Duration::from_secs(1)
        } else {
            Duration::ZERO
        };
        let status = match status {
            Some(status) => status,
            None => match timeout(grace, &mut exit).await {
                Ok(status) => status,
                Err(_) => {
                    kill.cancel();
                    exit.await
                }
            },
        };
        self.verdict(fault, status, &phase.borrow())
    }

    /// A launch is never dropped half way: it is told to give up, and cleans up after itself.
    async fn launch(&self, peer: &Peer, kill: &CancellationToken) -> Result<Launched> {
        let mut launch = self.hub.registry().launcher.launch(peer.clone(), kill.clone());
        if let Ok(launched) = timeout(START_TIMEOUT, &mut launch).await {
            return launched;
        }
        kill.cancel();
        if let Ok(launched) = launch.await {
            launched.exit.await;
        }
        refuse!(Unavailable, "the runtime did not start it within {START_TIMEOUT:?}")
    }

    fn verdict(&self, fault: Option<Error>, status: String, phase: &Phase) -> Exit {
        if self.stop.is_cancelled() {
            return Exit::Stopped;
        }
        self.hub.metrics.count("sandboxes_crashed");
        let why = fault.as_ref().map_or(status, Error::to_string);
        tracing::warn!(session = %self.record.id, "the sandbox ended: {why}");
        // The broker's own trouble, such as a full disk, is no fault of the rows.
        let own_fault = fault.is_some_and(|fault| matches!(fault.code, Code::Unavailable | Code::NotFound));
        match own_fault || matches!(phase, Phase::Handover(_)) {
            true => Exit::NotStarted(Code::Unavailable.because(why)),
            false => Exit::Crashed(why),
        }
    }

    /// Until the link closes, or the runner breaks its side of it.
    async fn listen(
        &self,
        mut frames: BoxStream<'static, Result<FromRunner>>,
        outbox: &mpsc::Sender<ToRunner>,
        phase: &RefCell<Phase>,
    ) -> Result<()> {
        let patience = self.hub.tuning.heartbeat_timeout;
        loop {
            let Ok(frame) = timeout(patience, frames.next()).await else {
                refuse!(Invalid, "no heartbeat for {patience:?}")
            };
            match frame.transpose()? {
                None => return Ok(()),
                Some(FromRunner::Heartbeat) => {}
                Some(FromRunner::Activity(activity)) => self.progress(phase, Some(activity)),
                Some(FromRunner::Ready) => match phase.replace(Phase::Idle) {
                    Phase::Idle => refuse!(Invalid, "the runner ended a turn that it was not given"),
                    _ => self.container.tell(Mail::Ready),
                },
                Some(FromRunner::Commit(commit)) => {
                    let id = commit.id;
                    self.store(commit).await?;
                    self.progress(phase, None);
                    self.send(outbox, ToRunner::Confirm(id)).await?;
                }
            }
            // Heartbeats bring the loop here often enough.
            if matches!(*phase.borrow(), Phase::Handover(by) | Phase::Turn(by, _) if by < Instant::now()) {
                refuse!(Invalid, "the runner made no progress in time");
            }
        }
    }

    fn progress(&self, phase: &RefCell<Phase>, activity: Option<Activity>) {
        let Phase::Turn(by, audience) = &mut *phase.borrow_mut() else { return };
        let declared = match &activity {
            Some(Activity::Tool { timeout_secs, .. }) => Duration::from_secs(*timeout_secs).min(MAX_DECLARED),
            _ => Duration::ZERO,
        };
        let tuning = &self.hub.tuning;
        let allowed = if declared.is_zero() { declared } else { declared + tuning.heartbeat_timeout };
        *by = (*by).max(Instant::now() + tuning.progress_timeout.max(allowed));
        if let (Some(place), Some(activity)) = (audience, activity) {
            self.hub.show(&self.record.id, place, Presence::Activity(activity));
        }
    }

    async fn store(&self, commit: Commit) -> Result<()> {
        let named = commit.outgoing.iter().filter_map(|outgoing| match &outgoing.body {
            Body::Message { to: To::Named(name), .. } => Some(name.clone()),
            _ => None,
        });
        let (names, record): (Vec<_>, _) = (named.collect(), self.record.clone());
        let mut lanes = HashMap::new();
        if let Some(agent) = record.agent_id.clone().filter(|_| !names.is_empty()) {
            let look_up = move |db: &rusqlite::Connection| {
                for name in names {
                    lanes
                        .extend(agents::destination(db, &agent, &name)?.map(|found| (name, found.target_id)));
                }
                Ok(lanes)
            };
            lanes = self.hub.central.read(look_up).await?;
        }
        let now = self.hub.clock.now();
        let work = move |db: &rusqlite::Connection| session::commit(db, &record, commit, &lanes, now);
        self.session
            .ask(|reply| session::Mail::Job(Job::new(Durability::PowerLoss, work, |done| reply.send(done))))
            .await
    }

    async fn speak(
        &self,
        agent: &AgentId,
        mut orders: mpsc::UnboundedReceiver<Order>,
        outbox: &mpsc::Sender<ToRunner>,
        phase: &RefCell<Phase>,
    ) -> Result<Infallible> {
        let mut set_up_for = None;
        let mut order = None;
        loop {
            let current = self.hub.directory.agent(agent)?;
            let stale = set_up_for.as_ref().is_none_or(|known| !Arc::ptr_eq(known, &current));
            if stale && !matches!(order, Some(Order::Frame(_))) {
                let setup = self.hub.registry().launcher.setup(&current).await?;
                self.send(outbox, ToRunner::Setup(Box::new(setup))).await?;
                set_up_for = Some(current);
            }
            match order {
                Some(Order::Turn(mut turn, origin)) => {
                    let by = Instant::now() + self.hub.tuning.progress_timeout;
                    phase.replace(Phase::Turn(by, origin.audience().cloned()));
                    turn.echoes = self.overhear(&turn, &origin).await;
                    self.send(outbox, ToRunner::Turn(turn)).await?;
                }
                Some(Order::Frame(frame)) => self.send(outbox, frame).await?,
                None => {}
            }
            order = orders.recv().await;
            if order.is_none() {
                // The container has let go, so `stop` is cancelled.
                return std::future::pending().await;
            }
        }
    }

    async fn overhear(&self, turn: &Turn, origin: &Origin) -> Vec<Echo> {
        let asked = self.hub.registry().before_turn.as_ref().zip(turn.rows.first());
        let Some(fetch) = asked.and_then(|(ask, first)| ask(&self.record, origin, first)) else {
            return Vec::new();
        };
        fetch
            .await
            .inspect_err(|error| tracing::warn!("a turn goes without echoes: {error}"))
            .unwrap_or_default()
    }

    async fn send(&self, outbox: &mpsc::Sender<ToRunner>, frame: ToRunner) -> Result<()> {
        // A closed link is for the listener to report.
        match timeout(self.hub.tuning.heartbeat_timeout, outbox.send(frame)).await {
            Ok(_) => Ok(()),
            Err(_) => refuse!(Invalid, "the runner does not read its link"),
        }
    }
}
