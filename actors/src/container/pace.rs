//! Spreads out work that nobody is waiting for, so that 500 tasks due at once leave the processor to chat.

use std::time::Duration;

use tokio::sync::Semaphore;

/// Work that hangs, such as an image being built, holds up the rest for no longer than this.
const LONGEST_WAIT: Duration = Duration::from_secs(3);

pub struct Pace(Semaphore);

impl Pace {
    pub(crate) fn new(at_once: usize) -> Self {
        Self(Semaphore::new(at_once))
    }

    pub async fn run<T>(&self, work: impl Future<Output = T>) -> T {
        let _turn = tokio::time::timeout(LONGEST_WAIT, self.0.acquire()).await;
        work.await
    }
}
