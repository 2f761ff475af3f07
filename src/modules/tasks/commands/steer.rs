//! The verbs that start, hold and end a series.

use nacelle_schema::{Result, refuse};
use rusqlite::Connection;
use serde_json::{Value, json};

use super::{
    Which,
    access::{Access, require_live},
    show::{self, Shown},
};
use crate::{
    arguments,
    command::Call,
    modules::tasks::{
        log, runs,
        series::{Run, Series, Status},
        store, upkeep, zone,
    },
};

arguments! {
    pub struct AppendLog {
        /// The task's id or name. Inside a run, its own by default
        id: Option<String>,
        /// The line, of which 2,000 characters are kept
        #[arg(long, alias = "msg", alias = "message", allow_hyphen_values = true)]
        #[serde(alias = "msg")]
        text: String,
    }
}

async fn steer(
    call: Call,
    args: Which,
    change: fn(&Call, &Connection, &mut Series) -> Result<()>,
) -> Result<Shown> {
    let access = Access::of(call).await?;
    show::brief(&access.call, access.change(args.id, change).await?).await
}

pub async fn pause(call: Call, args: Which) -> Result<Shown> {
    steer(call, args, |_, _, series| require_live(series).map(|()| series.status = Status::Paused)).await
}

pub async fn resume(call: Call, args: Which) -> Result<Shown> {
    steer(call, args, |call, db, series| {
        require_live(series)?;
        require_chat(db, series)?;
        series.resume(call.now(), zone(&call.app, series));
        Ok(())
    })
    .await
}

/// Also for a task that has completed, so that a failed reminder can be tried again.
pub async fn run(call: Call, args: Which) -> Result<Shown> {
    steer(call, args, |call, db, series| {
        if series.status != Status::Completed {
            require_live(series)?;
        }
        require_chat(db, series)?;
        if store::running(db, &series.id)?.is_some() {
            refuse!(
                Conflict,
                "task {0} is running, and runs never overlap: `ncl tasks get {0}` shows when it has ended",
                series.id
            );
        }
        store::add_run(db, &Run { manual: true, ..Run::new(series, call.now(), call.now()) })
    })
    .await
}

fn require_chat(db: &Connection, series: &Series) -> Result<()> {
    if runs::has_lost_its_chat(db, series)? {
        refuse!(
            Conflict,
            "the agent is no longer wired to the chat that task {} was made from: wire them with \
             `ncl wirings create`, or cancel the task",
            series.id
        );
    }
    Ok(())
}

pub async fn cancel(call: Call, args: Which) -> Result<Shown> {
    let access = Access::of(call).await?;
    let end = |call: &Call, db: &Connection, series: &mut Series| {
        if series.is_live() || store::running(db, &series.id)?.is_some() {
            series.end(Status::Cancelled, call.now());
        }
        Ok(())
    };
    let (id, call) = (access.change(args.id, end).await?, &access.call);
    let sought = id.clone();
    match call.read(move |db| store::running(db, &sought)).await? {
        // A run that ends its own series has yet to say so.
        Some(_) if access.within.as_ref() == Some(&id) => {}
        Some(run) => runs::stop(&call.app, &run).await?,
        None => runs::wind_up(&call.app, &id).await?,
    }
    show::brief(call, id).await
}

pub async fn delete(call: Call, args: Which) -> Result<Value> {
    let access = Access::of(call).await?;
    let (series, call) = (access.read(args.id).await?, &access.call);
    let (id, now) = (series.id.clone(), call.now());
    if access.within.as_ref() == Some(&id) {
        refuse!(
            Conflict,
            "deleting this task would erase its run and unsent messages: end it with `ncl tasks cancel`"
        );
    }
    let doomed = upkeep::sessions_of(&call.app, series.clone()).await?;
    for session in call.write(move |db| upkeep::delete(db, &series.id, doomed, now)).await? {
        call.hub().erase_session(session).await?;
    }
    log::publish(call.app.clone(), id.clone()).await?;
    Ok(json!({ "deleted": id }))
}

pub async fn append_log(call: Call, args: AppendLog) -> Result<Value> {
    if args.text.trim().is_empty() {
        refuse!(Invalid, "there is nothing to log: give the line with --text");
    }
    let access = Access::of(call).await?;
    let (finder, call) = (access.clone(), &access.call);
    let append = move |db: &Connection| {
        let series = finder.find(db, args.id.as_deref())?;
        log::add(db, &series, uuid::Uuid::new_v4().to_string(), &args.text, finder.call.now())
            .map(|_| series.id)
    };
    let id = call.write(append).await?;
    // Not left to its timer, which a broker that lives for one command does not fire.
    log::publish(call.app.clone(), id.clone()).await?;
    Ok(json!({ "logged": id }))
}
