//! Which sessions have read all that a log holds, so that their turns cost no query.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicUsize, Ordering},
};

use dashmap::DashMap;
use nacelle_schema::{
    SessionId,
    entities::{Session, SessionKey},
    message::RowKey,
};

use super::store::Log;

/// After this many reads all is forgotten, which costs each session one more.
const MAX_READS: usize = 10_000;

#[derive(Default)]
pub(super) struct Readers {
    up_to_date: DashMap<Log, HashMap<SessionKey, Reader>>,
    reads: AtomicUsize,
}

struct Reader {
    session: SessionId,
    /// The turn that read. If it is offered again its runner has died, perhaps without the entries.
    turn: RowKey,
}

impl Readers {
    /// If so, the session counts as up to date from now, so its read must be queued after this call.
    pub fn must_read(&self, log: &Log, session: &Session, turn: RowKey) -> bool {
        let key = session.key();
        let is_current = |reader: &Reader| reader.session == session.id && reader.turn != turn;
        if self.up_to_date.get(log).is_some_and(|readers| readers.get(&key).is_some_and(is_current)) {
            return false;
        }
        if self.reads.fetch_add(1, Ordering::Relaxed).is_multiple_of(MAX_READS) {
            self.up_to_date.clear();
        }
        let reader = Reader { session: session.id.clone(), turn };
        self.up_to_date.entry(log.clone()).or_default().insert(key, reader);
        true
    }

    /// After a read that failed.
    pub fn forget(&self, log: &Log) {
        self.up_to_date.remove(log);
    }

    /// Call once the entry is queued.
    pub fn outdate(&self, log: &Log, author: &SessionKey) {
        if let Some(mut readers) = self.up_to_date.get_mut(log) {
            readers.retain(|key, _| key == author);
        }
    }
}
