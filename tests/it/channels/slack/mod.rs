//! Slack, against a fake.

mod peer;
mod server;

use serde_json::json;

use self::peer::Slack;
use super::{
    peer::{Peer, Room, Said},
    rig::{INSTANCE, Rig},
};
use crate::harness::until;

conformance!(Slack: basic, token, instances, bots, quotes, direct, opens_direct, groups, threads, files, edits,
    reactions, buttons, typing, streaming, faults, reconnects, fallback, downloads);

#[tokio::test]
async fn a_mention_in_a_channel_is_answered_in_a_thread_and_a_direct_message_is_not() {
    let rig = Rig::<Slack>::start().await;
    let question = rig.peer.say(Said::new(Room::Group, "hello")).await;
    assert_eq!(rig.heard_in(Room::Group, "hello").await.thread, Some(question));
    assert_eq!(rig.echo("hi").await.thread, None);
    assert!(rig.broker.text("users list").await.contains("Ann Lee"));
}

#[tokio::test]
async fn the_status_is_cleared_after_a_silent_turn() {
    let rig = Rig::<Slack>::start().await;
    rig.run_in(Room::Group, "until [ -e go ]; do sleep 0.05; done").await;
    until("a status", async || !rig.peer.0.workspace().status.is_empty()).await;
    std::fs::create_dir_all(rig.broker.workspace("main").join("go")).unwrap();
    until("no status", async || rig.peer.0.workspace().status.is_empty()).await;
}

#[tokio::test]
async fn a_retiring_connection_is_replaced_before_it_ends() {
    let rig = Rig::<Slack>::start().await;
    for reason in ["warning", "refresh_requested"] {
        rig.peer.0.workspace().lines[0].send(json!({ "type": "disconnect", "reason": reason }));
    }
    until("a second connection", async || rig.peer.0.workspace().lines.len() == 2).await;
    rig.peer.0.workspace().lines.remove(0);
    rig.echo("on the new one").await;
    assert!(!rig.broker.log().contains("disconnected") && rig.peer.0.workspace().lines.len() == 1);

    rig.peer.0.workspace().lines[0].send(json!({ "type": "disconnect", "reason": "link_disabled" }));
    assert!(rig.broker.channel(INSTANCE, "down").await["cause"].to_string().contains("Socket Mode is off"));
}

#[tokio::test]
async fn a_missing_scope_is_named() {
    let rig = Rig::<Slack>::start().await;
    rig.peer.0.workspace().missing_scope = Some("files:read");
    rig.peer.say(Said { file: Some(("a.txt".into(), b"a".into())), ..Said::new(Room::Direct, "look") }).await;
    rig.heard("give the app the scope files:read").await;
}

#[tokio::test]
async fn a_wrong_app_token_is_told_from_a_wrong_bot_token() {
    let mut rig = Rig::<Slack>::configured("", "").await;
    rig.broker.keep_secrets(&rig.peer, INSTANCE);
    rig.broker.env.push(("BOT_APP_TOKEN".into(), rig.peer.0.bot_token.clone()));
    rig.broker.serve().await;
    let cause = rig.broker.channel(INSTANCE, "down").await["cause"].to_string();
    assert!(cause.contains("set BOT_APP_TOKEN to an app-level token"), "{cause}");
}
