//! What all actors and modules share, and the one place that starts the actors.

use std::{
    ops::Deref,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use actix_rt::{Arbiter, ArbiterHandle};
use nacelle_schema::{AgentId, Clock, Result, SessionId, Timestamp, db};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::{
    channel::Channels,
    container::{Pace, Seats},
    directory::Directory,
    home::Home,
    registry::Registry,
    router::{self, Router},
    session::{Address, SessionHandle},
    status::{self, ActorKind, Metrics, Snapshot, Status},
    store::Database,
    supervise::{Desk, Postbox},
    sweeper::{self, Sweeper},
};

/// The settings that the core reads.
#[derive(Debug, Clone)]
pub struct Tuning {
    pub max_sandboxes: usize,
    /// How many sessions wait open for a sandbox.
    pub max_queued: usize,
    pub idle_timeout: Duration,
    pub heartbeat_timeout: Duration,
    pub progress_timeout: Duration,
    /// The unit of the wait before a crashed turn is tried again.
    pub retry_delay: Duration,
    /// How long a delivery is retried after transient errors.
    pub delivery_retry_for: Duration,
}

/// Who is at the other end of a link. It comes from the sandbox that was started, never from a frame.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    pub session: SessionId,
    pub agent: AgentId,
}

/// How much a broker takes on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Duty {
    /// Also resumes unfinished sessions and fires timers.
    Full,
    /// It lives for one command, so it starts no sandbox and sends nothing.
    OnRequest,
}

#[derive(Clone)]
pub struct Hub(Arc<Shared>);

pub struct Shared {
    pub clock: Clock,
    pub home: Home,
    pub tuning: Tuning,
    pub duty: Duty,
    pub central: Database,
    pub directory: Arc<Directory>,
    pub channels: Channels,
    pub metrics: Metrics,
    /// Cancelled when a clean stop begins.
    pub stopping: CancellationToken,
    pub started_at: Timestamp,
    pub pace: Pace,
    pub(crate) seats: Seats,
    pub(crate) router: Postbox<router::Mail>,
    status: Postbox<status::Mail>,
    registry: OnceLock<Registry>,
    workers: Vec<ArbiterHandle>,
    next_worker: AtomicUsize,
}

impl Deref for Hub {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl Hub {
    /// Opens `central.db` and starts the actors on the current actix system. `wire` fills the
    /// registry; no actor runs before it has returned.
    pub fn start<T>(
        home: Home,
        clock: Clock,
        tuning: Tuning,
        duty: Duty,
        wire: impl FnOnce(&Hub) -> Result<(Registry, T)>,
    ) -> Result<T> {
        let metrics = Metrics::default();
        let directory = Arc::new(Directory::default());
        let central = Database::start(&db::CENTRAL, home.central(), &metrics, directory.clone())?;
        let router = Desk::new(metrics.of(ActorKind::Router));
        let status = Desk::new(metrics.of(ActorKind::Status));
        // Sessions and their links get threads of their own, so that their traffic never delays the router.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let hub = Self(Arc::new(Shared {
            started_at: clock.now(),
            seats: Seats::new(tuning.max_sandboxes),
            pace: Pace::new(cores),
            channels: Channels::default(),
            stopping: CancellationToken::new(),
            router: router.postbox.clone(),
            status: status.postbox.clone(),
            registry: OnceLock::new(),
            workers: (0..(cores - 1).clamp(1, 4)).map(|_| Arbiter::new().handle()).collect(),
            next_worker: AtomicUsize::new(0),
            clock,
            home,
            tuning,
            duty,
            central,
            directory,
            metrics,
        }));
        let (mut registry, wired) = wire(&hub)?;
        sweeper::install(&hub, &mut registry);
        hub.registry.get_or_init(|| registry);

        let shared = hub.clone();
        actix_rt::spawn(router.supervise(move || Router::new(shared.clone())));
        let shared = hub.clone();
        actix_rt::spawn(status.supervise(move || Status::new(shared.clone())));
        if duty == Duty::Full {
            let (desk, shared) = (Desk::new(hub.metrics.of(ActorKind::Sweeper)), hub.clone());
            let postbox = desk.postbox.clone();
            actix_rt::spawn(desk.supervise(move || Sweeper::new(shared.clone(), postbox.clone())));
        }
        Ok(wired)
    }

    /// Stops the sandboxes and lets sends in flight finish. What is left resumes at the next start.
    pub async fn stop(&self) {
        self.stopping.cancel();
        let drained = async {
            self.router.ask(router::Mail::Drain).await?;
            self.central.write(|_| Ok(())).await
        };
        if !matches!(tokio::time::timeout(Duration::from_secs(8), drained).await, Ok(Ok(()))) {
            tracing::warn!("some sessions did not close in time; they resume at the next start");
        }
    }

    pub fn registry(&self) -> &Registry {
        self.registry.get().expect("the registry is filled before any actor runs")
    }

    pub fn session(&self, address: impl Into<Address>) -> SessionHandle {
        SessionHandle::new(self.clone(), address.into())
    }

    pub async fn snapshot(&self) -> Result<Snapshot> {
        self.status.ask(status::Mail::Snapshot).await
    }

    /// Shows in `ncl status` until [`Hub::resolved`].
    pub fn problem(&self, subject: impl Into<String>, cause: impl ToString) {
        let (subject, cause) = (subject.into(), cause.to_string());
        tracing::warn!("{subject}: {cause}");
        self.status.tell(status::Mail::Problem { subject, cause: Some(cause) });
    }

    pub fn resolved(&self, subject: impl Into<String>) {
        self.status.tell(status::Mail::Problem { subject: subject.into(), cause: None });
    }

    pub(crate) fn worker(&self) -> &ArbiterHandle {
        &self.workers[self.next_worker.fetch_add(1, Ordering::Relaxed) % self.workers.len()]
    }
}
