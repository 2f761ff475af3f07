//! Opening a database, and reading and writing whole records.

use std::{path::Path, time::Duration};

use rusqlite::{Connection, OpenFlags, OptionalExtension, Params, Row, ToSql, params_from_iter};
use rusqlite_migration::{M, Migrations};

use crate::{Code, Error, Result, refuse};

/// A kind of database file.
pub struct Schema {
    migrations: &'static [&'static str],
    /// One connection holds the file for as long as it is open. That saves the shared-memory file
    /// and two system calls per transaction, and a second opener waits for the first to go.
    exclusive: bool,
}

pub const CENTRAL: Schema =
    Schema { migrations: &[include_str!("../migrations/central/1.sql")], exclusive: false };
pub const INBOUND: Schema =
    Schema { migrations: &[include_str!("../migrations/inbound/1.sql")], exclusive: true };
pub const OUTBOUND: Schema =
    Schema { migrations: &[include_str!("../migrations/outbound/1.sql")], exclusive: true };
/// What the terminal and HTTP channels have delivered.
pub const TRANSCRIPT: Schema =
    Schema { migrations: &[include_str!("../migrations/transcript/1.sql")], exclusive: false };

/// What a commit must survive.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Durability {
    /// The death of this process. The next synced commit also makes it survive power loss.
    Crash,
    /// Power loss: the commit waits for the disk.
    PowerLoss,
}

impl Durability {
    /// Call between transactions.
    pub fn apply(self, db: &Connection) -> Result<()> {
        Ok(db.execute_batch(match self {
            Self::Crash => "PRAGMA synchronous = NORMAL",
            Self::PowerLoss => "PRAGMA synchronous = FULL",
        })?)
    }
}

impl Schema {
    /// Creates or migrates the file. Commits survive power loss until [`Durability`] says otherwise.
    pub fn open(&self, path: &Path) -> Result<Connection> {
        self.prepare(path)
            .map_err(|Error { code, message }| code.because(format!("{}: {message}", path.display())))
    }

    fn prepare(&self, path: &Path) -> Result<Connection> {
        let mut db = tuned(Connection::open(path)?)?;
        if self.exclusive {
            db.execute_batch("PRAGMA locking_mode = EXCLUSIVE")?;
        }
        let version: usize = db.pragma_query_value(None, "user_version", |row| row.get(0))?;
        if version > self.migrations.len() {
            refuse!(
                Conflict,
                "written by a newer Nacelle (format {version}) and left untouched: upgrade ncl"
            );
        }
        if version == 0 {
            // An empty file has nothing to roll back, so the switch to WAL needs no journal and its syncs.
            db.execute_batch("PRAGMA journal_mode = MEMORY")?;
        }
        // The checkpoint syncs what a killed predecessor wrote, before anyone is told that it is stored.
        db.execute_batch("PRAGMA journal_mode = WAL; PRAGMA foreign_keys = ON; PRAGMA wal_checkpoint")?;
        if version < self.migrations.len() {
            Durability::Crash.apply(&db)?;
            Migrations::from_iter(self.migrations.iter().map(|sql| M::up(sql))).to_latest(&mut db).map_err(
                |error| match error {
                    rusqlite_migration::Error::RusqliteError { err, .. } => err.into(),
                    other => Code::Internal.because(other.to_string()),
                },
            )?;
        }
        Durability::PowerLoss.apply(&db)?;
        Ok(db)
    }
}

/// A further connection to a file that [`Schema::open`] has prepared.
pub fn open_reader(path: &Path) -> Result<Connection> {
    tuned(Connection::open_with_flags(
        path,
        OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX,
    )?)
}

fn tuned(db: Connection) -> Result<Connection> {
    db.busy_timeout(Duration::from_secs(10))?;
    db.set_prepared_statement_cache_capacity(48);
    // Without `fullfsync`, a sync on macOS stops at the drive's cache.
    db.execute_batch("PRAGMA fullfsync = ON; PRAGMA temp_store = MEMORY")?;
    Ok(db)
}

/// A table's row as a struct, declared with [`crate::record!`].
pub trait Record: Sized {
    const TABLE: &'static str;
    const COLUMNS: &'static [&'static str];

    fn from_row(row: &Row<'_>) -> rusqlite::Result<Self>;
    fn values(&self) -> Vec<&dyn ToSql>;

    /// `clause` is the SQL that follows `FROM <table>`.
    fn select(db: &Connection, clause: &str, params: impl Params) -> Result<Vec<Self>> {
        let sql = format!("SELECT {} FROM {} {clause}", Self::COLUMNS.join(","), Self::TABLE);
        db.rows(&sql, params, Self::from_row)
    }

    fn find(db: &Connection, clause: &str, params: impl Params) -> Result<Option<Self>> {
        Ok(Self::select(db, &format!("{clause} LIMIT 1"), params)?.pop())
    }

    /// Whether it was inserted: false if one of its unique keys is taken.
    fn insert(&self, db: &Connection) -> Result<bool> {
        let (columns, slots) = (Self::COLUMNS.join(","), vec!["?"; Self::COLUMNS.len()].join(","));
        let sql = format!("INSERT INTO {} ({columns}) VALUES ({slots}) ON CONFLICT DO NOTHING", Self::TABLE);
        Ok(db.run(&sql, params_from_iter(self.values()))? > 0)
    }

    /// Rewrites the row that has this record's first column.
    fn update(&self, db: &Connection) -> Result<()> {
        let mut pairs = Self::COLUMNS.iter().zip(1..).map(|(column, slot)| format!("{column} = ?{slot}"));
        let key = pairs.next().unwrap_or_default();
        let sql = format!("UPDATE {} SET {} WHERE {key}", Self::TABLE, pairs.collect::<Vec<_>>().join(","));
        db.run(&sql, params_from_iter(self.values())).map(drop)
    }
}

/// Statements through the connection's cache.
pub trait Sql {
    /// The number of rows changed.
    fn run(&self, sql: &str, params: impl Params) -> Result<usize>;

    fn rows<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>>;

    /// The first column of the first row; `None` for no row or NULL.
    fn value<T: rusqlite::types::FromSql>(&self, sql: &str, params: impl Params) -> Result<Option<T>>;

    fn exists(&self, sql: &str, params: impl Params) -> Result<bool>;
}

impl Sql for Connection {
    fn run(&self, sql: &str, params: impl Params) -> Result<usize> {
        Ok(self.prepare_cached(sql)?.execute(params)?)
    }

    fn rows<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        Ok(self.prepare_cached(sql)?.query_map(params, read)?.collect::<rusqlite::Result<_>>()?)
    }

    fn value<T: rusqlite::types::FromSql>(&self, sql: &str, params: impl Params) -> Result<Option<T>> {
        Ok(self.prepare_cached(sql)?.query_row(params, |row| row.get(0)).optional()?.flatten())
    }

    fn exists(&self, sql: &str, params: impl Params) -> Result<bool> {
        Ok(self.prepare_cached(sql)?.exists(params)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_file_is_refused_untouched() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("central.db");
        CENTRAL.open(&path).unwrap().pragma_update(None, "user_version", 99).unwrap();
        let before = std::fs::read(&path).unwrap();
        assert!(CENTRAL.open(&path).unwrap_err().message.contains("newer Nacelle"));
        assert_eq!(std::fs::read(&path).unwrap(), before);
    }
}
