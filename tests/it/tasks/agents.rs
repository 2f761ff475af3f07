//! Tasks that agents make and manage.

use nacelle_schema::link::Api;
use serde_json::{Value, json};

use super::{OWNER, at, broker_at, id, sending};
use crate::{
    harness::{ADMIN, Broker, texts},
    model::{Answer, Model},
};

const ALWAYS: &str = "--engage-mode pattern --engage-pattern .";

/// What `ncl --json` prints in the sandbox that answers this chat, or its error.
async fn inside(broker: &Broker, chat: &str, line: &str) -> Result<Value, String> {
    let reply = broker.ask_in(chat, &format!("!ncl --json {line}")).await;
    reply.parse().map_err(|_| reply)
}

async fn listed(broker: &Broker, chat: &str) -> Vec<String> {
    inside(broker, chat, "tasks list").await.unwrap().as_array().unwrap().iter().map(id).collect()
}

#[tokio::test]
async fn a_models_task_fires_after_a_restart_and_the_chat_knows_what_it_sent() {
    let model = Model::start();
    let mut broker = Broker::new(&model.settings("default", Api::Anthropic)).await;
    broker.clock.set(at("2027-01-07 12:00"));
    broker.embed(|_| {}).await;
    let create =
        ["tasks", "create", "--name", "brief", "--prompt", "Send the news", "--recurrence", "0 9 * * 1-5"];
    model.script([Answer::call("ncl", json!({ "args": create })), Answer::text("Scheduled.")]);
    assert_eq!(broker.ask("Every weekday at 9, brief me").await, "Scheduled.");
    assert!(model.last().system.contains("tasks create"));
    assert!(model.last().last_result().contains("2027-01-11T09:00:00Z"), "{}", model.last().last_result());

    broker.stop().await;
    broker.clock.set(at("2027-01-08 09:05"));
    let briefing = format!("1. Rain. {} 2. The bridge is closed.", "More rain. ".repeat(200));
    model.script([Answer::call("send_message", json!({ "text": briefing })), Answer::text("Briefed.")]);
    broker.embed(|_| {}).await;
    broker.heard("main", "The bridge is closed").await;
    let run = model.request(2).await.said();
    assert!(run.contains("late=\"true\">Send the news</task>") && !run.contains("brief me"), "{run}");
    model.request(3).await;

    broker.ask("Tell me more about the second item").await;
    let said = model.last().said();
    let (_, context) = said.split_once("<cross-session-context>").expect(&said);
    assert!(context.contains(&briefing) && !said.contains("Briefed."), "{said}");
    assert_eq!(texts(&broker.messages("main").await), ["Scheduled.", &briefing, "ok"]);
}

#[tokio::test]
async fn a_gate_that_stays_shut_costs_no_model_call_and_an_outage_is_no_script_failure() {
    let model = Model::start();
    let broker = Broker::start(&model.settings("default", Api::OpenAi)).await;
    let args =
        json!({ "prompt": "p", "recurrence": "@yearly", "process_after": "now", "script": super::SLEEP });
    let task = broker.schedule(args).await;
    assert_eq!(broker.ran(&task, 1).await["last_run"], "gated");
    assert!(model.requests().is_empty());

    model.respond_with(|_| Answer::Fails(402, "no credit"));
    let script = r#"echo '{"wakeAgent": true, "data": {"new": 3}}'"#;
    broker.call("tasks update", json!({ "id": task, "script": script, "process_after": "now" })).await;
    assert_eq!(broker.ran(&task, 2).await["last_run"], "failed");
    assert!(model.last().said().contains(r#"<script-data>{"new":3}"#));
}

#[tokio::test]
async fn the_operators_task_learns_in_time_that_it_must_name_a_destination() {
    let model = Model::start();
    let broker = Broker::start(&model.settings("default", Api::OpenAi)).await;
    let send = |to: Option<&str>| Answer::call("send_message", json!({ "text": "tea", "to": to }));
    model.script([send(None), send(Some("main"))]);
    broker.ran(&broker.schedule(json!({ "prompt": "p", "process_after": "now" })).await, 1).await;
    assert!(model.request(1).await.last_result().contains("one of [main, terminal]"));
    assert_eq!(texts(&broker.wait_for("main", 1).await), ["tea"]);
}

#[tokio::test]
async fn a_chat_manages_only_its_own_tasks_unless_it_is_an_admins() {
    for mode in ["shared", "per-thread", "agent-shared"] {
        let broker = broker_at("2027-01-07 12:00").await;
        let mut tasks = Vec::new();
        for chat in ["red", "blue"] {
            broker.chat(chat, "public", "main", &format!("{ALWAYS} --session-mode {mode}")).await;
            tasks.push(id(&inside(&broker, chat, "tasks create --prompt p --recurrence @daily")
                .await
                .unwrap()));
        }
        tasks.push(broker.schedule(json!({ "prompt": "p", "recurrence": "@daily" })).await);
        assert_eq!(listed(&broker, "red").await, tasks[..1], "{mode}");
        assert_eq!(listed(&broker, "blue").await, tasks[1..2], "{mode}");
        let verbs = "get pause resume run cancel delete 'update --prompt x' 'append-log --text x'";
        let all = format!(
            "!for v in {verbs}; do for t in {}; do ncl tasks $v $t; done; done",
            tasks[1..].join(" ")
        );
        assert_eq!(broker.ask_in("red", &all).await.matches("not found").count(), 16, "{mode}");

        let direct =
            json!({ "chat": OWNER, "sender": OWNER, "text": "!ncl --json tasks list", "direct": true });
        let seen: Vec<Value> =
            serde_json::from_str(broker.exchange(direct).await["text"].as_str().unwrap()).unwrap();
        assert_eq!(seen.iter().map(id).collect::<Vec<_>>(), tasks, "{mode}");
    }
}

#[tokio::test]
async fn a_task_sends_to_the_thread_that_made_it_and_can_end_itself() {
    let broker = broker_at("2027-01-07 12:00").await;
    let prompt =
        format!("{}; ncl tasks delete; ncl tasks cancel >/dev/null; echo last words", sending(None, "ping"));
    let line = format!(
        "!ncl --json tasks create --recurrence @daily --prompt {}",
        shlex::try_quote(&prompt).unwrap()
    );
    let made =
        broker.exchange(json!({ "chat": "main", "thread": "t1", "sender": ADMIN, "text": line })).await;
    let task = id(&made["text"].as_str().unwrap().parse().unwrap());
    broker.skip_to_next(&task).await;
    let ended = broker.ran(&task, 1).await;
    assert_eq!((&ended["status"], &ended["last_run"]), (&json!("cancelled"), &json!("completed")));
    let log = ended["log"].to_string();
    assert!(log.contains("would erase its run") && log.contains("last words"), "{log}");
    assert_eq!(broker.wait_for("main", 2).await[1]["thread"], "t1");
}

#[tokio::test]
async fn an_agent_is_kept_from_the_past_from_other_agents_and_from_scheduling_without_end() {
    let broker = broker_at("2027-01-07 12:00").await;
    broker.agent("other").await;
    let refusal = async |flags: &str| {
        inside(&broker, "main", &format!("tasks create --prompt p {flags}")).await.unwrap_err()
    };
    assert!(refusal("--process-after '2026-01-08 09:00'").await.contains("it is now 2027-01-07T12:"));
    assert!(refusal("--process-after now --group other").await.contains("not found"));
    broker.ncl("groups config update main --cli-scope global").await;
    assert!(refusal("--process-after now --group other").await.contains("direct chat of one of its admins"));

    let many = "!for n in $(seq 101); do ncl tasks create --prompt p --recurrence @daily >/dev/null; done";
    assert_eq!(broker.ask(many).await.matches("has 100 tasks already").count(), 1);
}
