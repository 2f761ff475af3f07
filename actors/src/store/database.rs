//! The database actor: the one writer of a database that many use, such as `central.db`.
//!
//! Owns the writing connection. Its queue is bounded by its callers, which each wait for their
//! commit. A crash loses the batch in progress, and each of its callers gets an error.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError},
};

use actix::{Actor, ActorFutureExt, AsyncContext, Context, Handler, WrapFuture, fut};
use nacelle_schema::{
    Code, Result,
    db::{self, Durability, Schema},
};
use rusqlite::Connection;
use tokio::sync::Semaphore;

use super::batch::{Batch, Job, Writer};
use crate::{
    status::{ActorKind, Metrics},
    supervise::{Answer, Desk, Letter, Postbox, blocking},
};

/// Keeps something in memory in step with a database. Both calls run on the writing connection.
pub trait Observer: Send + Sync {
    fn opened(&self, _db: &Connection) -> Result<()> {
        Ok(())
    }

    fn committed(&self, _db: &Connection) -> Result<()> {
        Ok(())
    }
}

impl Observer for () {}

#[derive(Clone)]
pub struct Database {
    postbox: Postbox<Job>,
    file: Arc<File>,
}

struct File {
    schema: &'static Schema,
    path: PathBuf,
    observer: Arc<dyn Observer>,
    idle_readers: Mutex<Vec<Connection>>,
    reading: Arc<Semaphore>,
}

impl File {
    fn open(&self) -> Result<Writer> {
        let db = self.schema.open(&self.path)?;
        self.observer.opened(&db)?;
        Ok(Writer::new(db))
    }

    fn read<T>(&self, query: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        let idle = || self.idle_readers.lock().unwrap_or_else(PoisonError::into_inner);
        let pooled = idle().pop();
        let db = pooled.map_or_else(|| db::open_reader(&self.path), Ok)?;
        let result = query(&db);
        idle().push(db);
        result
    }
}

impl Database {
    /// Opens the file now, and starts its actor on the current arbiter.
    pub fn start(
        schema: &'static Schema,
        path: PathBuf,
        metrics: &Metrics,
        observer: Arc<dyn Observer>,
    ) -> Result<Self> {
        let file = Arc::new(File {
            schema,
            path,
            observer,
            idle_readers: Mutex::default(),
            reading: Semaphore::new(4).into(),
        });
        let mut first = Some(file.open()?);
        let desk = Desk::new(metrics.of(ActorKind::Database));
        let database = Self { postbox: desk.postbox.clone(), file: file.clone() };
        actix_rt::spawn(
            desk.supervise(move || Keeper { file: file.clone(), batch: Batch::new(first.take()) }),
        );
        Ok(database)
    }

    /// Queued by this call, in order. The result comes once the change would survive power loss.
    pub fn write<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Answer<T> {
        self.postbox.ask(|reply| Job::new(Durability::PowerLoss, work, |result| reply.send(result)))
    }

    /// The same without waiting for the disk, for changes that power loss may take.
    pub fn write_lazily<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Answer<T> {
        self.postbox.ask(|reply| Job::new(Durability::Crash, work, |result| reply.send(result)))
    }

    /// A lazy write that nobody waits for. An error is logged.
    pub fn write_unwatched(&self, work: impl FnOnce(&Connection) -> Result<()> + Send + 'static) {
        let log =
            |result: Result<()>| result.unwrap_or_else(|error| tracing::warn!("a write failed: {error}"));
        self.postbox.tell(Job::new(Durability::Crash, work, log));
    }

    pub(crate) fn submit(&self, job: Job) {
        self.postbox.tell(job);
    }

    /// On a connection of its own, so that a long query delays no write.
    pub async fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = self.file.reading.clone().acquire_owned().await;
        let permit = permit.map_err(|closed| Code::Internal.because(closed.to_string()))?;
        let file = self.file.clone();
        blocking(move || (file.read(query), permit).0).await
    }
}

struct Keeper {
    file: Arc<File>,
    /// After a crash there is no connection until the next batch opens one.
    batch: Batch<Option<Writer>>,
}

impl Keeper {
    fn flush(&mut self, ctx: &mut Context<Self>) {
        let Some((writer, jobs)) = self.batch.lend() else { return };
        let file = self.file.clone();
        let commit = blocking(move || match writer.map_or_else(|| file.open(), Ok) {
            Ok(mut writer) => {
                let observe = |db: &Connection| {
                    // What was not reloaded stays marked, and is reloaded after the next commit.
                    file.observer
                        .committed(db)
                        .unwrap_or_else(|error| tracing::error!("cannot reload: {error}"));
                };
                if let Err(error) = writer.commit(jobs, observe) {
                    tracing::error!("cannot write {}: {error}", file.path.display());
                }
                Some(writer)
            }
            Err(error) => {
                jobs.into_iter().for_each(|job| job.refuse(error.clone()));
                None
            }
        });
        ctx.spawn(commit.into_actor(self).map(|writer, keeper, ctx| {
            if keeper.batch.give_back(writer) {
                keeper.flush(ctx);
            }
        }));
    }
}

impl Actor for Keeper {
    type Context = Context<Self>;
}

impl Handler<Letter<Job>> for Keeper {
    type Result = ();

    fn handle(&mut self, letter: Letter<Job>, ctx: &mut Context<Self>) {
        letter.open(|job| {
            self.batch.push(job);
            if self.batch.want_flush() {
                // This runs once the mailbox is empty, so a backlog becomes one commit.
                ctx.spawn(fut::ready(()).map(|(), keeper: &mut Self, ctx| keeper.flush(ctx)));
            }
        });
    }
}
