//! Discord, against a fake.

mod gateway;
mod peer;
mod server;
mod spec;

use std::time::Duration;

use serde_json::json;

use self::{
    gateway::MESSAGE_CONTENT,
    peer::Discord,
    server::{ANN, BOT_ROLE, CHANNEL},
};
use super::{
    peer::Room,
    rig::{INSTANCE, Rig, UNPACED, table},
};
use crate::harness::until;

conformance!(Discord: basic, token, instances, bots, quotes, direct, opens_direct, groups, threads, files, edits,
    reactions, buttons, typing, streaming, faults, reconnects, downloads);

#[tokio::test]
async fn a_session_is_resumed_after_a_restart_and_on_request() {
    let mut rig = Rig::<Discord>::start().await;
    rig.echo("one").await;
    rig.broker.stop().await;
    rig.say("two").await;
    rig.serve().await;
    rig.heard("two").await;
    rig.peer.0.gateway().line.take().unwrap().send(json!({ "op": 7 }));
    rig.echo("three").await;
    assert_eq!(rig.texts().await, ["one", "two", "three"]);
    assert_eq!(rig.peer.0.gateway().identified.len(), 1);
}

#[tokio::test]
async fn what_an_expired_session_missed_is_read_from_the_history() {
    let mut rig = Rig::<Discord>::start().await;
    rig.echo("one").await;
    until("the channel to be noted", async || {
        !crate::harness::files_with(&rig.broker.home.join("channels/bot"), "\"11\"").is_empty()
    })
    .await;
    rig.broker.stop().await;
    rig.peer.0.gateway().session = None;
    rig.say("two").await;
    (0..120).for_each(|_| drop(rig.peer.0.publish(server::DIRECT, "6", json!({ "content": "beep" }))));
    rig.say("three").await;
    rig.serve().await;
    rig.heard("three").await;
    assert_eq!(rig.texts().await, ["one", "two", "three"]);
    assert_eq!(rig.peer.0.gateway().identified.len(), 2);
}

#[tokio::test]
async fn a_gateway_that_answers_no_heartbeat_is_left() {
    let mut rig = Rig::<Discord>::configured("", "").await;
    rig.broker.keep_secrets(&rig.peer, INSTANCE);
    rig.peer.0.gateway().heartbeat_millis = Some(300);
    rig.serve().await;
    until("heartbeats", async || rig.peer.0.gateway().heartbeats > 2).await;
    rig.peer.0.gateway().deaf = true;
    until("a new connection", async || !rig.peer.0.gateway().deaf).await;
    assert!(rig.broker.log().contains("stopped answering heartbeats"));
}

#[tokio::test]
async fn a_withheld_intent_is_named_and_can_be_done_without() {
    let mut rig = Rig::<Discord>::configured("", "").await;
    rig.broker.keep_secrets(&rig.peer, INSTANCE);
    rig.peer.0.gateway().content_withheld = true;
    rig.broker.serve().await;
    assert!(
        rig.broker.channel(INSTANCE, "down").await["cause"].to_string().contains("Message Content Intent")
    );
    rig.broker.stop().await;
    rig.broker.configure(&table(&rig.peer, INSTANCE, "message_content = false"));
    rig.serve().await;
    assert_eq!(rig.peer.0.gateway().identified[0] & MESSAGE_CONTENT, 0);
}

#[tokio::test]
async fn the_last_sessions_of_the_day_are_not_used() {
    let mut rig = Rig::<Discord>::configured("", "").await;
    rig.broker.keep_secrets(&rig.peer, INSTANCE);
    rig.peer.0.guild().sessions_used = 990;
    rig.broker.serve().await;
    rig.broker.channel(INSTANCE, "down").await;
    assert!(rig.broker.log().contains("next attempt in 3600s") && rig.peer.0.gateway().identified.is_empty());
}

#[tokio::test]
async fn a_post_whose_answer_is_lost_is_not_made_twice() {
    let rig = Rig::<Discord>::start().await;
    rig.peer.0.guild().loses_answer = true;
    rig.echo("one").await;
    rig.echo("two").await;
    assert_eq!(rig.texts().await, ["one", "two"]);
    assert_eq!(rig.peer.0.board.lock().posts.len(), 3);
}

/// The fake counts a post to such a route as a violation.
#[tokio::test]
async fn a_route_that_is_used_up_is_left_alone() {
    let rig = Rig::<Discord>::with(UNPACED, "").await;
    rig.peer.0.guild().route_rests = Some(Duration::from_millis(1500));
    rig.say("one").await;
    rig.echo("two").await;
    assert_eq!(rig.texts().await, ["one", "two"]);
}

#[tokio::test]
async fn the_bots_own_role_counts_as_a_mention() {
    let rig = Rig::<Discord>::start().await;
    for (role, text) in [("5", "others"), (BOT_ROLE, "the bot")] {
        rig.peer.0.publish(
            CHANNEL,
            ANN,
            json!({ "content": format!("<@&{role}> {text}"), "mention_roles": [role] }),
        );
    }
    rig.heard_in(Room::Group, "the bot").await;
    assert_eq!(rig.texts_in(Room::Group).await, ["the bot"]);
}
