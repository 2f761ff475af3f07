//! The operator's verbs.

use serde_json::{Value, json};

use super::{SLEEP, at, broker_at, id, time};
use crate::harness::{Broker, files_with, until};

/// The expected times come from `cronsim`, which follows Debian's cron.
#[tokio::test]
async fn preview_agrees_with_debians_cron_and_needs_no_home() {
    let broker = Broker::blank();
    let cases: Vec<Value> = include_str!("cron.jsonl").lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(cases.len(), 144);
    for case in cases {
        let (recurrence, zone, after) = (&case["recurrence"], &case["timezone"], &case["after"]);
        let line =
            format!("tasks preview --recurrence {recurrence} --timezone {zone} --after {after} --count 5");
        assert_eq!(broker.ncl(&line).await, case["next"], "{line}");
    }
    assert!(!broker.home.exists());
}

#[tokio::test]
async fn preview_shows_people_the_installations_time() {
    let broker = Broker::new("timezone = 'Asia/Tokyo'").await;
    let shown =
        broker.text("tasks preview --recurrence '0 9 * * 1-5' --after '2027-01-07 12:00' --count 2").await;
    assert_eq!(shown, "2027-01-08T09:00:00+09:00\n2027-01-11T09:00:00+09:00\n");
}

#[tokio::test]
async fn creating_shows_three_runs_in_the_zone_of_the_task_else_the_agent() {
    let broker = broker_at("2027-01-07 12:00").await;
    broker.ncl("groups config update main --timezone America/New_York").await;
    let create = "tasks create --group main --name 'Morning Brief!' --prompt news --recurrence '0 6 * * 1-5'";
    let task = broker.ncl(create).await;
    let expected = ["2027-01-08T06:00:00-05:00", "2027-01-11T06:00:00-05:00", "2027-01-12T06:00:00-05:00"];
    assert_eq!(task["next_runs"], json!(expected));
    let digits = id(&task).strip_prefix("morning-brief-").unwrap().to_owned();
    assert!(digits.len() == 4 && u16::from_str_radix(&digits, 16).is_ok(), "{digits}");

    let own = broker.ncl(&format!("{create} --timezone asia/tokyo --process-after '2027-02-01 07:15'")).await;
    assert_eq!(own["next_runs"][0], "2027-02-01T07:15:00+09:00");
    assert_eq!(own["next_runs"][1], "2027-02-02T06:00:00+09:00");

    broker.refuses("tasks cancel 'morning brief!'", 1, "several tasks have that name").await;
    broker.ncl(&format!("tasks cancel {}", id(&own))).await;
    assert_eq!(broker.ncl("tasks get 'morning brief!'").await["id"], task["id"]);
}

#[tokio::test]
async fn bad_input_is_refused_with_an_example_and_leaves_nothing() {
    let broker = broker_at("2027-01-07 12:00").await;
    let kept = broker.schedule(json!({ "prompt": "news", "recurrence": "@daily" })).await;
    let before = broker.task(&kept).await;
    let long = format!("--process-after now --script {}", "x".repeat(70_000));
    for (flags, cause) in [
        ("--recurrence 'every day'", "such as \"0 9 * * 1-5\""),
        ("--recurrence '0 9 30 2 *'", "never fires"),
        ("--recurrence '0 9 30 2 *' --process-after now", "never fires"),
        ("--recurrence @daily --timezone Mars/Olympus", "such as Europe/Berlin"),
        ("--process-after 03/04/2027", "year-month-day"),
        ("--process-after '2027-10-31 02:30' --timezone Europe/Berlin", "happens twice"),
        ("--recurrence @daily --skip-if-late soon", "such as 20m"),
        (&long, "over 64 KiB"),
    ] {
        broker.refuses(&format!("tasks create --group main --prompt new {flags}"), 1, cause).await;
        broker.refuses(&format!("tasks update {kept} --prompt new {flags}"), 1, cause).await;
    }
    broker.refuses("tasks create --group main --prompt new", 1, "say when it runs").await;
    broker.refuses("tasks create --group main --prompt ' ' --process-after now", 1, "prompt is empty").await;
    broker.refuses("tasks get ../central", 1, "not found").await;
    broker.refuses(&format!("tasks update {kept}"), 2, "say what to change").await;
    assert_eq!(broker.list("tasks list --all").await.len(), 1);
    assert_eq!(broker.task(&kept).await, before);
    assert_eq!(broker.task_sessions().await, Vec::<Value>::new());
}

#[tokio::test]
async fn over_four_runs_a_day_need_a_script_or_the_override() {
    let broker = broker_at("2027-03-27 12:00").await;
    let create =
        |flags: &str| format!("tasks create --group main --prompt p --timezone Europe/Berlin {flags}");
    // Five of these fall in the 24 hours around tomorrow's clock change.
    let four = id(&broker.ncl(&create("--recurrence '0 */6 * * *'")).await);
    for lesson in ["runs 5 times", "tokens a day", "wakeAgent", "--dangerously-override-recurrence-limit"] {
        broker.refuses(&create("--recurrence '0 9-13 1 1 *'"), 1, lesson).await;
    }
    broker.refuses(&format!("tasks update {four} --recurrence @hourly"), 1, "runs 24 times").await;

    let gated = broker.schedule(json!({ "prompt": "p", "recurrence": "* * * * *", "script": SLEEP })).await;
    broker.refuses(&format!("tasks update {gated} --script ''"), 1, "runs 1440 times").await;
    let agreed =
        id(&broker.ncl(&create("--recurrence @hourly --dangerously-override-recurrence-limit")).await);
    assert_eq!(broker.ncl(&format!("tasks update {agreed} --prompt other")).await["prompt"], "other");
}

#[tokio::test]
async fn changing_the_schedule_or_any_zone_moves_the_next_run() {
    let mut broker = broker_at("2027-01-05 12:00").await;
    let task = broker.schedule(json!({ "prompt": "p", "recurrence": "0 9 * * mon" })).await;
    let update =
        async |flags: &str| time(&broker.ncl(&format!("tasks update --id {task} {flags}")).await["next_run"]);
    assert_eq!(update("--recurrence '0 9 * * *'").await, at("2027-01-06 09:00"), "Wednesday");
    assert_eq!(update("--timezone America/New_York").await, at("2027-01-05 14:00"));
    assert_eq!(update("--timezone ''").await, at("2027-01-06 09:00"));

    broker.ncl("groups config update main --timezone America/Los_Angeles").await;
    broker.sweep().await;
    broker.clock.set(at("2027-01-05 17:00"));
    assert_eq!(broker.ran(&task, 1).await["runs"][0]["due_at"], "2027-01-05T09:00:00-08:00");

    broker.ncl("groups config update main --timezone ''").await;
    broker.stop().await;
    broker.configure("timezone = 'Asia/Tokyo'");
    broker.embed(|_| {}).await;
    broker.sweep().await;
    broker.clock.set(at("2027-01-06 00:00"));
    assert_eq!(broker.ran(&task, 2).await["runs"][1]["due_at"], "2027-01-06T09:00:00+09:00");
}

#[tokio::test]
async fn a_pause_is_not_made_up_for_and_an_extra_run_leaves_the_schedule_alone() {
    let broker = broker_at("2027-01-07 12:00").await;
    let task = broker.schedule(json!({ "prompt": "p", "recurrence": "0 9 * * *" })).await;
    broker.ncl(&format!("tasks pause {task}")).await;
    broker.clock.set(at("2027-01-10 12:00"));
    broker.sweep().await;
    broker.ncl(&format!("tasks run {task}")).await;
    let paused = broker.ran(&task, 1).await;
    assert_eq!((&paused["status"], &paused["runs"][0]["manual"]), (&json!("paused"), &json!(true)));

    broker.ncl(&format!("tasks resume {task}")).await;
    broker.ncl(&format!("tasks run {task}")).await;
    assert_eq!(time(&broker.ran(&task, 2).await["next_run"]), at("2027-01-11 09:00"));
    broker.skip_to_next(&task).await;
    assert_eq!(broker.ran(&task, 3).await["runs"][2]["manual"], false);
}

#[tokio::test]
async fn cancelling_stops_the_run_and_closes_the_session() {
    let broker = broker_at("2027-01-07 12:00").await;
    let task = broker.schedule(json!({ "prompt": "!touch began; sleep 600", "recurrence": "@daily" })).await;
    broker.skip_to_next(&task).await;
    broker.wait_for_file("began").await;
    broker.ncl(&format!("tasks cancel {task}")).await;
    let cancelled = broker.ran(&task, 1).await;
    assert_eq!((&cancelled["last_run"], &cancelled["next_run"]), (&json!("stopped"), &Value::Null));
    until("its session to close", async || broker.task_sessions().await[0]["status"] == "closed").await;
    until("its sandbox to stop", async || broker.status().await["sandboxes"]["running"] == 0).await;
    assert_eq!(broker.list("tasks list").await, Vec::<Value>::new());
    broker.refuses(&format!("tasks resume {task}"), 1, "is cancelled").await;
}

#[tokio::test]
async fn a_series_is_erased_on_request_or_a_month_after_its_end() {
    let broker = broker_at("2027-01-07 12:00").await;
    let mut tasks = Vec::new();
    for word in ["first", "second"] {
        tasks.push(
            broker.schedule(json!({ "prompt": format!("secret-{word}"), "process_after": "now" })).await,
        );
        broker.ran(tasks.last().unwrap(), 1).await;
    }
    let traces =
        |word| ["sessions", "tasks"].map(|dir| files_with(&broker.home.join(dir), word).len().min(1));
    until("both logs", async || traces("secret-first") == [1, 1] && traces("secret-second") == [1, 1]).await;
    broker.ncl(&format!("tasks delete {}", tasks[0])).await;
    assert_eq!((traces("secret-first"), traces("secret-second")), ([0, 0], [1, 1]));

    broker.clock.set(at("2027-02-07 12:00"));
    until("the other to go", async || traces("secret-second") == [0, 0]).await;
    assert_eq!(broker.list("tasks list --all").await, Vec::<Value>::new());
}

#[tokio::test]
async fn the_log_keeps_its_newest_lines_and_no_text_can_pose_as_one() {
    let broker = broker_at("2027-01-07 12:00").await;
    let task = broker.schedule(json!({ "prompt": "p", "recurrence": "@daily" })).await;
    for n in 0..105 {
        let text = format!("line {n}\n- forged {}", "界".repeat(3000));
        broker.call("tasks append-log", json!({ "id": task, "text": text })).await;
    }
    let file = std::fs::read_to_string(broker.home.join(format!("tasks/{task}.md"))).unwrap();
    let entries: Vec<_> = file.lines().filter(|line| line.starts_with("- ")).collect();
    assert!(entries.len() == 100 && entries[0].contains("line 5 ") && entries[99].chars().count() < 2100);
    assert!(broker.text(&format!("tasks get {task} --limit 1")).await.contains("line 104 "));
}

#[tokio::test]
async fn with_no_broker_a_task_is_kept_and_the_operator_is_told_that_it_waits() {
    let mut broker = Broker::new("").await;
    let output = broker.output("tasks create --group main --prompt p --process-after now").await;
    assert!(String::from_utf8_lossy(&output.stderr).contains("until `ncl serve` runs"));
    let task = id(&broker.list("tasks list --group main").await[0]);
    broker.serve().await;
    assert_eq!(broker.ran(&task, 1).await["status"], "completed");
}
