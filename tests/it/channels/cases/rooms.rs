//! Direct chats, groups and threads.

use crate::channels::{
    peer::{Peer, Room, Said, Threads},
    rig::{Rig, UNPACED},
};

pub async fn a_pairing_code_makes_an_owner<P: Peer>() {
    let rig = Rig::<P>::unwired(UNPACED, "").await;
    let code = rig.broker.ncl("pair").await["code"].take();
    rig.peer.say(Said::new(Room::Direct, code.as_str().unwrap())).await;
    rig.heard_in(Room::Direct, "you are now an owner").await;
    rig.peer.say(Said::new(Room::Direct, "!expr 40 + 2")).await;
    rig.heard_in(Room::Direct, "42").await;
}

/// Ann has never written to the bot when a group that she speaks in needs her approval.
pub async fn the_bot_opens_a_direct_chat<P: Peer>() {
    let rig = Rig::<P>::unwired(UNPACED, "").await;
    rig.make_ann_owner().await;
    rig.broker.ncl(&format!("roles revoke --user http:{} --role admin", crate::harness::ADMIN)).await;
    rig.peer.say(Said::new(Room::Group, "anyone there")).await;
    rig.heard_in(Room::Direct, "anyone there").await;
}

pub async fn a_group_is_answered_only_on_a_mention<P: Peer>() {
    let rig = Rig::<P>::start().await;
    rig.peer.say(Said { mention: false, ..Said::new(Room::Group, "chatter") }).await;
    rig.peer.say(Said::new(Room::Group, "!expr 40 + 2")).await;
    rig.heard_in(Room::Group, "42").await;
    assert_eq!(rig.texts_in(Room::Group).await, ["42"]);
}

pub async fn a_reply_pings_no_room<P: Peer>() {
    let rig = Rig::<P>::start().await;
    let text =
        "all of @everyone @here @room @channel @org/team <!channel> <!here|x> [a](!everyone) <@&1> end";
    rig.peer.say(Said::new(Room::Group, text)).await;
    let seen = rig.heard_in(Room::Group, "all of").await;
    assert!(!seen.pings_room && seen.text.contains("everyone"), "{seen:?}");
}

pub async fn each_thread_gets_its_own_answer<P: Threads>() {
    let rig = Rig::<P>::start().await;
    let threads = [(rig.peer.open_thread().await, "left"), (rig.peer.open_thread().await, "right")];
    for (thread, text) in &threads {
        rig.peer.say(Said { thread: Some(thread.clone()), ..Said::new(Room::Group, text) }).await;
    }
    for (thread, text) in threads {
        assert_eq!(rig.heard_in(Room::Group, text).await.thread, Some(thread));
    }
}
