//! `preview`: when a recurrence would run. It needs neither a broker nor a home.

use chrono_tz::Tz;
use nacelle_actors::home::Home;
use nacelle_schema::{Clock, Result, Timestamp, refuse, when};
use serde_json::Value;

use crate::{
    arguments,
    command::Call,
    config::{Settings, Zone},
    modules::tasks::{agent_zone, recurrence::Recurrence},
};

const MAX_COUNT: usize = 1000;

arguments! {
    pub struct Preview {
        /// A crontab line, such as "0 9 * * 1-5"
        #[arg(long, value_name = "CRON", alias = "cron")]
        recurrence: String,
        /// An IANA zone [default: the installation's, else this machine's]
        #[arg(long, value_name = "ZONE")]
        timezone: Option<String>,
        /// Runs later than this time [default: now]
        #[arg(long, value_name = "TIME")]
        after: Option<String>,
        /// How many [default: 5]
        #[arg(long)]
        count: Option<usize>,
        /// Scripts get UTC, and people the zone's own time.
        #[arg(from_global)]
        json: Option<bool>,
    }
}

pub async fn through_broker(call: Call, args: Preview) -> Result<Vec<String>> {
    let own = call.peer().map(|peer| agent_zone(&call.app, &peer.agent));
    args.times(call.now(), || Ok(own.unwrap_or(call.app.settings.timezone.0)))
}

pub fn standalone(home: Option<&Home>, args: Value) -> Result<Value> {
    let default_zone = || match home.filter(|home| home.settings().exists()) {
        Some(home) => Ok(Settings::load(home)?.timezone.0),
        None => Ok(Zone::of_this_machine().0),
    };
    Ok(serde_json::from_value::<Preview>(args)?.times(Clock::default().now(), default_zone)?.into())
}

impl Preview {
    fn times(self, now: Timestamp, default_zone: impl FnOnce() -> Result<Tz>) -> Result<Vec<String>> {
        let (recurrence, count) = (self.recurrence.parse::<Recurrence>()?, self.count.unwrap_or(5));
        if !(1..=MAX_COUNT).contains(&count) {
            refuse!(Invalid, "--count must be from 1 to {MAX_COUNT}");
        }
        let zone = self.timezone.map_or_else(default_zone, |name| name.parse().map(|Zone(zone)| zone))?;
        let after = self.after.map_or(Ok(now), |time| when::time(&time, zone, now))?;
        recurrence.first(after, zone)?;
        let shown_in = if self.json == Some(false) { zone } else { Tz::UTC };
        Ok(recurrence.runs(after, zone).take(count).map(|time| when::local(time, shown_in)).collect())
    }
}
