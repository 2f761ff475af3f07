//! Strangers, new chats, pairing, and the one mechanism by which people decide.

use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::{ADMIN, Broker, texts, until};

/// `http:boss` is an owner, and the only person on HTTP with a role.
async fn with_owner(settings: &str) -> Broker {
    let broker = Broker::new(settings).await;
    broker.ncl(&format!("roles revoke --user http:{ADMIN} --role admin")).await;
    broker.ncl("roles grant --user http:boss --role owner").await;
    broker
}

async fn served() -> Broker {
    let mut broker = with_owner("").await;
    broker.serve().await;
    broker
}

fn mention(chat: &str, sender: &str, text: &str) -> Value {
    json!({ "chat": chat, "sender": sender, "text": text, "mention": true, "id": text })
}

fn direct(sender: &str, text: &str) -> Value {
    json!({ "chat": sender, "sender": sender, "text": text, "direct": true })
}

async fn card(broker: &Broker, chat: &str, about: &str) -> Value {
    broker.heard(chat, about).await["card"].take()
}

#[tokio::test]
async fn a_strangers_first_message_survives_a_crash_and_is_answered_once_on_approval() {
    let mut broker = served().await;
    let first = mention("new", "eve", "anyone there?");
    assert_eq!(broker.post(first.clone()).await["outcome"], "awaiting_approval");
    let card = card(&broker, "boss", "http:eve").await;
    let options: Vec<_> = card["options"].as_array().unwrap().iter().map(|option| &option["value"]).collect();
    assert_eq!(options, ["new", "connect:main", "deny"], "a group is offered a new agent first");
    assert_eq!(broker.list("dropped-messages list").await[0]["reason"], "no_agent_wired");

    broker.kill().await;
    broker.serve().await;
    assert_eq!(broker.post(first.clone()).await["outcome"], "awaiting_approval");
    assert_eq!(broker.click("new", "eve", &card, "connect:main").await["outcome"], "dropped");
    assert_eq!(broker.click("boss", "boss", &card, "connect:main").await["outcome"], "handled");
    broker.kill().await;
    broker.serve().await;
    assert_eq!(broker.heard("new", "anyone there?").await["in_reply_to"], "anyone there?");
    broker.click("boss", "boss", &card, "deny").await;
    broker.heard("boss", "Nothing changed").await;
    assert_eq!(broker.post(first).await["outcome"], "duplicate");
    assert_eq!(broker.say("new", "eve", "chatter").await["reason"], "not_engaged");
    broker.exchange(mention("new", "eve", "second")).await;
    assert_eq!(texts(&broker.messages("new").await), ["anyone there?", "second"]);
    assert_eq!(broker.list("approvals list --status applied").await.len(), 1);
    assert_eq!(broker.messages("boss").await.iter().filter(|message| message["card"].is_object()).count(), 1);
}

#[tokio::test]
async fn an_approval_given_with_no_broker_up_is_finished_at_the_next_start() {
    let mut broker = served().await;
    broker.post(direct("eve", "hello")).await;
    let id = card(&broker, "boss", "http:eve").await["id"].take();
    broker.stop().await;
    assert_eq!(broker.ncl(&format!("approvals approve {id}")).await["status"], "approved");
    broker.serve().await;
    broker.heard("eve", "hello").await;
    assert_eq!(broker.ask_as("eve", "a direct chat always engages").await, "a direct chat always engages");
}

impl Broker {
    async fn ask_as(&self, sender: &str, text: &str) -> Value {
        self.exchange(json!({ "chat": sender, "sender": sender, "text": text })).await["text"].take()
    }
}

#[tokio::test]
async fn a_new_agent_is_named_by_the_approvers_next_direct_message() {
    let broker = served().await;
    broker.post(mention("new", "eve", "hello")).await;
    broker.click("boss", "boss", &card(&broker, "boss", "http:eve").await, "new").await;
    broker.heard("boss", "called?").await;
    assert_eq!(broker.post(direct("boss", "Book Club")).await["outcome"], "handled");
    assert!(broker.heard("new", "hello").await["agent"].as_str().unwrap().starts_with("book-club"));
    assert_eq!(broker.list("groups list").await[1]["name"], "Book Club");
}

#[tokio::test]
async fn a_rejected_chat_is_silenced_until_it_is_wired() {
    let broker = served().await;
    broker.post(mention("spam", "eve", "buy")).await;
    broker.heard("boss", "http:eve").await;
    assert_eq!(broker.post(direct("boss", "reject")).await["outcome"], "handled");
    until("the chat is rejected", async || {
        broker.post(mention("spam", "mallory", "buy more")).await["reason"] == "chat_rejected"
    })
    .await;
    assert_eq!(broker.list("approvals list --all").await.len(), 1);
    broker.wire("spam", "main", "").await;
    broker.exchange(mention("spam", "boss", "back")).await;
}

#[tokio::test]
async fn an_unknown_sender_gets_one_card_and_a_denial_is_remembered() {
    let broker = served().await;
    broker.agent("ops").await;
    broker.ncl("roles grant --user http:deputy --role admin --group main").await;
    broker.ncl("roles grant --user http:outsider --role admin --group ops").await;
    broker.chat("team", "request_approval", "main", "").await;
    assert_eq!(broker.post(mention("team", "eve", "one")).await["outcome"], "awaiting_approval");
    assert_eq!(broker.post(mention("team", "eve", "two")).await["outcome"], "dropped");
    broker.post(mention("team", "bob", "let me in")).await;
    let (eve, bob) = (card(&broker, "deputy", "http:eve").await, card(&broker, "deputy", "http:bob").await);
    assert!(broker.messages("boss").await.is_empty(), "the agent's own admin goes first");

    assert_eq!(broker.click("deputy", "outsider", &eve, "allow").await["outcome"], "dropped");
    let typed = |card: &Value, option| format!("{} {option}", card["id"].as_str().unwrap());
    assert_eq!(broker.say("team", "eve", &typed(&eve, "allow")).await["outcome"], "dropped");
    broker.say("deputy", "deputy", &typed(&bob, "Allow")).await;
    broker.ncl(&format!("approvals deny {}", eve["id"])).await;
    broker.heard("team", "let me in").await;
    assert_eq!(broker.post(mention("team", "eve", "three")).await["outcome"], "dropped");
    assert!(broker.list("approvals list").await.is_empty());
    assert_eq!(
        broker.list("members list").await.iter().map(|member| &member["user_id"]).collect::<Vec<_>>(),
        ["http:bob"]
    );
    assert_eq!(broker.list("dropped-messages list").await[0]["count"], 3);
}

#[tokio::test]
async fn a_strict_chat_records_a_stranger_and_asks_nobody() {
    let broker = served().await;
    broker.chat("team", "strict", "main", "").await;
    assert_eq!(broker.post(mention("team", "eve", "my words")).await["reason"], "unknown_sender");
    assert_eq!(broker.list("dropped-messages list").await[0]["user_id"], "http:eve");
    assert!(
        broker.list("approvals list").await.is_empty()
            && crate::harness::files_with(&broker.home, "my words").is_empty()
    );
    broker.ncl("members add --user http:eve --group main").await;
    broker.exchange(mention("team", "eve", "in")).await;
    broker.ncl("members remove --user http:eve --group main").await;
    assert_eq!(broker.post(mention("team", "eve", "out")).await["outcome"], "dropped");
}

#[tokio::test]
async fn strangers_cause_few_cards_and_hold_little() {
    let broker = served().await;
    let large = json!({ "name": "big", "data": "AAAA".repeat(500_000) });
    for number in 0..15 {
        broker.post(json!({ "chat": format!("c{number}"), "sender": "eve", "text": "hi", "mention": true, "attachments": [large] })).await;
    }
    broker.wait_for("boss", 10).await;
    let requests = broker.list("approvals list").await;
    broker.ncl(&format!("approvals approve {} --group main", requests[14]["id"])).await;
    broker.heard("c14", "too large to hold").await;
    assert_eq!((requests.len(), broker.messages("boss").await.len()), (15, 10));
    assert!(crate::harness::files_with(&broker.home, &"AAAA".repeat(100)).is_empty());
}

#[tokio::test]
async fn a_request_expires_and_the_agent_is_told() {
    let mut broker = with_owner("approvals.expire_after = '1h'").await;
    broker.embed(|_| {}).await;
    broker.say("main", "boss", "!ncl members add --user http:bob").await;
    let card = card(&broker, "boss", "http:bob").await;
    broker.clock.set(broker.clock.now() + Duration::from_secs(3600));
    broker.heard("main", "expired unanswered").await;
    broker.refuses(&format!("approvals approve {}", card["id"]), 1, "already expired").await;
    assert!(broker.list("members list").await.is_empty());
    broker.stop().await;
}

#[tokio::test]
async fn with_nobody_else_to_ask_the_terminal_gets_a_card_to_answer_by_typing() {
    let broker = served().await;
    broker.ncl("roles revoke --user http:boss --role owner").await;
    broker.post(direct("eve", "hello")).await;
    let id = broker.list("approvals list").await[0]["id"].take();
    let id = id.as_str().unwrap();
    let unread = broker.raw(r#"{"command":"chat follow"}"#).await.unwrap();
    assert!(
        unread["event"]["message"]["text"].as_str().unwrap().contains(&format!("`{id} connect:main`")),
        "{unread}"
    );
    assert!(broker.text(&format!("chat {id} maybe")).await.contains("one of: connect:main, new, deny"));
    assert!(broker.text(&format!("chat {id} yes")).await.starts_with("Approved"));
    broker.heard("eve", "hello").await;
}

#[tokio::test]
async fn a_pairing_code_works_once_in_its_time_whatever_strangers_guess() {
    let mut broker = with_owner("").await;
    broker.embed(|_| {}).await;
    let code = async || broker.ncl("pair").await["code"].as_str().unwrap().to_owned();
    let reason = async |sender: &str, text: &str| broker.post(direct(sender, text)).await["reason"].take();
    let (first, second) = (code().await, code().await);
    for _ in 0..5 {
        assert_eq!(reason("eve", "pair-000000000000").await, "wrong_pairing_code");
    }
    assert_eq!(reason("eve", &first).await, "too_many_pairing_attempts");
    assert_eq!(reason("ann", &format!(" {} ", first.to_uppercase())).await, "paired");
    assert_eq!(broker.ask_as("ann", "!echo owner").await.as_str().unwrap().trim(), "owner");
    assert_eq!(reason("bob", &first).await, "wrong_pairing_code");
    broker.clock.set(broker.clock.now() + Duration::from_secs(15 * 60));
    assert_eq!(reason("bob", &second).await, "wrong_pairing_code");
    let owners: Vec<_> =
        broker.list("roles list").await.into_iter().map(|mut role| role["user_id"].take()).collect();
    assert_eq!(owners, ["cli:operator", "http:boss", "http:ann"]);
    broker.stop().await;
}

#[tokio::test]
async fn a_bare_answer_that_is_delivered_again_does_not_answer_the_next_card() {
    let broker = served().await;
    broker.chat("team", "request_approval", "main", "").await;
    let allow = json!({ "chat": "boss", "sender": "boss", "text": "allow", "direct": true, "id": "x1" });
    broker.post(mention("team", "ann", "first")).await;
    broker.heard("boss", "http:ann").await;
    broker.post(allow.clone()).await;
    broker.heard("team", "first").await;
    broker.post(mention("team", "eve", "second")).await;
    broker.heard("boss", "http:eve").await;
    assert_eq!(broker.post(allow).await["outcome"], "duplicate");
    assert_eq!(broker.list("approvals list").await.len(), 1);
}

#[tokio::test]
async fn denying_a_chat_that_was_wired_meanwhile_leaves_it_asking() {
    let broker = served().await;
    broker.post(mention("team", "ann", "first")).await;
    broker.wire("team", "main", "").await;
    broker.ncl(&format!("approvals deny {}", broker.list("approvals list").await[0]["id"])).await;
    assert_eq!(broker.post(mention("team", "eve", "second")).await["outcome"], "awaiting_approval");
}
