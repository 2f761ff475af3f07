//! Events on their way from an adapter to the router.

use std::{fmt::Display, sync::Arc};

use nacelle_schema::{Code, Result, UserId, link::MAX_TEXT, refuse};

use super::{ChannelHandle, Health};
use crate::{
    Hub,
    adapter::{Event, Failure},
    router::{self, Inbound, Receipt},
    store::chats,
    supervise::Answer,
};

/// Events between the platform and the disk take one permit each, and one more per [`PERMIT_BYTES`].
pub(super) const INTAKE_PERMITS: usize = 1024;
const PERMIT_BYTES: usize = 128 << 10;
const MAX_ID: usize = 512;
pub const MAX_ATTACHMENTS: usize = 20;

/// An adapter's way in.
#[derive(Clone)]
pub struct Intake {
    pub(super) hub: Hub,
    pub(super) channel: Arc<ChannelHandle>,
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

    /// Submits the events in order, and skips those that are invalid. After `Ok` the platform may be
    /// told that all have arrived.
    pub async fn hand_over(&self, events: impl IntoIterator<Item = Event>) -> Result<(), Failure> {
        let mut queued = Vec::new();
        for event in events {
            queued.push(self.queue(event).await);
        }
        for answer in queued {
            match async { answer?.await }.await {
                Ok(_) => {}
                Err(error) if error.code == Code::Invalid => self.skipped(error),
                Err(error) => return Err(Failure::transient(format!("cannot store a message: {error}"))),
            }
        }
        Ok(())
    }

    /// Notes an event that cannot be used. It must not hold up the ones behind it.
    pub fn skipped(&self, why: impl Display) {
        self.hub.metrics.count("events_skipped");
        tracing::warn!(channel = self.channel.instance, "skipped an event: {why}");
    }

    /// The platform has given a chat a new id.
    pub async fn moved(&self, old: String, new: String) -> Result<(), Failure> {
        let instance = self.channel.instance.clone();
        let moved = self.hub.central.write(move |db| chats::readdress(db, &instance, &old, &new));
        moved.await.map_err(Failure::transient)
    }

    /// Shows in `ncl status` what hinders a channel that is connected, until it is called with `None`.
    pub fn report(&self, subject: &str, problem: Option<&str>) {
        let subject = format!("channel {}, {subject}", self.channel.instance);
        match problem {
            Some(cause) => self.hub.problem(subject, cause),
            None => self.hub.resolved(subject),
        }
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
