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

#[cfg(test)]
mod tests {
    use std::{future::pending, pin::pin};

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn work_waits_its_turn_but_not_for_work_that_hangs() {
        let pace = Pace::new(1);
        let (mut hung, mut next) = (pin!(pace.run(pending::<()>())), pin!(pace.run(async { 7 })));
        assert_eq!(((&mut hung).now_or_never(), (&mut next).now_or_never()), (None, None));
        assert_eq!(next.await, 7);
    }
}
