//! Extends the send tools with a time to deliver at.

use chrono::{DateTime, NaiveDateTime, TimeZone};
use chrono_tz::Tz;
use nacelle_schema::{Result, Timestamp, link::Setup, message::Outgoing, refuse};
use schemars::JsonSchema;
use serde::Deserialize;

use super::definition::Extension;

#[derive(Deserialize, JsonSchema)]
pub struct Later {
    /// Hold it until this local time, as YYYY-MM-DDTHH:MM
    deliver_after: Option<String>,
}

impl Extension for Later {
    fn apply(self, setup: &Setup, outgoing: &mut Outgoing) -> Result<()> {
        let time = self.deliver_after.filter(|time| !time.trim().is_empty());
        outgoing.deliver_after = time.map(|time| parse(time.trim(), setup.timezone)).transpose()?;
        Ok(())
    }
}

fn parse(text: &str, zone: Tz) -> Result<Timestamp> {
    if let Ok(time) = DateTime::parse_from_rfc3339(text) {
        return Ok(time.into());
    }
    let formats = ["%Y-%m-%dT%H:%M", "%Y-%m-%dT%H:%M:%S"];
    let local =
        formats.iter().find_map(|format| NaiveDateTime::parse_from_str(&text.replace(' ', "T"), format).ok());
    match local.and_then(|local| zone.from_local_datetime(&local).earliest()) {
        Some(time) => Ok(time.into()),
        None => refuse!(Invalid, "{text:?} is not a time in {zone}: write it as 2030-01-31T09:00"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_without_an_offset_is_local() {
        let check = |text| parse(text, Tz::Europe__Berlin).map(|time| time.to_string()).ok();
        assert_eq!(check("2030-01-31 09:00").as_deref(), Some("2030-01-31T08:00:00Z"));
        assert_eq!(check("2030-01-31T09:00:00Z").as_deref(), Some("2030-01-31T09:00:00Z"));
        assert_eq!(check("2030-03-31T02:30"), None, "the clocks skip it");
        assert_eq!(check("tomorrow"), None);
    }
}
