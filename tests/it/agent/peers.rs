//! Real programs in the sandbox, which `.ci/peers/agents.sh` installs, on the scripted model.

use nacelle_schema::link::Api;
use serde_json::json;

use super::{is_running, put, restart_sandbox, start, turn, use_tool};
use crate::{
    harness::{ADMIN, Broker, files_with, texts, until},
    model::{Answer, Model, Seen},
};

const BIN: &str = "/usr/local/lib/nacelle-peers/agents/bin";
const KEY: &str = "key-that-stays-in-the-gateway";

/// With a second model, `spare`, on the same server.
async fn start_outside(api: Api, provider: &str, program: &str) -> (Broker, Model) {
    let model = Model::start();
    model.require_key(KEY);
    let tables = ["default", "spare"].map(|name| model.settings(name, api) + "key_env = 'MODEL_KEY'\n");
    let mut broker = Broker::new(&tables.concat()).await;
    broker.secret("MODEL_KEY", KEY);
    broker.serve().await;
    broker.ncl(&format!("groups config update main --provider {provider} --command {BIN}/{program}")).await;
    broker.ncl("groups update main --instructions 'Answer in verse.'").await;
    (broker, model)
}

/// These programs also make calls of their own, without tools, such as for a title.
fn in_order(model: &Model, answers: impl IntoIterator<Item = Answer, IntoIter: Send + 'static>) {
    let mut answers = answers.into_iter();
    model.respond_with(move |seen| {
        if seen.tools.is_empty() { None } else { answers.next() }.unwrap_or(Answer::text("ok"))
    });
}

fn last_step(model: &Model) -> Seen {
    model.requests().into_iter().rfind(|seen| !seen.tools.is_empty()).unwrap()
}

#[tokio::test]
#[ignore = "needs .ci/peers/agents.sh"]
async fn mcp_server_time_answers_a_call() {
    let (broker, model) = start().await;
    broker.ncl(&format!("groups config add-mcp-server main --name time --command '{BIN}/mcp-server-time --local-timezone UTC'")).await;
    let input = json!({"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"});
    let result = use_tool(&broker, &model, "time__convert_time", input).await;
    assert!(result.contains("T21:00:00+09:00"), "{result}");
}

#[tokio::test]
#[ignore = "needs .ci/peers/agents.sh"]
async fn claude_code_uses_both_sets_of_tools_and_resumes() {
    let (broker, model) = start_outside(Api::Anthropic, "claude", "claude").await;
    let send = Answer::call("mcp__nacelle__send_message", json!({"text": "working"}));
    in_order(
        &model,
        [Answer::call("Bash", json!({"command": "env > env.txt; pwd"})), send, Answer::text("finished")],
    );
    assert_eq!(turn(&broker, "FIRST").await.1, ["working", "finished"]);
    let seen = last_step(&model);
    assert!(
        seen.system.contains("Answer in verse.") && seen.all("result")[0].starts_with("/workspace/agent")
    );
    assert!(broker.workspace("main").join("env.txt").exists());
    assert_eq!(files_with(&broker.home, KEY), [broker.home.join(".env")]);
    let audit = broker.text("audit list").await;
    assert!(audit.contains("Bash") && audit.matches("send_message").count() == 1, "{audit}");

    assert_eq!(turn(&broker, "SECOND").await.1, ["ok"]);
    restart_sandbox(&broker).await;
    assert_eq!(turn(&broker, "THIRD").await.1, ["ok"]);
    assert_eq!(last_step(&model).all("call").len(), 2, "its own transcript has the calls");
    assert_eq!(last_step(&model).said().matches(">SECOND<").count(), 1);
}

#[tokio::test]
#[ignore = "needs .ci/peers/agents.sh"]
async fn claude_code_answers_afresh_when_it_has_lost_the_conversation() {
    let (broker, model) = start_outside(Api::Anthropic, "claude", "claude").await;
    broker.ask("EARLIER").await;
    restart_sandbox(&broker).await;
    let transcripts = files_with(&broker.home.join("sessions"), "EARLIER");
    let transcripts: Vec<_> =
        transcripts.iter().filter(|file| file.extension().is_some_and(|kind| kind == "jsonl")).collect();
    assert!(!transcripts.is_empty());
    transcripts.into_iter().try_for_each(std::fs::remove_file).unwrap();
    assert_eq!(broker.ask("LATER").await, "ok");
    let seen = last_step(&model);
    assert!(seen.all("assistant").is_empty() && seen.said().contains("EARLIER"), "{:?}", seen.pieces);
}

#[tokio::test]
#[ignore = "needs .ci/peers/agents.sh"]
async fn claude_code_is_stopped_limited_and_given_the_fallback() {
    let (broker, model) = start_outside(Api::Anthropic, "claude", "claude").await;
    in_order(&model, [Answer::call("Bash", json!({"command": "sleep 7776 | cat"}))]);
    broker.say("main", ADMIN, "work").await;
    until("the command", async || is_running(&broker, "sleep 7776 ")).await;
    broker.ask("/stop").await;
    until("the command to end", async || !is_running(&broker, "sleep 7776")).await;
    assert_eq!(broker.ask("hello").await, "ok");
    assert_eq!(texts(&broker.messages("main").await).len(), 2);

    model.respond_with(|_| Answer::Fails(402, "Add credit"));
    assert!(broker.ask("pay").await.contains("Add credit"));

    broker.ncl("groups config update main --fallback-model spare --max-steps 2").await;
    model.respond_with(|seen| {
        if seen.body["model"] == "spare" {
            Answer::text("from the spare")
        } else {
            Answer::Fails(503, "down")
        }
    });
    assert_eq!(broker.ask("anyone?").await, "from the spare");

    model.respond_with(|_| Answer::call("Bash", json!({"command": "true"})));
    assert!(broker.ask("loop").await.contains("maximum number of turns"));
}

#[tokio::test]
#[ignore = "needs .ci/peers/agents.sh"]
async fn a_real_acp_agent_uses_the_tools_and_resumes() {
    let (broker, model) = start_outside(Api::OpenAi, "acp", "vibe-acp").await;
    let settings = r#"
        active_model = "default"
        enable_telemetry = false
        enable_update_checks = false
        enable_auto_update = false
        enable_connectors = false
        experiments.enable = false
        providers = [{ name = "gateway", api_base = "http://127.0.0.1:7480/models/default/v1" }]
        models = [{ name = "default", alias = "default", provider = "gateway" }]
    "#;
    broker.ncl("groups config update main --egress none").await;
    put(&broker, ".vibe/config.toml", settings);
    // It offers a model the tools of MCP servers as functions in a script.
    let code = "async function main() { return tools.mcp_nacelle.send_message({ text: 'working' }) }";
    in_order(&model, [Answer::call("run_typescript", json!({"code": code})), Answer::text("finished")]);
    assert_eq!(turn(&broker, "FIRST").await.1, ["working", "finished"]);
    assert_eq!(broker.text("audit list").await.matches("send_message").count(), 1);
    assert!(last_step(&model).said().contains("Answer in verse."));
    restart_sandbox(&broker).await;
    assert_eq!(turn(&broker, "SECOND").await.1, ["ok"]);
    assert_eq!(last_step(&model).all("call").len(), 1, "its own transcript has the call");
}
