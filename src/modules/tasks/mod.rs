//! Scheduled tasks. A series lives in `central.db` with one timer; each run is a row in the series' own
//! session.

mod commands;
mod log;
mod recurrence;
mod runs;
mod series;
mod store;
mod upkeep;

use chrono_tz::Tz;
use nacelle_actors::{
    Duty,
    envelope::{TASK_LOG, TASK_SETTLED},
    registry::hook,
    store::timers,
};
use nacelle_schema::{AgentId, Result};
use rusqlite::Connection;

use self::series::Series;
use crate::app::{App, Module};

pub const MODULE: Module = Module {
    commands: commands::declare,
    install: |app, registry, _| {
        registry.timers.insert(store::RUN_TIMER, hook(app, runs::timer_fired));
        registry.timers.insert(log::FILE_TIMER, hook(app, log::publish));
        registry.timers.insert(log::ALERT_TIMER, hook(app, log::tell_owners));
        registry.timers.insert(upkeep::REVIEW_TIMER, hook(app, |app, _| upkeep::review(app)));
        registry.actions.insert(TASK_SETTLED, hook(app, runs::row_settled));
        registry.actions.insert(TASK_LOG, hook(app, log::record));
        registry.housekeeping.push(hook(app, |app, ()| upkeep::review(app)));
        if app.hub.duty == Duty::Full {
            // The installation's zone or the clock may have changed while no broker ran.
            let now = app.hub.clock.now();
            app.hub.central.write_unwatched(move |db| timers::set(db, upkeep::REVIEW_TIMER, "", now));
        }
    },
};

fn agent_zone(app: &App, agent: &AgentId) -> Tz {
    // A series goes with its agent, so for a deleted one any zone will do.
    let own = app.hub.directory.agent(agent).ok().and_then(|agent| agent.config.timezone);
    own.unwrap_or(app.settings.timezone.0)
}

fn zone(app: &App, series: &Series) -> Tz {
    series.schedule.timezone.unwrap_or_else(|| agent_zone(app, &series.agent_id))
}

/// As it is once reviewed, which the stored one may not be yet.
fn load(app: &App, db: &Connection, id: &str) -> Result<Option<Series>> {
    Ok(store::get(db, id)?.map(|series| reviewed(app, series)))
}

fn reviewed(app: &App, mut series: Series) -> Series {
    series.review(app.hub.clock.now(), zone(app, &series));
    series
}
