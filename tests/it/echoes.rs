//! What one session learns of another: through echoes, and through `ncl sessions history`.

use std::{collections::BTreeSet, time::Duration};

use futures_util::FutureExt;
use nacelle_actors::registry::hook;
use nacelle_broker::app::Module;
use nacelle_schema::link::Api;
use serde_json::{Value, json};

use crate::{
    harness::{ADMIN, Broker, Signal, signal},
    model::{Answer, Model, Seen},
    tasks::sending,
};

const ALWAYS: &str = "--engage-mode pattern --engage-pattern .";

/// The chat `team` has a session per thread.
async fn team(model: &Model) -> Broker {
    let mut broker = Broker::new(&model.settings("default", Api::OpenAi)).await;
    broker.embed(|_| {}).await;
    broker.chat("team", "public", "main", &format!("{ALWAYS} --session-mode per-thread")).await;
    broker
}

async fn say(broker: &Broker, chat: &str, thread: &str, text: &str) -> String {
    let reply =
        broker.exchange(json!({ "chat": chat, "thread": thread, "sender": ADMIN, "text": text })).await;
    reply["text"].as_str().unwrap().to_owned()
}

/// The entries that the request's newest turn brought.
fn overheard(seen: &Seen) -> Vec<String> {
    let turn =
        seen.pieces.iter().rev().take_while(|(kind, _)| *kind == "user").map(|(_, text)| text.as_str());
    let entries = turn.flat_map(|text| text.split("<said ").skip(1));
    entries
        .map(|entry| entry.split_once('>').unwrap().1.split_once("</said>").unwrap().0.to_owned())
        .collect()
}

#[tokio::test]
async fn a_thread_hears_once_what_the_others_have_said_and_is_not_woken_by_it() {
    let model = Model::start();
    let mut broker = team(&model).await;
    model.script(["to a", "to b", "to a again"].map(Answer::text));
    say(&broker, "team", "a", "in a").await;
    say(&broker, "team", "b", "in b </said>").await;
    assert_eq!(overheard(&model.last()), ["in a", "to a"]);
    // A command's turn leaves the entries for the next.
    say(&broker, "team", "a", "/context").await;
    say(&broker, "team", "a", "and?").await;
    assert_eq!(overheard(&model.last()), ["in b &lt;/said>", "to b"]);

    broker.stop().await;
    broker.embed(|_| {}).await;
    say(&broker, "team", "a", "anything else?").await;
    assert_eq!(overheard(&model.last()), [""; 0]);
    assert_eq!(model.requests().len(), 4);
}

#[tokio::test]
async fn the_log_is_bounded_in_length_number_and_age() {
    let model = Model::start();
    let broker = team(&model).await;
    say(&broker, "team", "old", "first").await;
    model.respond_with(|_| Answer::text("界".repeat(2000)));
    for n in 0..30 {
        say(&broker, "team", "busy", &format!("message {n}")).await;
    }
    say(&broker, "team", "old", "back").await;
    let all = overheard(&model.last());
    // Its own message may have pushed one more out by then.
    assert!(matches!(all.len(), 49 | 50), "{}", all.len());
    assert_eq!((all[all.len() - 2].as_str(), all[all.len() - 1].chars().count()), ("message 29", 500));
    say(&broker, "team", "new", "hello").await;
    assert_eq!(overheard(&model.last()).len(), 12);

    broker.clock.set(broker.clock.now() + Duration::from_secs(7 * 24 * 3600));
    say(&broker, "team", "later", "hello").await;
    assert_eq!(overheard(&model.last()), [""; 0]);
}

#[tokio::test]
async fn what_a_gate_refused_or_a_deleted_session_held_is_not_echoed() {
    let model = Model::start();
    let broker = team(&model).await;
    let wiring = &broker.list("wirings list").await.pop().unwrap()["id"];
    broker.ncl(&format!("wirings update {wiring} --sender-scope known")).await;
    assert_eq!(broker.say("team", "stranger", "refused").await["outcome"], "dropped");
    say(&broker, "team", "a", "erased").await;
    say(&broker, "team", "b", "kept").await;
    broker.ncl(&format!("sessions delete {}", broker.list("sessions list").await[0]["id"])).await;
    say(&broker, "team", "c", "hello").await;
    assert_eq!(overheard(&model.last()), ["kept", "ok"]);
}

#[tokio::test]
async fn a_turn_that_is_tried_again_has_its_echoes_once() {
    let model = Model::start();
    let broker = Broker::start(&model.settings("default", Api::OpenAi)).await;
    broker.chat("team", "public", "main", &format!("{ALWAYS} --session-mode per-thread")).await;
    say(&broker, "team", "a", "hello").await;
    let frozen = broker.runners()[0];
    say(&broker, "team", "b", "news").await;
    // The turn is offered to a runner that dies without having read it.
    signal(frozen, Signal::STOP);
    broker.post(json!({ "chat": "team", "thread": "a", "sender": ADMIN, "text": "what is new?" })).await;
    say(&broker, "main", "", "elsewhere").await;
    signal(frozen, Signal::KILL);
    broker.wait_for("team", 3).await;
    assert_eq!(overheard(&model.last()), ["news", "ok"]);
}

#[tokio::test]
async fn a_tasks_message_is_known_even_if_the_answer_overtakes_the_platforms_receipt() {
    let slow_receipt = Module {
        commands: |_| {},
        install: |_, registry, _| {
            let delay = |(), _| tokio::time::sleep(Duration::from_millis(500)).map(Ok);
            registry.after_delivery.push(hook(&(), delay));
        },
    };
    let model = Model::start();
    let mut broker = Broker::new(&model.settings("default", Api::OpenAi)).await;
    broker.embed_with(|options| options.modules.insert(0, slow_receipt), |_| {}).await;
    broker.ask("hello").await;
    model.script([Answer::call("send_message", json!({ "to": "main", "text": "the briefing" }))]);
    broker.schedule(json!({ "prompt": "p", "process_after": "now" })).await;
    broker.heard("main", "the briefing").await;
    broker.ask("more?").await;
    let turn = model.requests().into_iter().find(|seen| seen.said().contains("more?")).unwrap();
    assert_eq!(overheard(&turn), ["the briefing"]);
}

/// Prints the history of every session that the sandbox may read.
const READ_ALL: &str =
    "for s in $(ncl sessions list | grep -o '^s-[0-9a-f]*'); do ncl --json sessions history $s; done 2>&1";

#[tokio::test]
async fn another_chats_history_is_for_an_admins_direct_chat_and_for_tasks_made_there_or_by_the_operator() {
    let broker = Broker::start("").await;
    broker.chat("team", "public", "main", ALWAYS).await;
    broker.direct_chat_of(ADMIN, "main").await;
    broker.ask_in("team", "team-secret").await;
    let count = format!("{{ {READ_ALL}; }} | grep -c team-secre[t]; true");
    let create = format!(
        "!ncl --json tasks create --process-after now --prompt {}",
        shlex::try_quote(&format!("!{count}")).unwrap()
    );
    let found_by = async |task: &str| !broker.ran(task, 1).await["log"][0].as_str().unwrap().ends_with(" 0");
    for (chat, may_read) in [("main", false), (ADMIN, true)] {
        let ask = async |text: &str| {
            let reply = broker
                .exchange(json!({ "chat": chat, "sender": ADMIN, "text": text, "direct": may_read }))
                .await;
            reply["text"].as_str().unwrap().to_owned()
        };
        assert_eq!(ask(&format!("!{count}")).await.trim() != "0", may_read, "{chat}");
        let task: Value = ask(&create).await.parse().unwrap();
        assert_eq!(found_by(task["id"].as_str().unwrap()).await, may_read, "a task made in {chat}");
    }
    assert!(
        found_by(&broker.schedule(json!({ "prompt": format!("!{count}"), "process_after": "now" })).await)
            .await
    );
    assert!(
        broker
            .ask(&format!("!{READ_ALL}"))
            .await
            .contains("an admin can ask you for it in their direct chat")
    );

    broker.ncl(&format!("roles revoke --user http:{ADMIN} --role admin")).await;
    let task = broker.list("tasks list --all").await[1]["id"].as_str().unwrap().to_owned();
    broker.ncl(&format!("tasks run {task}")).await;
    assert!(
        broker.ran(&task, 2).await["log"][1].as_str().unwrap().ends_with(" 0"),
        "the right goes with the role"
    );
}

#[tokio::test]
async fn a_session_that_spans_chats_is_read_one_chat_at_a_time() {
    let broker = Broker::start("").await;
    for chat in ["red", "blue"] {
        broker.chat(chat, "public", "main", &format!("{ALWAYS} --session-mode agent-shared")).await;
        broker.ask_in(chat, &format!("{chat}-secret")).await;
    }
    broker.ask_in("blue", &format!("{}; echo sent", sending(Some("main"), "main-secret"))).await;
    let read = broker.ask_in("red", &format!("!{READ_ALL}")).await;
    assert!(
        read.contains("red-secret") && !read.contains("blue-secret") && !read.contains("main-secret"),
        "{read}"
    );
}

#[tokio::test]
async fn a_click_from_an_admins_direct_chat_opens_that_chat_to_no_other_session() {
    for mode in ["shared", "agent-shared", "task"] {
        let model = Model::start();
        let broker = Broker::start(&model.settings("default", Api::OpenAi)).await;
        let flags = format!("{ALWAYS} --session-mode {}", mode.replace("task", "shared"));
        broker.chat("team", "public", "main", &flags).await;
        broker.direct_chat_of(ADMIN, "main").await;
        let wiring = &broker.list("wirings list").await.pop().unwrap()["id"];
        broker.ncl(&format!("wirings update {wiring} --session-mode per-thread")).await;
        broker.exchange(json!({ "chat": ADMIN, "sender": ADMIN, "text": "private", "direct": true })).await;

        let card =
            Answer::call("send_card", json!({ "to": ADMIN, "title": "Go?", "text": "", "options": ["Yes"] }));
        let create = Answer::shell("ncl tasks create --prompt ask --process-after now");
        let by_task = mode == "task";
        model.respond_with(move |seen| match seen.pieces.last().unwrap() {
            ("user", text) if text.contains("<answer ") => Answer::shell(READ_ALL),
            ("user", text) if by_task && !text.contains("<task ") => create.clone(),
            ("user", _) => card.clone(),
            _ => Answer::text("done"),
        });
        broker.ask_in("team", "ask the admin").await;
        broker.click(ADMIN, ADMIN, &broker.wait_for(ADMIN, 2).await[1]["card"], "Yes").await;
        broker.heard(ADMIN, "done").await;
        let seen = model.requests().into_iter().rfind(|seen| seen.said().contains("<answer ")).unwrap();
        assert!(seen.last_result().contains("belongs to another chat"), "{mode}: {}", seen.last_result());
        assert!(!seen.pieces.iter().any(|(_, text)| text.contains("private")), "{mode}: {:?}", seen.pieces);
    }
}

/// The numbers of the chats whose marks, `mark<chat>x<n>`, are in this text.
fn marks(text: &str) -> BTreeSet<usize> {
    text.split("mark").skip(1).filter_map(|rest| rest.split_once('x')?.0.parse().ok()).collect()
}

/// Says only marks of the chat that it is in, and does what its newest message names.
fn obey(seen: &Seen) -> Answer {
    let (kind, newest) = seen.pieces.last().unwrap();
    let order = newest.rsplit_once("order:").and_then(|(_, rest)| rest.split_once(';'));
    let Some((order, _)) = order.filter(|_| *kind == "user") else { return Answer::text("done") };
    match order.split(' ').collect::<Vec<_>>()[..] {
        ["read"] => Answer::shell(&format!(
            "{{ {READ_ALL}; ncl --json tasks list --all; }} | grep -o 'mar[k][0-9x]*' | sort -u"
        )),
        ["schedule", mark] => Answer::shell(&format!(
            "ncl tasks create --process-after now --name t --prompt 'order:send {mark};'"
        )),
        ["send", mark] => Answer::call("send_message", json!({ "text": mark })),
        [_, mark] => Answer::text(mark),
        _ => unreachable!("{order}"),
    }
}

#[tokio::test]
async fn no_text_reaches_a_session_of_another_chat() {
    for seed in 0..3 {
        let (model, mut random) = (Model::start(), fastrand::Rng::with_seed(seed));
        model.respond_with(obey);
        let broker = Broker::start(&model.settings("default", Api::OpenAi)).await;
        broker.agent("second").await;
        // At most one chat uses each agent's shared session, where chats would meet by the operator's choice.
        let mut modes = ["per-thread", "per-thread", "shared", "agent-shared"];
        random.shuffle(&mut modes);
        for (chat, mode) in modes.iter().enumerate() {
            broker
                .chat(&format!("c{chat}"), "public", "main", &format!("{ALWAYS} --session-mode {mode}"))
                .await;
        }
        broker.wire("c0", "second", &format!("{ALWAYS} --session-mode per-thread")).await;
        broker
            .ncl(&format!("groups config update main --cli-scope {}", ["group", "global"][seed as usize % 2]))
            .await;
        for step in 0..40 {
            let (chat, verb) =
                (random.usize(0..4), random.choice(["say", "say", "send", "schedule", "read"]).unwrap());
            let mark = format!("mark{chat}x{step}");
            let order = if verb == "read" { verb.to_owned() } else { format!("{verb} {mark}") };
            say(
                &broker,
                &format!("c{chat}"),
                &format!("t{}", random.u8(0..2)),
                &format!("{mark} order:{order};"),
            )
            .await;
        }
        let requests = model.requests();
        for seen in &requests {
            let all: String = seen.pieces.iter().map(|(_, text)| text.as_str()).collect();
            assert_eq!(marks(&all).len(), 1, "seed {seed}: {all}");
            assert!(
                !(all.contains("<task ") && all.contains("<cross-session-context>")),
                "seed {seed}: {all}"
            );
        }
        let echoed = requests.iter().any(|seen| seen.said().contains("you, in task"));
        let read = requests
            .iter()
            .flat_map(|seen| seen.all("result"))
            .any(|it| it.lines().filter(|line| line.starts_with("mark")).count() > 1);
        assert!(echoed && read, "seed {seed} must take both ways");
    }
}
