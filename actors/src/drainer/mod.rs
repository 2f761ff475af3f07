//! The drainer: one per live session.
//!
//! Owns the deliveries in flight. The session lends it a lane with its first rows and lends that lane
//! no more until it is returned, which bounds the queue and keeps each destination in order. A crash
//! can repeat the one part in flight on each lane, where the platform has no idempotency key.

mod attempt;

use std::{sync::Arc, time::Duration};

use actix::{Actor, AsyncContext, Context, Handler, WrapFuture};
use nacelle_schema::{Result, db::Durability, entities::Session};
use rusqlite::Connection;

pub use self::attempt::Posting;
use crate::{
    Hub,
    adapter::{Class, Failure},
    policy::retry::{self, Attempts, backoff},
    session,
    store::{
        batch::Job,
        outgoing::{self, Delivery, Status},
    },
    supervise::{Answer, Letter, Postbox},
};

pub(crate) struct Mail {
    pub lane: String,
    pub rows: Vec<Delivery>,
}

#[derive(Clone)]
pub(crate) struct Drainer {
    hub: Hub,
    record: Arc<Session>,
    session: Postbox<session::Mail>,
}

impl Drainer {
    pub fn new(hub: Hub, record: Arc<Session>, session: Postbox<session::Mail>) -> Self {
        Self { hub, record, session }
    }

    async fn drain(self, Mail { lane, rows }: Mail) {
        for mut delivery in rows {
            let waits = delivery.retry_at.is_some_and(|at| at > self.hub.clock.now());
            if waits || self.hub.stopping.is_cancelled() {
                break;
            }
            match self.attempt(&mut delivery).await {
                Ok(durability) => {
                    self.hub.metrics.count("deliveries_done");
                    (delivery.status, delivery.retry_at) = (Status::Delivered, None);
                    self.save(durability, &delivery).await;
                }
                Err(failure) => {
                    if self.postpone_or_fail(delivery, failure).await {
                        break;
                    }
                }
            }
        }
        self.session.tell(session::Mail::LaneReturned(lane));
    }

    /// True if it will be tried again, so that the rows behind it must wait.
    async fn postpone_or_fail(&self, mut delivery: Delivery, failure: Failure) -> bool {
        let (now, age) = (self.hub.clock.now(), self.hub.clock.now().since(delivery.due_since()));
        let progress = &mut delivery.progress;
        progress.failures += 1;
        progress.unclassified += u32::from(failure.class == Class::Unclassified);
        progress.error = Some(nacelle_schema::text::preview(&failure.cause, 1000).into_owned());
        let attempts = Attempts { failures: progress.failures, unclassified: progress.unclassified, age };
        if let Some(wait) = retry::after_failure(failure.class, attempts, self.hub.tuning.delivery_retry_for)
        {
            tracing::info!(session = %self.record.id, id = %delivery.id, "delivery retried in {wait:?}: {failure}");
            delivery.retry_at = Some(now + wait);
            self.save(Durability::PowerLoss, &delivery).await;
            return true;
        }
        tracing::warn!(session = %self.record.id, id = %delivery.id, "delivery failed: {failure}");
        self.hub.metrics.count("deliveries_failed");
        let error = delivery.progress.error.as_deref().unwrap_or_default();
        let summary = format!("{} failed: {error}", self.hub.describe(&delivery.parcel.load));
        let record = self.record.clone();
        self.record(Durability::PowerLoss, move |db| {
            session::fail_delivery(db, &record, &delivery, summary.clone(), now)
        })
        .await;
        false
    }

    async fn save(&self, durability: Durability, delivery: &Delivery) {
        let (id, status, progress, retry_at) =
            (delivery.id, delivery.status, delivery.progress.clone(), delivery.retry_at);
        self.record(durability, move |db| outgoing::save_progress(db, id, status, &progress, retry_at)).await;
    }

    /// Insists, since a send that is not recorded would be made again.
    async fn record(
        &self,
        durability: Durability,
        work: impl Fn(&Connection) -> Result<()> + Send + Sync + 'static,
    ) {
        let work = Arc::new(work);
        for failures in 1.. {
            let work = work.clone();
            match self.query(durability, move |db| work(db)).await {
                Ok(()) => return,
                Err(error) => tracing::error!(session = %self.record.id, "cannot record a delivery: {error}"),
            }
            tokio::time::sleep(backoff(Duration::from_millis(250), failures)).await;
        }
    }

    fn query<T: Send + 'static>(
        &self,
        durability: Durability,
        work: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Answer<T> {
        self.session.ask(|reply| session::Mail::Job(Job::new(durability, work, |result| reply.send(result))))
    }
}

impl Actor for Drainer {
    type Context = Context<Self>;
}

impl Handler<Letter<Mail>> for Drainer {
    type Result = ();

    fn handle(&mut self, letter: Letter<Mail>, ctx: &mut Context<Self>) {
        letter.open(|mail| _ = ctx.spawn(self.clone().drain(mail).into_actor(self)));
    }
}
