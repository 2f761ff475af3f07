//! Text in and out, and the settings that every channel has.

use nacelle_schema::link::Api;

use crate::{
    channels::{
        peer::{Peer, Said, Who},
        rig::{INSTANCE, Rig, UNPACED, table, variable},
    },
    harness::{eventually, until},
    model::{Answer, Model},
};

pub async fn a_message_is_answered_once_also_across_a_restart<P: Peer>() {
    let mut rig = Rig::<P>::start().await;
    rig.echo("first").await;
    rig.broker.stop().await;
    rig.serve().await;
    rig.echo("second").await;
    assert_eq!(rig.texts().await, ["first", "second"]);
}

pub async fn awkward_text_arrives_intact<P: Peer>() {
    let rig = Rig::<P>::start().await;
    for text in ["https://example.com/a_b", "a < b && c", "<b>界</b> snake_case_name"] {
        assert_eq!(rig.echo(text).await.text.trim(), text);
    }
    rig.reply_with("unclosed:\n```rust\nif a < b && *c {").await;
    rig.heard("if a < b && *c {").await;
}

pub async fn long_replies_are_split_and_rejoin<P: Peer>() {
    let rig = Rig::<P>::start().await;
    let code: String = (0..500).map(|line| format!("let x{line:03} = a < b;\n")).collect();
    for (markdown, shown) in [("🙂".repeat(4500), "🙂".repeat(4500)), (format!("```\n{code}```"), code)] {
        let before = rig.texts().await.len();
        rig.reply_with(&markdown).await;
        let expected = shown.replace('\n', "");
        let joined = async || rig.texts().await[before..].concat().replace(['\r', '\n'], "");
        until("every part", async || joined().await.len() >= expected.len()).await;
        assert_eq!(joined().await, expected);
    }
    for text in rig.texts().await {
        assert!(P::LIMIT.is_none_or(|limit| limit.measure(&text) <= limit.max()), "{text}");
    }
}

pub async fn a_missing_secret_shows_in_status_and_stops_nothing<P: Peer>() {
    let mut rig = Rig::<P>::configured("", "").await;
    let Some((key, _)) = rig.peer.secrets().into_iter().next() else { panic!("this case needs a secret") };
    for (key, value) in rig.peer.secrets().into_iter().skip(1) {
        rig.broker.secret(&variable(INSTANCE, key), &format!("'{value}'"));
    }
    rig.broker.serve().await;
    rig.broker.channel(INSTANCE, "down").await;
    let remedy = format!("{} is not set: add it to .env", variable(INSTANCE, key));
    assert!(rig.broker.text("status").await.contains(&remedy));
    assert_eq!(rig.broker.ask("hello").await, "hello");
}

pub async fn a_disabled_channel_does_not_start<P: Peer>() {
    let mut rig = Rig::<P>::configured("enabled = false", "").await;
    rig.broker.keep_secrets(&rig.peer, INSTANCE);
    rig.broker.serve().await;
    let status = rig.broker.status().await;
    assert!(status["channels"].as_array().unwrap().iter().all(|channel| channel["instance"] != INSTANCE));
}

pub async fn a_wrong_token_shows_in_status<P: Peer>() {
    let mut rig = Rig::<P>::configured("", "").await;
    rig.broker.keep_secrets(&rig.peer, INSTANCE);
    let (key, token) = rig.peer.secrets().remove(0);
    let (name, wrong) = (variable(INSTANCE, key), format!("{token}wrong"));
    rig.broker.env.push((name.clone(), wrong.clone()));
    rig.broker.serve().await;
    let cause = rig.broker.channel(INSTANCE, "down").await["cause"].to_string();
    assert!(cause.contains(&name), "the remedy is missing: {cause}");
    let log = rig.broker.log();
    assert!(log.contains("next attempt in 600s") && !log.contains(&wrong) && !cause.contains(&wrong));
}

pub async fn two_instances_keep_apart<P: Peer>() {
    let other = P::start().await;
    let mut rig = Rig::<P>::configured(UNPACED, &table(&other, "other", UNPACED)).await;
    rig.broker.keep_secrets(&rig.peer, INSTANCE);
    rig.broker.keep_secrets(&other, "other");
    rig.serve().await;
    rig.broker.channel("other", "connected").await;
    other.meet(&rig.broker, "other").await;
    rig.broker.wire_room(&rig.peer, INSTANCE, P::HOME).await;
    rig.broker.wire_room(&other, "other", P::HOME).await;

    other.say(Said::new(P::HOME, "there")).await;
    rig.echo("here").await;
    let there = eventually("an answer", async || other.seen(P::HOME).await.pop()).await;
    assert_eq!((there.text.trim(), rig.texts().await), ("there", vec!["here".to_owned()]));
}

pub async fn other_bots_are_ignored<P: Peer>() {
    let rig = Rig::<P>::start().await;
    rig.peer.say(Said { who: Who::OtherBot, ..Said::new(P::HOME, "beep") }).await;
    rig.echo("one").await;
    rig.echo("two").await;
    assert_eq!(rig.texts().await, ["one", "two"]);
}

pub async fn a_quoted_message_reaches_the_agent<P: Peer>() {
    let model = Model::start();
    model.script([Answer::text("the original")]);
    let rig = Rig::<P>::with(UNPACED, &model.settings("default", Api::OpenAi)).await;
    rig.say("hello").await;
    let quote = Some(rig.heard("the original").await);
    rig.peer.say(Said { quote, ..Said::new(P::HOME, "about that") }).await;
    let asked = model.request(1).await.body["messages"].as_array().unwrap().last().unwrap().to_string();
    assert!(asked.contains("about that") && asked.contains("the original"), "{asked}");
}
