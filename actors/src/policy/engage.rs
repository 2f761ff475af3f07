//! Whether a message reaches an agent, and in which session.

use std::sync::OnceLock;

use fancy_regex::Regex;
use nacelle_schema::{
    Code, Result,
    entities::{Chat, EngageMode, IgnoredMessagePolicy, SessionKey, SessionMode, Wiring},
    text::preview,
};

use crate::{
    adapter::{Event, Threads},
    store::people::DropReason,
};

/// A wiring with its pattern, which is compiled when first needed.
pub struct Rule {
    pub wiring: Wiring,
    pattern: OnceLock<Option<Box<Regex>>>,
}

pub fn compile(pattern: &str) -> Result<Regex> {
    Regex::new(pattern).map_err(|error| {
        Code::Invalid.because(format!(
            "the engage pattern {:?} is not a valid regular expression ({error}): escape special characters with \\, or use . to engage always",
            preview(pattern, 200)
        ))
    })
}

impl Rule {
    pub fn new(wiring: Wiring) -> Self {
        Self { wiring, pattern: OnceLock::new() }
    }

    /// `None` if the pattern cannot be run on this text.
    fn matches(&self, text: &str) -> Option<bool> {
        match self.wiring.engage_pattern.as_deref().unwrap_or(Wiring::ALWAYS) {
            Wiring::ALWAYS => Some(true),
            pattern => {
                self.pattern.get_or_init(|| compile(pattern).ok().map(Box::new)).as_ref()?.is_match(text).ok()
            }
        }
    }
}

/// What a sender is to one agent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    Stranger,
    Member,
    /// An owner, or an admin of this agent.
    Admin,
}

/// A missing gate allows.
#[derive(Default, Clone, Copy)]
pub struct Gates {
    pub access: Option<fn(&Chat, Standing) -> bool>,
    pub sender_scope: Option<fn(&Wiring, Standing) -> bool>,
}

impl Gates {
    fn admits(&self, chat: &Chat, standing: Standing) -> bool {
        self.access.is_none_or(|gate| gate(chat, standing))
    }

    pub fn refusal(&self, chat: &Chat, wiring: &Wiring, standing: Standing) -> Option<DropReason> {
        if !self.admits(chat, standing) {
            return Some(DropReason::UnknownSender);
        }
        self.sender_scope.is_some_and(|gate| !gate(wiring, standing)).then_some(DropReason::SenderScope)
    }
}

/// What the stores know that bears on one message and one wiring.
#[derive(Debug, Clone, Copy)]
pub struct Facts {
    pub standing: Standing,
    /// This wiring was engaged in this thread before. Stored context alone does not count.
    pub thread_engaged: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Decision {
    Ignore,
    /// Store it as context, and wake nothing.
    Accumulate,
    Refuse(DropReason),
    /// A pattern that fails engages, since silence would lose the message.
    Engage {
        pattern_failed: bool,
    },
}

pub fn decide(event: &Event, chat: &Chat, rule: &Rule, facts: Facts, gates: &Gates) -> Decision {
    let wiring = &rule.wiring;
    let engaged = match wiring.engage_mode {
        EngageMode::Pattern => rule.matches(&event.text),
        EngageMode::Mention => Some(event.is_addressed()),
        EngageMode::MentionSticky => Some(event.is_addressed() || facts.thread_engaged),
    };
    if engaged == Some(false) {
        let accumulates = wiring.ignored_message_policy == IgnoredMessagePolicy::Accumulate;
        return if accumulates && gates.admits(chat, facts.standing) {
            Decision::Accumulate
        } else {
            Decision::Ignore
        };
    }
    match gates.refusal(chat, wiring, facts.standing) {
        Some(reason) => Decision::Refuse(reason),
        None => Decision::Engage { pattern_failed: engaged.is_none() },
    }
}

/// The event's thread, if threads count for this wiring on this channel.
pub fn thread<'a>(event: &'a Event, wiring: &Wiring, threads: Threads) -> Option<&'a str> {
    let counts = threads != Threads::Unsupported && wiring.threads.unwrap_or(threads == Threads::OnByDefault);
    event.thread.as_deref().filter(|_| counts)
}

pub fn session_key(wiring: &Wiring, thread: Option<&str>) -> SessionKey {
    let chat = Some(wiring.chat_id.clone());
    let (chat, thread) = match wiring.session_mode {
        SessionMode::Shared => (chat, None),
        SessionMode::PerThread => (chat, thread.map(str::to_owned)),
        SessionMode::AgentShared => (None, None),
    };
    SessionKey { agent: Some(wiring.agent_id.clone()), chat, thread }
}
