//! Replies that are shown while they are written.

use nacelle_schema::link::Api;
use serde_json::json;

use crate::{
    channels::{
        peer::Peer,
        rig::{Rig, UNPACED},
    },
    harness::until,
    model::{Answer, Model},
};

/// The model streams this text, and then its tool runs the command.
fn says_then(text: &str, command: &str) -> Answer {
    Answer::Says {
        text: text.into(),
        calls: vec![("shell".into(), json!({ "command": command }).to_string())],
    }
}

fn awaits(file: &str) -> String {
    format!("until [ -e {file} ]; do sleep 0.05; done")
}

async fn asked<P: Peer>(keys: &str, answers: impl IntoIterator<Item = Answer>) -> (Rig<P>, Model) {
    let model = Model::start();
    model.script(answers);
    let rig = Rig::<P>::with(&format!("{UNPACED}\n{keys}"), &model.settings("default", Api::OpenAi)).await;
    rig.say("go").await;
    (rig, model)
}

pub async fn a_draft_grows_and_the_reply_takes_its_place<P: Peer>() {
    let answers = [
        says_then("Looking", &awaits("1")),
        says_then("Nearly there", &awaits("2")),
        Answer::text("Found it."),
    ];
    let (rig, _model) = asked::<P>("", answers).await;
    let draft = rig.heard("Looking …").await;
    for (file, next) in [("1", "Nearly there …"), ("2", "Found it.")] {
        std::fs::write(rig.broker.workspace("main").join(file), "").unwrap();
        assert_eq!(rig.heard(next).await.id, draft.id);
    }
    rig.say("again").await;
    rig.heard("ok").await;
    assert_eq!(rig.texts().await, ["Found it.", "ok"]);
}

pub async fn a_draft_that_nothing_replaces_is_deleted<P: Peer>() {
    let answers = [says_then("Looking", &awaits("1")), Answer::text("<internal>nothing to say</internal>")];
    let (rig, _model) = asked::<P>("", answers).await;
    rig.heard("Looking …").await;
    std::fs::write(rig.broker.workspace("main").join("1"), "").unwrap();
    until("the draft to go", async || rig.texts().await.is_empty()).await;
}

pub async fn without_streaming_there_is_no_draft<P: Peer>() {
    let (rig, _model) =
        asked::<P>("streaming = false", [says_then("Looking", "sleep 3"), Answer::text("Found it.")]).await;
    assert_eq!(rig.heard("Found it.").await.edits, 0);
    assert_eq!(rig.texts().await, ["Found it."]);
}
