//! Wall-clock time, and the one place that reads it.

use std::{
    fmt,
    ops::{Add, Range, Sub},
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering},
    },
    time::Duration,
};

use chrono::{DateTime, SecondsFormat, Utc};
use rusqlite::types::{FromSql, FromSqlResult, ToSqlOutput, ValueRef};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tokio::sync::Notify;

/// Milliseconds since 1970 in SQL, RFC 3339 in JSON.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Timestamp(pub i64);

impl Timestamp {
    pub fn utc(self) -> DateTime<Utc> {
        DateTime::from_timestamp_millis(self.0).unwrap_or(DateTime::<Utc>::MAX_UTC)
    }

    /// Zero if `earlier` is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0).try_into().unwrap_or(0))
    }
}

fn millis(duration: Duration) -> i64 {
    duration.as_millis().try_into().unwrap_or(i64::MAX)
}

impl Add<Duration> for Timestamp {
    type Output = Self;
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(millis(duration)))
    }
}

impl Sub<Duration> for Timestamp {
    type Output = Self;
    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(millis(duration)))
    }
}

impl<Z: chrono::TimeZone> From<DateTime<Z>> for Timestamp {
    fn from(time: DateTime<Z>) -> Self {
        Self(time.timestamp_millis())
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.utc().to_rfc3339_opts(SecondsFormat::AutoSi, true))
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        DateTime::<Utc>::deserialize(deserializer).map(Self::from)
    }
}

impl rusqlite::ToSql for Timestamp {
    fn to_sql(&self) -> rusqlite::Result<ToSqlOutput<'_>> {
        Ok(self.0.into())
    }
}

impl FromSql for Timestamp {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        value.as_i64().map(Self)
    }
}

/// The machine's wall clock plus an offset, which is zero unless a test moves it.
#[derive(Debug, Clone, Default)]
pub struct Clock(Arc<Skew>);

#[derive(Debug, Default)]
struct Skew {
    millis: AtomicI64,
    moved: Notify,
}

impl Clock {
    /// Timers count neither a suspend nor a change of the clock, so a sleeper looks again this often.
    const RECHECK: Duration = Duration::from_secs(10);

    #[expect(clippy::disallowed_methods, reason = "the one reading of the wall clock")]
    pub fn now(&self) -> Timestamp {
        Timestamp(Utc::now().timestamp_millis() + self.0.millis.load(Ordering::SeqCst))
    }

    pub fn set(&self, now: Timestamp) {
        self.0.millis.fetch_add(now.0 - self.now().0, Ordering::SeqCst);
        self.0.moved.notify_waiters();
    }

    pub async fn sleep_until(&self, due: Timestamp) {
        self.sleep_within(Timestamp(i64::MIN)..due).await;
    }

    /// Until the clock reaches the span's end, or is set back to before its start.
    pub async fn sleep_within(&self, span: Range<Timestamp>) {
        loop {
            let (moved, now) = (self.0.moved.notified(), self.now());
            if !span.contains(&now) {
                return;
            }
            // Timing out and being woken both mean the same: look again.
            let _ = tokio::time::timeout(span.end.since(now).min(Self::RECHECK), moved).await;
        }
    }
}
