//! The sweeper: the one actor that waits for due times.
//!
//! Owns the `timers` table's head. It sleeps until the earliest timer or until the table changes,
//! and has at most [`MAX_FIRING`] handlers running. A crash loses nothing, since a timer is removed
//! only after its handler has succeeded.

use std::{collections::HashSet, panic::AssertUnwindSafe, time::Duration};

use actix::{Actor, AsyncContext, Context, Handler, SpawnHandle, WrapFuture};
use futures_util::FutureExt;
use nacelle_schema::{Code, Result, SessionId, Timestamp};

use crate::{
    Hub,
    registry::{Registry, hook},
    store::{
        effects, people, sessions,
        timers::{self, Timer},
    },
    supervise::{Letter, Postbox},
};

const MAX_FIRING: usize = 64;
const RETRY: Duration = Duration::from_secs(30);
const HOUSEKEEPING: &str = "housekeeping";
const HOUR: Duration = Duration::from_secs(3600);
/// How long the ids of effects and the record of dropped messages are kept.
const RETENTION: Duration = Duration::from_secs(30 * 24 * 3600);

/// A clock set back by more than this was wrong before, so housekeeping runs at once and looks at what
/// was planned by it. After a smaller step every timer just waits, and nothing runs twice.
pub const CLOCK_CORRECTION: Duration = Duration::from_secs(3 * 3600);

/// The core's own timers.
pub(crate) fn install(hub: &Hub, registry: &mut Registry) {
    let wake =
        |hub: Hub, id: String| async move { hub.session(id.parse::<SessionId>()?).wake().await.map(drop) };
    let erase = |hub: Hub, id: String| async move { hub.erase_session(id.parse()?).await };
    registry.timers.insert(sessions::WAKE_TIMER, hook(hub, wake));
    registry.timers.insert(sessions::ERASE_TIMER, hook(hub, erase));
    registry.timers.insert(HOUSEKEEPING, hook(hub, keep_house));
}

async fn keep_house(hub: Hub, _: String) -> Result<()> {
    for chore in &hub.registry().housekeeping {
        chore(()).await?;
    }
    let now = hub.clock.now();
    let prune = move |db: &rusqlite::Connection| {
        effects::prune(db, now - RETENTION)?;
        people::prune_dropped(db, now - RETENTION)?;
        timers::set(db, HOUSEKEEPING, "", now + HOUR)
    };
    hub.central.write_lazily(prune).await
}

pub(crate) enum Mail {
    /// The earliest timers.
    Head(Vec<Timer>),
    Look,
    Fired(Timer),
}

pub(crate) struct Sweeper {
    hub: Hub,
    postbox: Postbox<Mail>,
    firing: HashSet<(String, String)>,
    /// Handlers that ended since the head was last asked for. That reading may still list them.
    fired: Vec<Timer>,
    looking: bool,
    looked_at: Timestamp,
    alarm: Option<SpawnHandle>,
}

impl Sweeper {
    pub fn new(hub: Hub, postbox: Postbox<Mail>) -> Self {
        let looked_at = hub.clock.now();
        Self {
            hub,
            postbox,
            firing: HashSet::new(),
            fired: Vec::new(),
            looking: false,
            looked_at,
            alarm: None,
        }
    }

    fn look(&mut self, ctx: &mut Context<Self>) {
        if std::mem::replace(&mut self.looking, true) {
            return;
        }
        for timer in self.fired.drain(..) {
            self.firing.remove(&(timer.kind, timer.key));
        }
        let (hub, postbox) = (self.hub.clone(), self.postbox.clone());
        let read = async move {
            loop {
                match hub.central.read(|db| timers::earliest(db, MAX_FIRING + 1)).await {
                    Ok(head) => return postbox.tell(Mail::Head(head)),
                    Err(error) => tracing::error!("cannot read the timers: {error}"),
                }
                tokio::time::sleep(RETRY).await;
            }
        };
        ctx.spawn(read.into_actor(self));
    }

    fn fire_due(&mut self, head: Vec<Timer>, ctx: &mut Context<Self>) {
        self.looking = false;
        let now = self.hub.clock.now();
        if now < std::mem::replace(&mut self.looked_at, now) - CLOCK_CORRECTION {
            self.hub.central.write_unwatched(move |db| timers::set(db, HOUSEKEEPING, "", now));
        }
        let next = head.iter().map(|timer| timer.due_at).find(|due| *due > now);
        for timer in head.into_iter().filter(|timer| timer.due_at <= now && !self.hub.stopping.is_cancelled())
        {
            if self.firing.len() < MAX_FIRING && self.firing.insert((timer.kind.clone(), timer.key.clone())) {
                let postbox = self.postbox.clone();
                actix_rt::spawn(
                    fire(self.hub.clone(), timer).map(move |timer| postbox.tell(Mail::Fired(timer))),
                );
            }
        }
        self.set_alarm(next, ctx);
        if !self.fired.is_empty() {
            self.look(ctx);
        }
    }

    fn set_alarm(&mut self, due: Option<Timestamp>, ctx: &mut Context<Self>) {
        let (hub, postbox) = (self.hub.clone(), self.postbox.clone());
        let quiet = self.looked_at - CLOCK_CORRECTION..due.unwrap_or(Timestamp(i64::MAX));
        let alarm = async move {
            tokio::select! {
                () = hub.clock.sleep_within(quiet) => {}
                () = hub.directory.timers_changed.notified() => {}
            }
            postbox.tell(Mail::Look);
        };
        if let Some(old) = self.alarm.replace(ctx.spawn(alarm.into_actor(self))) {
            ctx.cancel_future(old);
        }
    }
}

async fn fire(hub: Hub, timer: Timer) -> Timer {
    let handled = async {
        let handler = hub.registry().timers.get(timer.kind.as_str());
        handler.ok_or_else(|| Code::Internal.because("no module handles it"))?(timer.key.clone()).await
    };
    let handled = AssertUnwindSafe(handled).catch_unwind().await;
    let retry_at = match handled.unwrap_or_else(|_| Err(Code::Internal.because("its handler panicked"))) {
        // The clock has gone back meanwhile, so the handler may have found nothing due.
        Ok(()) => Some(timer.due_at).filter(|due| *due > hub.clock.now()),
        Err(error) => {
            tracing::warn!(kind = timer.kind, key = timer.key, "a timer failed and will fire again: {error}");
            Some(hub.clock.now() + RETRY)
        }
    };
    let fired = timer.clone();
    if let Err(error) = hub.central.write_lazily(move |db| timers::finish(db, &fired, retry_at)).await {
        tracing::warn!("cannot record a timer: {error}");
        tokio::time::sleep(RETRY).await;
    }
    timer
}

impl Actor for Sweeper {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        let soon = self.hub.clock.now() + Duration::from_secs(60);
        self.hub.central.write_unwatched(move |db| timers::set(db, HOUSEKEEPING, "", soon));
        self.look(ctx);
    }
}

impl Handler<Letter<Mail>> for Sweeper {
    type Result = ();

    fn handle(&mut self, letter: Letter<Mail>, ctx: &mut Context<Self>) {
        letter.open(|mail| match mail {
            Mail::Head(head) => self.fire_due(head, ctx),
            // A reading under way may be older than the change, so the wake-up is kept for the next alarm.
            Mail::Look if self.looking => self.hub.directory.timers_changed.notify_one(),
            Mail::Look => self.look(ctx),
            Mail::Fired(timer) => {
                self.fired.push(timer);
                self.look(ctx);
            }
        });
    }
}
