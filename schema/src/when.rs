//! Times and durations as people and models write them.

use std::time::Duration;

use chrono::{DateTime, Datelike, LocalResult, NaiveDate, NaiveDateTime, NaiveTime, SecondsFormat, TimeZone};
use chrono_tz::Tz;

use crate::{Result, Timestamp, refuse, text::preview};

const EXAMPLES: &str =
    "such as \"2030-01-31 09:00\", \"2030-01-31T09:00:00+01:00\", \"tomorrow 09:00\" or \"in 20m\"";
const LONGEST: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// RFC 3339 with the zone's offset, to the second.
pub fn local(at: Timestamp, zone: Tz) -> String {
    at.utc().with_timezone(&zone).to_rfc3339_opts(SecondsFormat::Secs, true)
}

pub fn duration(text: &str) -> Result<Duration> {
    // In lower case, since `20M` would be twenty months.
    let lower = text.to_lowercase().replace(',', " ");
    let words = lower.split_whitespace().filter(|word| *word != "and");
    let words: Vec<_> = words.map(|word| if matches!(word, "a" | "an") { "1" } else { word }).collect();
    // A decimal comma has just become a space, and the library would join the digits around it.
    let parted_number = words.windows(2).any(|pair| {
        pair[0].ends_with(|c: char| c.is_ascii_digit()) && pair[1].starts_with(|c: char| c.is_ascii_digit())
    });
    match humantime::parse_duration(&words.join(" ")) {
        Ok(duration) if duration <= LONGEST && !parted_number => Ok(duration),
        _ => refuse!(
            Invalid,
            "{:?} is not a duration: give a number and a unit, such as 20m, \"2 hours\" or \"1d 12h\"",
            preview(text, 80)
        ),
    }
}

/// A time without an offset is local to `zone`. One that could mean two instants, or none, is refused.
pub fn time(text: &str, zone: Tz, now: Timestamp) -> Result<Timestamp> {
    let (shown, lower) = (preview(text.trim(), 80), text.trim().to_lowercase());
    if lower == "now" {
        return Ok(now);
    }
    if let Some(wait) = lower.strip_prefix("in ").or_else(|| lower.strip_prefix('+')) {
        return Ok(now + duration(wait)?);
    }
    let Some((date, rest)) = date(&lower, now.utc().with_timezone(&zone).date_naive()) else {
        refuse!(Invalid, "{shown:?} does not start with a clear date: write year-month-day, {EXAMPLES}")
    };
    let rest = rest.trim_start_matches([' ', ',']).trim_start_matches("at ").trim_start_matches('t');
    let (wall, offset) = match time_of_day(rest) {
        Some((time, offset)) => (date.and_time(time), offset.trim()),
        None => refuse!(Invalid, "{shown:?} has no valid time of day: give one, {EXAMPLES}"),
    };
    if offset.is_empty() {
        return in_zone(wall, zone);
    }
    let offset = if matches!(offset, "utc" | "gmt") { "z" } else { offset };
    match DateTime::parse_from_str(&format!("{wall} {offset}"), "%F %T%.f %#z") {
        Ok(time) => Ok(time.into()),
        Err(_) => refuse!(
            Invalid,
            "{shown:?} does not end in a clear offset: write Z or +01:00, or nothing for the time in {zone}"
        ),
    }
}

fn date(text: &str, today: NaiveDate) -> Option<(NaiveDate, &str)> {
    let written = NaiveDate::parse_and_remainder(text, "%F").ok();
    // `03-04-27` parses too, as a day in the year 3.
    let written = written.filter(|(date, _)| (1970..=9999).contains(&date.year()));
    written
        .or_else(|| Some((today, text.strip_prefix("today")?)))
        .or_else(|| Some((today.succ_opt()?, text.strip_prefix("tomorrow")?)))
}

fn time_of_day(text: &str) -> Option<(NaiveTime, &str)> {
    let on_the_hour = text.replacen("am", ":00am", 1).replacen("pm", ":00pm", 1).replace(" :", ":");
    let formats = ["%I:%M:%S %p", "%I:%M %p", "%H:%M:%S%.f", "%H:%M"];
    let bare_hour = NaiveTime::parse_from_str(&on_the_hour, "%I:%M%p").ok().map(|time| (time, ""));
    bare_hour.or_else(|| formats.iter().find_map(|format| NaiveTime::parse_and_remainder(text, format).ok()))
}

fn in_zone(wall: NaiveDateTime, zone: Tz) -> Result<Timestamp> {
    match zone.from_local_datetime(&wall) {
        LocalResult::Single(time) => Ok(time.into()),
        LocalResult::Ambiguous(first, second) => refuse!(
            Invalid,
            "{wall} happens twice in {zone}, where the clocks go back: write {} or {}",
            first.to_rfc3339(),
            second.to_rfc3339()
        ),
        LocalResult::None => refuse!(
            Invalid,
            "{wall} does not exist in {zone}, where the clocks skip it: choose another time, such as \"{}\"",
            wall + Duration::from_secs(3600)
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Half past midnight on 16 January 2027, in Berlin.
    fn check(text: &str) -> Result<String> {
        let now = "2027-01-15T23:30:00Z".parse::<DateTime<chrono::Utc>>().unwrap().into();
        time(text, Tz::Europe__Berlin, now).map(|time| time.to_string())
    }

    #[test]
    fn a_time_is_read_as_it_was_meant() {
        for text in [
            "2027-01-17 09:00",
            "2027-1-17T9:00:00",
            " 2027-01-17t09:00:00.000 \r\n",
            "2027-01-17T08:00Z",
            "2027-01-17 08:00:00 UTC",
            "2027-01-17T13:30+05:30",
            "2027-01-17 03:00 -0500",
            "2027-01-17T10:00:00+02",
            "2027-01-17, 9:00 AM",
            "Tomorrow at 9am",
            "tomorrow 9 am",
            "in 1 day, 8 hours and 30 minutes",
            "IN 1950M",
            "+32.5h",
        ] {
            assert_eq!(check(text).as_deref(), Ok("2027-01-17T08:00:00Z"), "{text}");
        }
        assert_eq!(check("today 9:15pm").unwrap(), "2027-01-16T20:15:00Z");
        assert_eq!(check("in an hour").unwrap(), "2027-01-16T00:30:00Z");
    }

    #[test]
    fn a_time_that_could_mean_two_things_or_nothing_is_refused_with_an_example() {
        for (text, cause) in [
            ("03/04/2027 09:00", "year-month-day"),
            ("03-04-27 09:00", "year-month-day"),
            ("2027-02-30 09:00", "year-month-day"),
            ("09:00", "year-month-day"),
            ("", "year-month-day"),
            ("2027-03-04", "no valid time of day"),
            ("2027-03-04 25:00", "no valid time of day"),
            ("2027-03-04 09:00 CST", "clear offset"),
            ("2027-03-28 02:30", "\"2027-03-28 03:30:00\""),
            ("2027-10-31 02:30", "2027-10-31T02:30:00+02:00 or 2027-10-31T02:30:00+01:00"),
            ("in 20", "a number and a unit"),
            ("in 1,5h", "a number and a unit"),
            ("in 99999999 years", "a number and a unit"),
        ] {
            let error = check(text).expect_err(text).message;
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
