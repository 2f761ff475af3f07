//! A series' run log. Its lines are rows, so that each is written once and with the change that it
//! reports; `tasks/<series>.md` is made from them.

use std::{fs, io, path::PathBuf};

use nacelle_actors::{
    envelope::TaskLog,
    home::Home,
    registry::Action,
    store::{files, timers},
};
use nacelle_schema::{
    Result, Timestamp,
    text::{fenced, preview},
    when,
};
use rusqlite::Connection;

use super::{
    series::Series,
    store::{self, Line},
};
use crate::app::App;

/// Its key is the id of the line to tell the owners of.
pub const ALERT_TIMER: &str = "task_alert";
/// Its key is the series whose file is out of date.
pub const FILE_TIMER: &str = "task_log";
const MAX_CHARS: usize = 2000;

pub fn folder(home: &Home) -> PathBuf {
    home.root().join("tasks")
}

pub fn path(home: &Home, series: &str) -> PathBuf {
    folder(home).join(format!("{series}.md"))
}

/// As one line, so that no text can pose as another entry. False if the log had this id.
pub fn add(db: &Connection, series: &Series, id: String, text: &str, now: Timestamp) -> Result<bool> {
    let text = preview(text.trim(), MAX_CHARS).split_whitespace().collect::<Vec<_>>().join(" ");
    let new = store::add_line(db, &Line { id, task_id: series.id.clone(), at: now, text })?;
    if new {
        timers::set(db, FILE_TIMER, &series.id, now)?;
    }
    Ok(new)
}

/// A line that the owners are also told of, once per `subject`.
pub fn alert(db: &Connection, series: &Series, subject: &str, text: &str, now: Timestamp) -> Result<()> {
    let id = format!("{} {subject}", series.id);
    if add(db, series, id.clone(), text, now)? { timers::set(db, ALERT_TIMER, &id, now) } else { Ok(()) }
}

pub async fn tell_owners(app: App, id: String) -> Result<()> {
    let find = move |db: &Connection| {
        let Some(line) = store::line(db, &id)? else { return Ok(None) };
        let lines = store::lines(db, &line.task_id, store::KEPT_LINES)?;
        let before = lines.into_iter().take_while(|earlier| earlier.id != id).last();
        Ok(store::get(db, &line.task_id)?.map(|series| (series, before, line)))
    };
    let Some((series, before, line)) = app.hub.central.read(find).await? else { return Ok(()) };
    let Some(agent) = app.hub.directory.folder(&series.agent_id) else { return Ok(()) };
    let mut text = format!("Task `{}` of agent {agent}: {}", series.id, line.text);
    if let Some(before) = before {
        text += &format!("\n\nThe line before that in its log:\n{}", fenced(&preview(&before.text, 500)));
    }
    app.hub.tell_owners(&format!("task {}", line.id), &text).await
}

pub fn render(line: &Line, zone: chrono_tz::Tz) -> String {
    format!("{} {}", when::local(line.at, zone), line.text)
}

/// Makes the file match the rows. It runs on the database's writer, so the newest version is the last written.
pub async fn publish(app: App, id: String) -> Result<()> {
    let shared = app.clone();
    let write = move |db: &Connection| {
        let (home, series) = (&shared.hub.home, store::get(db, &id)?);
        let (path, lines) = (path(home, &id), store::lines(db, &id, store::KEPT_LINES)?);
        let Some(series) = series.filter(|_| !lines.is_empty()) else {
            return match fs::remove_file(path) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
                _ => Ok(()),
            };
        };
        let zone = super::zone(&shared, &series);
        let entries: String = lines.iter().map(|line| format!("- {}\n", render(line, zone))).collect();
        let draft = path.with_extension("new");
        files::create_dir(&folder(home))?;
        fs::write(&draft, format!("# {}\n\n{entries}", series.name))?;
        Ok(fs::rename(draft, path)?)
    };
    app.hub.central.write_lazily(write).await
}

/// A run's final text, or the broker's word about the run.
pub async fn record(app: App, action: Action) -> Result<()> {
    let (TaskLog { series: id, text }, now) = (serde_json::from_value(action.args)?, app.hub.clock.now());
    let write = move |db: &Connection| match store::get(db, &id)? {
        Some(series) => add(db, &series, action.id.to_string(), &text, now),
        None => Ok(false),
    };
    app.hub.central.write(write).await.map(drop)
}
