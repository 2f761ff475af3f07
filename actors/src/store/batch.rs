//! Many writes, one commit.
//!
//! An actor queues jobs here and lends its connection to a blocking thread for each batch. A lone
//! job waits for no timer, and whatever queues up during one commit shares the next.

use nacelle_schema::{
    Error, Result,
    db::{Durability, Sql},
};
use rusqlite::Connection;

/// Work for a transaction, and what to do with its result once that has committed.
pub struct Job {
    durability: Durability,
    steps: Box<dyn Steps>,
}

trait Steps: Send {
    fn work(&mut self, db: &Connection) -> Result<()>;
    fn finish(self: Box<Self>, commit: Result<()>);
}

struct Closures<W, D, T> {
    work: Option<W>,
    result: Option<Result<T>>,
    done: D,
}

impl<W, D, T> Steps for Closures<W, D, T>
where
    W: FnOnce(&Connection) -> Result<T> + Send,
    D: FnOnce(Result<T>) + Send,
    T: Send,
{
    fn work(&mut self, db: &Connection) -> Result<()> {
        self.result = self.work.take().map(|work| work(db));
        self.result.as_ref().and_then(|result| result.as_ref().err().cloned()).map_or(Ok(()), Err)
    }

    fn finish(self: Box<Self>, commit: Result<()>) {
        match (commit, self.result) {
            (Err(error), _) => (self.done)(Err(error)),
            (Ok(()), Some(result)) => (self.done)(result),
            (Ok(()), None) => unreachable!("a batch commits only after all its jobs have run"),
        }
    }
}

impl Job {
    /// If `work` fails, its changes alone are rolled back.
    pub fn new<T: Send + 'static>(
        durability: Durability,
        work: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
        done: impl FnOnce(Result<T>) + Send + 'static,
    ) -> Self {
        Self { durability, steps: Box::new(Closures { work: Some(work), result: None, done }) }
    }

    pub fn refuse(self, error: Error) {
        self.steps.finish(Err(error));
    }
}

/// A connection that knows which durability it is set to.
pub struct Writer {
    pub db: Connection,
    durability: Durability,
}

impl Writer {
    pub fn new(db: Connection) -> Self {
        Self { db, durability: Durability::PowerLoss }
    }

    /// Runs the jobs in one transaction, then `committed`, and only then tells the jobs.
    pub fn commit(&mut self, mut jobs: Vec<Job>, committed: impl FnOnce(&Connection)) -> Result<()> {
        let result = self.transact(&mut jobs);
        if result.is_ok() {
            committed(&self.db);
        }
        jobs.into_iter().for_each(|job| job.steps.finish(result.clone()));
        result
    }

    fn transact(&mut self, jobs: &mut [Job]) -> Result<()> {
        let Some(durability) = jobs.iter().map(|job| job.durability).max() else { return Ok(()) };
        if durability != self.durability {
            durability.apply(&self.db)?;
            self.durability = durability;
        }
        let transaction = self.db.transaction()?;
        for job in jobs {
            transaction.run("SAVEPOINT job", [])?;
            if let Err(error) = job.steps.work(&transaction) {
                // After a full disk SQLite may have rolled back the whole transaction.
                if transaction.is_autocommit() || error.code == nacelle_schema::Code::Corrupt {
                    return Err(error);
                }
                transaction.run("ROLLBACK TO job", [])?;
            }
            transaction.run("RELEASE job", [])?;
        }
        Ok(transaction.commit()?)
    }
}

/// The queue of jobs, and the connection while it is not lent out.
pub struct Batch<W> {
    writer: Option<W>,
    jobs: Vec<Job>,
    wanted: bool,
}

impl<W> Batch<W> {
    pub fn new(writer: W) -> Self {
        Self { writer: Some(writer), jobs: Vec::new(), wanted: false }
    }

    pub fn push(&mut self, job: Job) {
        self.jobs.push(job);
    }

    /// Asks for a flush. True if the caller must schedule it: none is scheduled or under way.
    pub fn want_flush(&mut self) -> bool {
        !std::mem::replace(&mut self.wanted, true) && self.writer.is_some()
    }

    pub fn lend(&mut self) -> Option<(W, Vec<Job>)> {
        let writer = self.writer.take()?;
        self.wanted = false;
        Some((writer, std::mem::take(&mut self.jobs)))
    }

    /// True if another flush was asked for meanwhile.
    pub fn give_back(&mut self, writer: W) -> bool {
        self.writer = Some(writer);
        self.wanted
    }

    pub fn is_idle(&self) -> bool {
        self.writer.is_some() && !self.wanted
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use nacelle_schema::Code;

    use super::*;

    #[test]
    fn a_failed_job_is_rolled_back_alone() {
        let mut writer = Writer::new(Connection::open_in_memory().unwrap());
        writer.db.run("CREATE TABLE t (n)", []).unwrap();
        let (results, told) = mpsc::channel();
        let job = |n: i64| {
            let work = move |db: &Connection| {
                db.run("INSERT INTO t VALUES (?)", [n])?;
                if n == 2 { Err(Code::Invalid.because("two")) } else { Ok(()) }
            };
            let results = results.clone();
            Job::new(Durability::Crash, work, move |result| results.send(result.is_ok()).unwrap())
        };
        writer.commit(vec![job(1), job(2), job(3)], |_| assert!(told.try_recv().is_err())).unwrap();
        assert_eq!(told.try_iter().collect::<Vec<_>>(), [true, false, true]);
        assert_eq!(writer.db.rows("SELECT n FROM t", [], |row| row.get::<_, i64>(0)).unwrap(), [1, 3]);
    }
}
