//! The channel actor: one per adapter instance.
//!
//! Owns the adapter's connection and every call into it. Sends are bounded by the drainers, one per
//! lane; presence and intake by permits. A crash loses the calls in flight, which their callers
//! retry, and the events not yet acknowledged, which the platform sends again.

mod courier;
mod intake;
mod scene;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use actix::{Actor, AsyncContext, Context, Handler, WrapFuture};
use bytes::Bytes;
use dashmap::DashMap;
use futures_util::{FutureExt, future::BoxFuture};
use nacelle_schema::{Result, SessionId};
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, watch};

pub use self::intake::{Intake, MAX_ATTACHMENTS};
use self::{courier::Courier, intake::INTAKE_PERMITS, scene::Spot};
use crate::{
    Hub,
    adapter::{Adapter, Capabilities, Class, Failure, Part, Presence},
    envelope::Place,
    policy::retry::{MAX_BACKOFF, backoff},
    status::ActorKind,
    supervise::{Desk, Letter, Postbox},
};

const FIRST_BACKOFF: Duration = Duration::from_millis(250);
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
        self.add_channel_with(instance, channel_type, adapter.capabilities(), adapter)
    }

    /// With capabilities that the settings have adjusted.
    pub fn add_channel_with(
        &self,
        instance: &str,
        channel_type: &str,
        capabilities: Capabilities,
        adapter: Arc<dyn Adapter>,
    ) -> Intake {
        let desk = Desk::new(self.metrics.of(ActorKind::Channel));
        let channel = Arc::new(ChannelHandle {
            instance: instance.to_owned(),
            channel_type: channel_type.to_owned(),
            capabilities,
            health: watch::Sender::new(Health::Connecting),
            intake: Arc::new(Semaphore::new(INTAKE_PERMITS)),
            presence: Arc::new(Semaphore::new(4096)),
            postbox: desk.postbox.clone(),
        });
        self.channels.0.insert(instance.to_owned(), channel.clone());
        let intake = Intake { hub: self.clone(), channel };
        let own = intake.clone();
        actix_rt::spawn(desk.supervise(move || Channel(Courier::new(adapter.clone(), own.clone()))));
        intake
    }

    /// Dropped if the channel is not keeping up: only the final message matters.
    pub(crate) fn show(&self, session: &SessionId, place: &Place, presence: Presence) -> Option<()> {
        let entry = self.directory.chat(&place.chat)?;
        let channel = self.channels.get(&entry.chat.instance)?;
        let (permit, thread) = (channel.presence.clone().try_acquire_owned().ok()?, place.thread.clone());
        let staged = channel.capabilities.typing.or(channel.capabilities.stream).map(|_| session.clone());
        channel.postbox.tell(Call(Box::new(move |courier| {
            let (_permit, chat) = (permit, &entry.chat);
            let ongoing = staged.and_then(|session| {
                let spot = Spot { session, chat: chat.platform_id.clone(), thread: thread.clone() };
                courier.stage(spot, chat.is_group, &presence)
            });
            courier.adapter.show(&chat.platform_id, thread.as_deref(), presence);
            ongoing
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

    pub(crate) async fn deliver(&self, session: &SessionId, part: Part) -> Result<String, Failure> {
        let author = self.capabilities.stream.map(|_| session.clone());
        self.call(|courier| async move { courier.deliver(author, part).await }).await
    }

    pub(crate) async fn fetch(&self, reference: String) -> Result<Bytes, Failure> {
        self.call(|courier| async move { courier.adapter.fetch(&reference).await }).await
    }

    pub(crate) async fn open_direct(&self, handle: String) -> Result<String, Failure> {
        self.call(|courier| async move { courier.adapter.open_direct(&handle).await }).await
    }

    async fn call<T, F>(&self, call: impl FnOnce(Arc<Courier>) -> F + Send + 'static) -> Result<T, Failure>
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
            Call(Box::new(|courier| {
                let limited = tokio::time::timeout(CALL_TIMEOUT, call(courier));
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

type Ongoing = Option<BoxFuture<'static, ()>>;

/// Runs inside the actor, so that an adapter's panic is this actor's alone.
struct Call(Box<dyn FnOnce(Arc<Courier>) -> Ongoing + Send>);

struct Channel(Arc<Courier>);

async fn stay_connected(adapter: Arc<dyn Adapter>, intake: Intake) {
    let mut failures = 0;
    loop {
        let started = Instant::now();
        let Failure { class, cause } = adapter.run(intake.clone()).await;
        failures = if started.elapsed() > MAX_BACKOFF { 0 } else { failures + 1 };
        let wait = match class {
            Class::Transient { retry_after: Some(wait) } => wait.max(FIRST_BACKOFF),
            // A wrong token stays wrong until a person acts, and platforms ban clients that insist.
            Class::Permanent => 10 * MAX_BACKOFF,
            _ => backoff(FIRST_BACKOFF, failures),
        };
        tracing::warn!(channel = intake.channel.instance, "disconnected, next attempt in {wait:?}: {cause}");
        intake.channel.health.send_replace(Health::Down { cause });
        tokio::time::sleep(wait).await;
    }
}

impl Actor for Channel {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.0.intake.channel.health.send_replace(Health::Connecting);
        ctx.spawn(stay_connected(self.0.adapter.clone(), self.0.intake.clone()).into_actor(self));
    }
}

impl Handler<Letter<Call>> for Channel {
    type Result = ();

    fn handle(&mut self, letter: Letter<Call>, ctx: &mut Context<Self>) {
        letter.open(|Call(call)| {
            if let Some(ongoing) = call(self.0.clone()) {
                ctx.spawn(ongoing.into_actor(self));
            }
        });
    }
}
