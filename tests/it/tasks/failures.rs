//! Runs that fail, and series that lose their session, chat or agent.

use std::time::Duration;

use serde_json::{Value, json};

use super::{OWNER, SLEEP, at, broker_at, id, time};
use crate::harness::{Broker, stand_in::echo, texts, until};

#[tokio::test]
async fn after_a_run_fails_for_good_the_owner_is_told_and_the_next_day_runs() {
    let broker = broker_at("2027-01-03 12:00").await;
    let args = json!({ "prompt": "![ -e fixed ] || { echo no feed; exit 3; }", "recurrence": "0 9 * * *" });
    let task = broker.schedule(args).await;
    broker.skip_to_next(&task).await;
    assert_eq!(broker.ran(&task, 1).await["last_run"], "failed");
    let notice = broker.heard(OWNER, &task).await["text"].to_string();
    assert!(notice.contains("2027-01-04T09:00:00Z failed") && notice.contains("no feed"), "{notice}");

    broker.ncl(&format!("tasks run {task}")).await;
    assert_eq!(broker.ran(&task, 2).await["last_run"], "failed");
    std::fs::write(broker.workspace("main").join("fixed"), "").unwrap();
    broker.skip_to_next(&task).await;
    let tuesday = broker.ran(&task, 3).await;
    assert_eq!(
        (&tuesday["last_run"], time(&tuesday["runs"][2]["due_at"])),
        (&json!("completed"), at("2027-01-05 09:00"))
    );
    assert_eq!(broker.messages(OWNER).await.len(), 1, "one notice a day");
}

#[tokio::test]
async fn script_failures_slow_a_series_and_the_eighth_in_a_row_pauses_it() {
    let broker = broker_at("2027-01-07 12:00").await;
    let script = r#"[ -e wake ] && echo '{"wakeAgent": true}' || echo not json"#;
    let task =
        broker.schedule(json!({ "prompt": "!exit 1", "recurrence": "0 9 * * *", "script": script })).await;
    // A run whose script passes ends the row, even though it then fails.
    let wake = broker.workspace("main").join("wake");
    broker.skip_to_next(&task).await;
    broker.ran(&task, 1).await;
    std::fs::write(&wake, "").unwrap();
    broker.skip_to_next(&task).await;
    assert_eq!(broker.ran(&task, 2).await["last_run"], "failed");
    std::fs::remove_file(wake).unwrap();

    broker.call("tasks update", json!({ "id": task, "recurrence": "* * * * *" })).await;
    for (minutes, count) in [2, 4, 8, 16, 32, 60, 60].into_iter().zip(3..) {
        broker.skip_to_next(&task).await;
        let failed = broker.ran(&task, count).await;
        let wait = time(&failed["next_run"]).since(time(&failed["runs"][count - 1]["finished_at"]));
        assert_eq!((&failed["last_run"], wait), (&json!("script_failed"), Duration::from_secs(60 * minutes)));
    }
    broker.skip_to_next(&task).await;
    let paused = broker.ran(&task, 10).await;
    assert!(
        paused["status"] == "paused" && paused["log"].to_string().contains("failed 8 times"),
        "{paused:#}"
    );
    assert!(broker.heard(OWNER, "failed 8 times").await["text"].to_string().contains("not json"));

    broker.call("tasks update", json!({ "id": task, "script": SLEEP, "recurrence": "@daily" })).await;
    broker.ncl(&format!("tasks resume {task}")).await;
    broker.skip_to_next(&task).await;
    assert_eq!(broker.ran(&task, 11).await["last_run"], "gated");
}

#[tokio::test]
async fn a_single_run_whose_script_fails_is_reported_and_can_be_tried_again() {
    let broker = broker_at("2027-01-07 12:00").await;
    let args = json!({ "prompt": "p", "process_after": "now", "script": "exit 1" });
    let task = broker.schedule(args).await;
    assert_eq!(broker.ran(&task, 1).await["last_run"], "script_failed");
    broker.heard(OWNER, &format!("ncl tasks run {task}")).await;
    broker.ncl(&format!("tasks run {task}")).await;
    assert_eq!(broker.ran(&task, 2).await["status"], "completed");
}

#[tokio::test]
async fn a_script_gets_thirty_seconds_and_a_megabyte() {
    let broker = broker_at("2027-01-07 12:00").await;
    for (first, status) in [
        ("yes | head -c 900000", "gated"),
        ("yes | head -c 1100000", "script_failed"),
        ("sleep 40", "script_failed"),
    ] {
        let args = json!({ "prompt": "p", "process_after": "now", "script": format!("{first}; {SLEEP}") });
        assert_eq!(broker.ran(&broker.schedule(args).await, 1).await["last_run"], status, "{first}");
    }
}

#[tokio::test]
async fn a_series_outlives_its_session_being_deleted_in_a_run() {
    let broker = broker_at("2027-01-07 12:00").await;
    let args = json!({ "prompt": "![ -e began ] || { touch began; sleep 600; }", "recurrence": "0 9 * * *" });
    let task = broker.schedule(args).await;
    broker.skip_to_next(&task).await;
    broker.wait_for_file("began").await;
    broker.ncl(&format!("sessions delete {}", id(&broker.task_sessions().await[0]))).await;
    broker.clock.set(at("2027-01-08 10:00"));
    assert_eq!(broker.ran(&task, 1).await["last_run"], "failed");
    broker.heard(OWNER, "lost with its session").await;
    broker.skip_to_next(&task).await;
    assert_eq!(broker.ran(&task, 2).await["last_run"], "completed");
}

#[tokio::test]
async fn a_run_waits_for_a_sandbox_and_the_owner_hears_of_it() {
    let (broker, mut starts) = Broker::with_stand_in("").await;
    broker.add_owner().await;
    let task = broker.schedule(json!({ "prompt": "p", "process_after": "now" })).await;
    for _ in 0..3 {
        starts.refuse().await;
    }
    broker.task_where(&task, "the word in its log", |task| task["log"][0].is_string()).await;
    broker.clock.set(broker.clock.now() + Duration::from_secs(61));
    broker.heard(OWNER, "`ncl status` says why").await;
    let (mut runner, turn) = starts.turn().await;
    runner.commit(echo(&turn.rows[0])).await;
    assert_eq!(broker.ran(&task, 1).await["last_run"], "completed");
    assert_eq!(broker.messages(OWNER).await.len(), 1);
}

async fn made_in_team(broker: &Broker) -> (String, Value) {
    let wiring = broker.chat("team", "public", "main", "--engage-mode pattern --engage-pattern .").await;
    let made = broker.ask_in("team", "!ncl --json tasks create --prompt p --recurrence '0 9 * * *'").await;
    (id(&made.parse().expect(&made)), wiring)
}

#[tokio::test]
async fn a_series_pauses_when_its_chat_is_unwired_and_ends_when_that_is_deleted() {
    let broker = broker_at("2027-01-07 12:00").await;
    let (task, wiring) = made_in_team(&broker).await;
    broker.ncl(&format!("wirings delete {}", id(&wiring))).await;
    broker.skip_to_next(&task).await;
    broker.heard(OWNER, "no longer wired").await;
    broker.refuses(&format!("tasks resume {task}"), 1, "no longer wired").await;

    broker.wire("team", "main", "").await;
    broker.ncl(&format!("tasks resume {task}")).await;
    broker.ncl(&format!("messaging-groups delete {} --force", wiring["messaging_group_id"])).await;
    broker.skip_to_next(&task).await;
    broker.heard(OWNER, "has been deleted").await;
    let ended = broker.task(&task).await;
    assert_eq!((&ended["status"], &ended["runs"]), (&json!("cancelled"), &json!([])));
    assert_eq!(texts(&broker.messages(OWNER).await).len(), 2);
}

#[tokio::test]
async fn a_series_and_its_log_go_with_their_agent() {
    let broker = broker_at("2027-01-07 12:00").await;
    let (task, _) = made_in_team(&broker).await;
    broker.ncl(&format!("tasks append-log {task} --text kept")).await;
    let log = broker.home.join(format!("tasks/{task}.md"));
    assert!(log.exists());
    broker.ncl("groups delete main --force").await;
    assert_eq!(broker.list("tasks list --all").await, Vec::<Value>::new());
    until("the log to go", async || !log.exists()).await;
}
