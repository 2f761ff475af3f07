//! Tasks' messages that are being sent. A chat can see one, and answer it, before the platform has told
//! the broker that it arrived; the turn that answers then waits for that word.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    time::Duration,
};

use nacelle_actors::drainer::Posting;
use tokio_util::sync::CancellationToken;

use super::store::Log;

/// A slow platform holds up a turn for no longer than this.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct OnTheWay(Mutex<Vec<Sending>>);

struct Sending {
    log: Log,
    /// Gone once the attempt is over, even if it failed.
    posting: Weak<Posting>,
    echoed: CancellationToken,
}

impl OnTheWay {
    fn current(&self) -> MutexGuard<'_, Vec<Sending>> {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|sending| sending.posting.strong_count() > 0 && !sending.echoed.is_cancelled());
        all
    }

    pub fn begin(&self, log: Log, posting: &Arc<Posting>) {
        self.current().push(Sending {
            log,
            posting: Arc::downgrade(posting),
            echoed: CancellationToken::new(),
        });
    }

    pub fn echoed(&self, posting: &Arc<Posting>) {
        if let Some(sending) = self.current().iter().find(|it| it.posting.as_ptr() == Arc::as_ptr(posting)) {
            sending.echoed.cancel();
        }
    }

    /// `None` if there is nothing to wait for.
    pub fn wait(&self, log: &Log) -> Option<impl Future<Output = ()> + use<>> {
        let all = self.current();
        let awaited = all.iter().filter(|sending| sending.log == *log);
        let awaited: Vec<_> = awaited.map(|sending| sending.echoed.clone().cancelled_owned()).collect();
        (!awaited.is_empty()).then_some(async {
            // What is still not echoed by then is read at the next turn.
            let _ = tokio::time::timeout(LONGEST_WAIT, futures_util::future::join_all(awaited)).await;
        })
    }
}
