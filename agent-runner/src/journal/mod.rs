//! `outbound.db`: replies, acknowledgements and the conversation, committed together.

mod commits;
mod entries;
mod marks;
mod passages;

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use nacelle_schema::{
    Code, Result,
    db::{self, Durability},
};
use parking_lot::Mutex;
use rusqlite::Connection;
use serde::de::DeserializeOwned;

pub use self::{entries::Fact, marks::Step};

const FILE: &str = "outbound.db";

pub struct Journal {
    /// With the durability that the connection is set to.
    db: Mutex<(Connection, Durability)>,
    path: PathBuf,
}

/// The journal's statements. Those that write are reached through [`Journal::write`].
pub struct Store<'a>(&'a Connection);

impl Journal {
    /// A corrupt file is set aside: the broker holds every row that is not yet answered.
    pub fn open(session: &Path) -> Result<Self> {
        let path = session.join(FILE);
        let db = match db::OUTBOUND.open(&path) {
            Err(error) if error.code == Code::Corrupt => {
                eprintln!("runner: {error}");
                set_aside(&path)?;
                db::OUTBOUND.open(&path)
            }
            opened => opened,
        }?;
        // In KiB. The default cache alone would be half of an idle runner's memory.
        db.execute_batch("PRAGMA cache_size = -256")?;
        Ok(Self { db: Mutex::new((db, Durability::PowerLoss)), path })
    }

    pub fn read<T>(&self, query: impl FnOnce(&Store<'_>) -> Result<T>) -> Result<T> {
        query(&Store(&self.db.lock().0))
    }

    /// One transaction.
    pub fn write<T>(
        &self,
        durability: Durability,
        change: impl FnOnce(&Store<'_>) -> Result<T>,
    ) -> Result<T> {
        let (db, current) = &mut *self.db.lock();
        if *current != durability {
            durability.apply(db)?;
            *current = durability;
        }
        let transaction = db.transaction()?;
        let value = change(&Store(&transaction))?;
        transaction.commit()?;
        Ok(value)
    }

    /// For damage that shows only after opening. The next runner starts with an empty journal.
    pub fn abandon(&self) -> io::Result<()> {
        set_aside(&self.path)
    }
}

fn set_aside(path: &Path) -> io::Result<()> {
    for extension in ["db-wal", "db"] {
        let file = path.with_extension(extension);
        if file.exists() {
            fs::rename(file, path.with_extension(format!("corrupt.{extension}")))?;
        }
    }
    eprintln!("runner: the corrupt journal is set aside, and the conversation starts afresh");
    Ok(())
}

fn decode<T: DeserializeOwned>(stored: &str) -> Result<T> {
    serde_json::from_str(stored).map_err(|error| Code::Corrupt.because(format!("{FILE}: {error}")))
}
