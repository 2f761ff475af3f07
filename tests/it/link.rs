//! What the broker does with a runner that dies, hangs, repeats itself or lies.

use std::time::Duration;

use nacelle_schema::{
    link::{Activity, Commit, FromRunner, MAX_FRAME, ToRunner, Turn},
    message::{Body, Outgoing, RowKey, To},
};
use serde_json::json;

use crate::harness::{
    Broker,
    stand_in::{echo, message},
    texts, until,
};

const QUICK_RETRIES: &str = "runtime.retry_delay = '1ms'";

fn offered(turn: &Turn) -> Vec<&str> {
    turn.rows.iter().map(|row| row.message.text.as_str()).collect()
}

#[tokio::test]
async fn a_commit_that_is_sent_again_is_delivered_once_and_its_row_is_not_offered() {
    let (broker, mut starts) = Broker::with_stand_in("").await;
    broker.say("main", "ann", "one").await;
    let (runner, turn) = starts.turn().await;
    let commit = echo(&turn.rows[0]);
    drop(runner);

    let mut successor = starts.next().await;
    successor.commit(commit.clone()).await;
    successor.commit(commit).await;
    broker.say("main", "ann", "two").await;
    let turn = successor.turn().await;
    assert_eq!(offered(&turn), ["two"]);
    successor.commit(echo(&turn.rows[0])).await;
    assert_eq!(texts(&broker.wait_for("main", 2).await), ["one", "two"]);
}

#[tokio::test]
async fn a_poisonous_row_fails_alone_and_later_rows_wait_behind_it() {
    let (broker, mut starts) = Broker::with_stand_in(QUICK_RETRIES).await;
    for text in ["good", "poison", "later"] {
        broker.say("main", "ann", text).await;
    }
    let mut turns = Vec::new();
    while turns.last().is_none_or(|last| last != "later") {
        let (mut runner, mut turn) = starts.turn().await;
        while offered(&turn) == ["good"] {
            turns.push("good".to_owned());
            runner.commit(echo(&turn.rows[0])).await;
            turn = runner.turn().await;
        }
        turns.push(offered(&turn).join(" "));
        if offered(&turn) == ["later"] {
            runner.commit(echo(&turn.rows[0])).await;
        }
    }
    assert_eq!(
        turns,
        ["good poison later", "good poison later", "good", "poison", "poison", "poison", "later"]
    );
    let replies = broker.wait_for("main", 3).await;
    assert!(
        matches!(texts(&replies)[..], ["good", notice, "later"] if notice.contains("stopped 5 times")),
        "{replies:?}"
    );
}

#[tokio::test]
async fn a_route_that_waits_for_its_retry_holds_up_no_other() {
    let (broker, mut starts) = Broker::with_stand_in("runtime.retry_delay = '1h'").await;
    let say = async |thread: &str| {
        broker.post(json!({ "chat": "main", "sender": "ann", "text": thread, "thread": thread })).await
    };
    say("a").await;
    starts.turn().await;
    starts.turn().await;
    say("b").await;
    let (mut runner, turn) = starts.turn().await;
    assert_eq!(offered(&turn), ["b"]);
    runner.commit(echo(&turn.rows[0])).await;
    broker.clock.set(broker.clock.now() + Duration::from_secs(2 * 3600));
    assert_eq!(offered(&runner.turn().await), ["a"]);
}

#[tokio::test]
async fn neither_a_failed_start_nor_a_deliberate_stop_costs_a_try() {
    let (broker, mut starts) = Broker::with_stand_in("runtime.retry_delay = '1h'").await;
    broker.say("main", "ann", "hi").await;
    for _ in 0..5 {
        starts.refuse().await;
    }
    broker.heard("main", "cannot start").await;
    assert!(broker.text("status").await.contains("the stand-in runtime is down"));
    for _ in 0..6 {
        let (runner, _) = starts.turn().await;
        broker.call("groups restart", json!({ "id": "main" })).await;
        runner.killed().await;
    }
    let (mut runner, turn) = starts.turn().await;
    runner.commit(echo(&turn.rows[0])).await;
    assert_eq!(texts(&broker.wait_for("main", 2).await)[1..], ["hi"]);
    assert_eq!(broker.status().await["problems"], json!([]));
}

#[tokio::test]
async fn a_runner_without_a_heartbeat_is_replaced() {
    let (broker, mut starts) = Broker::with_stand_in("runtime.heartbeat_timeout = '1s'").await;
    broker.say("main", "ann", "hi").await;
    let (runner, _) = starts.turn().await;
    runner.killed().await;
    assert_eq!(offered(&starts.turn().await.1), ["hi"]);
}

#[tokio::test]
async fn heartbeats_without_progress_end_a_turn_unless_a_tool_declared_so() {
    let (broker, mut starts) = Broker::with_stand_in("runtime.progress_timeout = '1s'").await;
    broker.say("main", "ann", "hi").await;
    let (stuck, _) = starts.turn().await;
    broker.chat("other", "public", "main", "--engage-pattern .").await;
    broker.say("other", "ann", "hi").await;
    let (patient, _) = starts.turn().await;
    patient.send(FromRunner::Activity(Activity::Tool {
        name: "shell".into(),
        summary: String::new(),
        timeout_secs: 600,
    }));
    let mut dying = stuck;
    // The second death comes well after the patient one's own time would have run out.
    for round in 0..2 {
        until("the stuck runner is killed", async || {
            [&dying, &patient].iter().for_each(|runner| runner.send(FromRunner::Heartbeat));
            dying.is_killed()
        })
        .await;
        if round == 0 {
            dying = starts.turn().await.0;
        }
    }
    assert!(!patient.is_killed());
}

#[tokio::test]
async fn a_bad_frame_costs_the_sandbox_and_loses_nothing() {
    let (broker, mut starts) = Broker::with_stand_in(QUICK_RETRIES).await;
    broker.say("main", "ann", "hi").await;
    for bad in [
        b"not json\n".to_vec(),
        b"{\"launch\":1}\n".to_vec(),
        b"\xff\xfe\n".to_vec(),
        vec![b'x'; MAX_FRAME + 100],
    ] {
        let (runner, _) = starts.turn().await;
        runner.write(bad);
        runner.killed().await;
    }
    let (mut runner, turn) = starts.turn().await;
    runner.commit(echo(&turn.rows[0])).await;
    assert_eq!(texts(&broker.wait_for("main", 1).await), ["hi"]);
}

#[tokio::test]
async fn a_runner_that_ignores_stop_is_killed_and_its_row_is_not_run_again() {
    let (broker, mut starts) = Broker::with_stand_in("").await;
    broker.say("main", "ann", "long job").await;
    let (mut runner, _) = starts.turn().await;
    assert_eq!(broker.say("main", "bob", "/stop").await["reason"], "permission_denied");
    assert_eq!(broker.say("main", "ann", "/stop").await["reason"], "stopped");
    assert_eq!(runner.frame().await, ToRunner::Interrupt);
    runner.killed().await;
    broker.say("main", "ann", "next").await;
    assert_eq!(offered(&starts.turn().await.1), ["next"]);
}

#[tokio::test]
async fn context_reaches_the_next_turn_once_and_wakes_nothing() {
    let (broker, mut starts) = Broker::with_stand_in("").await;
    broker.chat("team", "public", "main", "--ignored-message-policy accumulate").await;
    for number in 0..25 {
        assert_eq!(broker.say("team", "ann", &number.to_string()).await["reason"], "accumulated");
    }
    assert_eq!(broker.status().await["sandboxes"]["running"], 0);
    let mention = json!({ "chat": "team", "sender": "ann", "text": "so?", "mention": true });
    broker.post(mention.clone()).await;
    let (mut runner, turn) = starts.turn().await;
    let context: Vec<_> = turn.context.iter().map(|row| row.message.text.parse::<u32>().unwrap()).collect();
    assert_eq!(context, (5..25).collect::<Vec<_>>());
    runner.commit(echo(&turn.rows[0])).await;
    broker.post(mention).await;
    assert_eq!(runner.turn().await.context, []);
}

#[tokio::test]
async fn a_delayed_message_holds_up_no_later_one() {
    let (broker, mut starts) = Broker::with_stand_in("").await;
    broker.say("main", "ann", "now").await;
    let (mut runner, turn) = starts.turn().await;
    let (mut commit, due) = (echo(&turn.rows[0]), broker.clock.now() + Duration::from_secs(3600));
    commit
        .outgoing
        .insert(0, Outgoing { deliver_after: Some(due), ..message(&turn.rows[0], To::Asker, "later") });
    runner.commit(commit).await;
    runner.send(FromRunner::Ready);
    assert_eq!(texts(&broker.wait_for("main", 1).await), ["now"]);
    broker.call("groups restart", json!({ "id": "main" })).await;
    until("eviction", async || broker.actors("session", "live").await == 0).await;
    assert_eq!(broker.list("deliveries list --status pending").await.len(), 1);
    broker.clock.set(due);
    assert_eq!(texts(&broker.wait_for("main", 2).await), ["now", "later"]);
}

#[tokio::test]
async fn a_runner_cannot_forge_a_row_a_destination_or_another_session() {
    let (broker, mut starts) = Broker::with_stand_in(QUICK_RETRIES).await;
    broker.agent("other").await;
    let secret = broker.chat("secret", "public", "other", "--engage-pattern .").await;
    broker.say("secret", "bob", "private").await;
    let (_theirs, their_turn) = starts.turn().await;
    let their_session = broker.list("sessions list").await[0]["id"].take();
    broker.say("main", "ann", "mine").await;
    let (mut runner, turn) = starts.turn().await;
    let (row, stolen) = (&turn.rows[0], &their_turn.rows[0]);

    let mut forged = echo(stolen);
    forged.acks.push(nacelle_schema::link::Ack {
        row: RowKey { nonce: row.key.nonce ^ 1, ..row.key },
        ..forged.acks[0].clone()
    });
    let names = ["secret", secret["messaging_group_id"].as_str().unwrap(), "other"];
    forged.outgoing.extend(names.map(|name| message(row, To::Named(name.into()), "forged")));
    runner.commit(forged).await;
    until("all are refused", async || broker.list("deliveries list --status failed").await.len() == 3).await;
    // An answer to a row that it never had goes to its own chat.
    broker.wait_for("main", 1).await;
    assert!(broker.messages("secret").await.is_empty());
    let history = broker.list(&format!("sessions history {their_session}")).await;
    assert_eq!((history.len(), &history[0]["status"]), (1, &"pending".into()));

    let call = json!({ "id": "1", "command": "sessions get", "args": { "id": their_session }, "agent": "other", "session": their_session });
    assert_eq!(runner.call(call).await["error"]["code"], "not_found");
    assert!(offered(&runner.turn().await).contains(&"mine"), "a wrong nonce settles nothing");

    let args = json!({ "agent": secret["agent_group_id"], "path": null, "content": { "text": "forged" } });
    let action = Outgoing {
        body: Body::Action { name: "broker.to_agent".into(), args },
        ..message(row, To::Asker, "")
    };
    runner.send(FromRunner::Commit(Commit { outgoing: vec![action], ..echo(row) }));
    runner.killed().await;
    assert_eq!(broker.list("sessions list --group other").await.len(), 1);
}

#[tokio::test]
async fn a_call_that_is_sent_again_asks_once() {
    let (broker, mut starts) = Broker::with_stand_in("").await;
    broker.say("main", "ann", "hi").await;
    let (mut runner, _) = starts.turn().await;
    let call = json!({ "id": "same", "command": "members add", "args": { "user": "http:bob" } });
    assert_eq!(runner.call(call.clone()).await, runner.call(call).await);
    assert_eq!(broker.list("approvals list").await.len(), 1);
}

#[tokio::test]
async fn stop_takes_back_its_senders_waiting_messages_and_counts_once() {
    let (broker, mut starts) = Broker::with_stand_in("").await;
    let stop = json!({ "chat": "main", "sender": "ann", "text": "/stop", "id": "s1" });
    broker.say("main", "ann", "never mind").await;
    broker.say("main", "bob", "mine").await;
    assert_eq!(broker.post(stop.clone()).await["reason"], "stopped");
    broker.say("main", "ann", "later").await;
    assert_eq!(broker.post(stop).await["outcome"], "duplicate");
    let (_runner, turn) = starts.turn().await;
    assert_eq!((offered(&turn), turn.context.len()), (vec!["mine", "later"], 0));
}
