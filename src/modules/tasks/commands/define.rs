//! `create` and `update`: checking what a series is to do, and when.

use std::time::Duration;

use nacelle_schema::{
    Result, Timestamp,
    db::Record,
    ids::random_id,
    refuse,
    text::{preview, slug},
    when,
};
use rusqlite::Connection;

use super::{
    access::{Access, require_live},
    show::{self, Shown},
};
use crate::{
    arguments,
    command::Call,
    config::Zone,
    modules::tasks::{
        runs::has_lost_its_chat,
        series::{Maker, Schedule, Series, Status},
        store, zone,
    },
};

const MAX_TEXT: usize = 64 << 10;
const MAX_NAME: usize = 100;
/// Without a script, since each run then costs a turn of the model.
const MAX_RUNS_A_DAY: u32 = 4;
/// A bound on an agent that schedules in a loop.
const MAX_PER_CHAT: usize = 100;
/// A model's "now" is a little old by the time that it arrives.
const JUST_NOW: Duration = Duration::from_secs(120);

/// The two verbs share their flags. serde cannot both flatten a struct and refuse unknown fields.
macro_rules! with_definition {
    ($name:ident { $($own:tt)* }) => {
        arguments! {
            pub struct $name {
                $($own)*
                /// A short name, from which the id is made [default: the prompt's first words]
                #[arg(long)]
                name: Option<String>,
                /// A crontab line, "minute hour day-of-month month day-of-week", such as "0 9 * * 1-5", or @daily
                #[arg(long, value_name = "CRON", alias = "cron")]
                recurrence: Option<String>,
                /// When it runs (first): "in 20m", "tomorrow 09:00", "2030-01-31 09:00" or RFC 3339
                #[arg(long, value_name = "TIME", alias = "at")]
                process_after: Option<String>,
                /// Bash that runs first, for up to 30 s. Its last line must be {"wakeAgent": false}, which ends
                /// the run with no model call, or {"wakeAgent": true, "data": …}, which passes data to the prompt
                #[arg(long, allow_hyphen_values = true)]
                script: Option<String>,
                /// An IANA zone, such as Europe/Berlin [default: the agent's]
                #[arg(long, value_name = "ZONE")]
                timezone: Option<String>,
                /// Skip a run that cannot start within this time, such as 30m [default: run it late]
                #[arg(long, value_name = "DURATION")]
                skip_if_late: Option<String>,
                /// Allow over 4 runs a day without a script. Only if the user knows the cost and has agreed
                #[arg(long)]
                #[serde(default)]
                dangerously_override_recurrence_limit: bool,
            }
        }

        impl $name {
            fn definition(self) -> Definition {
                Definition {
                    prompt: self.prompt.into(),
                    name: self.name,
                    recurrence: self.recurrence,
                    process_after: self.process_after,
                    script: self.script,
                    timezone: self.timezone,
                    skip_if_late: self.skip_if_late,
                    overrides_limit: self.dangerously_override_recurrence_limit,
                }
            }
        }
    };
}

with_definition!(Create {
    /// The agent that runs it, by id or folder
    #[arg(long, alias = "agent-group", alias = "agent-group-id")]
    group: Option<String>,
    /// What each run is told. It sees no chat, so say all that it needs, and what to send to whom
    #[arg(long, allow_hyphen_values = true)]
    prompt: String,
});

with_definition!(Update {
    /// The task's id or name. Inside a run, its own by default
    id: Option<String>,
    /// What each run is told
    #[arg(long, allow_hyphen_values = true)]
    prompt: Option<String>,
});

/// The flags that were given.
#[derive(Default, PartialEq)]
struct Definition {
    prompt: Option<String>,
    name: Option<String>,
    recurrence: Option<String>,
    process_after: Option<String>,
    script: Option<String>,
    timezone: Option<String>,
    skip_if_late: Option<String>,
    overrides_limit: bool,
}

pub async fn create(call: Call, args: Create) -> Result<Shown> {
    let (agent, now) = (call.agent(args.group.as_deref())?, call.now());
    let access = Access::of(call).await?;
    if !access.is_own(&agent.id) && !access.administers(&agent.id) {
        refuse!(
            Forbidden,
            "a task for another agent can be made only from the direct chat of one of its admins"
        );
    }
    let mut series = Series {
        id: String::new(),
        agent_id: agent.id.clone(),
        name: preview(&args.prompt.split_whitespace().take(5).collect::<Vec<_>>().join(" "), 40).into_owned(),
        maker: access.maker.clone(),
        prompt: String::new(),
        script: None,
        schedule: Schedule::default(),
        status: Status::Active,
        next_run_at: None,
        plan: None,
        created_at: now,
        ended_at: None,
    };
    args.definition().apply(&access.call, &mut series)?;
    if series.next_run_at.is_none() {
        refuse!(
            Invalid,
            "say when it runs: --process-after \"in 20m\" (or \"now\") for once, or --recurrence \"0 9 * * 1-5\" for regularly"
        );
    }
    let session = access.call.peer().map(|peer| peer.session.clone());
    let insert = move |db: &Connection| {
        if let Some(session) = session {
            if has_lost_its_chat(db, &series)? {
                series.maker = Maker::Session(session);
            }
            require_room(db, &series)?;
        }
        loop {
            series.id = random_id(&slug(&series.name, "task"), 4);
            if series.insert(db)? {
                return store::save(db, &series, now).map(|()| series.id);
            }
        }
    };
    show::brief(&access.call, access.call.write(insert).await?).await
}

pub async fn update(call: Call, mut args: Update) -> Result<Shown> {
    let (access, id, definition) = (Access::of(call).await?, args.id.take(), args.definition());
    if definition == Definition::default() {
        refuse!(
            Usage,
            "say what to change, such as --prompt or --recurrence: `ncl tasks update --help` lists all"
        );
    }
    let change = |call: &Call, _: &Connection, series: &mut Series| {
        require_live(series)?;
        definition.apply(call, series)
    };
    show::brief(&access.call, access.change(id, change).await?).await
}

impl Definition {
    fn apply(self, call: &Call, series: &mut Series) -> Result<()> {
        let (now, before, zone_before) = (call.now(), series.clone(), zone(&call.app, series));
        if let Some(prompt) = self.prompt {
            series.prompt = clean("prompt", &prompt)?;
        }
        if series.prompt.is_empty() {
            refuse!(
                Invalid,
                "the prompt is empty: say what each run should do, such as --prompt \"Send me the news\""
            );
        }
        if let Some(name) = self.name.filter(|name| !name.trim().is_empty()) {
            if name.chars().count() > MAX_NAME || name.trim().contains(char::is_control) {
                refuse!(Invalid, "a task's name must be one line of up to {MAX_NAME} characters");
            }
            series.name = name.trim().to_owned();
        }
        let schedule = &mut series.schedule;
        set(&mut series.script, self.script, |script| clean("script", script))?;
        set(&mut schedule.recurrence, self.recurrence, str::parse)?;
        set(&mut schedule.timezone, self.timezone, |name| name.parse().map(|Zone(zone)| zone))?;
        set(&mut schedule.skip_if_late, self.skip_if_late, lateness)?;

        let (zone, recurrence) = (zone(&call.app, series), &series.schedule.recurrence);
        let rescheduled = *recurrence != before.schedule.recurrence;
        if let Some(recurrence) = recurrence {
            recurrence.first(now, zone)?;
        }
        if (rescheduled || before.script.is_some()) && !self.overrides_limit {
            require_modest_frequency(series)?;
        }
        match self.process_after.filter(|time| !time.trim().is_empty()) {
            Some(time) => (series.next_run_at, series.plan) = (Some(start(call, &time, zone, now)?), None),
            None if rescheduled || zone != zone_before => series.plan(now, zone),
            None => {}
        }
        Ok(())
    }
}

/// Replaces the value if the flag was given, and removes it if the flag is blank.
fn set<T>(value: &mut Option<T>, flag: Option<String>, parse: impl FnOnce(&str) -> Result<T>) -> Result<()> {
    if let Some(text) = flag {
        *value = (!text.trim().is_empty()).then(|| parse(&text)).transpose()?;
    }
    Ok(())
}

/// Such text often comes from a file, and bash takes a carriage return for part of the command.
fn clean(what: &str, text: &str) -> Result<String> {
    if text.len() > MAX_TEXT {
        refuse!(
            Invalid,
            "the {what} is over {} KiB: put it in a file in the workspace, and name that",
            MAX_TEXT >> 10
        );
    }
    if text.contains('\0') {
        refuse!(Invalid, "the {what} has a NUL character: give it as UTF-8 text");
    }
    Ok(text.trim_start_matches('\u{feff}').trim().replace("\r\n", "\n"))
}

fn lateness(text: &str) -> Result<Duration> {
    match when::duration(text)? {
        limit if limit.as_secs() == 0 => {
            refuse!(Invalid, "every run is a moment late: give --skip-if-late 1s or more")
        }
        limit => Ok(limit),
    }
}

/// From a model, a time in the past is a slip, such as the wrong year. The operator's runs at once.
fn start(call: &Call, text: &str, zone: chrono_tz::Tz, now: Timestamp) -> Result<Timestamp> {
    let time = when::time(text, zone, now)?;
    if call.peer().is_some() && now.since(time) > JUST_NOW {
        refuse!(
            Invalid,
            "{} has passed, as it is now {}: give a later time, or \"now\"",
            when::local(time, zone),
            when::local(now, zone)
        );
    }
    Ok(time)
}

fn require_modest_frequency(series: &Series) -> Result<()> {
    let recurrence = series.schedule.recurrence.as_ref().filter(|_| series.script.is_none());
    let Some(recurrence) = recurrence.filter(|it| it.runs_a_day() > MAX_RUNS_A_DAY) else { return Ok(()) };
    let runs = recurrence.runs_a_day();
    refuse!(
        Invalid,
        "{:?} runs {runs} times in 24 hours, and without a script the limit is {MAX_RUNS_A_DAY}.\n\
         Each run is a whole turn of the model, even with nothing to report: at 5000 tokens a turn or more, \
         that costs at least {} tokens a day.\n\
         A script gate avoids that. It runs first and costs no tokens, and the model is woken only if its last line says so:\n  \
         --script 'if grep -q ERROR app.log; then echo \"{{\\\"wakeAgent\\\": true}}\"; else echo \"{{\\\"wakeAgent\\\": false}}\"; fi'\n\
         Or run it less often. If the user knows the cost and has agreed to it, add \
         --dangerously-override-recurrence-limit.",
        recurrence.as_str(),
        runs * 5000
    )
}

fn require_room(db: &Connection, series: &Series) -> Result<()> {
    let makers = store::live_makers(db, &series.agent_id)?;
    if makers.iter().filter(|maker| maker.is_like(&series.maker)).count() >= MAX_PER_CHAT {
        refuse!(
            Conflict,
            "this chat has {MAX_PER_CHAT} tasks already: cancel some that `ncl tasks list` shows"
        );
    }
    Ok(())
}
