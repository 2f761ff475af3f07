//! The runner or the broker dies, and the turn is answered once.

use std::fs;

use super::{is_running, start, start_with};
use crate::{
    harness::{ADMIN, Signal, files_with, signal, texts, until},
    model::{Answer, BOTH_APIS},
};

#[tokio::test]
async fn the_conversation_survives_a_killed_broker() {
    for api in BOTH_APIS {
        let (mut broker, model) = start_with(api, "").await;
        model.script([Answer::shell("echo RESULT"), Answer::text("REPLY")]);
        broker.ask("QUESTION").await;
        let before = model.last().pieces;
        broker.kill().await;
        broker.serve().await;
        broker.ask("NEXT").await;
        let after = model.last();
        assert!(
            after.pieces.starts_with(&before) && after.all("assistant") == ["REPLY"],
            "{:?}",
            after.pieces
        );
    }
}

#[tokio::test]
async fn a_runner_killed_in_its_third_turn_answers_it_once() {
    let (broker, model) = start().await;
    model.script([Answer::text("1"), Answer::text("2"), Answer::Hangs, Answer::text("3"), Answer::text("4")]);
    broker.ask("one").await;
    broker.ask("two").await;
    broker.say("main", ADMIN, "THREE").await;
    model.request(2).await;
    signal(broker.runners()[0], Signal::KILL);
    broker.wait_for("main", 3).await;
    broker.ask("four").await;
    assert_eq!(texts(&broker.messages("main").await), ["1", "2", "3", "4"]);
    assert_eq!(model.last().said().matches("THREE").count(), 1);
}

#[tokio::test]
async fn a_command_cut_off_by_a_crash_is_reported_and_not_run_again() {
    let (broker, model) = start().await;
    model.script([Answer::shell("echo ran >> log; kill -9 $PPID; sleep 7773")]);
    assert_eq!(broker.ask("go").await, "ok");
    assert!(model.last().last_result().starts_with("Outcome unknown"));
    assert_eq!(fs::read_to_string(broker.workspace("main").join("log")).unwrap(), "ran\n");
    assert!(!is_running(&broker, "sleep 7773"));
}

async fn until_in_state(pid: u32, state: &str) {
    let stat = || fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    until(state, async || stat().contains(&format!(") {state} "))).await;
}

#[tokio::test]
async fn a_reply_that_was_committed_and_not_stored_needs_no_second_model_call() {
    let (mut broker, model) = start().await;
    model.script([Answer::text("COMMITTED").held()]);
    broker.say("main", ADMIN, "hi").await;
    model.request(0).await;
    // The two never run together, so the broker has not read the commit when it shows on disk.
    let (runner, sessions) = (broker.runners()[0], broker.home.join("sessions"));
    signal(runner, Signal::STOP);
    model.release();
    until("the commit", async || {
        signal(runner, Signal::STOP);
        until_in_state(runner, "T").await;
        signal(broker.pid(), Signal::CONT);
        broker.status().await;
        signal(broker.pid(), Signal::STOP);
        until_in_state(broker.pid(), "T").await;
        signal(runner, Signal::CONT);
        until_in_state(runner, "S").await;
        !files_with(&sessions, "COMMITTED").is_empty()
    })
    .await;
    signal(runner, Signal::KILL);
    broker.kill().await;
    assert!(
        files_with(&broker.home, "COMMITTED")
            .iter()
            .all(|file| file.to_string_lossy().contains("outbound.db"))
    );

    broker.serve().await;
    broker.ask("next").await;
    assert_eq!(texts(&broker.messages("main").await), ["COMMITTED", "ok"]);
    assert_eq!(model.requests().len(), 2);
}
