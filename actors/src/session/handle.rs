//! How everything outside a session's three actors talks to it: through the router.

use std::sync::Arc;

use nacelle_schema::{
    Error, Result, SessionId, UserId,
    db::{Durability, Record},
    entities::{Session, SessionKey},
    message::{Content, Outcome},
};
use rusqlite::Connection;
use uuid::Uuid;

use crate::{
    Hub,
    envelope::{Load, Parcel, Target, stable_id},
    router,
    store::{
        batch::Job,
        files::{NewFile, write_attachments},
        incoming::{self, NewRow},
        outgoing::Delivery,
    },
    supervise::{Answer, Reply, blocking},
};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Address {
    /// The active session with this key, which is made if there is none.
    Key(SessionKey),
    /// This very session, even if it is closed.
    Id(SessionId),
}

impl From<SessionKey> for Address {
    fn from(key: SessionKey) -> Self {
        Self::Key(key)
    }
}

impl From<SessionId> for Address {
    fn from(id: SessionId) -> Self {
        Self::Id(id)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Awaited {
    /// The incoming row with this id is settled, and what its chat was to get has been sent.
    Row(String),
    Outgoing(Uuid),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Ending {
    Settled(Outcome),
    /// It is still pending, and its sender has been told that the sandbox cannot start.
    Delayed,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Stop {
    Stopped,
    NothingRunning,
    Denied,
    /// This `/stop` has been obeyed before.
    Repeated,
}

pub(crate) enum Request {
    Job(Job),
    Wake(Reply<Arc<Session>>),
    Watch(Awaited, Reply<Ending>),
    Interrupt(Option<UserId>, Reply<Stop>),
    Restart(Reply<()>),
}

impl Request {
    pub fn refuse(self, error: Error) {
        match self {
            Self::Job(job) => job.refuse(error),
            Self::Wake(reply) => reply.send(Err(error)),
            Self::Watch(_, reply) => reply.send(Err(error)),
            Self::Interrupt(_, reply) => reply.send(Err(error)),
            Self::Restart(reply) => reply.send(Err(error)),
        }
    }
}

/// Each call opens the session if need be, and is queued at once, in order.
pub struct SessionHandle {
    hub: Hub,
    address: Address,
}

impl SessionHandle {
    pub(crate) fn new(hub: Hub, address: Address) -> Self {
        Self { hub, address }
    }

    fn ask<T>(&self, request: impl FnOnce(Reply<T>) -> Request) -> Answer<T> {
        self.hub.router.ask(|reply| router::Mail::Forward(self.address.clone(), request(reply)))
    }

    /// Runs in a transaction on `inbound.db`. Whatever it makes due is then acted on.
    pub fn write<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Answer<T> {
        self.ask(|reply| Request::Job(Job::new(Durability::PowerLoss, work, |result| reply.send(result))))
    }

    /// Sees every write that was queued before it.
    pub fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Answer<T> {
        // A transaction that writes nothing syncs nothing.
        self.write(query)
    }

    /// False if the session had this row already.
    pub fn store(&self, row: NewRow) -> Answer<bool> {
        let now = self.hub.clock.now();
        self.write(move |db| incoming::insert(db, &row, now))
    }

    /// Puts files in the inbox and adds them to `row`, which must then be stored at the returned
    /// address. If the session has that row already, `files` is not awaited.
    pub async fn enclose(
        &self,
        row: &mut NewRow,
        files: impl Future<Output = Result<Vec<NewFile>>>,
    ) -> Result<Address> {
        let (session, id) = (self.wake().await?.id.clone(), row.id.clone());
        if self.hub.session(session.clone()).read(move |db| incoming::by_id(db, &id)).await?.is_none() {
            let (dir, files) = (self.hub.home.session(&session), files.await?);
            let folder = format!("{:.16}", stable_id(&[&row.id]).simple().to_string());
            row.message.attachments = blocking(move || write_attachments(&dir, &folder, files)).await?;
        }
        Ok(session.into())
    }

    /// Queues a message, unless the session has one with this id.
    pub fn send(&self, id: Uuid, target: Target, content: Content) -> Answer<()> {
        let parcel = Parcel { origin: None, load: Load::Message { target, content } };
        let delivery = Delivery::new(id, parcel, self.hub.clock.now());
        self.write(move |db| delivery.insert(db).map(drop))
    }

    /// Makes it look for due work, and says which session it is.
    pub fn wake(&self) -> Answer<Arc<Session>> {
        self.ask(Request::Wake)
    }

    pub fn watch(&self, awaited: Awaited) -> Answer<Ending> {
        self.ask(|reply| Request::Watch(awaited, reply))
    }

    /// Ends the running turn. `by` is unset for an admin; anyone else must have started the turn.
    pub fn interrupt(&self, by: Option<UserId>) -> Answer<Stop> {
        self.ask(|reply| Request::Interrupt(by, reply))
    }

    /// Settles the row with this id as stopped, if it is pending, and says whether it was. A turn that
    /// has it goes on until interrupted.
    pub fn withdraw(&self, row: String) -> Answer<bool> {
        let now = self.hub.clock.now();
        self.write(move |db| match incoming::by_id(db, &row)?.filter(|stored| stored.outcome.is_none()) {
            Some(stored) => {
                super::ledger::settle_rest(db, &[stored.row.key.seq], Outcome::Stopped, now).map(|()| true)
            }
            None => Ok(false),
        })
    }

    /// Obeys a `/stop`, given as a row so that it counts once. If no turn is running yet, it takes back
    /// its sender's messages that wait for one.
    pub async fn stop(&self, row: NewRow) -> Result<Stop> {
        let (sender, route, now) = (row.message.sender.clone(), row.origin.route(), self.hub.clock.now());
        let by = (!sender.admin).then(|| sender.id.parse()).transpose()?;
        if !self.write(move |db| incoming::insert_settled(db, &row, now)).await? {
            return Ok(Stop::Repeated);
        }
        match self.interrupt(by.clone()).await? {
            Stop::NothingRunning => {}
            stop => return Ok(stop),
        }
        if !self.write(move |db| incoming::stop_waiting(db, &route, &sender.id)).await? {
            return Ok(Stop::NothingRunning);
        }
        // They may have been offered meanwhile.
        self.interrupt(by).await.map(|_| Stop::Stopped)
    }

    /// Stops its sandbox at no cost to any row. Pending work starts a new one.
    pub fn restart(&self) -> Answer<()> {
        self.ask(Request::Restart)
    }
}
