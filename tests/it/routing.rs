//! Which agent gets which message, in which session.

use nacelle_actors::{
    adapter::{Event, Threads},
    policy::engage::{self, Decision, Facts, Gates, Rule, Standing},
    store::{chats, people::DropReason},
};
use nacelle_broker::modules::permissions::GATES;
use nacelle_schema::{
    AgentId, Timestamp,
    entities::{Chat, EngageMode, IgnoredMessagePolicy, SenderScope, UnknownSenderPolicy, Wiring},
};
use serde_json::{Value, json};

use crate::harness::{ADMIN, Broker, files_with, texts};

fn chat_and_wiring() -> (Chat, Wiring) {
    let chat = chats::new("http", "http", "team", Timestamp(0));
    (chat.clone(), Wiring::new(chat.id, AgentId::random(), Timestamp(0)))
}

#[test]
fn the_decision_over_every_combination() {
    use {Decision::*, EngageMode::*, SenderScope::*, Standing::*, UnknownSenderPolicy::*};
    // Whether each message engages: chatter, a match, a mention, a direct message, chatter in an engaged thread.
    let messages = [
        ("hi", false, false, false),
        ("bot hi", false, false, false),
        ("hi", true, false, false),
        ("hi", false, true, false),
        ("", false, false, true),
    ];
    let modes = [
        (Pattern, "^bot", [false, true, false, false, false]),
        (Pattern, ".", [true, true, true, true, true]),
        (Mention, "^bot", [false, false, true, true, false]),
        (MentionSticky, "^bot", [false, false, true, true, true]),
    ];
    // What a stranger gets when engaging, and when accumulating. Members and admins always pass.
    let (engage, unknown) = (Engage { pattern_failed: false }, Refuse(DropReason::UnknownSender));
    let gates = [
        (Public, All, engage, Accumulate),
        (Public, Known, Refuse(DropReason::SenderScope), Accumulate),
        (Strict, All, unknown, Ignore),
        (Strict, Known, unknown, Ignore),
        (RequestApproval, All, unknown, Ignore),
        (RequestApproval, Known, unknown, Ignore),
    ];
    let (chat, wiring) = chat_and_wiring();
    for (engage_mode, pattern, engages) in modes {
        for ((text, mention, direct, thread_engaged), engages) in messages.into_iter().zip(engages) {
            for (unknown_sender_policy, sender_scope, when_engaged, when_not) in gates {
                for (standing, engaged, context) in [
                    (Stranger, when_engaged, when_not),
                    (Member, engage, Accumulate),
                    (Admin, engage, Accumulate),
                ] {
                    for (policy, ignored) in
                        [(IgnoredMessagePolicy::Drop, Ignore), (IgnoredMessagePolicy::Accumulate, context)]
                    {
                        let engage_pattern = Some(pattern.into());
                        let wiring = Wiring {
                            engage_mode,
                            engage_pattern,
                            sender_scope,
                            ignored_message_policy: policy,
                            ..wiring.clone()
                        };
                        let (event, chat) = (
                            Event { text: text.into(), mention, direct, ..Event::default() },
                            Chat { unknown_sender_policy, ..chat.clone() },
                        );
                        let decision = engage::decide(
                            &event,
                            &chat,
                            &Rule::new(wiring.clone()),
                            Facts { standing, thread_engaged },
                            &GATES,
                        );
                        assert_eq!(
                            decision,
                            if engages { engaged } else { ignored },
                            "{event:?} {wiring:?} {unknown_sender_policy} {standing:?}"
                        );
                    }
                }
            }
        }
    }
    let (event, facts) =
        (Event { mention: true, ..Event::default() }, Facts { standing: Stranger, thread_engaged: false });
    assert_eq!(
        engage::decide(&event, &chat, &Rule::new(wiring), facts, &Gates::default()),
        engage,
        "a missing gate allows"
    );
}

#[test]
fn a_thread_counts_only_if_wiring_and_channel_allow() {
    let (event, (_, wiring)) = (Event { thread: Some("t".into()), ..Event::default() }, chat_and_wiring());
    for (channel, counts) in [
        (Threads::Unsupported, [false; 3]),
        (Threads::OffByDefault, [false, true, false]),
        (Threads::OnByDefault, [true, true, false]),
    ] {
        let counted = [None, Some(true), Some(false)]
            .map(|threads| engage::thread(&event, &Wiring { threads, ..wiring.clone() }, channel).is_some());
        assert_eq!(counted, counts, "{channel:?}");
    }
}

#[tokio::test]
async fn a_refused_senders_content_reaches_no_session() {
    let mut broker = Broker::start("").await;
    let mut random = fastrand::Rng::with_seed(3);
    let mut pick = |choices: &[&'static str]| choices[random.usize(..choices.len())];
    let (mut refused, mut admitted) = (Vec::new(), Vec::new());
    broker.agent("second").await;
    broker.ncl("members add --user http:member --group main").await;
    broker.ncl("roles grant --user http:deputy --role admin --group second").await;
    for chat in 0..16 {
        let (chat, policy, agent) = (
            format!("chat{chat}"),
            pick(&["public", "strict", "request_approval"]),
            pick(&["main", "second"]),
        );
        let (scope, mode) = (pick(&["all", "known"]), pick(&["pattern", "mention", "mention-sticky"]));
        let flags = format!(
            "--sender-scope {scope} --engage-mode {mode} --engage-pattern ^go --ignored-message-policy {} --session-mode {}",
            pick(&["drop", "accumulate"]),
            pick(&["shared", "per-thread", "agent-shared"])
        );
        broker.chat(&chat, policy, agent, &flags).await;
        for number in 0..20 {
            let (sender, marker) =
                (pick(&["stranger", "member", "deputy", ADMIN]), format!("<{chat}-{number}>"));
            let (start, mention) = (pick(&["go", "hm", "/other"]), pick(&["yes", "no"]) == "yes");
            let file = json!({ "name": "f", "data": base64::Engine::encode(&base64::prelude::BASE64_STANDARD, &marker) });
            let text = format!("{start} {marker}");
            broker.post(json!({ "chat": chat, "sender": sender, "text": text, "mention": mention, "thread": pick(&["a", "b"]), "attachments": [file] })).await;
            let known = [(ADMIN, agent), ("member", "main"), ("deputy", "second")].contains(&(sender, agent));
            let engages = if mode == "pattern" { start == "go" } else { mention };
            if !known && (policy != "public" || (scope == "known" && engages)) {
                refused.push(marker);
            } else if engages {
                admitted.push(marker);
            }
        }
    }
    broker.stop().await;
    assert!(refused.len() > 50 && admitted.len() > 50);
    let files = files_with(&broker.home.join("sessions"), "<chat");
    let stored: String = files
        .iter()
        .map(|file| String::from_utf8_lossy(&std::fs::read(file).unwrap()).into_owned())
        .collect();
    assert_eq!(refused.iter().find(|marker| stored.contains(*marker)), None);
    assert_eq!(admitted.iter().find(|marker| !stored.contains(*marker)), None);
}

fn in_thread(chat: &str, thread: &str, mention: bool) -> Value {
    json!({ "chat": chat, "sender": "ann", "text": format!("{chat} {thread}"), "thread": thread, "mention": mention })
}

#[tokio::test]
async fn each_session_mode_answers_every_thread_in_its_own() {
    let broker = Broker::start("").await;
    for (mode, sessions) in [("shared", 2), ("per-thread", 4), ("agent-shared", 1)] {
        broker.agent(mode).await;
        let chats = [format!("{mode}1"), format!("{mode}2")];
        for chat in &chats {
            broker.chat(chat, "public", mode, &format!("--session-mode {mode}")).await;
        }
        let questions = chats
            .iter()
            .flat_map(|chat| ["a", "b"].map(|thread| broker.exchange(in_thread(chat, thread, true))));
        for reply in futures_util::future::join_all(questions).await {
            assert!(
                reply["text"].as_str().unwrap().ends_with(&format!(" {}", reply["thread"].as_str().unwrap())),
                "{reply}"
            );
        }
        assert_eq!(broker.list(&format!("sessions list --group {mode}")).await.len(), sessions, "{mode}");
    }
    broker.chat("flat", "public", "main", "--session-mode per-thread --threads false").await;
    assert_eq!(broker.exchange(in_thread("flat", "a", true)).await["thread"], Value::Null);
}

#[tokio::test]
async fn a_mention_sticks_to_its_thread_but_context_does_not() {
    let mut broker = Broker::start("").await;
    broker
        .chat(
            "team",
            "public",
            "main",
            "--engage-mode mention-sticky --session-mode per-thread --ignored-message-policy accumulate",
        )
        .await;
    let reason =
        async |broker: &Broker, thread| broker.post(in_thread("team", thread, false)).await["reason"].take();
    assert_eq!([reason(&broker, "a").await, reason(&broker, "a").await], ["accumulated", "accumulated"]);
    broker.post(in_thread("team", "a", true)).await;
    broker.kill().await;
    broker.serve().await;
    assert_eq!([reason(&broker, "a").await, reason(&broker, "b").await], [Value::Null, "accumulated".into()]);
    broker.ncl(&format!("sessions close {}", broker.list("sessions list").await[0]["id"])).await;
    assert_eq!(reason(&broker, "a").await, "accumulated");
}

#[tokio::test]
async fn agents_in_one_chat_engage_independently_and_changes_apply_at_once() {
    let broker = Broker::start("").await;
    broker.agent("ops").await;
    let wiring = broker.chat("team", "public", "main", "--engage-pattern '(?i)^(?=.*main)'").await;
    broker.wire("team", "ops", "--engage-pattern ops").await;
    assert_eq!(broker.say("team", "ann", "neither").await["reason"], "not_engaged");
    assert_eq!(
        broker.exchange(json!({ "chat": "team", "sender": "ann", "text": "ops?" })).await["agent"],
        "ops"
    );
    broker.say("team", "ann", "MAIN and ops").await;
    let mut agents: Vec<_> =
        broker.wait_for("team", 3).await.iter().map(|reply| reply["agent"].to_string()).collect();
    agents.sort();
    assert_eq!(agents, ["\"main\"", "\"ops\"", "\"ops\""]);

    broker.ncl(&format!("wirings update {} --engage-pattern other", wiring["id"])).await;
    assert_eq!(
        [
            &broker.say("team", "ann", "main").await["outcome"],
            &broker.say("team", "ann", "other").await["outcome"]
        ],
        ["dropped", "stored"]
    );
    broker.ncl(&format!("wirings delete {}", wiring["id"])).await;
    assert_eq!(broker.say("team", "ann", "other").await["outcome"], "dropped");
}

#[tokio::test]
async fn changing_one_wiring_reloads_only_its_chat_in_order_of_priority() {
    let mut broker = Broker::new("").await;
    broker.embed(|_| {}).await;
    let first = broker.chat("team", "public", "main", "").await;
    broker.agent("ops").await;
    let second = broker.wire("team", "ops", "--priority -1").await;
    let entry = |chat| broker.app().hub.directory.chat_at("http", chat).unwrap();
    let leader = || entry("team").rules[0].wiring.id.to_string();
    let untouched = entry("main");
    assert_eq!(leader(), first["id"]);
    broker.ncl(&format!("wirings update {} --priority 5", second["id"])).await;
    assert_eq!(leader(), second["id"]);
    assert!(std::sync::Arc::ptr_eq(&untouched, &entry("main")));
    broker.stop().await;
}

#[tokio::test]
async fn unwired_chatter_leaves_no_trace() {
    let broker = Broker::start("").await;
    assert_eq!(broker.say("elsewhere", "passer-by", "hello").await["outcome"], "dropped");
    assert!(
        files_with(broker.dir.path(), "elsewhere").is_empty()
            && files_with(broker.dir.path(), "passer-by").is_empty()
    );
}

#[tokio::test]
async fn a_pattern_that_fails_at_run_time_engages_and_the_owner_is_told_once() {
    let broker = Broker::start("").await;
    broker.ncl("roles grant --user http:boss --role owner").await;
    broker.chat("team", "public", "main", r"--engage-pattern '^(a|b|ab)*\1(?=c)'").await;
    for _ in 0..2 {
        broker.ask_in("team", &"ab".repeat(40)).await;
    }
    broker.heard("boss", "engage pattern").await;
    broker.ask("/help").await;
    assert_eq!(broker.messages("boss").await.len(), 1);
}

#[tokio::test]
async fn the_command_gate_answers_without_waking_a_sandbox() {
    let broker = Broker::start("").await;
    for (text, reason) in [
        ("/start", "help"),
        (" /HELP@bot", "help"),
        ("/login x", "filtered_command"),
        ("/Clear", "permission_denied"),
        ("/upload-trace", "permission_denied"),
    ] {
        let receipt = broker.say("main", "ann", text).await;
        assert_eq!((&receipt["outcome"], &receipt["reason"]), (&"handled".into(), &reason.into()), "{text}");
    }
    let answers = broker.wait_for("main", 4).await;
    assert!(texts(&answers)[0].contains("/stop") && texts(&answers)[2].starts_with("Permission denied"));
    assert!(broker.list("sessions list").await.is_empty() && broker.runners().is_empty());

    assert_eq!(broker.ask("/deploy now").await, "/deploy now");
    assert_eq!(broker.ask("!touch notes.md; echo ok").await.trim(), "ok");
    assert!(broker.ask(" /FILES@bot").await.contains("notes.md"));
    broker.chat("closed", "strict", "main", "--engage-pattern .").await;
    assert_eq!(broker.say("closed", "eve", "/help").await["reason"], "unknown_sender");
}
