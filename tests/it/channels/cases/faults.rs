//! A platform that throttles, fails or talks nonsense. Only a fake can be made to.

use std::time::Duration;

use serde_json::json;

use crate::{
    channels::{
        fake::{Connected, Downloads, Fake, Fault},
        peer::Said,
        rig::Rig,
    },
    harness::{eventually, files_with, until},
};

async fn say_all<P: Fake>(rig: &Rig<P>, texts: &[&str]) {
    for text in texts {
        rig.say(text).await;
    }
    until("every answer", async || rig.texts().await.len() >= texts.len()).await;
    assert_eq!(rig.texts().await, texts);
}

pub async fn throttled_replies_wait_and_keep_their_order<P: Fake>() {
    let rig = Rig::<P>::start().await;
    rig.peer.board().lock().faults.push_back(Fault::Throttle { seconds: 5 });
    say_all(&rig, &["one", "two", "three"]).await;
    let posts = rig.peer.board().lock().posts.clone();
    assert!(posts.len() == 4 && posts[1] - posts[0] >= Duration::from_secs(5), "{posts:?}");
}

pub async fn an_outage_loses_nothing_and_logs_no_secret<P: Fake>() {
    let mut rig = Rig::<P>::start().await;
    rig.peer.board().lock().faults.extend([Fault::Hangup, Fault::Outage]);
    say_all(&rig, &["one", "two"]).await;
    rig.broker.stop().await;
    assert_eq!(rig.broker.log().matches("delivery retried").count(), 2);
    for (_, secret) in rig.peer.secrets() {
        assert_eq!(files_with(rig.broker.dir.path(), &secret), [rig.broker.home.join(".env")]);
    }
}

pub async fn a_refusal_shows_in_status_and_is_not_retried<P: Fake>() {
    let rig = Rig::<P>::start().await;
    // The owner is told in a chat of this platform, which is refused too.
    rig.peer.board().lock().faults.extend([Fault::Forbidden; 8]);
    rig.say("refused").await;
    let failed =
        async || rig.broker.call("deliveries list", json!({ "status": "failed" })).await.get(0).cloned();
    eventually("a failed delivery", failed).await;
    let listed = async || rig.broker.status().await["problems"].to_string().contains("channel bot, chat");
    until("the problem to be listed", listed).await;
    assert!(!rig.broker.log().contains("delivery retried"));

    rig.peer.board().lock().faults.clear();
    rig.echo("allowed").await;
    until("the problem to go", async || !listed().await).await;
}

pub async fn sends_keep_the_pace<P: Fake>() {
    let rig = Rig::<P>::with("pace = '1500ms'", "").await;
    let asked = std::time::Instant::now();
    say_all(&rig, &["a", "b", "c", "d", "e"]).await;
    // Three may go at once.
    assert!(rig.peer.board().lock().posts[4] - asked >= Duration::from_secs(3));
}

pub async fn malformed_events_hold_up_nothing<P: Fake>() {
    let rig = Rig::<P>::start().await;
    rig.peer.garble().await;
    say_all(&rig, &["still here"]).await;
    assert!(!rig.broker.log().contains("disconnected"));
}

pub async fn a_lost_connection_is_made_again<P: Connected>() {
    let rig = Rig::<P>::start().await;
    rig.echo("before").await;
    rig.peer.disconnect().await;
    rig.echo("after").await;
    assert_eq!(rig.texts().await, ["before", "after"]);
}

pub async fn refused_markup_is_sent_as_plain_text<P: Fake>() {
    let rig = Rig::<P>::start().await;
    rig.peer.board().lock().faults.push_back(Fault::Markup);
    rig.reply_with("**bold** and a < b").await;
    assert_eq!(rig.heard("bold").await.text, "bold and a < b");
    assert_eq!(rig.peer.board().lock().posts.len(), 2);
}

fn with_file<P: Fake>(text: &str) -> Said {
    Said { file: Some(("a.txt".into(), b"abc".into())), ..Said::new(P::HOME, text) }
}

/// The download holds the event between its arrival and the disk.
pub async fn an_event_outlives_a_kill_before_it_is_stored<P: Fake>() {
    let mut rig = Rig::<P>::start().await;
    rig.peer.board().lock().downloads = Downloads::Stalled;
    rig.peer.say(with_file::<P>("early")).await;
    until("the download", async || rig.peer.board().lock().downloads_begun > 0).await;
    rig.broker.kill().await;
    rig.peer.board().lock().downloads = Downloads::Served;
    rig.serve().await;
    rig.heard("early").await;
    rig.echo("late").await;
    assert_eq!(rig.texts().await, ["early", "late"]);
}

pub async fn an_oversized_attachment_gets_a_notice<P: Fake>() {
    let rig = Rig::<P>::start().await;
    rig.peer.board().lock().downloads = Downloads::Endless;
    rig.peer.say(with_file::<P>("look")).await;
    rig.heard("look").await;
    let notice = rig.find(P::HOME, "the notice", |seen| seen.text.starts_with("The attachment")).await;
    assert!(notice.text.contains("larger than"), "{notice:?}");
}
