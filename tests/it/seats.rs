//! The cap on sandboxes, idle stops and eviction.

use std::time::Duration;

use nacelle_schema::link::FromRunner;
use serde_json::json;

use crate::harness::{ADMIN, Broker, stand_in::echo, until};

#[tokio::test]
async fn an_idle_session_gives_up_its_sandbox_its_actors_and_its_files() {
    let broker = Broker::start("runtime.idle_timeout = '50ms'").await;
    broker.ask("hi").await;
    until("eviction", async || broker.list("sessions list").await[0]["live"] == false).await;
    assert_eq!((broker.actors("session", "live").await, broker.runners().len()), (0, 0));
    let open = std::fs::read_dir(format!("/proc/{}/fd", broker.pid()))
        .unwrap()
        .flatten()
        .flat_map(|fd| std::fs::read_link(fd.path()));
    assert_eq!(open.filter(|path| path.to_string_lossy().contains("inbound.db")).count(), 0);
    assert_eq!(broker.ask("again").await, "again");
}

#[tokio::test]
async fn the_cap_holds_and_an_agent_with_no_sandbox_goes_first() {
    let broker = Broker::start("runtime.max_sandboxes = 2").await;
    broker.agent("quiet").await;
    broker.chat("other", "public", "quiet", "--engage-pattern .").await;
    broker.chat("busy", "public", "main", "--engage-pattern . --session-mode per-thread").await;
    let seats = async |running: u64, queued: u64| {
        let is_so = async || {
            broker.status().await["sandboxes"] == json!({ "running": running, "queued": queued, "max": 2 })
        };
        until("the seats", is_so).await;
    };
    for thread in 0..4 {
        let text = format!("!until [ -e go{thread} ]; do sleep 0.02; done; echo {thread}");
        broker
            .post(json!({ "chat": "busy", "sender": ADMIN, "thread": thread.to_string(), "text": text }))
            .await;
        seats((thread + 1).min(2), thread.saturating_sub(1)).await;
    }
    broker.say("other", "ann", "me too").await;
    seats(2, 3).await;
    until("the workspace", async || std::fs::write(broker.workspace("main").join("go0"), "").is_ok()).await;
    // Threads 2 and 3 came earlier, and would hold the seat for good.
    broker.heard("other", "me too").await;
    assert!(broker.runners().len() <= 2);
    (1..4)
        .for_each(|thread| std::fs::write(broker.workspace("main").join(format!("go{thread}")), "").unwrap());
    broker.wait_for("busy", 4).await;
}

#[tokio::test]
async fn a_restart_replaces_the_sandbox() {
    let broker = Broker::start("").await;
    broker.ask("!touch /tmp/old; echo ok").await;
    assert_eq!(broker.ncl("groups restart main").await["restarted"], 1);
    until("it has gone", async || broker.runners().is_empty()).await;
    assert_eq!(broker.ask("!test -e /tmp/old || echo new").await.trim(), "new");
}

#[tokio::test]
async fn sessions_past_the_queues_bound_wait_on_disk_and_are_answered() {
    let (broker, mut starts) = Broker::with_stand_in("[runtime]\nmax_sandboxes = 1\nmax_queued = 1").await;
    broker.chat("busy", "public", "main", "--engage-pattern . --session-mode per-thread").await;
    let say = async |thread: u32| {
        broker
            .post(json!({ "chat": "busy", "sender": "ann", "thread": thread.to_string(), "text": "hi" }))
            .await
    };
    say(0).await;
    let (mut runner, mut turn) = starts.turn().await;
    for thread in 1..5 {
        say(thread).await;
        until("one is queued", async || broker.status().await["sandboxes"]["queued"] == 1).await;
    }
    until("three are closed", async || broker.actors("session", "live").await == 2).await;
    for answered in 1..=5 {
        runner.commit(echo(&turn.rows[0])).await;
        runner.send(FromRunner::Ready);
        broker.wait_for("busy", answered).await;
        broker.clock.set(broker.clock.now() + Duration::from_secs(60));
        if answered < 5 {
            (runner, turn) = starts.turn().await;
        }
    }
}
