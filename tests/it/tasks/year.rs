//! A year of three series, with downtime, suspends, clocks set back, failures and restarts in a run,
//! checked run by run against a calendar that shares no code with the broker.

use std::{fs, time::Duration};

use chrono::{Datelike, NaiveDate, TimeZone};
use chrono_tz::Tz;
use nacelle_schema::Timestamp;
use serde_json::json;

use super::{broker_at, time};
use crate::harness::{Broker, eventually};

const MINUTE: Duration = Duration::from_secs(60);
const SKIP_AFTER: Duration = Duration::from_secs(6 * 3600);
const PROMPT: &str =
    "!echo >> NAME.runs; case $(cat NAME.fate) in failed) exit 1;; cut) touch NAME.began; sleep 600;; esac";
const SCRIPT: &str = r#"case $(cat NAME.fate) in
    gated) echo '{"wakeAgent": false}';; script_failed) exit 1;; *) echo '{"wakeAgent": true}';; esac"#;

struct Series {
    name: &'static str,
    id: String,
    skips: bool,
    /// Soonest first.
    ahead: Vec<Timestamp>,
    recorded: usize,
    woken: usize,
}

/// The hour and minute on each day that `wanted` picks: if the clocks skip it, the next full hour.
fn calendar(zone: Tz, (hour, minute): (u32, u32), wanted: fn(NaiveDate) -> bool) -> Vec<Timestamp> {
    let days = NaiveDate::from_ymd_opt(2027, 1, 1).unwrap().iter_days().take(420).filter(|day| wanted(*day));
    let on = |day: NaiveDate, hour, minute| {
        zone.from_local_datetime(&day.and_hms_opt(hour, minute, 0)?).earliest()
    };
    days.map(|day| on(day, hour, minute).or_else(|| on(day, hour + 1, 0)).unwrap().into()).collect()
}

async fn three_series(broker: &Broker) -> Vec<Series> {
    let weekday = |day: NaiveDate| day.weekday().number_from_monday() <= 5;
    let sunday_or_13th = |day: NaiveDate| day.weekday().number_from_monday() == 7 || day.day() == 13;
    let mut all = Vec::new();
    for (name, recurrence, zone, time, wanted) in [
        ("briefing", "0 9 * * 1-5", Tz::America__New_York, (9, 0), weekday as fn(_) -> _),
        ("night", "30 2 * * *", Tz::Europe__Berlin, (2, 30), |_| true),
        ("weekly", "30 2 13 * 0", Tz::Australia__Sydney, (2, 30), sunday_or_13th),
    ] {
        let skips = name == "briefing";
        let args = json!({
            "prompt": PROMPT.replace("NAME", name),
            "script": SCRIPT.replace("NAME", name),
            "recurrence": recurrence,
            "timezone": zone,
            "skip_if_late": if skips { "6h" } else { "" },
        });
        let (id, ahead) = (broker.schedule(args).await, calendar(zone, time, wanted));
        all.push(Series { name, id, skips, ahead, recorded: 0, woken: 0 });
    }
    all
}

impl Series {
    /// Takes all that is due off the calendar, and returns the one run expected: due, status and late.
    fn expect(&mut self, now: Timestamp, fate: &'static str) -> Option<(Timestamp, &'static str, bool)> {
        let missed: Vec<_> = self.ahead.extract_if(.., |due| *due <= now).collect();
        let (first, due) = (*missed.first()?, *missed.last()?);
        let status = if self.skips && now.since(due) > SKIP_AFTER { "skipped" } else { fate };
        self.recorded += 1;
        self.woken += usize::from(["completed", "failed", "cut"].contains(&status));
        Some((due, status, first < now))
    }

    async fn check(&self, broker: &Broker, (due, status, late): (Timestamp, &str, bool)) {
        let newest = async || {
            let task = broker.call("tasks get", json!({ "id": self.id, "limit": 1 })).await;
            let run = &task["runs"][0];
            (run["finished_at"].is_string() && time(&run["due_at"]) >= due).then_some(task)
        };
        let task = eventually(&format!("{} at {due}", self.name), newest).await;
        let run = &task["runs"][0];
        // A command that was cut off has an unknown outcome, and is not run again.
        let status = if status == "cut" { "failed" } else { status };
        let found = (time(&run["due_at"]), &run["status"], &run["late"], time(&task["next_run"]));
        assert_eq!(found, (due, &json!(status), &json!(late), self.ahead[0]), "{}", self.name);
    }
}

#[tokio::test]
async fn a_year_of_restarts_and_failures_runs_each_occurrence_as_promised() {
    let mut broker = broker_at("2027-01-01 00:07").await;
    broker.ask("!true; echo the workspace exists now").await;
    let (mut all, workspace) = (three_series(&broker).await, broker.workspace("main"));
    let mut random = fastrand::Rng::with_seed(2027);
    let mut seen = std::collections::BTreeSet::new();
    while let Some(due) =
        all.iter().map(|series| series.ahead[0]).min().filter(|due| due.utc().year() == 2027)
    {
        let event = random.u32(0..100);
        // Seven minutes past keeps clear of every run, however slowly the test goes.
        let now = if event < 8 { due + MINUTE * (60 * random.u32(0..72) + 7) } else { due };
        let alone = all.iter().filter(|series| series.ahead[0] <= now).count() == 1;
        let mut expected = Vec::new();
        for series in &mut all {
            let fate = match random.u32(0..100) {
                0..3 if alone => "cut",
                0..10 => "failed",
                10..20 => "script_failed",
                20..50 => "gated",
                _ => "completed",
            };
            fs::write(workspace.join(format!("{}.fate", series.name)), fate).unwrap();
            expected.push(series.expect(now, fate));
        }
        if event < 4 {
            restart_at(&mut broker, now).await;
        } else {
            broker.clock.set(now);
        }
        for (series, run) in all.iter().zip(expected).filter_map(|(series, run)| Some((series, run?))) {
            if run.1 == "cut" {
                let began = format!("{}.began", series.name);
                broker.wait_for_file(&began).await;
                restart_at(&mut broker, now + MINUTE).await;
                fs::remove_file(workspace.join(began)).unwrap();
            }
            series.check(&broker, run).await;
            seen.extend([run.1, if run.2 { "late" } else { "punctual" }]);
        }
        if event >= 97 {
            restart_at(&mut broker, now - MINUTE * 90).await;
        }
    }
    assert_eq!(seen.len(), 8, "the seed must bring every kind of run: {seen:?}");
    for series in all {
        let woken = fs::read(workspace.join(format!("{}.runs", series.name))).unwrap().len();
        assert_eq!(woken, series.woken, "{}", series.name);
        let kept = broker.task(&series.id).await["runs"].as_array().unwrap().len();
        assert_eq!(kept, series.recorded.min(100), "{}", series.name);
    }
    let mut rows = Vec::new();
    for session in broker.task_sessions().await {
        let history = broker.call("sessions history", json!({ "id": session["id"], "limit": 1000 })).await;
        rows.push(history.as_array().unwrap().len());
    }
    assert_eq!(rows.into_iter().max(), Some(200), "a session keeps only its newest runs");
}

async fn restart_at(broker: &mut Broker, now: Timestamp) {
    broker.stop().await;
    broker.clock.set(now);
    broker.embed(|_| {}).await;
}
