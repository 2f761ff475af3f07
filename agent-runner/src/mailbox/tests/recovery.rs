//! A runner dies, and the next one carries on.

use nacelle_schema::message::Echo;
use tokio::io::AsyncWriteExt;

use super::*;

#[tokio::test]
async fn a_reply_is_resent_until_confirmed_and_never_asked_for_again() {
    let dir = tempfile::tempdir().unwrap();
    let (mut life, _) = Life::start(dir.path(), Provider::Native).await;
    life.offer(&[(1, "hi")]);
    life.prompt().await;
    let reply = life.model_replies("hello").await;
    assert_eq!((texts(&reply), acks(&reply)), (vec!["hello"], vec![(1, Outcome::Answered)]));
    drop(life);

    let (mut life, resent) = Life::start(dir.path(), Provider::Native).await;
    assert_eq!(resent, reply);
    life.send(&ToRunner::Confirm(reply[0].id));
    // As a broker would whose file was rolled back.
    life.offer(&[(1, "hi")]);
    assert_eq!(life.until_ready().await, reply);
    assert!(life.asked.is_empty());
    drop(life);
    assert_eq!(Life::start(dir.path(), Provider::Native).await.1, []);
}

#[tokio::test]
async fn rows_offered_singly_after_a_crash_are_seen_once_and_an_abandoned_one_never() {
    let dir = tempfile::tempdir().unwrap();
    let (mut life, _) = Life::start(dir.path(), Provider::Native).await;
    let echoes = vec![Echo { at: Timestamp(0), sender: "bob".into(), text: "ECHO".into() }];
    let turn = |rows: &[_]| {
        let (rows, context) = (rows.iter().map(row).collect(), vec![row(&(1, "CONTEXT"))]);
        ToRunner::Turn(link::Turn { rows, context, echoes: echoes.clone() })
    };
    let counts = |prompt: &str| {
        ["CONTEXT", "ECHO", "FIRST", "POISON", "THIRD"].map(|word| prompt.matches(word).count())
    };
    life.send(&turn(&[(2, "FIRST"), (3, "POISON"), (4, "THIRD")]));
    let prompt = life.prompt().await;
    assert_eq!(counts(&prompt), [1, 1, 1, 1, 1]);
    assert!(prompt.contains(r"ECHO</said>\n</cross-session-context>\n<context><message"), "{prompt}");
    drop(life);

    let (mut life, _) = Life::start(dir.path(), Provider::Native).await;
    life.send(&turn(&[(2, "FIRST")]));
    assert_eq!(counts(&life.prompt().await), [1, 1, 1, 0, 0]);
    assert_eq!(acks(&life.model_replies("one").await), [(2, Outcome::Answered)]);
    life.send(&turn(&[(4, "THIRD")]));
    let prompt = life.prompt().await;
    assert_eq!(counts(&prompt), [1, 1, 1, 0, 1]);
    assert!(prompt.find("\"one\"") < prompt.find("THIRD"), "{prompt}");
}

#[tokio::test]
async fn a_resumed_turn_repeats_no_tool_and_no_message() {
    let dir = tempfile::tempdir().unwrap();
    let (mut life, _) = Life::start(dir.path(), Provider::Native).await;
    life.offer(&[(1, "go")]);
    life.prompt().await;
    let calls = [
        ("send_message", json!({"text": "done"})),
        ("shell", json!({"command": "echo ran >> log; sleep 100"})),
        ("shell", json!({"command": "echo never >> log"})),
    ];
    let calls = calls.iter().zip(0..).map(
        |((name, input), index)| json!({"index": index, "function": {"name": name, "arguments": input}}),
    );
    life.model_says(json!({"tool_calls": calls.collect::<Vec<_>>()}));
    until_exists(&dir.path().join("log")).await;
    drop(life);

    let (mut life, resent) = Life::start(dir.path(), Provider::Native).await;
    assert_eq!(texts(&resent), ["done"]);
    life.offer(&[(1, "go")]);
    let prompt = life.prompt().await;
    let results =
        ["Sent, with id", "Outcome unknown", "Not run."].map(|result| prompt.find(result).expect(result));
    assert!(results.is_sorted(), "{prompt}");
    let end = life.model_replies("done").await;
    assert_eq!((texts(&end), acks(&end)), (vec![], vec![(1, Outcome::Answered)]));
    assert!(!std::fs::read_to_string(dir.path().join("log")).unwrap().contains("never"));
}

#[tokio::test]
async fn echoes_share_a_commit_and_a_command_that_was_cut_off_is_not_run_again() {
    let dir = tempfile::tempdir().unwrap();
    let (life, _) = Life::start(dir.path(), Provider::Basic).await;
    let command = (3, "!touch started; sleep 100");
    life.offer(&[(1, "a"), (2, " <internal>b"), command]);
    until_exists(&dir.path().join("started")).await;
    drop(life);

    let (mut life, resent) = Life::start(dir.path(), Provider::Basic).await;
    assert_eq!((resent.len(), texts(&resent)), (1, vec!["a", " <internal>b"]));
    life.offer(&[command]);
    assert_eq!(texts(&life.until_ready().await), [crate::shell::OUTCOME_UNKNOWN]);
}

#[tokio::test]
async fn the_longest_texts_fit_their_frames() {
    let dir = tempfile::tempdir().unwrap();
    let (mut life, _) = Life::start(dir.path(), Provider::Basic).await;
    let text = "\u{1}".repeat(link::MAX_TEXT);
    life.offer(&[(1, &text), (2, &text)]);
    assert!(texts(&life.until_ready().await) == [&text, &text]);
}

#[tokio::test]
async fn a_call_repeated_after_a_crash_keeps_its_id_once() {
    let dir = tempfile::tempdir().unwrap();
    let mut ids = Vec::new();
    for calls in [1, 2] {
        let (mut life, _) = Life::start(dir.path(), Provider::Native).await;
        life.offer(&[(1, "go")]);
        life.prompt().await;
        for _ in 0..calls {
            let mut socket = tokio::net::UnixStream::connect(dir.path().join("ncl.sock")).await.unwrap();
            socket
                .write_all(&encode(&json!({"id": 1, "command": "tasks create", "args": {}})))
                .await
                .unwrap();
            ids.push(life.request().await["id"].clone());
        }
    }
    assert!(ids[0].is_string() && ids[0] == ids[1] && ids[1] != ids[2], "{ids:?}");
}

#[tokio::test]
async fn a_corrupt_journal_is_set_aside() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("outbound.db"), "not a database ".repeat(999)).unwrap();
    let (mut life, _) = Life::start(dir.path(), Provider::Basic).await;
    life.offer(&[(1, "hi")]);
    assert_eq!(texts(&life.until_ready().await), ["hi"]);
    assert!(dir.path().join("outbound.corrupt.db").exists());
}
