//! The crontab dialect, on top of the `cron` crate.
//!
//! The crate has a seconds field, counts weekdays from 1, needs both day fields to match and drops
//! times that a clock change skips. So it only lists wall-clock times here, and the rest is done on top.

use std::{collections::BTreeSet, str::FromStr, time::Duration};

use chrono::{DateTime, LocalResult, Offset, TimeDelta, TimeZone, Utc, Weekday};
use chrono_tz::{GapInfo, Tz};
use cron::{Schedule, TimeUnitSpec};
use nacelle_schema::{Code, Error, Result, Timestamp, refuse, text::preview};
use serde::{Deserialize, Serialize};

const FORM: &str = "write five fields, \"minute hour day-of-month month day-of-week\", such as \"0 9 * * 1-5\" \
                    for 09:00 on weekdays, or one of @hourly, @daily, @weekly, @monthly and @yearly";
const FIELDS: [&str; 5] = [
    "minute (0-59)",
    "hour (0-23)",
    "day of the month (1-31)",
    "month (1-12 or jan-dec)",
    "day of the week (0-7 or sun-sat, where 0 and 7 are Sunday)",
];
const MAX_LENGTH: usize = 500;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Recurrence {
    source: String,
    /// A time is due if any of these has it. There are two when either day field is enough.
    alternatives: Vec<Schedule>,
    /// Neither minute nor hour starts with `*`, so it runs once a day for each, whatever the clocks do.
    fixed_time: bool,
}

impl FromStr for Recurrence {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid = |why: String| {
            Code::Invalid.because(format!("the recurrence {:?} {why}: {FORM}", preview(text, 80)))
        };
        if text.len() > MAX_LENGTH {
            return Err(invalid(format!("is over {MAX_LENGTH} bytes")));
        }
        let source = text.split_whitespace().collect::<Vec<_>>().join(" ");
        let plain = source.to_lowercase().replace('?', "*");
        let fields: Vec<_> = without_shorthand(&plain).split_whitespace().collect();
        let [minute, hour, day, month, weekday] = fields[..] else {
            let note = if fields.len() > 5 { ", and none is for seconds or years" } else { "" };
            return Err(invalid(format!("has {} field(s) where five are needed{note}", fields.len())));
        };
        let bad_field =
            |at: usize| invalid(format!("has {:?}, which is not a valid {}", fields[at], FIELDS[at]));
        let weekdays = weekdays(weekday).ok_or_else(|| bad_field(4))?;
        let days = match day.starts_with('*') || weekday.starts_with('*') {
            true => vec![(day, &*weekdays)],
            false => vec![(day, "*"), ("*", &*weekdays)],
        };
        let alternatives =
            days.into_iter().map(|(day, weekdays)| schedule([minute, hour, day, month, weekdays]));
        let Some(alternatives) = alternatives.collect() else {
            let is_bad = |at: &usize| {
                schedule(std::array::from_fn(|n| if n == *at { fields[n] } else { "*" })).is_none()
            };
            return Err(bad_field((0..4).find(is_bad).unwrap_or(4)));
        };
        Ok(Self { source, alternatives, fixed_time: !minute.starts_with('*') && !hour.starts_with('*') })
    }
}

impl TryFrom<String> for Recurrence {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Recurrence> for String {
    fn from(recurrence: Recurrence) -> Self {
        recurrence.source
    }
}

fn without_shorthand(text: &str) -> &str {
    match text {
        "@hourly" => "0 * * * *",
        "@daily" | "@midnight" => "0 0 * * *",
        "@weekly" => "0 0 * * 0",
        "@monthly" => "0 0 1 * *",
        "@yearly" | "@annually" => "0 0 1 1 *",
        fields => fields,
    }
}

/// The crate's errors quote the expression in its own dialect, so they are of no use to a person.
fn schedule(fields: [&str; 5]) -> Option<Schedule> {
    // The crate needs no space between fields, and would read `9am` as two. With a year it has no room to.
    format!("0 {} *", fields.join(" ")).parse().ok()
}

/// A crontab's day-of-week field, as a list in the crate's numbers.
fn weekdays(field: &str) -> Option<String> {
    let day = |word: &str| match word.parse::<u32>() {
        Ok(number) => (number <= 7).then_some(number),
        Err(_) => word.parse::<Weekday>().ok().map(|day| day.num_days_from_sunday()),
    };
    let mut days = BTreeSet::new();
    for item in field.split(',') {
        let (span, step) = item.split_once('/').map_or((item, None), |(span, step)| (span, Some(step)));
        let (first, last) = match span.split_once('-') {
            _ if span == "*" => (0, 7),
            Some((first, last)) => (day(first)?, day(last)?),
            None => (day(span)?, if step.is_some() { 7 } else { day(span)? }),
        };
        let step = step.map_or(Some(1), |step| step.parse().ok().filter(|step| *step > 0))?;
        // A range such as `fri-mon` runs on into the next week.
        let last = if last < first { last + 7 } else { last };
        days.extend((first..=last).step_by(step).map(|day| (day % 7 + 1).to_string()));
    }
    Some(Vec::from_iter(days).join(","))
}

impl Recurrence {
    pub fn as_str(&self) -> &str {
        &self.source
    }

    /// The most in 24 hours, leaving clock changes aside.
    pub fn runs_a_day(&self) -> u32 {
        self.alternatives.first().map_or(0, |times| times.minutes().count() * times.hours().count())
    }

    /// The first run that is later than `after`.
    pub fn next(&self, after: Timestamp, zone: Tz) -> Option<Timestamp> {
        self.alternatives.iter().filter_map(|times| self.next_of(times, after, zone)).min()
    }

    /// The same, for a schedule that someone is setting.
    pub fn first(&self, after: Timestamp, zone: Tz) -> Result<Timestamp> {
        match self.next(after, zone) {
            Some(first) => Ok(first),
            None => refuse!(
                Invalid,
                "the recurrence {:?} never fires, since no such day comes: check its day and month, \
                 as in \"0 9 28 2 *\" for 28 February",
                self.source
            ),
        }
    }

    pub fn runs(&self, after: Timestamp, zone: Tz) -> impl Iterator<Item = Timestamp> {
        std::iter::successors(self.next(after, zone), move |last| self.next(*last, zone))
    }

    /// The last run that is later than `after` and not later than `up_to`.
    pub fn latest(&self, after: Timestamp, up_to: Timestamp, zone: Tz) -> Option<Timestamp> {
        // Looking back ever further spares a walk through a year of minutes.
        let mut span = Duration::from_secs(60);
        loop {
            let from = after.max(up_to - span);
            let last = self.runs(from, zone).take_while(|run| *run <= up_to).last();
            if last.is_some() || from == after {
                return last;
            }
            span *= 2;
        }
    }

    fn next_of(&self, times: &Schedule, after: Timestamp, zone: Tz) -> Option<Timestamp> {
        // The crate does not stop at the end of its own range of years.
        let now = Some(after.utc()).filter(|now| (0..5_000_000_000).contains(&now.timestamp()))?;
        // If the clocks are about to go back, wall times that have passed will come again.
        let offset =
            |at: DateTime<Utc>| zone.offset_from_utc_datetime(&at.naive_utc()).fix().local_minus_utc();
        let wall = now + TimeDelta::seconds(offset(now).min(offset(now + TimeDelta::hours(3))).into());
        let mut repeat = None;
        for wall in times.after(&wall).map(|time| time.naive_utc()) {
            let (first, second) = match zone.from_local_datetime(&wall) {
                LocalResult::Single(time) => (Some(time), None),
                LocalResult::Ambiguous(first, second) => (Some(first), (!self.fixed_time).then_some(second)),
                LocalResult::None => {
                    (GapInfo::new(&wall, &zone).filter(|_| self.fixed_time).and_then(|gap| gap.end), None)
                }
            };
            repeat = repeat.or(second.filter(|time| *time > now));
            if let Some(first) = first.filter(|time| *time > now) {
                return Some(repeat.map_or(first, |repeat| repeat.min(first)).into());
            }
        }
        repeat.map(Into::into)
    }
}

#[cfg(test)]
mod tests {
    use nacelle_schema::when;

    use super::*;

    const BERLIN: Tz = Tz::Europe__Berlin;

    fn at(local: &str) -> Timestamp {
        when::time(local, BERLIN, Timestamp(0)).unwrap()
    }

    fn check(recurrence: &str, after: &str, expected: &[&str]) {
        let recurrence: Recurrence = recurrence.parse().unwrap();
        let runs: Vec<_> = recurrence.runs(at(after), BERLIN).take(expected.len()).collect();
        assert_eq!(runs, expected.iter().map(|time| at(time)).collect::<Vec<_>>(), "{}", recurrence.source);
    }

    #[test]
    fn weekdays_count_from_sunday_as_0_or_7() {
        let thursday = "2027-01-07 12:00";
        check("0 9 * * 1-5", thursday, &["2027-01-08 09:00", "2027-01-11 09:00"]);
        for sunday in ["0 0 * * 0", "0 0 * * 7", "0 0 ? * Sunday", " @WEEKLY\r\n", "0\t0  * * */7"] {
            check(sunday, thursday, &["2027-01-10 00:00", "2027-01-17 00:00"]);
        }
        check(
            "0 0 * * sat-mon",
            thursday,
            &["2027-01-09 00:00", "2027-01-10 00:00", "2027-01-11 00:00", "2027-01-16 00:00"],
        );
    }

    #[test]
    fn either_day_field_is_enough_unless_one_starts_with_a_star() {
        check(
            "0 9 13 * fri",
            "2027-01-07 12:00",
            &["2027-01-08 09:00", "2027-01-13 09:00", "2027-01-15 09:00"],
        );
        check("0 9 */2 * fri", "2027-01-07 12:00", &["2027-01-15 09:00", "2027-01-29 09:00"]);
        check("0 9 29 2 *", "2027-01-31 12:00", &["2028-02-29 09:00", "2032-02-29 09:00"]);
    }

    #[test]
    fn a_fixed_time_runs_once_on_the_day_of_a_clock_change() {
        check("15,45 2 * * *", "2027-03-28 00:00", &["2027-03-28 03:00", "2027-03-29 02:15"]);
        check("30 2 * * *", "2027-10-31 00:00", &["2027-10-31 02:30+02:00", "2027-11-01 02:30"]);
        check("30 2 * * *", "2027-10-31 02:10+01:00", &["2027-11-01 02:30"]);
    }

    #[test]
    fn an_interval_keeps_its_rhythm_through_a_clock_change() {
        check("30 * * * *", "2027-03-28 01:00", &["2027-03-28 01:30", "2027-03-28 03:30"]);
        check(
            "30 * * * *",
            "2027-10-31 02:00+02:00",
            &["2027-10-31 02:30+02:00", "2027-10-31 02:30+01:00", "2027-10-31 03:30"],
        );
    }

    #[test]
    fn a_refusal_names_the_field() {
        for (text, cause) in [
            ("", "0 field(s)"),
            ("@reboot", "1 field(s)"),
            ("0 0 9 * * *", "none is for seconds"),
            ("60 9 * * *", "\"60\", which is not a valid minute"),
            ("*/0 9 * * *", "valid minute"),
            ("0 24 * * *", "valid hour"),
            ("0 9* 1 1 *", "valid hour"),
            ("0 9 L * *", "valid day of the month"),
            ("0 9 1jan 1 *", "valid day of the month"),
            ("0 9 * 13 *", "valid month"),
            ("0 9 * * 8", "valid day of the week"),
            ("0 9 * * 1#2", "valid day of the week"),
            ("0 9 * * 界", "valid day of the week"),
            ("0 9 30 2 *", "never fires"),
            ("0 9 31 4,6 *", "never fires"),
        ] {
            let first = text.parse::<Recurrence>().and_then(|it| it.first(at("2027-01-07 12:00"), BERLIN));
            let error = first.expect_err(text).message;
            assert!(error.contains(cause) && error.contains("\"0 9 "), "{text}: {error}");
        }
    }
}
