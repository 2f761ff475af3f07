//! The channel actor: one per adapter instance.
//!
//! Owns the adapter's connection and every call into it. Sends are bounded by the drainers, one per
//! lane; presence and intake by permits. A crash loses the calls in flight, which their callers
//! retry, and the events not yet acknowledged, which the platform sends again.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use actix::{Actor, AsyncContext, Context, Handler, WrapFuture};
use bytes::Bytes;
use dashmap::DashMap;
use futures_util::{FutureExt, future::BoxFuture};
use nacelle_schema::{Code, Result, UserId, link::MAX_TEXT, refuse};
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, watch};

use crate::{
    Hub,
    adapter::{Adapter, Capabilities, Class, Event, Failure, Part, Presence},
    envelope::Place,
    policy::retry::{MAX_BACKOFF, backoff},
    router::{self, Inbound, Receipt},
    status::ActorKind,
    supervise::{Answer, Desk, Letter, Postbox},
};

/// Events between the platform and the disk take one permit each, and one more per [`PERMIT_BYTES`].
const INTAKE_PERMITS: usize = 1024;
const PERMIT_BYTES: usize = 128 << 10;
const MAX_ID: usize = 512;
const MAX_ATTACHMENTS: usize = 20;
const CALL_TIMEOUT: Duration = Duration::from_secs(120);
/// A send waits this long for a channel that is still connecting.
const CONNECT_WAIT: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", tag = "state")]
pub enum Health {
    Connecting,
    Connected,
    Down { cause: String },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ChannelStatus {
    pub instance: String,
    pub channel_type: String,
    #[serde(flatten)]
    pub health: Health,
}

/// The running channels, by instance.
#[derive(Default)]
pub struct Channels(DashMap<String, Arc<ChannelHandle>>);

impl Channels {
    pub fn get(&self, instance: &str) -> Option<Arc<ChannelHandle>> {
        self.0.get(instance).map(|channel| channel.clone())
    }

    /// In order of name.
    pub fn all(&self) -> Vec<Arc<ChannelHandle>> {
        let mut all: Vec<_> = self.0.iter().map(|channel| channel.clone()).collect();
        all.sort_by(|a, b| a.instance.cmp(&b.instance));
        all
    }

    pub(crate) fn status(&self) -> Vec<ChannelStatus> {
        let status = |channel: Arc<ChannelHandle>| ChannelStatus {
            instance: channel.instance.clone(),
            channel_type: channel.channel_type.clone(),
            health: channel.health.borrow().clone(),
        };
        self.all().into_iter().map(status).collect()
    }
}

impl Hub {
    /// Starts a channel actor on the current arbiter. The intake is also for adapters whose events
    /// arrive through one of the broker's own listeners.
    pub fn add_channel(&self, instance: &str, channel_type: &str, adapter: Arc<dyn Adapter>) -> Intake {
        let desk = Desk::new(self.metrics.of(ActorKind::Channel));
        let channel = Arc::new(ChannelHandle {
            instance: instance.to_owned(),
            channel_type: channel_type.to_owned(),
            capabilities: adapter.capabilities(),
            health: watch::Sender::new(Health::Connecting),
            intake: Arc::new(Semaphore::new(INTAKE_PERMITS)),
            presence: Arc::new(Semaphore::new(4096)),
            postbox: desk.postbox.clone(),
        });
        self.channels.0.insert(instance.to_owned(), channel.clone());
        let intake = Intake { hub: self.clone(), channel };
        let own = intake.clone();
        actix_rt::spawn(desk.supervise(move || Channel { adapter: adapter.clone(), intake: own.clone() }));
        intake
    }

    /// Dropped if the channel is not keeping up: only the final message matters.
    pub(crate) fn show(&self, place: &Place, presence: Presence) -> Option<()> {
        let entry = self.directory.chat(&place.chat)?;
        let channel = self.channels.get(&entry.chat.instance)?;
        let (permit, thread) = (channel.presence.clone().try_acquire_owned().ok()?, place.thread.clone());
        channel.postbox.tell(Call(Box::new(move |adapter| {
            adapter.show(&entry.chat.platform_id, thread.as_deref(), presence);
            drop(permit);
            None
        })));
        Some(())
    }
}

pub struct ChannelHandle {
    pub instance: String,
    pub channel_type: String,
    pub capabilities: Capabilities,
    health: watch::Sender<Health>,
    intake: Arc<Semaphore>,
    presence: Arc<Semaphore>,
    postbox: Postbox<Call>,
}

impl ChannelHandle {
    pub fn is_down(&self) -> bool {
        matches!(*self.health.borrow(), Health::Down { .. })
    }

    pub(crate) async fn deliver(&self, part: Part) -> Result<String, Failure> {
        self.call(|adapter| async move { adapter.deliver(part).await }).await
    }

    pub(crate) async fn fetch(&self, reference: String) -> Result<Bytes, Failure> {
        self.call(|adapter| async move { adapter.fetch(&reference).await }).await
    }

    pub(crate) async fn open_direct(&self, handle: String) -> Result<String, Failure> {
        self.call(|adapter| async move { adapter.open_direct(&handle).await }).await
    }

    async fn call<T, F>(
        &self,
        call: impl FnOnce(Arc<dyn Adapter>) -> F + Send + 'static,
    ) -> Result<T, Failure>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Failure>> + Send + 'static,
    {
        let mut health = self.health.subscribe();
        let settled = health.wait_for(|health| *health != Health::Connecting).map(drop);
        if tokio::time::timeout(CONNECT_WAIT, settled).await.is_err() || self.is_down() {
            return Err(Failure::transient(format!("channel {} is not connected", self.instance)));
        }
        let answer = self.postbox.ask(|reply| {
            Call(Box::new(|adapter| {
                let limited = tokio::time::timeout(CALL_TIMEOUT, call(adapter));
                Some(limited.map(|result| reply.send(Ok(result))).boxed())
            }))
        });
        match answer.await {
            Ok(Ok(result)) => result,
            Ok(Err(_)) => Err(Failure::transient("the platform did not answer in time")),
            Err(_) => Err(Failure::unclassified(format!("channel {} crashed", self.instance))),
        }
    }
}

/// An adapter's way in.
#[derive(Clone)]
pub struct Intake {
    hub: Hub,
    channel: Arc<ChannelHandle>,
}

impl Intake {
    pub fn connected(&self) {
        self.channel.health.send_replace(Health::Connected);
    }

    /// The receipt means that the event is on disk for every agent that it was meant for, or was
    /// decided against. After an `Invalid` error skip the event; after any other, offer it again.
    pub async fn submit(&self, event: Event) -> Result<Receipt> {
        self.queue(event).await?.await
    }

    /// [`Intake::submit`] in two steps, so that many events can be in flight in a fixed order.
    /// Waits while the channel's intake is full.
    pub async fn queue(&self, mut event: Event) -> Result<Answer<Receipt>> {
        check(&event)?;
        event.thread.take_if(|thread| thread.is_empty());
        let inbound = Inbound {
            instance: self.channel.instance.clone(),
            user: UserId::new(&self.channel.channel_type, &event.sender)?,
            event,
        };
        let weight = (1 + inbound.event.bytes() / PERMIT_BYTES).min(INTAKE_PERMITS) as u32;
        let permit = self.channel.intake.clone().acquire_many_owned(weight).await;
        let permit = permit.map_err(|closed| Code::Internal.because(closed.to_string()))?;
        if self.hub.stopping.is_cancelled() {
            refuse!(Unavailable, "the broker is stopping: send this again once it is back");
        }
        Ok(self.hub.router.ask(|reply| router::Mail::Route(router::Arrival::new(inbound, permit, reply))))
    }
}

fn check(event: &Event) -> Result<()> {
    for (field, value) in [("id", &event.id), ("chat", &event.chat), ("sender", &event.sender)] {
        if value.is_empty() {
            refuse!(Invalid, "{field} must not be empty");
        }
    }
    let ids = [("id", Some(&event.id)), ("chat", Some(&event.chat)), ("thread", event.thread.as_ref())];
    for (field, value) in ids {
        if value.is_some_and(|value| value.len() > MAX_ID || value.contains(char::is_control)) {
            refuse!(Invalid, "{field} must be at most {MAX_ID} bytes, with no control characters");
        }
    }
    if event.text.len() > MAX_TEXT {
        refuse!(Invalid, "text is over {MAX_TEXT} bytes: send it as an attachment");
    }
    if event.attachments.len() > MAX_ATTACHMENTS {
        refuse!(Invalid, "a message can have at most {MAX_ATTACHMENTS} attachments");
    }
    Ok(())
}

type Ongoing = Option<BoxFuture<'static, ()>>;

/// Runs inside the actor, so that an adapter's panic is this actor's alone.
struct Call(Box<dyn FnOnce(Arc<dyn Adapter>) -> Ongoing + Send>);

struct Channel {
    adapter: Arc<dyn Adapter>,
    intake: Intake,
}

async fn stay_connected(adapter: Arc<dyn Adapter>, intake: Intake) {
    let mut failures = 0;
    loop {
        let started = Instant::now();
        let Failure { class, cause } = adapter.run(intake.clone()).await;
        failures = if started.elapsed() > MAX_BACKOFF { 0 } else { failures + 1 };
        let wait = match class {
            Class::Transient { retry_after: Some(wait) } => wait,
            // A wrong token stays wrong until a person acts, and platforms ban clients that insist.
            Class::Permanent => 10 * MAX_BACKOFF,
            _ => backoff(Duration::from_millis(250), failures),
        };
        tracing::warn!(channel = intake.channel.instance, "disconnected, next attempt in {wait:?}: {cause}");
        intake.channel.health.send_replace(Health::Down { cause });
        tokio::time::sleep(wait).await;
    }
}

impl Actor for Channel {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.intake.channel.health.send_replace(Health::Connecting);
        ctx.spawn(stay_connected(self.adapter.clone(), self.intake.clone()).into_actor(self));
    }
}

impl Handler<Letter<Call>> for Channel {
    type Result = ();

    fn handle(&mut self, letter: Letter<Call>, ctx: &mut Context<Self>) {
        letter.open(|Call(call)| {
            if let Some(ongoing) = call(self.adapter.clone()) {
                ctx.spawn(ongoing.into_actor(self));
            }
        });
    }
}
