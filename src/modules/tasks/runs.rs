//! A run, from its timer to its end.
//!
//! The run is recorded in `central.db` first, then stored as a row in the series' session. The timer
//! stays until both are done, and either can be repeated. Ending a run and planning the next are one
//! transaction, so a series always has exactly one thing that it waits for.

use nacelle_actors::{
    envelope::{Asker, Origin, TaskSettled},
    registry::Action,
    store::{
        chats,
        incoming::{self, NewRow, Stored},
        outgoing, sessions,
    },
};
use nacelle_schema::{
    Code, Result, SessionId, Timestamp,
    db::Record,
    message::{Kind, Message, Sender},
    when,
};
use rusqlite::Connection;

use super::{
    log,
    series::{Maker, Run, RunStatus, Series, Status, script_failures},
    store, zone,
};
use crate::app::App;

pub async fn timer_fired(app: App, id: String) -> Result<()> {
    let (shared, sought) = (app.clone(), id.clone());
    let Some((series, run)) = app.hub.central.write(move |db| begin(&shared, db, &sought)).await? else {
        return wind_up(&app, &id).await;
    };
    let session = match run.session_id.clone() {
        // Cancelled before its row was stored.
        None if series.status == Status::Cancelled => {
            return finish(&app, id, run.id, RunStatus::Stopped).await;
        }
        None => app.hub.pace.run(hand_over(&app, &series, &run)).await?,
        Some(session) => match look_for(&app, &series, &run, &session).await? {
            RunStatus::Running => session,
            ended => return finish(&app, id, run.id, ended).await,
        },
    };
    let now = app.hub.clock.now();
    let watch = move |db: &Connection| {
        let still_running = store::running(db, &id)?.filter(|running| running.id == run.id);
        let (Some(series), Some(run)) = (store::get(db, &id)?, still_running) else { return Ok(None) };
        let run = Run { session_id: Some(session), ..run };
        run.update(db)?;
        store::save(db, &series, now)?;
        Ok((series.status == Status::Cancelled).then_some(run))
    };
    match app.hub.central.write_lazily(watch).await? {
        Some(cancelled) => stop(&app, &cancelled).await,
        None => Ok(()),
    }
}

/// The run that is under way, or that starts now.
fn begin(app: &App, db: &Connection, id: &str) -> Result<Option<(Series, Run)>> {
    let Some(mut series) = store::get(db, id)? else { return Ok(None) };
    if let Some(run) = store::running(db, id)? {
        return Ok(Some((series, run)));
    }
    let (now, zone) = (app.hub.clock.now(), zone(app, &series));
    check_chat(db, &mut series, now)?;
    let Some(run) = series.take_due(now, app.hub.started_at, zone) else {
        return store::save(db, &series, now).map(|()| None);
    };
    store::add_run(db, &run)?;
    if run.status == RunStatus::Skipped {
        let text = format!("Skipped the run due at {}: it was too late.", when::local(run.due_at, zone));
        log::add(db, &series, run.id.clone(), &text, now)?;
        return conclude(app, db, series, run).map(|()| None);
    }
    series.update(db)?;
    Ok(Some((series, run)))
}

/// A series may send to its chat only for as long as the agent is wired to it.
pub fn has_lost_its_chat(db: &Connection, series: &Series) -> Result<bool> {
    let Some(place) = series.maker.place() else { return Ok(false) };
    Ok(chats::wiring_between(db, &place.chat, &series.agent_id)?.is_none())
}

fn check_chat(db: &Connection, series: &mut Series, now: Timestamp) -> Result<()> {
    if series.status != Status::Active || !has_lost_its_chat(db, series)? {
        return Ok(());
    }
    let chat = series.maker.place().map(|place| chats::get(db, &place.chat)).transpose()?.flatten();
    let text = if chat.is_some() {
        series.status = Status::Paused;
        format!(
            "Paused, since the agent is no longer wired to the chat that it was made from. \
             Wire them again and run `ncl tasks resume {}`, or cancel it.",
            series.id
        )
    } else {
        series.end(Status::Cancelled, now);
        "Cancelled, since the chat that it was made from has been deleted.".to_owned()
    };
    log::alert(db, series, &format!("chat {now}"), &text, now)
}

async fn hand_over(app: &App, series: &Series, run: &Run) -> Result<SessionId> {
    let (id, place) = (series.id.clone(), series.maker.place().cloned());
    let message = Message {
        kind: Kind::Task { series: id.clone(), script: series.script.clone(), late: run.late },
        sender: Sender {
            id: format!("task:{id}"),
            name: Some(series.name.clone()),
            admin: series.maker == Maker::Operator,
        },
        source: place.as_ref().and_then(|place| app.hub.directory.title(&place.chat)).unwrap_or_default(),
        text: series.prompt.clone(),
        ..Message::default()
    };
    let origin = Origin { on_behalf_of: place, ..Asker::Task { series: id }.into() };
    let (row, now) = (NewRow { id: run.id.clone(), trigger: true, origin, message }, app.hub.clock.now());
    let store = move |db: &Connection| {
        incoming::insert(db, &row, now)?;
        // A series that runs every minute for years must not fill the disk.
        incoming::forget_settled(db, 2 * store::KEPT_RUNS)?;
        outgoing::forget_delivered(db, 10 * store::KEPT_RUNS)
    };
    let session = app.hub.session(series.session_key()).wake().await?.id.clone();
    app.hub.session(session.clone()).write(store).await.map(|()| session)
}

/// A row that has gone is not stored again, since the run may have done part of its work.
async fn look_for(app: &App, series: &Series, run: &Run, session: &SessionId) -> Result<RunStatus> {
    let row = run.id.clone();
    let stored = match app.hub.session(session.clone()).read(move |db| incoming::by_id(db, &row)).await {
        Err(error) if error.code == Code::NotFound => None,
        stored => stored?,
    };
    let (series, id, now) = (series.clone(), run.id.clone(), app.hub.clock.now());
    match stored {
        Some(Stored { outcome: Some(outcome), .. }) => Ok(outcome.into()),
        Some(Stored { told: false, .. }) => Ok(RunStatus::Running),
        // The session's word that its sandbox cannot start went to the log, where nobody is looking.
        Some(_) => {
            let text = "A run is held up, since its sandbox could not start: `ncl status` says why.";
            let alert = move |db: &Connection| log::alert(db, &series, &format!("{id} held up"), text, now);
            app.hub.central.write_lazily(alert).await.map(|()| RunStatus::Running)
        }
        None => {
            let text = "The run was lost with its session, which was deleted or damaged.";
            let note = move |db: &Connection| log::add(db, &series, id, text, now);
            app.hub.central.write_lazily(note).await.map(|_| RunStatus::Failed)
        }
    }
}

/// Ends a run whose row is stored, whether it waits for a sandbox or has one.
pub async fn stop(app: &App, run: &Run) -> Result<()> {
    let Some(session) = run.session_id.clone().map(|id| app.hub.session(id)) else { return Ok(()) };
    match session.withdraw(run.id.clone()).await {
        Ok(true) => session.interrupt(None).await.map(drop),
        Err(error) if error.code != Code::NotFound => Err(error),
        // It has ended by itself, or with its session.
        Ok(false) | Err(_) => Ok(()),
    }
}

/// A row with a task's origin has been settled. It need not be a run: a notice can have that origin too.
pub async fn row_settled(app: App, action: Action) -> Result<()> {
    let TaskSettled { series, row, outcome } = serde_json::from_value(action.args)?;
    finish(&app, series, row, outcome.into()).await
}

async fn finish(app: &App, id: String, run_id: String, status: RunStatus) -> Result<()> {
    let (shared, sought) = (app.clone(), id.clone());
    let record = move |db: &Connection| match (
        store::get(db, &sought)?,
        store::running(db, &sought)?.filter(|run| run.id == run_id),
    ) {
        (Some(series), Some(run)) => conclude(&shared, db, series, Run { status, ..run }),
        _ => Ok(()),
    };
    app.hub.central.write(record).await?;
    wind_up(app, &id).await
}

fn conclude(app: &App, db: &Connection, mut series: Series, run: Run) -> Result<()> {
    let (now, zone, id) = (app.hub.clock.now(), zone(app, &series), series.id.clone());
    let run = Run { finished_at: Some(now), ..run };
    run.update(db)?;
    let failures = match run.status {
        RunStatus::ScriptFailed => script_failures(&store::runs(db, &id, store::KEPT_RUNS)?),
        _ => 0,
    };
    let was_active = series.status == Status::Active;
    series.follow(&run, failures, now, zone);
    if was_active && series.status == Status::Paused {
        let text = format!(
            "Paused, since its script has failed {failures} times in a row. Correct it with \
             `ncl tasks update {id} --script …`, then run `ncl tasks resume {id}`."
        );
        log::alert(db, &series, &run.id, &text, now)?;
    } else if run.status == RunStatus::Failed || run.status == RunStatus::ScriptFailed && !series.is_live() {
        let sequel = match series.upcoming(now, zone).next() {
            Some(next) => format!("The next is at {}, and", when::local(next, zone)),
            None => "No other is planned, but".to_owned(),
        };
        let due = when::local(run.due_at, zone);
        let text = format!("The run due at {due} failed. {sequel} `ncl tasks run {id}` tries again now.");
        // One a day, however often a series fails while its model is down.
        let day = now.utc().with_timezone(&zone).date_naive();
        log::alert(db, &series, &format!("failed {day}"), &text, now)?;
    }
    store::save(db, &series, now)
}

/// If the series has ended and no run is under way, closes its session and stops its sandbox.
pub async fn wind_up(app: &App, id: &str) -> Result<()> {
    let sought = id.to_owned();
    let close = move |db: &Connection| {
        let ended = store::get(db, &sought)?.filter(|series| !series.is_live());
        let session = match ended {
            Some(series) if store::running(db, &sought)?.is_none() => {
                sessions::active(db, &series.session_key())?
            }
            _ => None,
        };
        session.iter().try_for_each(|session| sessions::close(db, session))?;
        Ok(session)
    };
    if let Some(session) = app.hub.central.write_lazily(close).await? {
        app.hub.retire_session(session.id.clone());
        if session.live {
            app.hub.session(session.id).restart().await?;
        }
    }
    Ok(())
}
