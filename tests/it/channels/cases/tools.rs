//! What an agent can do besides answering.

use serde_json::json;

use crate::{
    channels::{
        peer::{Buttons, Peer, Reactions, Said, Typing},
        rig::{Rig, tool},
    },
    harness::{eventually, until},
};

pub async fn files_travel_both_ways<P: Peer>() {
    let rig = Rig::<P>::start().await;
    let file = ("报告 1.bin".to_owned(), (0..=255).cycle().take(70_000).collect());
    rig.peer.say(Said { file: Some(file.clone()), ..Said::new(P::HOME, "keep this") }).await;
    rig.heard("keep this").await;
    let send = tool("send_file", json!({ "path": file.0, "text": "here it is" }));
    rig.run(&format!("cp /workspace/inbox/*/* .\n{send}")).await;
    let seen = rig.find(P::HOME, "the file", |seen| !seen.files.is_empty()).await;
    assert!(seen.files == [file], "{:?} came back changed", seen.files[0].0);
    rig.heard("here it is").await;
}

pub async fn an_agent_edits_its_message<P: Peer>() {
    let rig = Rig::<P>::start().await;
    let script = r#"id=$(ncl tool send_message '{"text": "before"}' | grep -oE '[0-9a-f-]{36}')
        ncl tool edit_message "{\"id\": \"$id\", \"text\": \"after\"}" >/dev/null"#;
    rig.run(script).await;
    rig.heard("after").await;
    assert_eq!(rig.texts().await, ["after"]);
}

pub async fn an_agent_reacts<P: Reactions>() {
    let rig = Rig::<P>::start().await;
    let message = rig.run(&tool("add_reaction", json!({ "number": 1, "emoji": "👍" }))).await;
    let reaction = eventually("a reaction", async || rig.peer.reactions(&message).await.pop()).await;
    assert_eq!(reaction, "👍");
}

pub async fn a_click_answers_a_card<P: Buttons>() {
    let rig = Rig::<P>::start().await;
    let long = "界".repeat(75);
    rig.run(&tool("send_card", json!({ "title": "Lunch", "text": "Where?", "options": ["Here", long] })))
        .await;
    let card = rig.find(P::HOME, "the card", |seen| !seen.buttons.is_empty()).await;
    assert!(card.text.contains("Lunch") && card.text.contains("Where?"), "{card:?}");
    assert_eq!((card.buttons.len(), card.buttons[0].0.as_str()), (2, "Here"));
    rig.peer.click(P::HOME, &card, &card.buttons[1].1).await;
    rig.find(P::HOME, "the choice", |seen| seen.id != card.id && seen.text.trim() == long).await;
}

pub async fn the_bot_types_while_the_agent_works<P: Typing>() {
    let rig = Rig::<P>::start().await;
    rig.run_in(P::TYPES_IN, "until [ -e go ]; do sleep 0.05; done; echo finished").await;
    until("typing", async || rig.peer.typings().await > 0).await;
    std::fs::write(rig.broker.workspace("main").join("go"), "").unwrap();
    rig.heard_in(P::TYPES_IN, "finished").await;
}
