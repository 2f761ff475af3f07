//! Every send of one channel: at the platform's pace, and in place of a draft where there is one.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use dashmap::{DashMap, DashSet};
use nacelle_schema::SessionId;

use super::{
    Intake,
    scene::{Scene, Spot},
};
use crate::{
    adapter::{Adapter, Capabilities, Class, Failure, Operation, Part},
    policy::pace::{Pacer, Urgency},
};

/// A longer wait is the drainer's, which keeps it on disk and holds up no stop.
const MAX_WAIT: Duration = Duration::from_secs(4);
/// A platform that asks for more is asked again after this.
const MAX_PAUSE: Duration = Duration::from_secs(3600);

pub(super) struct Courier {
    pub adapter: Arc<dyn Adapter>,
    pub intake: Intake,
    pub can: Capabilities,
    pub scenes: DashMap<Spot, Arc<Scene>>,
    pacer: Option<Mutex<Pacer>>,
    /// Chats whose last post was refused, and which `ncl status` therefore lists.
    refusing: DashSet<String>,
}

impl Courier {
    pub fn new(adapter: Arc<dyn Adapter>, intake: Intake) -> Arc<Self> {
        let can = intake.channel.capabilities;
        let pacer = can.pace.map(|pace| Mutex::new(Pacer::new(pace, Instant::now())));
        Arc::new(Self { adapter, intake, can, scenes: DashMap::new(), pacer, refusing: DashSet::new() })
    }

    fn pacer(&self) -> Option<MutexGuard<'_, Pacer>> {
        self.pacer.as_ref().map(|pacer| pacer.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn admit(&self, chat: &str, group: bool, urgency: Urgency) -> Result<(), Duration> {
        self.pacer().map_or(Ok(()), |mut pacer| pacer.admit(chat, group, urgency, Instant::now()))
    }

    /// `author` is set where the session may have a draft in the chat.
    pub async fn deliver(&self, author: Option<SessionId>, part: Part) -> Result<String, Failure> {
        if self.pacer.is_none() && author.is_none() {
            return self.adapter.deliver(part).await;
        }
        while let Err(wait) = self.admit(&part.chat, part.group, Urgency::Message) {
            if wait > MAX_WAIT {
                return Err(Failure::throttled(wait, "the platform has asked for a pause"));
            }
            tokio::time::sleep(wait).await;
        }
        if !matches!(part.operation, Operation::Post { .. }) {
            return self.send(part).await;
        }
        let chat = part.chat.clone();
        let spot = author.map(|session| Spot { session, chat: chat.clone(), thread: part.thread.clone() });
        let sent = match spot.and_then(|spot| self.scenes.get(&spot).map(|scene| scene.clone())) {
            Some(scene) => scene.conclude(self, part).await,
            None => self.send(part).await,
        };
        self.note_refusal(chat, &sent);
        sent
    }

    /// One call to the adapter, whose request for a pause then holds for the whole chat.
    pub async fn send(&self, part: Part) -> Result<String, Failure> {
        let (chat, group) = (part.chat.clone(), part.group);
        let sent = self.adapter.deliver(part).await;
        if let Err(Failure { class: Class::Transient { retry_after: Some(wait) }, .. }) = sent
            && let Some(mut pacer) = self.pacer()
        {
            pacer.pause(&chat, group, Instant::now() + wait.min(MAX_PAUSE));
        }
        sent
    }

    fn note_refusal(&self, chat: String, sent: &Result<String, Failure>) {
        let subject = format!("chat {chat}");
        match sent {
            Ok(_) if self.refusing.remove(&chat).is_some() => self.intake.report(&subject, None),
            Err(Failure { class: Class::Permanent, cause }) => {
                self.intake.report(&subject, Some(cause));
                self.refusing.insert(chat);
            }
            _ => {}
        }
    }
}
