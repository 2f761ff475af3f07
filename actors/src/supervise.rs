//! Running an actor so that its mail is counted and its panic is survived.
//!
//! actix's own `Supervisor` does not restart a panic, so each actor's context runs as a task whose
//! end is watched. A panic loses the actor's queue; whoever waited for a reply gets an error.

use std::{
    sync::{Arc, PoisonError, RwLock},
    time::{Duration, Instant},
};

use actix::{Actor, Addr, Context, Handler, Message, Recipient, dev::channel};
use nacelle_schema::{Code, Result};
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    policy::retry::backoff,
    status::{Gauge, Meter},
};

/// One piece of mail, counted as queued until it is opened or lost.
pub struct Letter<M> {
    mail: M,
    queued: Gauge,
}

impl<M> Message for Letter<M> {
    type Result = ();
}

impl<M> Letter<M> {
    pub fn open(self, handle: impl FnOnce(M)) {
        let (meter, started) = (self.queued.finish(), Instant::now());
        handle(self.mail);
        meter.handled(started.elapsed());
    }
}

/// An actor's address. It outlives restarts, and never refuses mail: senders carry the bounds.
pub struct Postbox<M: Send> {
    recipient: Arc<RwLock<Recipient<Letter<M>>>>,
    meter: Arc<Meter>,
}

impl<M: Send> Clone for Postbox<M> {
    fn clone(&self) -> Self {
        Self { recipient: self.recipient.clone(), meter: self.meter.clone() }
    }
}

impl<M: Send + 'static> Postbox<M> {
    pub fn tell(&self, mail: M) {
        let letter = Letter { mail, queued: self.meter.enqueue() };
        self.recipient.read().unwrap_or_else(PoisonError::into_inner).do_send(letter);
    }

    /// The mail is queued by this call, whether or not the answer is awaited.
    pub fn ask<T, F: FnOnce(Reply<T>) -> M>(&self, mail: F) -> Answer<T> {
        let (reply, answer) = oneshot::channel();
        self.tell(mail(Reply(reply)));
        Answer(answer)
    }
}

pub struct Reply<T>(oneshot::Sender<Result<T>>);

impl<T> Reply<T> {
    pub fn send(self, result: Result<T>) {
        // The asker may have stopped waiting; the work stands either way.
        let _ = self.0.send(result);
    }

    pub fn is_abandoned(&self) -> bool {
        self.0.is_closed()
    }
}

/// What [`Postbox::ask`] waits for.
pub struct Answer<T>(oneshot::Receiver<Result<T>>);

impl<T> Future for Answer<T> {
    type Output = Result<T>;

    fn poll(
        mut self: std::pin::Pin<&mut Self>,
        cx: &mut std::task::Context<'_>,
    ) -> std::task::Poll<Result<T>> {
        let lost =
            |_| Err(Code::Unavailable.because("the broker was interrupted while doing this: try again"));
        std::pin::Pin::new(&mut self.0).poll(cx).map(|answer| answer.unwrap_or_else(lost))
    }
}

/// The receiving end of a [`Postbox`]. Mail waits here until an actor runs on it.
pub struct Desk<A: Actor, M: Send> {
    pub postbox: Postbox<M>,
    receiver: channel::AddressReceiver<A>,
}

pub struct Panicked;

impl<A, M> Desk<A, M>
where
    A: Actor<Context = Context<A>> + Handler<Letter<M>>,
    M: Send + 'static,
{
    pub fn new(meter: &Arc<Meter>) -> Self {
        let (recipient, receiver) = Self::mailbox();
        Self {
            postbox: Postbox { recipient: Arc::new(RwLock::new(recipient)), meter: meter.clone() },
            receiver,
        }
    }

    fn mailbox() -> (Recipient<Letter<M>>, channel::AddressReceiver<A>) {
        let (sender, receiver) = channel::channel(0);
        (Addr::new(sender).recipient(), receiver)
    }

    /// Until the actor stops or panics. Dropping the future ends the actor.
    pub async fn run(self, actor: A) -> Result<(), Panicked> {
        let _live = self.postbox.meter.live();
        let task = actix_rt::spawn(Context::with_receiver(self.receiver).into_future(actor));
        AbortOnDropHandle::new(task).await.map_err(|_| {
            self.postbox.meter.panicked();
            Panicked
        })
    }

    /// Builds the actor anew, with back-off, whenever it ends.
    pub async fn supervise(mut self, mut build: impl FnMut() -> A) {
        let mut failures = 0;
        loop {
            let (postbox, started) = (self.postbox.clone(), Instant::now());
            // A stop and a panic are both followed by a restart, and the panic is already counted.
            let _ = self.run(build()).await;
            let (recipient, receiver) = Self::mailbox();
            *postbox.recipient.write().unwrap_or_else(PoisonError::into_inner) = recipient;
            failures = if started.elapsed() > Duration::from_secs(60) { 0 } else { failures + 1 };
            tokio::time::sleep(backoff(Duration::from_millis(25), failures)).await;
            postbox.meter.restarted();
            self = Self { postbox, receiver };
        }
    }
}

/// Runs `work` off the actors' threads. A panic in it is the caller's.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and drops this task next.
        Err(Err(_)) => std::future::pending().await,
    }
}
