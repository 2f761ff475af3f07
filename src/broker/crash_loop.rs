//! Slowing down a broker that keeps crashing, so that platforms do not ban its reconnects.

use std::{fs, path::PathBuf, time::Duration};

use nacelle_actors::{home::Home, policy::retry::start_delay};

/// A file that counts the starts since the last clean stop or hour of uptime.
pub struct CrashLoop(PathBuf);

impl CrashLoop {
    pub const STABLE_AFTER: Duration = Duration::from_secs(3600);

    pub fn of(home: &Home) -> Self {
        Self(home.root().join("unclean-starts"))
    }

    fn count(&self) -> usize {
        // No file means no crash, and a torn one must not keep the broker down.
        fs::read_to_string(&self.0).ok().and_then(|count| count.trim().parse().ok()).unwrap_or(0)
    }

    pub fn delay(&self) -> Duration {
        start_delay(self.count())
    }

    pub fn started(&self) {
        self.write(self.count() + 1);
    }

    pub fn reset(&self) {
        self.write(0);
    }

    fn write(&self, count: usize) {
        if let Err(error) = fs::write(&self.0, count.to_string()) {
            tracing::warn!("cannot write {}: {error}", self.0.display());
        }
    }
}
