//! When runs start, and where their words go.

use serde_json::json;

use super::{SLEEP, at, broker_at, sending, time};
use crate::harness::{Broker, texts, until};

#[tokio::test]
async fn only_the_send_tools_deliver_and_the_final_text_is_logged() {
    let broker = broker_at("2027-01-07 12:00").await;
    let prompt = format!("{}; echo for the log", sending(Some("main"), "for the chat"));
    let task = broker.schedule(json!({ "prompt": prompt, "process_after": "in 20m" })).await;
    broker.sweep().await;
    assert_eq!(broker.task(&task).await["runs"], json!([]));

    broker.skip_to_next(&task).await;
    let done = broker.ran(&task, 1).await;
    assert_eq!((&done["status"], &done["last_run"]), (&json!("completed"), &json!("completed")));
    assert_eq!(texts(&broker.wait_for("main", 1).await), ["for the chat"]);
    let file = broker.home.join(format!("tasks/{task}.md"));
    until("the log", async || {
        std::fs::read_to_string(&file).is_ok_and(|log| log.ends_with(" for the log\n"))
    })
    .await;
    until("its session to close", async || broker.task_sessions().await[0]["status"] == "closed").await;
    until("its sandbox to stop", async || broker.status().await["sandboxes"]["running"] == 0).await;
}

#[tokio::test]
async fn runs_missed_while_down_collapse_into_one_late_run_or_a_skip() {
    let mut broker = broker_at("2027-01-07 07:59").await;
    let daily = |limit: &str| json!({ "prompt": "p", "recurrence": "0 8 * * *", "skip_if_late": limit });
    let mut tasks = Vec::new();
    for limit in ["", "10m", "1m"] {
        tasks.push(broker.schedule(daily(limit)).await);
    }
    for (count, day) in [(1, 7), (2, 12)] {
        broker.stop().await;
        broker.clock.set(at(&format!("2027-01-{day} 08:02")));
        broker.embed(|_| {}).await;
        for (task, status) in tasks.iter().zip(["completed", "completed", "skipped"]) {
            let task = broker.ran(task, count).await;
            let run = &task["runs"][count - 1];
            assert_eq!((&run["status"], &run["late"]), (&json!(status), &json!(true)), "{task:#}");
            assert_eq!(time(&run["due_at"]), at(&format!("2027-01-{day} 08:00")));
            assert_eq!(time(&task["next_run"]), at(&format!("2027-01-{} 08:00", day + 1)));
        }
    }
    assert!(broker.task(&tasks[2]).await["log"][0].as_str().unwrap().contains("Skipped"));
}

#[tokio::test]
async fn runs_never_overlap() {
    let broker = broker_at("2027-01-07 12:00").await;
    let prompt = "!touch began; until [ -e go ]; do sleep 0.01; done";
    let task = broker.schedule(json!({ "prompt": prompt, "recurrence": "0 9 * * *" })).await;
    broker.skip_to_next(&task).await;
    broker.wait_for_file("began").await;
    broker.clock.set(at("2027-01-10 12:00"));
    broker.sweep().await;
    broker.refuses(&format!("tasks run {task}"), 1, "never overlap").await;
    std::fs::write(broker.workspace("main").join("go"), "").unwrap();
    assert_eq!(time(&broker.ran(&task, 1).await["next_run"]), at("2027-01-11 09:00"));
}

#[tokio::test]
async fn a_clock_set_back_a_little_repeats_nothing_and_one_set_right_strands_nothing() {
    let broker = broker_at("2027-01-07 08:00").await;
    let task = broker.schedule(json!({ "prompt": "p", "recurrence": "0 9 * * *" })).await;
    broker.skip_to_next(&task).await;
    broker.ran(&task, 1).await;
    for now in ["2027-01-07 08:00", "2027-01-07 09:00"] {
        broker.clock.set(at(now));
        broker.sweep().await;
    }
    assert_eq!(time(&broker.ran(&task, 1).await["next_run"]), at("2027-01-08 09:00"));

    broker.clock.set(at("2035-06-01 12:00"));
    assert_eq!(broker.ran(&task, 2).await["runs"][1]["late"], true);
    broker.clock.set(at("2027-01-07 12:00"));
    broker.sweep().await;
    broker.clock.set(at("2027-01-08 09:00"));
    assert_eq!(time(&broker.ran(&task, 3).await["runs"][2]["due_at"]), at("2027-01-08 09:00"));
}

#[tokio::test]
async fn a_script_decides_whether_the_agent_is_woken_and_passes_it_data() {
    let broker = broker_at("2027-01-07 12:00").await;
    let args =
        json!({ "prompt": "!echo woken with $NCL_TASK_DATA", "recurrence": "0 9 * * *", "script": SLEEP });
    let task = broker.schedule(args).await;
    broker.skip_to_next(&task).await;
    let gated = broker.ran(&task, 1).await;
    assert_eq!((&gated["last_run"], &gated["log"]), (&json!("gated"), &json!([])));

    let saved_on_windows = "\u{feff}if true; then\r\n echo '{\"wakeAgent\": true, \"data\": [7]}'\r\nfi\r\n";
    broker.call("tasks update", json!({ "id": task, "script": saved_on_windows })).await;
    broker.skip_to_next(&task).await;
    assert!(broker.ran(&task, 2).await["log"][0].as_str().unwrap().ends_with("woken with [7]"));
}

#[tokio::test]
async fn each_of_many_tasks_runs_once_however_the_broker_is_killed() {
    let mut broker = Broker::start("runtime.max_sandboxes = 4").await;
    let mut random = fastrand::Rng::with_seed(5);
    let mut tasks = Vec::new();
    for round in 0..8 {
        for n in 0..4 {
            let args = json!({ "prompt": format!("said {round}.{n}"), "process_after": "now", "recurrence": "@yearly" });
            tasks.push(broker.schedule(args).await);
        }
        // The instant of the kill is the input here.
        tokio::time::sleep(std::time::Duration::from_millis(random.u64(0..150))).await;
        broker.kill().await;
        broker.serve().await;
    }
    for task in tasks {
        let task = broker.ran(&task, 1).await;
        assert!(task["last_run"] == "completed" && task["next_run"].is_string(), "{task:#}");
        assert_eq!(task["log"].as_array().unwrap().len(), 1, "{task:#}");
    }
}
