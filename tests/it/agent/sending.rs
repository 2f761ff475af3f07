//! The tools that reach people and other agents.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;

use super::{put, start, turn, use_tool};
use crate::{
    harness::{ADMIN, eventually, texts},
    model::Answer,
};

#[tokio::test]
async fn text_that_a_tool_has_sent_is_not_sent_again() {
    let (broker, model) = start().await;
    let by_tool = || Answer::call("send_message", json!({"text": "done"}));
    model.script([
        by_tool(),
        Answer::text("done\n"),
        by_tool(),
        Answer::text("and more"),
        Answer::text("done"),
    ]);
    assert_eq!(turn(&broker, "one").await, ("answered".into(), vec!["done".into()]));
    assert_eq!(turn(&broker, "two").await.1, ["done", "and more"]);
    assert_eq!(turn(&broker, "three").await.1, ["done"]);
}

#[tokio::test]
async fn a_message_goes_to_a_destination_and_an_unknown_one_teaches() {
    let (broker, model) = start().await;
    broker.chat("ops", "public", "main", "").await;
    let refusal = use_tool(&broker, &model, "send_message", json!({"text": "x", "to": "nowhere"})).await;
    assert!(refusal.contains("ops") && refusal.contains("ncl destinations add"), "{refusal}");
    let system = model.last().system;
    let name = system.lines().find_map(|line| {
        line.strip_prefix("- ")?.strip_suffix(" (chat)").filter(|name| name.contains("ops"))
    });
    use_tool(
        &broker,
        &model,
        "send_message",
        json!({"text": "<internal>x</internal>paged", "to": name.expect(&system)}),
    )
    .await;
    assert_eq!(texts(&broker.wait_for("ops", 1).await), ["paged"]);
}

#[tokio::test]
async fn a_message_for_later_waits_and_holds_up_nothing() {
    let (broker, model) = start().await;
    for (text, time) in [("future", "in 2h"), ("past", "2001-01-01T09:00")] {
        assert!(
            use_tool(&broker, &model, "send_message", json!({"text": text, "deliver_after": time}))
                .await
                .starts_with("Sent")
        );
    }
    broker.heard("main", "past").await;
    assert!(!texts(&broker.messages("main").await).contains(&"future"));
}

#[tokio::test]
async fn a_file_arrives_whole_and_one_over_the_limit_is_refused() {
    let (broker, model) = start().await;
    let bytes: Vec<u8> = (0..700_000).map(|index| (index % 251) as u8).collect();
    put(&broker, "out/报告.bin", &bytes);
    use_tool(&broker, &model, "send_file", json!({"path": "out/报告.bin", "text": "Here"})).await;
    let file = &broker.heard("main", "Here").await["files"][0];
    assert!(
        file["name"] == "报告.bin"
            && BASE64_STANDARD.decode(file["data"].as_str().unwrap()).unwrap() == bytes
    );
    std::fs::File::create(broker.workspace("main").join("big")).unwrap().set_len(51 << 20).unwrap();
    assert!(use_tool(&broker, &model, "send_file", json!({"path": "big"})).await.contains("over 50 MiB"));
}

#[tokio::test]
async fn a_sent_message_is_edited_and_a_received_one_gets_a_reaction() {
    let (broker, model) = start().await;
    let asked =
        broker.exchange(json!({"chat": "main", "sender": ADMIN, "text": "hi"})).await["in_reply_to"].take();
    let sent = use_tool(&broker, &model, "send_message", json!({"text": "draft"})).await;
    use_tool(&broker, &model, "edit_message", json!({"id": sent.rsplit(' ').next(), "text": "final"})).await;
    assert_eq!(broker.heard("main", "final").await["edits"], broker.heard("main", "draft").await["id"]);
    use_tool(&broker, &model, "add_reaction", json!({"number": 1, "emoji": "👍"})).await;
    let reaction = broker.messages("main").await.into_iter().find(|message| message["reaction"] == "👍");
    assert_eq!(reaction.unwrap()["in_reply_to"], asked);
}

#[tokio::test]
async fn a_question_waits_for_a_click_or_a_typed_reply() {
    let (broker, model) = start().await;
    let ask = |question: &str| {
        Answer::call("ask_user_question", json!({"question": question, "options": ["Tea", "Coffee"]}))
    };
    model.script([ask("First?"), ask("Second?"), Answer::text("noted")]);
    broker.say("main", ADMIN, "ask me").await;
    broker.click("main", ADMIN, &broker.heard("main", "First?").await["card"], "Coffee").await;
    broker.heard("main", "Second?").await;
    broker.say("main", "ann", "water, please").await;
    broker.heard("main", "noted").await;
    assert_eq!(
        model.last().all("result"),
        [r#"{"answer":"Coffee","from":"http:admin"}"#, r#"{"answer":"water, please","from":"http:ann"}"#]
    );
    broker.ask("next").await;
    assert_eq!(model.requests().len(), 4, "an answer starts no turn of its own");
}

#[tokio::test]
async fn a_click_after_the_turn_arrives_as_a_message() {
    let (broker, model) = start().await;
    let sent = use_tool(
        &broker,
        &model,
        "send_card",
        json!({"title": "Deploy", "text": "Now?", "options": ["Yes"]}),
    )
    .await;
    broker.click("main", ADMIN, &broker.heard("main", "Now?").await["card"], "Yes").await;
    let said = model.request(2).await.said();
    assert!(said.contains(sent.rsplit(' ').next().unwrap()) && said.contains("Yes</answer>"), "{said}");
}

#[tokio::test]
async fn an_agent_creates_another_asks_it_and_tells_the_chat() {
    let (broker, model) = start().await;
    model.respond_with(|seen| match seen.pieces.last().unwrap() {
        _ if seen.system.contains("You count.") => Answer::text("forty-two"),
        ("user", text) if text.starts_with("<notice") => {
            Answer::call("send_message", json!({"to": "counter", "text": "how many?"}))
        }
        ("user", text) if text.starts_with("<agent-message") && text.contains("forty-two") => {
            Answer::call("send_message", json!({"text": "It says 42."}))
        }
        _ => Answer::text(""),
    });
    use_tool(&broker, &model, "create_agent", json!({"name": "Counter", "instructions": "You count."})).await;
    let approval = eventually("the request", async || broker.list("approvals list").await.pop()).await;
    broker.ncl(&format!("approvals approve {}", approval["id"].as_str().unwrap())).await;
    broker.heard("main", "It says 42.").await;
}
