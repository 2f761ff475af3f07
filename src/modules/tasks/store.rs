//! Series, their runs and their logs, in `central.db`.

use std::time::Duration;

use nacelle_actors::store::timers;
use nacelle_schema::{
    AgentId, Result, Timestamp,
    db::{Record, Sql},
    entities::Session,
    record,
};
use rusqlite::{Connection, params};

use super::series::{Maker, Run, Series, Status};

pub const RUN_TIMER: &str = "task";
pub const KEPT_RUNS: usize = 100;
pub const KEPT_LINES: usize = 100;
/// How often a run under way is looked for, in case its session has been deleted or damaged.
const WATCH: Duration = Duration::from_secs(60);

record! {
    pub struct Line in "task_log" {
        pub id: String,
        pub task_id: String,
        pub at: Timestamp,
        pub text: String,
    }
}

pub fn get(db: &Connection, id: &str) -> Result<Option<Series>> {
    Series::find(db, "WHERE id = ?", [id])
}

/// Oldest first. `None` lists every agent's.
pub fn list(db: &Connection, agent: Option<&AgentId>, ended_too: bool) -> Result<Vec<Series>> {
    let clause = "WHERE agent_id = ifnull(?, agent_id) AND (? OR ended_at IS NULL) ORDER BY rowid";
    Series::select(db, clause, params![agent, ended_too])
}

pub fn live_named(db: &Connection, name: &str) -> Result<Vec<Series>> {
    Series::select(db, "WHERE name = ? COLLATE NOCASE AND ended_at IS NULL", [name])
}

pub fn live_makers(db: &Connection, agent: &AgentId) -> Result<Vec<Maker>> {
    db.rows("SELECT maker FROM tasks WHERE agent_id = ? AND ended_at IS NULL", [agent], |row| row.get(0))
}

pub fn ended_before(db: &Connection, time: Timestamp) -> Result<Vec<Series>> {
    Series::select(db, "WHERE ended_at < ? LIMIT 500", [time])
}

/// Also sets its one timer to whatever it waits for, so call it after changing its runs.
pub fn save(db: &Connection, series: &Series, now: Timestamp) -> Result<()> {
    series.update(db)?;
    let due = match running(db, &series.id)? {
        Some(Run { session_id: None, started_at, .. }) => Some(started_at.min(now)),
        Some(_) => Some(now + WATCH),
        None => series.next_run_at.filter(|_| series.status == Status::Active),
    };
    match due {
        Some(due) => timers::set(db, RUN_TIMER, &series.id, due),
        None => timers::clear(db, RUN_TIMER, &series.id),
    }
}

pub fn delete(db: &Connection, id: &str) -> Result<()> {
    timers::clear(db, RUN_TIMER, id)?;
    db.run("DELETE FROM tasks WHERE id = ?", [id]).map(drop)
}

/// Closed ones too.
pub fn sessions_of(db: &Connection, series: &Series) -> Result<Vec<Session>> {
    Session::select(
        db,
        "WHERE thread = ? AND agent_id = ? AND chat_id IS NULL",
        params![series.session_key().thread, series.agent_id],
    )
}

pub fn running(db: &Connection, series: &str) -> Result<Option<Run>> {
    Run::find(db, "WHERE task_id = ? AND status = 'running'", [series])
}

/// Newest first.
pub fn runs(db: &Connection, series: &str, limit: usize) -> Result<Vec<Run>> {
    Run::select(db, "WHERE task_id = ? ORDER BY rowid DESC LIMIT ?", params![series, limit])
}

pub fn add_run(db: &Connection, run: &Run) -> Result<()> {
    run.insert(db)?;
    trim(db, Run::TABLE, &run.task_id, KEPT_RUNS)
}

/// False if the log had this line already.
pub fn add_line(db: &Connection, line: &Line) -> Result<bool> {
    let new = line.insert(db)?;
    trim(db, Line::TABLE, &line.task_id, KEPT_LINES).map(|()| new)
}

pub fn line(db: &Connection, id: &str) -> Result<Option<Line>> {
    Line::find(db, "WHERE id = ?", [id])
}

/// The newest, oldest first.
pub fn lines(db: &Connection, series: &str, limit: usize) -> Result<Vec<Line>> {
    let newest = Line::select(db, "WHERE task_id = ? ORDER BY rowid DESC LIMIT ?", params![series, limit])?;
    Ok(newest.into_iter().rev().collect())
}

fn trim(db: &Connection, table: &str, series: &str, kept: usize) -> Result<()> {
    let sql = format!(
        "DELETE FROM {table} WHERE rowid IN
         (SELECT rowid FROM {table} WHERE task_id = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?)"
    );
    db.run(&sql, params![series, kept]).map(drop)
}
