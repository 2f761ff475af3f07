//! Looking over all series: at each start, hourly, and when a zone or the clock has changed.

use std::time::Duration;

use nacelle_actors::{blocking, store::sessions};
use nacelle_schema::{Result, SessionId, Timestamp, entities::Session};
use rusqlite::Connection;

use super::{log, series::Series, store, zone};
use crate::app::App;

/// The migration's triggers on `agents` set this timer too.
pub const REVIEW_TIMER: &str = "task_review";
/// How long a series that has ended stays, with its log and its session.
const RETENTION: Duration = Duration::from_secs(30 * 24 * 3600);

pub async fn review(app: App) -> Result<()> {
    replan(&app).await?;
    forget_ended(&app).await?;
    remove_orphaned_logs(&app).await
}

async fn replan(app: &App) -> Result<()> {
    let now = app.hub.clock.now();
    for mut series in app.hub.central.read(|db| store::list(db, None, false)).await? {
        let planned = series.plan;
        series.review(now, zone(app, &series));
        if series.plan != planned {
            let shared = app.clone();
            let save = move |db: &Connection| {
                super::load(&shared, db, &series.id)?.map_or(Ok(()), |current| store::save(db, &current, now))
            };
            app.hub.central.write_lazily(save).await?;
        }
    }
    Ok(())
}

async fn forget_ended(app: &App) -> Result<()> {
    let now = app.hub.clock.now();
    for series in app.hub.central.read(move |db| store::ended_before(db, now - RETENTION)).await? {
        let (doomed, id) = (sessions_of(app, series.clone()).await?, series.id);
        let remove = move |db: &Connection| match store::running(db, &id)? {
            Some(_) => Ok(Vec::new()),
            None => delete(db, &id, doomed, now),
        };
        for session in app.hub.central.write(remove).await? {
            app.hub.erase_session(session).await?;
        }
    }
    Ok(())
}

/// On a connection of its own, since no index leads to closed sessions.
pub async fn sessions_of(app: &App, series: Series) -> Result<Vec<Session>> {
    app.hub.central.read(move |db| store::sessions_of(db, &series)).await
}

/// Returns the sessions that must then be erased.
pub fn delete(db: &Connection, id: &str, doomed: Vec<Session>, now: Timestamp) -> Result<Vec<SessionId>> {
    store::delete(db, id)?;
    doomed.into_iter().map(|session| sessions::delete(db, &session, now).map(|()| session.id)).collect()
}

/// A series goes with its agent, in a transaction that knows nothing of files.
async fn remove_orphaned_logs(app: &App) -> Result<()> {
    let folder = log::folder(&app.hub.home);
    let names = blocking(move || match std::fs::read_dir(folder) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.file_name())).collect::<std::io::Result<_>>(),
    });
    let names = names.await?;
    let find = move |db: &Connection| {
        let mut orphans = Vec::new();
        for id in names.iter().filter_map(|name| name.to_str()?.strip_suffix(".md")) {
            orphans.extend(store::get(db, id)?.is_none().then(|| id.to_owned()));
        }
        Ok(orphans)
    };
    for id in app.hub.central.read(find).await? {
        log::publish(app.clone(), id).await?;
    }
    Ok(())
}
