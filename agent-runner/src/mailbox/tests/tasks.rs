//! A task's script gate, and its single door.

use nacelle_schema::message::Kind;

use super::*;

fn offer(life: &Life, seq: i64, prompt: &str, script: &str) {
    let mut row = row(&(seq, prompt));
    row.message.sender.admin = false;
    row.message.kind = Kind::Task { series: "t".into(), script: Some(script.into()), late: false };
    life.send(&ToRunner::Turn(link::Turn { rows: vec![row], ..link::Turn::default() }));
}

fn log(commits: &[Commit]) -> String {
    let bodies = commits.iter().flat_map(|commit| &commit.outgoing).map(|outgoing| &outgoing.body);
    bodies
        .filter_map(|body| if let Body::TaskLog { text } = body { Some(text.as_str()) } else { None })
        .collect()
}

#[tokio::test]
async fn a_script_that_says_no_or_fails_wakes_no_model() {
    let dir = tempfile::tempdir().unwrap();
    let (mut life, _) = Life::start(dir.path(), Provider::Native).await;
    let cases = [
        (r#"echo '{"wakeAgent": false}'; echo warning >&2"#, Outcome::Gated, ""),
        ("echo broken >&2; exit 4", Outcome::ScriptFailed, "exit status 4. broken"),
        ("echo yes", Outcome::ScriptFailed, "but was \"yes\""),
        (r#"seq 200000; echo '{"wakeAgent": true}'"#, Outcome::ScriptFailed, "more than 1000000 bytes"),
    ];
    for ((script, outcome, logged), seq) in cases.into_iter().zip(1..) {
        offer(&life, seq, "check", script);
        let commits = life.until_ready().await;
        assert_eq!((acks(&commits), texts(&commits)), (vec![(seq, outcome)], vec![]));
        assert!(log(&commits).contains(logged), "{}", log(&commits));
    }
    assert!(life.asked.is_empty());
}

#[tokio::test]
async fn a_script_runs_once_its_data_reaches_the_prompt_and_the_final_text_is_only_logged() {
    let dir = tempfile::tempdir().unwrap();
    let script = r#"echo ran >> log; echo '{"wakeAgent": true, "data": "DATA"}'"#;
    let (mut life, _) = Life::start(dir.path(), Provider::Native).await;
    offer(&life, 1, "check", script);
    life.prompt().await;
    drop(life);

    let (mut life, _) = Life::start(dir.path(), Provider::Native).await;
    offer(&life, 1, "check", script);
    assert_eq!(life.prompt().await.matches("DATA").count(), 1);
    let commits = life.model_replies("all well").await;
    assert_eq!((log(&commits), texts(&commits)), ("all well".into(), vec![]));
    assert_eq!(std::fs::read_to_string(dir.path().join("log")).unwrap(), "ran\n");
}

#[tokio::test]
async fn provider_basic_runs_a_tasks_command_with_the_scripts_data() {
    let dir = tempfile::tempdir().unwrap();
    let (mut life, _) = Life::start(dir.path(), Provider::Basic).await;
    offer(&life, 1, "!echo $NCL_TASK_DATA; false", r#"echo '{"wakeAgent": true, "data": 7}'"#);
    let commits = life.until_ready().await;
    assert_eq!((log(&commits), acks(&commits)), ("7\n[exit status 1]".into(), vec![(1, Outcome::Failed)]));
}
