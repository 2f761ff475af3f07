//! One conversation that makes an adapter send every kind of request.

use nacelle_schema::link::Api;
use serde_json::{Value, json};

use super::{
    fake::Fake,
    peer::{Buttons, Room, Said, Threads},
    rig::{Rig, UNPACED, tool},
};
use crate::{
    harness::until,
    model::{Answer, Model},
};

/// `around` runs on the connected broker first. Returns what the fake recorded.
pub async fn requests<P: Fake + Buttons + Threads>(
    around: impl AsyncFnOnce(&mut Rig<P>),
) -> Vec<(String, Value)> {
    let model = Model::start();
    let mut rig = Rig::<P>::with(UNPACED, &model.settings("default", Api::OpenAi)).await;
    around(&mut rig).await;
    let script = [
        "echo PNG > a.png; echo text > a.txt\n".to_owned(),
        tool("send_file", json!({ "path": "a.png" })),
        tool("send_file", json!({ "path": "a.txt" })),
        tool("add_reaction", json!({ "number": 1, "emoji": "👍" })),
        tool("send_card", json!({ "title": "Pick", "text": "one", "options": ["a", "b"] })),
    ];
    let wait = |file: &str, then: &str| {
        let command = format!("until [ -e {file} ]; do sleep 0.05; done\n{then}");
        vec![("shell".into(), json!({ "command": command }).to_string())]
    };
    model.script([
        Answer::Says { text: "first".into(), calls: wait("1", "") },
        Answer::Says { text: "second".into(), calls: wait("2", &script.concat()) },
        Answer::text("**finished**"),
    ]);
    let (thread, file) = (Some(rig.peer.open_thread().await), Some(("in.txt".into(), b"in".into())));
    rig.peer.say(Said { thread, file, ..Said::new(Room::Group, "go") }).await;
    for (draft, file) in [("first …", "1"), ("second …", "2")] {
        rig.heard_in(Room::Group, draft).await;
        std::fs::write(rig.broker.workspace("main").join(file), "").unwrap();
    }
    rig.heard_in(Room::Group, "finished").await;
    let card = rig.heard_in(Room::Group, "Pick").await;
    rig.peer.click(Room::Group, &card, &card.buttons[0].1).await;
    until("the reaction", async || !rig.peer.board().lock().reactions.is_empty()).await;
    rig.peer.board().lock().requests.clone()
}
