//! The status actor, and the counters that every actor keeps for it.
//!
//! Owns the list of current problems. Its queue is bounded by the connections that ask and the
//! actors that report. A crash loses that list until each problem recurs; the counters live outside.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use actix::{Actor, Context, Handler};
use nacelle_schema::{Timestamp, keyword};
use serde::{Deserialize, Serialize};

use crate::{
    Hub,
    channel::ChannelStatus,
    container::Occupancy,
    supervise::{Letter, Reply},
};

keyword! {
    pub enum ActorKind {
        Channel = "channel",
        Router = "router",
        Session = "session",
        Container = "container",
        Drainer = "drainer",
        Sweeper = "sweeper",
        Status = "status",
        Database = "database",
    }
}

/// Counters for all actors of one kind.
#[derive(Default)]
pub struct Meter {
    live: AtomicU64,
    queued: AtomicU64,
    nanos: AtomicU64,
    panics: AtomicU64,
    restarts: AtomicU64,
    /// Bucket `n` counts handlers that took under 2ⁿ µs.
    buckets: [AtomicU64; 32],
}

/// One unit of a count, given back when dropped.
pub struct Gauge(Arc<Meter>, fn(&Meter) -> &AtomicU64);

impl Gauge {
    pub(crate) fn finish(self) -> Arc<Meter> {
        self.0.clone()
    }
}

impl Drop for Gauge {
    fn drop(&mut self) {
        self.1(&self.0).fetch_sub(1, Relaxed);
    }
}

impl Meter {
    fn raise(self: &Arc<Self>, count: fn(&Meter) -> &AtomicU64) -> Gauge {
        count(self).fetch_add(1, Relaxed);
        Gauge(self.clone(), count)
    }

    pub(crate) fn enqueue(self: &Arc<Self>) -> Gauge {
        self.raise(|meter| &meter.queued)
    }

    pub(crate) fn live(self: &Arc<Self>) -> Gauge {
        self.raise(|meter| &meter.live)
    }

    pub(crate) fn handled(&self, took: Duration) {
        let bucket = (u128::BITS - took.as_micros().leading_zeros()).min(31);
        self.buckets[bucket as usize].fetch_add(1, Relaxed);
        self.nanos.fetch_add(took.as_nanos() as u64, Relaxed);
    }

    pub(crate) fn panicked(&self) {
        self.panics.fetch_add(1, Relaxed);
    }

    pub(crate) fn restarted(&self) {
        self.restarts.fetch_add(1, Relaxed);
    }

    fn read(&self, kind: ActorKind) -> ActorStatus {
        let buckets = self.buckets.each_ref().map(|bucket| bucket.load(Relaxed));
        let handled: u64 = buckets.iter().sum();
        let mut seen = 0;
        let p99 = buckets.iter().position(|count| {
            seen += count;
            seen * 100 >= handled * 99
        });
        ActorStatus {
            kind,
            live: self.live.load(Relaxed),
            queue_depth: self.queued.load(Relaxed),
            handled,
            handler_seconds: Duration::from_nanos(self.nanos.load(Relaxed)).as_secs_f64(),
            handler_p99_micros: p99.filter(|_| handled > 0).map_or(0, |bucket| 1 << bucket),
            panics: self.panics.load(Relaxed),
            restarts: self.restarts.load(Relaxed),
        }
    }
}

#[derive(Default)]
pub struct Metrics {
    actors: [Arc<Meter>; 8],
    totals: dashmap::DashMap<&'static str, u64>,
}

impl Metrics {
    pub fn of(&self, kind: ActorKind) -> &Arc<Meter> {
        &self.actors[kind as usize]
    }

    pub fn count(&self, total: &'static str) {
        *self.totals.entry(total).or_default() += 1;
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ActorStatus {
    pub kind: ActorKind,
    pub live: u64,
    pub queue_depth: u64,
    pub handled: u64,
    pub handler_seconds: f64,
    /// Rounded up to a power of two.
    pub handler_p99_micros: u64,
    pub panics: u64,
    pub restarts: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Problem {
    pub subject: String,
    pub cause: String,
    pub since: Timestamp,
}

/// Serves `ncl status`, `/metrics` and tests alike.
#[derive(Debug, Serialize, Deserialize)]
pub struct Snapshot {
    pub started_at: Timestamp,
    pub actors: Vec<ActorStatus>,
    pub sandboxes: Occupancy,
    pub channels: Vec<ChannelStatus>,
    /// Since the start.
    pub totals: BTreeMap<String, u64>,
    pub problems: Vec<Problem>,
}

pub(crate) enum Mail {
    Snapshot(Reply<Snapshot>),
    /// `None` says that the subject is well again.
    Problem {
        subject: String,
        cause: Option<String>,
    },
}

pub(crate) struct Status {
    hub: Hub,
    problems: BTreeMap<String, Problem>,
}

impl Status {
    const MAX_PROBLEMS: usize = 100;

    pub fn new(hub: Hub) -> Self {
        Self { hub, problems: BTreeMap::new() }
    }

    fn snapshot(&self) -> Snapshot {
        let metrics = &self.hub.metrics;
        let kinds = <ActorKind as clap::ValueEnum>::value_variants();
        Snapshot {
            started_at: self.hub.started_at,
            actors: kinds.iter().map(|&kind| metrics.of(kind).read(kind)).collect(),
            sandboxes: self.hub.seats.occupancy(),
            channels: self.hub.channels.status(),
            totals: metrics.totals.iter().map(|total| (total.key().to_string(), *total.value())).collect(),
            problems: self.problems.values().cloned().collect(),
        }
    }

    fn note(&mut self, subject: String, cause: String) {
        if let Some(known) = self.problems.get_mut(&subject) {
            known.cause = cause;
        } else if self.problems.len() < Self::MAX_PROBLEMS {
            self.problems.insert(subject.clone(), Problem { subject, cause, since: self.hub.clock.now() });
        }
    }
}

impl Actor for Status {
    type Context = Context<Self>;
}

impl Handler<Letter<Mail>> for Status {
    type Result = ();

    fn handle(&mut self, letter: Letter<Mail>, _: &mut Context<Self>) {
        letter.open(|mail| match mail {
            Mail::Snapshot(reply) => reply.send(Ok(self.snapshot())),
            Mail::Problem { subject, cause: Some(cause) } => self.note(subject, cause),
            Mail::Problem { subject, cause: None } => drop(self.problems.remove(&subject)),
        });
    }
}
