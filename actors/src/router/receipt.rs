//! What the broker tells a channel about an event.

use nacelle_schema::keyword;

use crate::session::{Address, Awaited};

keyword! {
    /// With several agents in a chat, the first of these that applies to any of them.
    pub enum Disposition {
        Stored = "stored",
        Duplicate = "duplicate",
        Handled = "handled",
        AwaitingApproval = "awaiting_approval",
        Dropped = "dropped",
    }
}

impl Disposition {
    /// Its name among the totals of `ncl status`.
    pub(super) fn total(self) -> &'static str {
        match self {
            Self::Stored => "messages_stored",
            Self::Duplicate => "messages_duplicate",
            Self::Handled => "messages_handled",
            Self::AwaitingApproval => "messages_awaiting_approval",
            Self::Dropped => "messages_dropped",
        }
    }
}

#[derive(Debug, Clone)]
pub struct Receipt {
    pub outcome: Disposition,
    pub reason: Option<&'static str>,
    /// What a caller can wait for, to know that the event has had its answers.
    pub awaited: Vec<(Address, Awaited)>,
}

impl Receipt {
    pub fn new(outcome: Disposition, reason: &'static str) -> Self {
        Self { outcome, reason: Some(reason), awaited: Vec::new() }
    }

    pub(super) fn merge(self, other: Self) -> Self {
        // Among equals, a trigger says more than context does, and a refusal more than being ignored.
        let rank =
            |receipt: &Self| (receipt.outcome, matches!(receipt.reason, Some(ACCUMULATED | NOT_ENGAGED)));
        let (mut best, rest) = if rank(&other) < rank(&self) { (other, self) } else { (self, other) };
        best.awaited.extend(rest.awaited);
        best
    }
}

pub(super) const ACCUMULATED: &str = "accumulated";
pub(super) const NOT_ENGAGED: &str = "not_engaged";
