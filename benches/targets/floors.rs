//! What this machine's disk allows, measured on the file system that the homes are on.

use std::{io::Write, time::Instant};

use crate::report::Times;

#[derive(Clone, Copy)]
pub struct Floors {
    /// S: milliseconds for `fdatasync` after a 4 KiB append, the median.
    pub sync: f64,
    /// C: single-row SQLite commits a second, in WAL mode with `synchronous=FULL`.
    pub commits: f64,
}

pub fn measure() -> Floors {
    let dir = tempfile::tempdir().unwrap();
    let mut file = std::fs::File::create(dir.path().join("log")).unwrap();
    let syncs = (0..500).map(|_| {
        file.write_all(&[7; 4096]).unwrap();
        let started = Instant::now();
        file.sync_data().unwrap();
        started.elapsed()
    });
    let sync = Times::from_iter(syncs).p50();

    let db = rusqlite::Connection::open(dir.path().join("db")).unwrap();
    db.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE t (x)").unwrap();
    let (mut insert, started) = (db.prepare("INSERT INTO t VALUES ('a row')").unwrap(), Instant::now());
    (0..5000).for_each(|_| assert_eq!(insert.execute([]).unwrap(), 1));
    Floors { sync, commits: 5000.0 / started.elapsed().as_secs_f64() }
}
