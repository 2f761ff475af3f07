//! A session's ledger of outgoing rows and their delivery, in `inbound.db`.

use nacelle_schema::{
    Result, Timestamp,
    db::{Record, Sql},
    json_column, keyword, record,
};
use rusqlite::{Connection, params};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::envelope::{Load, Parcel, Target};

keyword! {
    pub enum Status {
        /// Waiting, or being retried
        Pending = "pending",
        Delivered = "delivered",
        /// Given up, until someone retries it
        Failed = "failed",
    }
}

record! {
    pub struct Delivery in "outgoing" {
        pub id: Uuid,
        pub at: Timestamp,
        pub lane: String,
        pub status: Status,
        pub deliver_after: Option<Timestamp>,
        pub progress: Progress,
        pub retry_at: Option<Timestamp>,
        pub parcel: Parcel,
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// The platform's id of each part sent. A retry resumes after these.
    pub sent: Vec<String>,
    pub failures: u32,
    pub unclassified: u32,
    pub error: Option<String>,
    /// When an operator last retried it, which starts its time and its attempts anew.
    pub revived_at: Option<Timestamp>,
}

json_column!(Progress);

impl Delivery {
    pub fn new(id: Uuid, parcel: Parcel, now: Timestamp) -> Self {
        let lane = match &parcel.load {
            Load::Message { target: Target::Chat { place, .. }, .. } => place.chat.to_string(),
            Load::Message { target: Target::Return(path), .. } => path.agent.to_string(),
            Load::Message { .. } => "refused".to_owned(),
            Load::Action { .. } => "actions".to_owned(),
            Load::Report { .. } => "reports".to_owned(),
        };
        let (status, progress) = (Status::Pending, Progress::default());
        Self { id, at: now, lane, status, deliver_after: None, progress, retry_at: None, parcel }
    }

    /// When its time for retries began.
    pub fn due_since(&self) -> Timestamp {
        self.deliver_after.max(self.progress.revived_at).map_or(self.at, |later| later.max(self.at))
    }
}

pub fn get(db: &Connection, id: Uuid) -> Result<Option<Delivery>> {
    Delivery::find(db, "WHERE id = ?", [id])
}

/// Newest first.
pub fn newest(db: &Connection, limit: usize) -> Result<Vec<Delivery>> {
    Delivery::select(db, "ORDER BY seq DESC LIMIT ?", [limit])
}

/// Removes the delivered rows that are not among the newest `kept`.
pub fn forget_delivered(db: &Connection, kept: usize) -> Result<()> {
    let sql =
        "DELETE FROM outgoing WHERE seq <= (SELECT max(seq) FROM outgoing) - ? AND status = 'delivered'";
    db.run(sql, [kept]).map(drop)
}

/// Pending and failed rows, oldest first.
pub fn undelivered(db: &Connection) -> Result<Vec<Delivery>> {
    let clause = "WHERE seq IN (SELECT seq FROM outgoing WHERE status = 'pending'
                                UNION ALL SELECT seq FROM outgoing WHERE status = 'failed') ORDER BY seq";
    Delivery::select(db, clause, [])
}

pub(crate) fn save_progress(
    db: &Connection,
    id: Uuid,
    status: Status,
    progress: &Progress,
    retry_at: Option<Timestamp>,
) -> Result<()> {
    let sql = "UPDATE outgoing SET status = ?, progress = ?, retry_at = ? WHERE id = ?";
    db.run(sql, params![status, progress, retry_at, id]).map(drop)
}

/// Makes a failed row pending again, from the part where it stopped. `None` if it is not failed.
pub fn revive(db: &Connection, id: Uuid, now: Timestamp) -> Result<Option<Delivery>> {
    let Some(mut delivery) = get(db, id)?.filter(|delivery| delivery.status == Status::Failed) else {
        return Ok(None);
    };
    delivery.progress =
        Progress { sent: delivery.progress.sent, revived_at: Some(now), ..Progress::default() };
    (delivery.status, delivery.retry_at) = (Status::Pending, None);
    save_progress(db, id, delivery.status, &delivery.progress, None)?;
    Ok(Some(delivery))
}

/// The lanes that have pending rows, found with one index seek each.
pub(crate) fn lanes(db: &Connection) -> Result<Vec<String>> {
    let mut lanes: Vec<String> = Vec::new();
    let sql = "SELECT lane FROM outgoing WHERE status = 'pending' AND lane > ? ORDER BY lane LIMIT 1";
    while let Some(lane) = db.value(sql, [lanes.last().map_or("", String::as_str)])? {
        lanes.push(lane);
    }
    Ok(lanes)
}

/// The first pending rows of a lane, passing over those whose `deliver_after` is still ahead.
pub(crate) fn head(db: &Connection, lane: &str, now: Timestamp) -> Result<Vec<Delivery>> {
    let clause =
        "WHERE status = 'pending' AND lane = ? AND ifnull(deliver_after, 0) <= ? ORDER BY seq LIMIT 16";
    Delivery::select(db, clause, params![lane, now])
}

pub(crate) fn next_delayed(db: &Connection, lane: &str, now: Timestamp) -> Result<Option<Timestamp>> {
    let sql =
        "SELECT min(deliver_after) FROM outgoing WHERE status = 'pending' AND lane = ? AND deliver_after > ?";
    db.value(sql, params![lane, now])
}
