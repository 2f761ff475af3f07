//! Commits, kept until the broker has them and for a while after.

use nacelle_schema::{Result, db::Sql, link::Commit, message::RowKey};
use rusqlite::{Params, params};
use uuid::Uuid;

use super::{Store, decode};

/// At least this many confirmed commits are kept, and at most twice as many.
const KEPT: i64 = 256;

impl Store<'_> {
    pub fn add_commit(&self, commit: &Commit) -> Result<()> {
        let body = serde_json::to_string(commit)?;
        self.0.run("INSERT INTO commits (id, body) VALUES (?, ?)", params![commit.id.to_string(), body])?;
        let seq = self.0.last_insert_rowid();
        let settled = commit.acks.iter().map(|ack| ack.row);
        for row in commit.outgoing.iter().map(|outgoing| outgoing.answers).chain(settled.clone()) {
            self.0.run("INSERT OR IGNORE INTO commit_rows VALUES (?, ?, ?)", [row.seq, row.nonce, seq])?;
        }
        for row in settled {
            self.clear_marks(row)?;
        }
        if seq % KEPT == 0 {
            self.0.run("DELETE FROM commits WHERE confirmed AND seq <= ?", [seq - KEPT])?;
            self.0.run("DELETE FROM commit_rows WHERE commit_seq NOT IN (SELECT seq FROM commits)", [])?;
        }
        Ok(())
    }

    pub fn has_commit(&self, id: Uuid) -> Result<bool> {
        self.0.exists("SELECT 1 FROM commits WHERE id = ?", [id.to_string()])
    }

    pub fn confirm(&self, id: Uuid) -> Result<()> {
        self.0.run("UPDATE commits SET confirmed = 1 WHERE id = ?", [id.to_string()]).map(drop)
    }

    pub fn unconfirmed(&self) -> Result<Vec<Commit>> {
        self.commits("SELECT body FROM commits WHERE NOT confirmed ORDER BY seq", [])
    }

    /// Those that answer or settle the row, oldest first.
    pub fn commits_for(&self, row: RowKey) -> Result<Vec<Commit>> {
        self.commits(
            "SELECT body FROM commit_rows JOIN commits ON seq = commit_seq
             WHERE row_seq = ? AND row_nonce = ? ORDER BY commit_seq",
            [row.seq, row.nonce],
        )
    }

    fn commits(&self, sql: &str, params: impl Params) -> Result<Vec<Commit>> {
        self.0.rows(sql, params, |row| row.get::<_, String>(0))?.iter().map(|body| decode(body)).collect()
    }
}
