//! When a platform will take the next send.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use crate::adapter::Pace;

/// How many sends may run ahead of the pace.
const BURST: u32 = 2;

/// Each chat, and the channel as a whole, has a time at which its sends so far are paid off.
pub struct Pacer {
    pace: Pace,
    overall: Instant,
    chats: HashMap<String, Instant>,
}

/// A draft goes only where nothing is owed, so that it never uses up a message's room.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    Message,
    Draft,
}

impl Pacer {
    pub fn new(pace: Pace, now: Instant) -> Self {
        Self { pace, overall: now, chats: HashMap::new() }
    }

    fn interval(&self, group: bool) -> Duration {
        if group { self.pace.group } else { self.pace.direct }
    }

    /// Books a send now, or says how long to wait before asking again.
    pub fn admit(&mut self, chat: &str, group: bool, urgency: Urgency, now: Instant) -> Result<(), Duration> {
        self.chats.retain(|_, paid| *paid > now);
        let (interval, paid) = (self.interval(group), self.chats.get(chat).copied().unwrap_or(now));
        let ahead = if urgency == Urgency::Message { BURST } else { 0 };
        let wait = |paid: Instant, interval: Duration| paid.saturating_duration_since(now + interval * ahead);
        match wait(paid, interval).max(wait(self.overall, self.pace.overall)) {
            Duration::ZERO => {
                self.overall = self.overall.max(now) + self.pace.overall;
                self.chats.insert(chat.to_owned(), paid + interval);
                Ok(())
            }
            wait => Err(wait),
        }
    }

    /// The platform has asked for a pause, which holds for every session that writes to the chat.
    pub fn pause(&mut self, chat: &str, group: bool, until: Instant) {
        let paid = until + self.interval(group) * BURST;
        self.chats.entry(chat.to_owned()).and_modify(|known| *known = paid.max(*known)).or_insert(paid);
    }
}

#[cfg(test)]
mod tests {
    use super::{Urgency::*, *};

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn after_a_burst_each_chat_keeps_its_own_pace() {
        let now = Instant::now();
        let mut pacer = Pacer::new(Pace { group: 3 * SECOND, ..Pace::per_chat(SECOND) }, now);
        for (chat, group, wait) in [("ann", false, SECOND), ("team", true, 3 * SECOND)] {
            let answers = [(); 4].map(|()| pacer.admit(chat, group, Message, now));
            assert_eq!(answers, [Ok(()), Ok(()), Ok(()), Err(wait)]);
        }
        assert_eq!(pacer.admit("ann", false, Draft, now + SECOND), Err(2 * SECOND));
        assert_eq!(pacer.admit("ann", false, Message, now + SECOND), Ok(()));
    }

    #[test]
    fn the_overall_pace_holds_across_chats() {
        let now = Instant::now();
        let mut pacer = Pacer::new(Pace { overall: SECOND, ..Pace::default() }, now);
        let answers = ["a", "b", "c", "d"].map(|chat| pacer.admit(chat, false, Message, now));
        assert_eq!(answers, [Ok(()), Ok(()), Ok(()), Err(SECOND)]);
    }

    #[test]
    fn a_pause_holds_one_chat_for_as_long_as_was_asked() {
        let now = Instant::now();
        let mut pacer = Pacer::new(Pace::per_chat(SECOND), now);
        pacer.pause("a", false, now + 5 * SECOND);
        assert_eq!(pacer.admit("a", false, Message, now), Err(5 * SECOND));
        assert_eq!(pacer.admit("b", false, Message, now), Ok(()));
        assert_eq!(pacer.admit("a", false, Message, now + 5 * SECOND), Ok(()));
    }
}
