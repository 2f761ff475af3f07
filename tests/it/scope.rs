//! `ncl` inside a sandbox.

use serde_json::{Value, json};

use crate::harness::{ADMIN, Broker};

async fn inside(broker: &Broker, line: &str) -> String {
    broker.ask(&format!("!ncl {line}")).await
}

async fn pending(broker: &Broker) -> Value {
    let [request] = broker.list("approvals list").await.try_into().unwrap();
    request
}

#[tokio::test]
async fn an_agent_sees_only_its_own_by_default() {
    let broker = Broker::start("").await;
    broker.agent("other").await;
    broker.ncl("members add --user http:theirs --group other").await;
    broker.text("chat --group other hi").await;
    for list in ["groups", "sessions", "destinations", "members"] {
        let seen = inside(&broker, &format!("{list} list")).await;
        assert!(!seen.contains("other") && !seen.contains("exit status"), "{seen}");
    }
    assert!(inside(&broker, "groups config get").await.contains("cli_scope"));
    for (line, refusal) in [
        ("groups get other", "not found"),
        ("members list --group other", "not found"),
        ("members add --user http:x --group other", "not found"),
        ("wirings list", "not found"),
        ("roles grant --user http:x --role owner", "not found"),
        ("groups config update --cli-scope global", "operator's alone"),
        ("groups config update --egress none", "operator's alone"),
        ("groups config update --daily-tokens 1", "operator's alone"),
        ("approvals list", "operator's alone"),
        ("pair", "operator's alone"),
        ("chat hi", "operator's alone"),
        ("destinations remove --local-name nowhere", "not found"),
    ] {
        let said = inside(&broker, line).await;
        assert!(said.contains(refusal) && said.contains("exit status 1"), "{line}: {said}");
    }
    assert!(
        broker.list("approvals list").await.is_empty(),
        "nobody is asked about a command that would fail"
    );

    broker.ncl("groups config update main --cli-scope disabled").await;
    assert!(inside(&broker, "groups list").await.contains("disabled"));
    broker.ncl("groups config update main --cli-scope global").await;
    assert!(inside(&broker, "wirings list").await.contains("other"));
    assert!(inside(&broker, "groups config update other --egress none").await.contains("operator's alone"));
}

#[tokio::test]
async fn a_change_waits_for_an_admin_and_the_agent_hears_the_outcome_in_its_thread() {
    let broker = Broker::start("").await;
    let add =
        "!ncl groups config add-mcp-server --name x --command 'srv -v' --env API_KEY=hunter2 --env MODE=fast";
    let asked = broker.exchange(json!({ "chat": "main", "sender": ADMIN, "thread": "t", "text": add })).await;
    assert!(asked["text"].as_str().unwrap().contains("asked to approve"));
    let card = broker.heard(ADMIN, "add-mcp-server").await;
    let shown = format!("{card}{}", pending(&broker).await);
    assert!(shown.contains("srv -v") && shown.contains("MODE=fast") && !shown.contains("hunter2"), "{shown}");
    assert_eq!(broker.ncl("groups config get main").await["mcp_servers"], json!({}));

    broker.click(ADMIN, ADMIN, &card["card"], "allow").await;
    assert_eq!(broker.heard("main", "was approved").await["thread"], "t");
    assert_eq!(broker.ncl("groups config get main").await["mcp_servers"]["x"]["env"]["API_KEY"], "hunter2");

    inside(&broker, "groups update --name Mine").await;
    broker.ncl(&format!("approvals deny {}", pending(&broker).await["id"])).await;
    broker.heard("main", "was denied").await;
    assert_eq!(broker.ncl("groups get main").await["name"], "Assistant");
}

#[tokio::test]
async fn an_agents_own_admin_cannot_approve_what_reaches_beyond_it() {
    let broker = Broker::start("").await;
    broker.agent("other").await;
    broker.ncl("roles grant --user http:deputy --role admin --group main").await;
    inside(&broker, "destinations add --local-name o --target-type agent --target-id other").await;
    let card = broker.heard(ADMIN, "destinations add").await["card"].take();
    assert_eq!(broker.click("deputy", "deputy", &card, "allow").await["outcome"], "dropped");
    assert_eq!(pending(&broker).await["status"], "pending");
}

#[tokio::test]
async fn an_approved_command_is_checked_again_when_it_is_applied() {
    let broker = Broker::start("").await;
    inside(&broker, "members add --user http:bob").await;
    broker.ncl("groups config update main --cli-scope disabled").await;
    broker.refuses(&format!("approvals approve {}", pending(&broker).await["id"]), 1, "disabled").await;
    broker.heard("main", "approved, but failed").await;
    assert!(broker.list("members list").await.is_empty());
}
