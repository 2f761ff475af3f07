//! When to try again, and when to give up.

use std::time::Duration;

use crate::adapter::Class;

pub const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// A row fails when this many sandboxes have died on it.
pub const MAX_TRIES: u32 = 5;
const MAX_UNCLASSIFIED: u32 = 3;
/// A delivery that is already old when the broker comes back still gets this many attempts.
const MIN_TRANSIENT: u32 = 5;

/// `first` after one failure, then doubling up to [`MAX_BACKOFF`].
pub fn backoff(first: Duration, failures: u32) -> Duration {
    first.saturating_mul(1 << failures.saturating_sub(1).min(20)).min(MAX_BACKOFF)
}

/// The wait after a sandbox has died on a row that had used `tries` before; `None` to fail the row.
pub fn after_crash(tries: u32, unit: Duration) -> Option<Duration> {
    match tries {
        0 => Some(Duration::ZERO),
        _ if tries + 1 >= MAX_TRIES => None,
        _ => Some(unit.saturating_mul(1 << tries)),
    }
}

/// A delivery's history, this failure included.
#[derive(Debug, Clone, Copy)]
pub struct Attempts {
    pub failures: u32,
    pub unclassified: u32,
    pub age: Duration,
}

/// The wait before a delivery's next attempt; `None` to fail it.
pub fn after_failure(class: Class, attempts: Attempts, retry_for: Duration) -> Option<Duration> {
    let wait = backoff(Duration::from_millis(250), attempts.failures);
    match class {
        Class::Permanent => None,
        Class::Unclassified => (attempts.unclassified < MAX_UNCLASSIFIED).then_some(wait),
        Class::Transient { .. } if attempts.age >= retry_for && attempts.failures >= MIN_TRANSIENT => None,
        Class::Transient { retry_after } => Some(retry_after.map_or(wait, |asked| asked.min(retry_for))),
    }
}

/// How long a broker waits before starting, after this many starts in a row without a clean stop.
pub fn start_delay(unclean_starts: usize) -> Duration {
    const SECONDS: [u64; 7] = [0, 0, 10, 30, 120, 300, 900];
    Duration::from_secs(SECONDS[unclean_starts.min(SECONDS.len() - 1)])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(wait: Option<Duration>) -> Option<f32> {
        wait.map(|wait| wait.as_secs_f32())
    }

    #[test]
    fn a_crashed_row_is_retried_at_once_then_later_then_not() {
        let waits = (0..5).map(|tries| seconds(after_crash(tries, Duration::from_secs(5))));
        assert_eq!(waits.collect::<Vec<_>>(), [Some(0.0), Some(10.0), Some(20.0), Some(40.0), None]);
    }

    #[test]
    fn a_delivery_is_retried_by_its_class() {
        let transient = Class::Transient { retry_after: None };
        let throttled = Class::Transient { retry_after: Some(Duration::from_secs(300)) };
        for (class, failures, unclassified, hours, expected) in [
            (Class::Permanent, 1, 0, 0, None),
            (Class::Unclassified, 2, 2, 0, Some(0.5)),
            (Class::Unclassified, 3, 3, 0, None),
            (Class::Unclassified, 9, 1, 0, Some(60.0)),
            (transient, 1, 0, 0, Some(0.25)),
            (transient, 1000, 0, 23, Some(60.0)),
            (transient, 1000, 0, 24, None),
            (transient, 1, 0, 48, Some(0.25)),
            (throttled, 1, 0, 0, Some(300.0)),
        ] {
            let attempts = Attempts { failures, unclassified, age: Duration::from_secs(hours * 3600) };
            let wait = after_failure(class, attempts, Duration::from_secs(24 * 3600));
            assert_eq!(seconds(wait), expected, "{class:?} {attempts:?}");
        }
    }

    #[test]
    fn a_crash_loop_slows_down() {
        let waits: Vec<_> = (0..8).map(|starts| start_delay(starts).as_secs()).collect();
        assert_eq!(waits, [0, 0, 10, 30, 120, 300, 900, 900]);
    }
}
