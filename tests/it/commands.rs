//! `ncl`'s resources, its errors and its socket.

use nacelle_broker::{cli, command::Commands, modules};
use serde_json::json;

use crate::harness::Broker;

#[test]
fn every_verb_has_an_example_that_parses() {
    let commands = Commands::of(&modules::all());
    cli::tree(&commands).debug_assert();
    for verb in commands.verbs.iter().filter(|verb| verb.about.is_some()) {
        let example = verb.example.split(['|', '<']).next().unwrap();
        let line = shlex::split(&format!("ncl {} {example}", verb.path)).unwrap();
        cli::tree(&commands)
            .try_get_matches_from(line)
            .unwrap_or_else(|error| panic!("{}: {error}", verb.path));
    }
}

#[tokio::test]
async fn bad_input_names_the_cause_and_the_remedy() {
    let broker = Broker::start("").await;
    let wire = "wirings create --channel-type http --agent-group main --platform-id";
    let chat =
        broker.ncl("messaging-groups create --channel-type http --platform-id team").await["id"].take();
    let wired = broker.list("wirings list").await[0]["messaging_group_id"].take();
    for (line, code, cause) in [
        ("groups lst".to_owned(), 2, "list"),
        ("groups create".into(), 2, "--name"),
        ("groups get".into(), 2, "say which agent"),
        ("groups get nobody".into(), 1, "`ncl groups list`"),
        ("groups create --name X --folder ../x".into(), 2, "not a valid name"),
        ("groups create --name X --folder MAIN".into(), 1, "exists already"),
        ("groups create --name ' ' --folder x".into(), 1, "one line of 1 to 100"),
        ("groups delete main".into(), 1, "--force"),
        ("groups config update main --model gpt".into(), 1, "no [models.gpt]"),
        ("groups config update main --timezone Moon".into(), 1, "IANA"),
        ("groups config update main --provider acp".into(), 1, "--command"),
        (
            "messaging-groups create --channel-type http --platform-id main".into(),
            1,
            "messaging-groups update",
        ),
        (format!("messaging-groups delete {wired}"), 1, "1 wiring(s)"),
        (format!("{wire} main"), 1, "ncl wirings update"),
        (format!("{wire} nowhere"), 1, "ncl messaging-groups create"),
        (format!("{wire} team --engage-pattern '(a'"), 1, "not a valid regular expression"),
        (format!("{wire} team --engage-mode pattern"), 1, "needs --engage-pattern"),
        (format!("{wire} team --session-mode solo"), 2, "per-thread"),
        ("roles grant --user ann --role admin".into(), 2, "<channel>:<handle>"),
        ("roles grant --user http:ann --role owner --group main".into(), 1, "leave out --group"),
        ("roles revoke --user cli:operator --role owner".into(), 1, "last owner"),
        ("users create cli:operator".into(), 1, "exists already"),
        ("members remove --user http:ann --group main".into(), 1, "`ncl members list`"),
        (
            format!(
                "destinations add --group main --local-name main --target-type channel --target-id {chat}"
            ),
            1,
            "already",
        ),
        (
            "destinations add --group main --local-name x --target-type channel --target-id no".into(),
            1,
            "messaging-groups list",
        ),
        ("sessions close s-none".into(), 1, "`ncl sessions list`"),
        ("deliveries retry 1".into(), 1, "`ncl deliveries list`"),
        ("approvals deny ap-none".into(), 1, "`ncl approvals list`"),
        ("policies remove --from main --to main".into(), 1, "no policy"),
        ("tool send_message {}".into(), 2, "inside a sandbox"),
    ] {
        broker.refuses(&line, code, cause).await;
    }
    assert_eq!((broker.list("groups list").await.len(), broker.list("wirings list").await.len()), (1, 2));
    assert_eq!(broker.list("roles list").await.len(), 2);
}

#[tokio::test]
async fn a_resource_works_the_same_with_no_broker_up() {
    let mut broker = Broker::new("").await;
    broker.refuses("status", 1, "ncl serve").await;
    let created = broker.ncl("groups create --name 'Night Shift'").await;
    assert_eq!(created["folder"], "night-shift");
    assert!(
        String::from_utf8(broker.output("pair").await.stderr).unwrap().contains("until `ncl serve` runs")
    );
    broker.serve().await;
    for line in [
        "groups get night-shift".to_owned(),
        format!("groups get --id {}", created["id"]),
        "groups get --id=NIGHT-SHIFT".into(),
    ] {
        assert_eq!(broker.ncl(&line).await, created);
    }
    chrono::DateTime::parse_from_rfc3339(created["created_at"].as_str().unwrap()).unwrap();
}

#[tokio::test]
async fn tables_are_for_people_and_hold_no_control_characters() {
    let broker = Broker::start("").await;
    broker.call("users create", json!({ "id": "http:eve", "name": "Eve\u{1b}[2J" })).await;
    let users = broker.text("users list").await;
    assert!(users.starts_with("ID ") && users.contains("http:eve") && !users.contains('\u{1b}'), "{users}");
    assert!(broker.text("wirings list").await.contains("http:main"));
    assert_eq!(broker.text("sessions list").await, "(none)\n");
}

#[tokio::test]
async fn status_counts_each_kind_of_actor() {
    let broker = Broker::start("").await;
    broker.ask("hi").await;
    for kind in ["channel", "router", "session", "container", "drainer", "sweeper", "status", "database"] {
        assert!(broker.actors(kind, "live").await > 0 && broker.actors(kind, "handled").await > 0, "{kind}");
        assert!(broker.text("status").await.contains(kind));
    }
    let status = broker.ncl("status").await;
    assert_eq!(
        (&status["sandboxes"]["running"], &status["totals"]["messages_stored"]),
        (&1.into(), &1.into())
    );
    assert_eq!(status["pid"], broker.pid());
}

#[tokio::test]
async fn the_socket_answers_a_bad_line_and_stays_up() {
    let broker = Broker::start("").await;
    for (line, cause) in [
        ("not json", "malformed frame"),
        (r#"{"id":7}"#, "missing field `command`"),
        (r#"{"id":7,"command":"fly"}"#, "unknown command"),
        (r#"{"id":7,"command":"groups create","args":{"nme":"x"}}"#, "nearest known key is `name`"),
    ] {
        let answer = broker.raw(line).await.unwrap();
        assert!(answer["ok"] == false && answer["error"]["code"] == "usage", "{answer}");
        assert!(answer["error"]["message"].as_str().unwrap().contains(cause), "{answer}");
    }
    let answer = broker.raw(r#"{"id":"a","command":"groups list"}"#).await.unwrap();
    assert_eq!(
        (&answer["id"], &answer["ok"], &answer["data"][0]["folder"]),
        (&"a".into(), &true.into(), &"main".into())
    );
}

#[tokio::test]
async fn a_bad_setting_stops_the_start_and_names_its_line() {
    let broker = Broker::new("").await;
    std::fs::write(broker.home.join("nacelle.toml"), "[runtime]\nkind = 'builtin'\nmax_sandbox = 2\n")
        .unwrap();
    broker
        .refuses(
            "serve",
            1,
            "nacelle.toml: line 3: unknown key `max_sandbox`; the nearest known key is `max_sandboxes`",
        )
        .await;
}

#[tokio::test]
async fn a_forced_deletion_erases_sessions_and_keeps_the_workspace() {
    let broker = Broker::start("").await;
    broker.ask("!echo x | tee kept").await;
    broker.ncl("groups delete main --force").await;
    assert!(broker.runners().is_empty() && broker.workspace("main").join("kept").exists());
    assert_eq!(std::fs::read_dir(broker.home.join("sessions")).unwrap().count(), 0);
    assert_eq!(broker.say("main", "ann", "hi").await["outcome"], "dropped");
    broker.refuses("groups create --name Main", 1, "a deleted agent's files").await;
}
