//! Who gets the next free sandbox, and which idle one makes room.

use std::time::Duration;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// Someone is waiting for the answer.
    Live,
    Task,
}

/// A task that has waited this long goes with live chat, so that chat cannot starve it.
const PATIENCE: Duration = Duration::from_secs(60);
/// A conversation that has paused for less than this is not cooled down for a task.
pub const WARM: Duration = Duration::from_secs(10);
/// While others wait, a sandbox with a backlog gives way after this long.
pub const SLICE: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Copy)]
pub struct Claim {
    pub urgency: Urgency,
    pub waited: Duration,
    /// The sandboxes that its agent has already.
    pub held: usize,
}

impl Claim {
    pub fn urgency(&self) -> Urgency {
        if self.waited >= PATIENCE { Urgency::Live } else { self.urgency }
    }

    /// The lowest goes first.
    pub fn rank(&self) -> impl Ord + use<> {
        (self.urgency(), self.held, std::cmp::Reverse(self.waited))
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Idler {
    pub urgency: Urgency,
    pub idle: Duration,
}

impl Idler {
    pub fn yields_to(&self, claim: Urgency) -> bool {
        claim == Urgency::Live || self.urgency == Urgency::Task || self.idle >= WARM
    }

    /// The highest is stopped first.
    pub fn rank(&self) -> impl Ord + use<> {
        (self.urgency, self.idle)
    }
}

#[cfg(test)]
mod tests {
    use super::{Urgency::*, *};

    #[test]
    fn live_chat_goes_first_and_nobody_starves() {
        let claim =
            |urgency, waited, held| Claim { urgency, waited: Duration::from_secs(waited), held }.rank();
        assert!(claim(Live, 0, 5) < claim(Task, 59, 0), "chat goes before tasks");
        assert!(claim(Task, 60, 0) < claim(Live, 1, 0), "a task that has waited long catches up");
        assert!(claim(Live, 1, 0) < claim(Live, 30, 3), "an agent with no sandbox goes before one with many");
        assert!(claim(Live, 2, 1) < claim(Live, 1, 1), "otherwise the first comes first");
    }

    #[test]
    fn a_task_does_not_cool_down_a_conversation() {
        let idler = |urgency, idle| Idler { urgency, idle: Duration::from_secs(idle) };
        assert!(!idler(Live, 1).yields_to(Task));
        assert!(
            idler(Live, 1).yields_to(Live)
                && idler(Live, 10).yields_to(Task)
                && idler(Task, 0).yields_to(Task)
        );
        assert!(idler(Task, 0).rank() > idler(Live, 500).rank());
    }
}
