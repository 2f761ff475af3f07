//! What differs in the default build.

use reqwest::Method;
use serde_json::json;

use super::peer::Matrix;
use crate::channels::{
    peer::{Peer, Room, Said},
    rig::Rig,
};

conformance!(#[ignore = "needs Synapse"] Matrix: opens_direct);

#[tokio::test]
#[ignore = "needs Synapse"]
async fn an_answer_is_never_sent_in_the_clear_to_an_encrypted_room() {
    let rig = Rig::<Matrix>::start().await;
    rig.echo("hello").await;
    let path = format!("rooms/{}/state/m.room.encryption/", rig.peer.group);
    rig.peer.ann.call(Method::PUT, &path, json!({ "algorithm": "m.megolm.v1.aes-sha2" })).await;
    rig.peer.say(Said::new(Room::Group, "secret")).await;
    rig.heard("cannot use encrypted rooms").await;
    assert!(rig.texts_in(Room::Group).await.is_empty());
}

#[tokio::test]
#[ignore = "needs Synapse"]
async fn an_unreadable_message_gets_a_notice_and_holds_up_nothing() {
    super::an_unreadable_message_gets_a_notice("--features matrix-encryption").await;
}
