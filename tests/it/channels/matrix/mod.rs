//! Matrix, against a real Synapse.

#[cfg(feature = "matrix-encryption")]
mod encryption;
mod peer;
mod synapse;
#[cfg(not(feature = "matrix-encryption"))]
mod without_encryption;

use reqwest::Method;
use serde_json::json;

use self::{peer::Matrix, synapse::User};
use super::{
    peer::{Peer, Room, Said},
    rig::{INSTANCE, Rig, UNPACED},
};
use crate::harness::until;

conformance!(
    #[ignore = "needs Synapse"]
    Matrix: basic, token, instances, bots, quotes, direct, groups, threads, files, edits, reactions, typing, faults,
    reconnects, downloads, streaming
);

#[tokio::test]
#[ignore = "needs Synapse"]
async fn history_is_not_answered_but_a_gap_is_filled() {
    let mut rig = Rig::<Matrix>::configured(UNPACED, "").await;
    rig.broker.keep_secrets(&rig.peer, INSTANCE);
    let chat = format!("--channel-type matrix --instance {INSTANCE} --platform-id {}", rig.peer.group);
    rig.broker
        .ncl(&format!("messaging-groups create {chat} --is-group --unknown-sender-policy public"))
        .await;
    rig.broker.ncl(&format!("wirings create {chat} --agent-group main")).await;
    rig.peer.say(Said::new(Room::Group, "history")).await;
    rig.serve().await;
    rig.broker.stop().await;
    rig.peer.say(Said::new(Room::Group, "in the gap")).await;
    for _ in 0..55 {
        rig.peer.say(Said { mention: false, ..Said::new(Room::Group, "chatter") }).await;
    }
    rig.peer.say(Said::new(Room::Group, "last")).await;
    rig.serve().await;
    rig.heard_in(Room::Group, "last").await;
    assert_eq!(rig.texts_in(Room::Group).await, ["in the gap", "last"]);
}

#[tokio::test]
#[ignore = "needs Synapse"]
async fn what_was_said_before_the_invitation_is_not_answered() {
    let rig = Rig::<Matrix>::start().await;
    let room = rig.peer.ann.create(json!({})).await;
    *rig.peer.direct.lock().await = Some(room.clone());
    rig.say("before").await;
    rig.peer
        .ann
        .call(Method::POST, &format!("rooms/{room}/invite"), json!({ "user_id": rig.peer.bot.id }))
        .await;
    rig.echo("after").await;
    assert_eq!(rig.texts().await, ["after"]);
}

#[tokio::test]
#[ignore = "needs Synapse"]
async fn a_private_answer_stays_out_of_a_room_that_a_third_person_enters() {
    let rig = Rig::<Matrix>::start().await;
    rig.echo("hello").await;
    rig.run("touch started; until [ -e go ]; do sleep 0.05; done; echo private").await;
    until("the turn", async || rig.broker.workspace("main").join("started").exists()).await;
    let (old, eve) = (rig.peer.direct.lock().await.take().unwrap(), User::register("eve").await);
    rig.peer.ann.call(Method::POST, &format!("rooms/{old}/invite"), json!({ "user_id": eve.id })).await;
    // Once this is answered, the bot has seen the invitation.
    rig.peer.say(Said::new(Room::Group, "caught up")).await;
    rig.heard_in(Room::Group, "caught up").await;
    std::fs::write(rig.broker.workspace("main").join("go"), "").unwrap();

    let new = crate::harness::eventually("a new room", async || rig.peer.room(Room::Direct).await).await;
    let spoke = async |room: &str| {
        let events = rig.peer.ann.events(room).await;
        events
            .iter()
            .filter(|event| event["sender"] == rig.peer.bot.id && event.get("state_key").is_none())
            .count()
    };
    until("the answer", async || spoke(&new).await == 1).await;
    assert_eq!(spoke(&old).await, 1);
}

async fn an_unreadable_message_gets_a_notice(remedy: &str) {
    let rig = Rig::<Matrix>::start().await;
    let sealed = json!({ "algorithm": "org.example.unknown", "ciphertext": "AAAA" });
    rig.peer.ann.send(&rig.peer.group, "m.room.encrypted", sealed).await;
    rig.heard_in(Room::Group, remedy).await;
    rig.echo("still here").await;
    assert!(rig.broker.status().await["problems"].to_string().contains(remedy));
}
