//! `list` and `get`, and a series as people and agents see it.

use std::path::PathBuf;

use chrono_tz::Tz;
use nacelle_actors::store::agents;
use nacelle_schema::{AgentId, ChatId, Result, Timestamp, when};
use rusqlite::Connection;
use serde::Serialize;

use super::access::Access;
use crate::{
    app::App,
    arguments,
    command::{Call, no_such},
    modules::tasks::{
        load, log, reviewed,
        series::{RunStatus, Series, Status},
        store, zone,
    },
};

arguments! {
    pub struct List {
        /// Only this agent's, by id or folder
        #[arg(long, alias = "agent-group", alias = "agent-group-id")]
        group: Option<String>,
        /// Also those that have completed or been cancelled in the last 30 days
        #[arg(long)]
        #[serde(default)]
        all: bool,
    }

    pub struct Get {
        /// The task's id or name. Inside a run, its own by default
        id: Option<String>,
        /// How many runs and log lines, of the 100 that are kept [default: 10]
        #[arg(long)]
        limit: Option<usize>,
    }
}

#[derive(Serialize)]
pub struct Shown {
    id: String,
    name: String,
    agent_group_id: AgentId,
    agent: Option<String>,
    messaging_group_id: Option<ChatId>,
    chat: Option<String>,
    status: Status,
    prompt: String,
    script: Option<String>,
    recurrence: Option<String>,
    timezone: Tz,
    skip_if_late: Option<String>,
    created_at: String,
    last_run: Option<RunStatus>,
    next_run: Option<String>,
    /// Lists leave these out.
    #[serde(skip_serializing_if = "Option::is_none")]
    next_runs: Option<Vec<String>>,
    /// For a task with no chat: the only places that it can reach.
    #[serde(skip_serializing_if = "Option::is_none")]
    destinations: Option<Vec<String>>,
}

#[derive(Serialize)]
pub struct Detailed {
    #[serde(flatten)]
    series: Shown,
    /// Oldest first.
    runs: Vec<ShownRun>,
    log: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    log_file: Option<PathBuf>,
}

#[derive(Serialize)]
struct ShownRun {
    due_at: String,
    status: RunStatus,
    late: bool,
    manual: bool,
    started_at: String,
    finished_at: Option<String>,
}

fn listed(app: &App, db: &Connection, series: &Series) -> Result<Shown> {
    let (directory, zone, now) = (&app.hub.directory, zone(app, series), app.hub.clock.now());
    let chat = series.maker.place().map(|place| place.chat.clone());
    Ok(Shown {
        id: series.id.clone(),
        name: series.name.clone(),
        agent_group_id: series.agent_id.clone(),
        agent: directory.folder(&series.agent_id),
        chat: chat.as_ref().and_then(|id| directory.title(id)),
        messaging_group_id: chat,
        status: series.status,
        prompt: series.prompt.clone(),
        script: series.script.clone(),
        recurrence: series.schedule.recurrence.clone().map(Into::into),
        timezone: zone,
        skip_if_late: series.schedule.skip_if_late.map(|limit| humantime::format_duration(limit).to_string()),
        created_at: when::local(series.created_at, zone),
        last_run: store::runs(db, &series.id, 1)?.pop().map(|run| run.status),
        next_run: series.upcoming(now, zone).next().map(|time| when::local(time, zone)),
        next_runs: None,
        destinations: None,
    })
}

fn shown(app: &App, db: &Connection, series: &Series) -> Result<Shown> {
    let zone = zone(app, series);
    let next_runs = series.upcoming(app.hub.clock.now(), zone).take(3).map(|time| when::local(time, zone));
    let destinations = match series.maker.place() {
        Some(_) => None,
        None => Some(
            agents::first_destinations(db, &series.agent_id, 10)?
                .into_iter()
                .map(|it| it.local_name)
                .collect(),
        ),
    };
    Ok(Shown { next_runs: Some(next_runs.collect()), destinations, ..listed(app, db, series)? })
}

/// What a verb answers with once it has changed the series.
pub async fn brief(call: &Call, id: String) -> Result<Shown> {
    let app = call.app.clone();
    call.read(move |db| shown(&app, db, &load(&app, db, &id)?.ok_or_else(|| no_such("task", &id, "tasks"))?))
        .await
}

pub async fn list(call: Call, args: List) -> Result<Vec<Shown>> {
    let (agent, access) = (call.filter(args.group.as_deref())?, Access::of(call.clone()).await?);
    call.read(move |db| {
        let (app, all) = (&access.call.app, store::list(db, agent.as_ref(), args.all)?);
        let managed = all.into_iter().filter(|series| access.manages(series));
        managed.map(|series| listed(app, db, &reviewed(app, series))).collect()
    })
    .await
}

pub async fn get(call: Call, args: Get) -> Result<Detailed> {
    let (access, limit) = (Access::of(call.clone()).await?, args.limit.unwrap_or(10).min(store::KEPT_RUNS));
    call.read(move |db| {
        // One snapshot, so that the series and its runs agree.
        let db = &db.unchecked_transaction()?;
        let (app, series) = (&access.call.app, access.find(db, args.id.as_deref())?);
        let zone = zone(app, &series);
        let local = |time: Timestamp| when::local(time, zone);
        let runs = store::runs(db, &series.id, limit)?.into_iter().rev().map(|run| ShownRun {
            due_at: local(run.due_at),
            status: run.status,
            late: run.late,
            manual: run.manual,
            started_at: local(run.started_at),
            finished_at: run.finished_at.map(local),
        });
        let log: Vec<_> =
            store::lines(db, &series.id, limit)?.iter().map(|line| log::render(line, zone)).collect();
        let has_file = access.audience.is_none() && !log.is_empty();
        Ok(Detailed {
            series: shown(app, db, &series)?,
            runs: runs.collect(),
            log_file: has_file.then(|| log::path(&app.hub.home, &series.id)),
            log,
        })
    })
    .await
}
