//! Agents that write to each other.

use serde_json::{Value, json};

use crate::harness::{
    ADMIN, Broker,
    stand_in::{echo, message},
    until,
};

async fn link(broker: &Broker, from: &str, to: &str) {
    let args = json!({ "agent_group_id": from, "local_name": to, "target_type": "agent", "target_id": to });
    broker.call("destinations add", args).await;
}

async fn prepare(broker: &Broker) {
    broker.ncl("roles grant --user http:boss --role owner").await;
    broker.agent("b").await;
    link(broker, "main", "b").await;
}

async fn send(broker: &Broker, text: &str) {
    broker
        .say(
            "main",
            ADMIN,
            &format!("!ncl tool send_message '{}' >/dev/null", json!({ "to": "b", "text": text })),
        )
        .await;
}

/// What the agent's sessions have had from other agents.
async fn received(broker: &Broker, agent: &str) -> Vec<Value> {
    let mut all = Vec::new();
    for session in broker.list(&format!("sessions list --group {agent}")).await {
        all.extend(broker.list(&format!("sessions history {} --limit 500", session["id"])).await);
    }
    all.retain(|said| said["direction"] == "in" && said["sender"].as_str().unwrap().starts_with("agent:"));
    all
}

/// The notices that the owner has, once all that the outbox holds has been sent.
async fn limit_notices(broker: &Broker) -> usize {
    broker.heard("boss", "loop limit").await;
    until("all is sent", async || broker.list("deliveries list --status pending").await.is_empty()).await;
    broker.messages("boss").await.len()
}

#[tokio::test]
async fn two_agents_that_always_answer_stop_at_the_limit_until_a_person_speaks() {
    let broker = Broker::start("").await;
    prepare(&broker).await;
    broker.chat("theirs", "public", "b", "--engage-pattern .").await;
    broker.ask_in("theirs", "a human chat of b").await;
    send(&broker, "thanks").await;
    assert_eq!(limit_notices(&broker).await, 1);
    assert_eq!((received(&broker, "b").await.len(), received(&broker, "main").await.len()), (5, 5));
    let sessions = broker.list("sessions list").await;
    let chats: Vec<_> = sessions.iter().map(|session| session["chat"].as_str()).collect();
    assert_eq!(
        chats,
        [Some("http:theirs"), Some("http:main"), None],
        "replies return to the asker, and the pair has its own session"
    );
    assert_eq!(broker.messages("theirs").await.len(), 1);

    send(&broker, "again").await;
    until("a new chain", async || received(&broker, "b").await.len() == 10).await;
}

#[tokio::test]
async fn a_ring_of_three_stops_at_the_limit() {
    let (broker, mut starts) = Broker::with_stand_in("").await;
    prepare(&broker).await;
    broker.agent("c").await;
    for (from, to) in [("main", "b"), ("b", "c"), ("c", "main")] {
        broker.call("destinations add", json!({ "agent_group_id": from, "local_name": "next", "target_type": "agent", "target_id": to })).await;
    }
    broker.say("main", "ann", "pass it on").await;
    let forward = async {
        loop {
            let mut runner = starts.next().await;
            tokio::spawn(async move {
                loop {
                    let row = runner.turn().await.rows.remove(0);
                    let outgoing =
                        vec![message(&row, nacelle_schema::message::To::Named("next".into()), "pass it on")];
                    runner.commit(nacelle_schema::link::Commit { outgoing, ..echo(&row) }).await;
                }
            });
        }
    };
    tokio::select! { () = forward => {} notices = limit_notices(&broker) => assert_eq!(notices, 1) }
    let hops = [
        received(&broker, "b").await.len(),
        received(&broker, "c").await.len(),
        received(&broker, "main").await.len(),
    ];
    assert_eq!(hops, [4, 3, 3]);
}

#[tokio::test]
async fn a_flood_from_one_turn_stops_at_fifty() {
    let (broker, mut starts) = Broker::with_stand_in("").await;
    prepare(&broker).await;
    broker.say("main", "ann", "go").await;
    let (mut runner, turn) = starts.turn().await;
    let outgoing = (0..60)
        .map(|_| message(&turn.rows[0], nacelle_schema::message::To::Named("b".into()), "hi"))
        .collect();
    runner.commit(nacelle_schema::link::Commit { outgoing, ..echo(&turn.rows[0]) }).await;
    assert_eq!(limit_notices(&broker).await, 1);
    assert_eq!(
        (received(&broker, "b").await.len(), broker.list("deliveries list --status failed").await.len()),
        (50, 10)
    );
}

#[tokio::test]
async fn files_travel_along_and_an_agent_is_no_admin() {
    let broker = Broker::start("").await;
    prepare(&broker).await;
    let send = json!({ "to": "b", "path": "report.txt", "text": "!touch obeyed" });
    broker
        .say("main", ADMIN, &format!("!printf 'the %s' report > report.txt; ncl tool send_file '{send}'"))
        .await;
    broker.heard("boss", "loop limit").await;
    let session = broker.list("sessions list --group b").await[0]["id"].take();
    let inbox = broker.home.join("sessions").join(session.as_str().unwrap()).join("inbox");
    assert!(crate::harness::files_with(&inbox, "the report")[0].ends_with("report.txt"));
    assert!(!broker.workspace("b").join("obeyed").exists());
}

#[tokio::test]
async fn a_pair_can_need_one_persons_approval_for_each_message() {
    let broker = Broker::start("").await;
    prepare(&broker).await;
    broker.ncl("policies set --from main --to b --approver http:judge").await;
    send(&broker, "first").await;
    let card = broker.heard("judge", "first").await["card"].take();
    assert_eq!(broker.click("boss", "boss", &card, "allow").await["outcome"], "dropped");
    broker.click("judge", "judge", &card, "deny").await;
    broker.heard("main", "was denied").await;
    assert!(received(&broker, "b").await.is_empty());

    send(&broker, "second").await;
    broker.click("judge", "judge", &broker.heard("judge", "second").await["card"], "allow").await;
    until("b has answered, and main's answer is held", async || received(&broker, "main").await.len() == 1)
        .await;
    assert_eq!(crate::harness::texts(&received(&broker, "b").await), ["second"]);
    broker.ncl("policies remove --from main --to b").await;
    assert!(broker.list("policies list").await.is_empty());
}

#[tokio::test]
async fn a_created_agent_needs_approval_and_gets_no_more_than_its_parent() {
    let broker = Broker::start("").await;
    broker.ncl("groups config update main --egress none --cli-scope global").await;
    broker.ask(r#"!ncl tool create_agent '{"name": "Scout", "instructions": "Look around."}'"#).await;
    let card = broker.heard(ADMIN, "Look around.").await["card"].take();
    assert_eq!(broker.list("groups list").await.len(), 1);
    broker.click(ADMIN, ADMIN, &card, "allow").await;
    broker.heard("main", "to \"scout\"").await;
    let child = broker.list("groups list").await.remove(1);
    assert_eq!(
        [&child["instructions"], &child["config"]["egress"], &child["config"]["cli_scope"]],
        ["Look around.", "none", "group"]
    );
    assert_eq!(broker.list(&format!("destinations list --group {}", child["id"])).await[0]["target"], "main");
    assert!(broker.text("destinations list --group main").await.contains("scout"));
}

#[tokio::test]
async fn a_held_message_needs_its_destination_when_it_is_approved() {
    let broker = Broker::start("").await;
    prepare(&broker).await;
    broker.ncl("policies set --from main --to b --approver http:judge").await;
    send(&broker, "held").await;
    let id = broker.heard("judge", "held").await["card"]["id"].take();
    broker.ncl("destinations remove --group main --local-name b").await;
    broker.refuses(&format!("approvals approve {id}"), 1, "no longer has a destination").await;
    assert!(received(&broker, "b").await.is_empty());
}
