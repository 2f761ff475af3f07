//! A series and its runs, and the rules that say when it runs next. Nothing here does I/O.

use std::time::Duration;

use chrono_tz::Tz;
use nacelle_actors::{envelope::Place, sweeper::CLOCK_CORRECTION};
use nacelle_schema::{
    AgentId, SessionId, Timestamp,
    entities::{Session, SessionKey},
    json_column, keyword,
    message::Outcome,
    record,
};
use serde::{Deserialize, Serialize};

use super::recurrence::Recurrence;

/// This many script failures in a row pause a series.
pub const MAX_SCRIPT_FAILURES: u32 = 8;
/// With the broker up, a run that starts within this time is not called late.
const PUNCTUAL: Duration = Duration::from_secs(60);

record! {
    pub struct Series in "tasks" {
        pub id: String,
        pub agent_id: AgentId,
        pub name: String,
        pub maker: Maker,
        pub prompt: String,
        pub script: Option<String>,
        pub schedule: Schedule,
        pub status: Status,
        pub next_run_at: Option<Timestamp>,
        pub plan: Option<Plan>,
        pub created_at: Timestamp,
        pub ended_at: Option<Timestamp>,
    }
}

/// Decides who manages a series, where it may send, and what it may read.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Maker {
    Operator,
    Chat(Place),
    /// A session with no chat to lend, such as one between two agents.
    Session(SessionId),
}

impl Maker {
    pub fn place(&self) -> Option<&Place> {
        if let Self::Chat(place) = self { Some(place) } else { None }
    }

    /// The threads of a chat are one audience.
    pub fn is_like(&self, other: &Self) -> bool {
        self.place().zip(other.place()).map_or(self == other, |(one, other)| one.chat == other.chat)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Schedule {
    /// Unset: it runs once.
    pub recurrence: Option<Recurrence>,
    /// Unset: the agent's, else the installation's.
    pub timezone: Option<Tz>,
    pub skip_if_late: Option<Duration>,
}

/// The time and the zone from which a recurrence gave the next run.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub at: Timestamp,
    pub zone: Tz,
}

json_column!(Maker, Schedule, Plan);

keyword! {
    pub enum Status {
        Active = "active",
        Paused = "paused",
        // It has no run left, however the last one ended.
        Completed = "completed",
        Cancelled = "cancelled",
    }
}

record! {
    pub struct Run in "task_runs" {
        /// Also the id of its row in the session.
        pub id: String,
        pub task_id: String,
        pub due_at: Timestamp,
        pub started_at: Timestamp,
        pub finished_at: Option<Timestamp>,
        pub status: RunStatus,
        pub late: bool,
        /// Asked for with `ncl tasks run`.
        pub manual: bool,
        pub session_id: Option<SessionId>,
    }
}

keyword! {
    pub enum RunStatus {
        Running = "running",
        Completed = "completed",
        Gated = "gated",
        Failed = "failed",
        ScriptFailed = "script_failed",
        Stopped = "stopped",
        Skipped = "skipped",
    }
}

impl From<Outcome> for RunStatus {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Answered | Outcome::Silent => Self::Completed,
            Outcome::Gated => Self::Gated,
            Outcome::Failed => Self::Failed,
            Outcome::ScriptFailed => Self::ScriptFailed,
            Outcome::Stopped => Self::Stopped,
        }
    }
}

impl Run {
    pub fn new(series: &Series, due_at: Timestamp, now: Timestamp) -> Self {
        Self {
            id: format!("task:{}:{}", series.id, uuid::Uuid::new_v4().simple()),
            task_id: series.id.clone(),
            due_at,
            started_at: now,
            finished_at: None,
            status: RunStatus::Running,
            late: false,
            manual: false,
            session_id: None,
        }
    }
}

/// Script failures in a row. A run that never reached its script neither counts nor ends the row.
pub fn script_failures(newest_first: &[Run]) -> u32 {
    let statuses = newest_first.iter().map(|run| run.status);
    let tried =
        statuses.filter(|it| !matches!(it, RunStatus::Skipped | RunStatus::Stopped | RunStatus::Running));
    tried.take_while(|status| *status == RunStatus::ScriptFailed).map(|_| 1).sum()
}

impl Series {
    pub fn session_key(&self) -> SessionKey {
        SessionKey::system(self.agent_id.clone(), "tasks", &self.id)
    }

    /// Of the series that this session is for, if any.
    pub fn id_of(session: &Session) -> Option<&str> {
        // A chat's threads are named by its people.
        session.thread.as_deref().filter(|_| session.chat_id.is_none())?.strip_prefix("system:tasks:")
    }

    pub fn is_live(&self) -> bool {
        matches!(self.status, Status::Active | Status::Paused)
    }

    /// Sets the next run from the recurrence, if there is one.
    pub fn plan(&mut self, after: Timestamp, zone: Tz) {
        if let Some(recurrence) = &self.schedule.recurrence {
            (self.next_run_at, self.plan) = (recurrence.next(after, zone), Some(Plan { at: after, zone }));
        }
    }

    /// Plans anew if the zone has changed since, or the clock was far ahead then. A run that is due stays.
    pub fn review(&mut self, now: Timestamp, zone: Tz) {
        let outdated = self.plan.is_some_and(|plan| plan.zone != zone || plan.at > now + CLOCK_CORRECTION);
        if outdated && self.next_run_at.is_some_and(|next| next > now) {
            self.plan(now, zone);
        }
    }

    /// Takes what is due as one run, whatever the number missed. `up_since` is when the broker started.
    pub fn take_due(&mut self, now: Timestamp, up_since: Timestamp, zone: Tz) -> Option<Run> {
        let first = self.next_run_at.take_if(|next| self.status == Status::Active && *next <= now)?;
        self.plan = None;
        let newest = self.schedule.recurrence.as_ref().and_then(|it| it.latest(first, now, zone));
        let due_at = newest.unwrap_or(first);
        let was_down = first < up_since && up_since <= now;
        let late = was_down || now.since(first) > PUNCTUAL;
        let skipped = self.schedule.skip_if_late.is_some_and(|limit| now.since(due_at) > limit);
        let status = if skipped { RunStatus::Skipped } else { RunStatus::Running };
        Some(Run { late: late || skipped, status, ..Run::new(self, due_at, now) })
    }

    /// Decides what follows a run. A time that was set while it ran, or before a manual run, stands.
    pub fn follow(&mut self, run: &Run, script_failures: u32, now: Timestamp, zone: Tz) {
        if !self.is_live() {
            return;
        }
        if self.next_run_at.is_none() {
            // The clock may have been set back since the run was due, and must not bring it again.
            self.plan(now.max(run.due_at), zone);
            self.review(now, zone);
        }
        let Some(next) = self.next_run_at else { return self.end(Status::Completed, now) };
        if run.status == RunStatus::ScriptFailed && self.schedule.recurrence.is_some() {
            let minutes = 2u64.saturating_pow(script_failures).min(60);
            self.next_run_at = Some(next.max(now + Duration::from_secs(60 * minutes)));
            if script_failures >= MAX_SCRIPT_FAILURES {
                self.status = Status::Paused;
            }
        }
    }

    /// Runs that fell in the pause are not made up for, unless it is the only one.
    pub fn resume(&mut self, now: Timestamp, zone: Tz) {
        let stale = self.plan.is_some() || self.next_run_at.is_some_and(|next| next <= now);
        if std::mem::replace(&mut self.status, Status::Active) == Status::Paused && stale {
            self.plan(now, zone);
        }
    }

    pub fn end(&mut self, status: Status, now: Timestamp) {
        (self.status, self.next_run_at, self.plan, self.ended_at) = (status, None, None, Some(now));
    }

    /// The runs ahead, as far as can be told now.
    pub fn upcoming(&self, now: Timestamp, zone: Tz) -> impl Iterator<Item = Timestamp> {
        let after = self.next_run_at.map_or(now, |next| next.max(now));
        let later = self.schedule.recurrence.iter().flat_map(move |it| it.runs(after, zone));
        self.next_run_at.into_iter().chain(later).take_while(|_| self.status == Status::Active)
    }
}
