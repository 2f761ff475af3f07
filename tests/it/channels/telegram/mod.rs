//! Telegram, against a fake.

mod peer;
mod server;
mod spec;

use nacelle_schema::link::Api;
use serde_json::json;

use self::{
    peer::Telegram,
    server::{Account, FIRST_GROUP, SUPERGROUP},
};
use super::{
    fake::{Fake, with},
    peer::{Peer, Room, Said},
    rig::{INSTANCE, Rig, UNPACED, tool},
};
use crate::{
    harness::{eventually, until},
    model::Model,
};

conformance!(Telegram: basic, token, instances, bots, quotes, direct, opens_direct, groups, threads, files, edits,
    reactions, buttons, typing, streaming, faults, reconnects, fallback, downloads);

/// The new bot numbers both its updates and its messages from the start.
#[tokio::test]
async fn a_new_bot_is_heard_whatever_the_old_one_had_counted() {
    let mut rig = Rig::<Telegram>::start().await;
    rig.echo("to the old bot").await;
    rig.broker.stop().await;
    *rig.peer.server.account() = Account { bot: 42, next_update: 3, ..Account::default() };
    rig.broker.env.push(("BOT_TOKEN".into(), rig.peer.server.account().token()));
    rig.serve().await;
    rig.echo("to the new bot").await;
}

#[tokio::test]
async fn an_album_is_one_turn_with_all_its_images() {
    let model = Model::start();
    let rig = Rig::<Telegram>::with(UNPACED, &model.settings("default", Api::OpenAi)).await;
    let server = &rig.peer.server;
    let send = |index: u8| {
        let [small, large] = [&b"small"[..], &[0xff, 0xd8, 0xff, index]].map(|bytes| rig.peer.keep(bytes));
        let caption = if index == 1 { json!({ "caption": "my holiday" }) } else { json!({}) };
        let fields = with(json!({ "media_group_id": "77", "photo": [small, large] }), caption);
        server.push(json!({ "message": rig.peer.message(Room::Direct, fields) }));
    };
    // The waiting poll returns with the first alone.
    until("a waiting poll", async || server.account().polls == 2).await;
    send(0);
    tokio::task::yield_now().await;
    [1, 2].into_iter().for_each(send);
    rig.heard("ok").await;
    assert_eq!((model.requests().len(), model.last().images.len()), (1, 3));
    assert_eq!(rig.broker.status().await["totals"]["messages_stored"], 1);
}

#[tokio::test]
async fn a_group_keeps_its_wiring_when_it_becomes_a_supergroup() {
    let rig = Rig::<Telegram>::start().await;
    rig.peer.say(Said::new(Room::Group, "before")).await;
    rig.heard_in(Room::Group, "before").await;
    let notice = rig.peer.message(Room::Group, json!({ "migrate_to_chat_id": SUPERGROUP }));
    rig.peer.server.push(json!({ "message": notice }));
    rig.peer.server.account().group = SUPERGROUP;
    rig.peer.server.account().last_message = 0;
    rig.peer.say(Said::new(Room::Group, "after")).await;
    rig.heard_in(Room::Group, "after").await;
    assert_eq!(rig.broker.list("sessions list").await.len(), 1);
}

#[tokio::test]
async fn a_reply_follows_a_group_that_moved_meanwhile() {
    let rig = Rig::<Telegram>::start().await;
    rig.run_in(Room::Group, "until [ -e go ]; do sleep 0.05; done; echo late").await;
    until("the turn", async || rig.peer.board().lock().typings > 0).await;
    rig.peer.server.account().group = SUPERGROUP;
    std::fs::write(rig.broker.workspace("main").join("go"), "").unwrap();
    rig.heard_in(Room::Group, "late").await;
    let chats = rig.broker.list("messaging-groups list").await;
    let has = |id: i64| chats.iter().any(|chat| chat["platform_id"] == id.to_string().as_str());
    assert!(has(SUPERGROUP) && !has(FIRST_GROUP));
}

#[tokio::test]
async fn typing_is_repeated_while_the_agent_works() {
    let rig = Rig::<Telegram>::start().await;
    rig.run("sleep 100").await;
    until("typing to be shown again", async || rig.peer.board().lock().typings > 1).await;
}

#[tokio::test]
async fn a_webhook_is_removed_and_a_second_poller_is_named() {
    let mut rig = Rig::<Telegram>::configured("", "").await;
    rig.broker.keep_secrets(&rig.peer, INSTANCE);
    rig.peer.server.account().has_webhook = true;
    rig.serve().await;
    rig.peer.server.account().has_rival = true;
    rig.peer.server.news.notify_waiters();
    let cause = rig.broker.channel(INSTANCE, "down").await["cause"].to_string();
    assert!(cause.contains("another program is using this bot's token"), "{cause}");
    assert!(rig.broker.log().contains("next attempt in 30s"));
}

#[tokio::test]
async fn a_file_that_telegram_withholds_gets_a_notice() {
    let rig = Rig::<Telegram>::start().await;
    let message = rig.peer.message(Room::Direct, json!({ "voice": { "file_id": "huge" } }));
    rig.peer.server.push(json!({ "message": message }));
    rig.heard("larger than the 20 MB").await;
}

#[tokio::test]
async fn a_picture_is_a_photo_unless_telegram_refuses_it() {
    let rig = Rig::<Telegram>::start().await;
    let sends = ["good.png", "bad.png"].map(|path| tool("send_file", json!({ "path": path }))).concat();
    rig.run(&format!("echo PNG > good.png; echo x > bad.png\n{sends}")).await;
    eventually("both files", async || rig.peer.seen(Room::Direct).await.into_iter().nth(1)).await;
    let requests = rig.peer.board().lock().requests.clone();
    let uploads = requests
        .iter()
        .map(|(method, _)| method)
        .filter(|method| ["sendPhoto", "sendDocument"].contains(&method.as_str()));
    assert!(uploads.eq(["sendPhoto", "sendPhoto", "sendDocument"]));
}

#[tokio::test]
async fn a_token_pasted_into_the_settings_is_not_shown() {
    let peer = Telegram::start().await;
    let token = peer.server.account().token();
    let broker = crate::harness::Broker::start(&format!(
        "[channels.telegram]\ntoken_env = '{token}'\n{}",
        peer.settings()
    ))
    .await;
    let cause = broker.channel("telegram", "down").await["cause"].to_string();
    assert!(
        cause.contains("the name of a variable") && !cause.contains(&token) && !broker.log().contains(&token)
    );
}
