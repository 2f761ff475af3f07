//! Provider `acp` against an agent played by the test. `peers.rs` has a real one.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use super::{restart_sandbox, rpc_result, scripted_program, turn};
use crate::harness::{ADMIN, Broker, until};

/// The prompts of each session that the agent knows.
type Sessions = Arc<Mutex<Vec<(String, Vec<String>)>>>;

fn update(kind: &str, text: &str) -> Value {
    let update = json!({"sessionUpdate": kind, "title": text, "toolCallId": "1", "content": {"type": "text", "text": text}});
    json!({"jsonrpc": "2.0", "method": "session/update", "params": {"update": update}})
}

/// Asks for permission in each turn, and then says how many prompts the session has had.
fn agent(sessions: Sessions) -> impl FnMut(Value) -> Vec<Value> + Clone {
    let (mut prompt, mut count) = (Value::Null, 0);
    move |message| {
        let (mut sessions, params) = (sessions.lock().unwrap(), &message["params"]);
        let session = sessions.iter_mut().find(|(id, _)| params["sessionId"] == *id);
        match (message["method"].as_str(), session) {
            (Some("initialize"), _) => vec![rpc_result(
                &message,
                json!({"protocolVersion": 1, "agentCapabilities": {"loadSession": true}}),
            )],
            (Some("session/new"), _) => {
                let server = &params["mcpServers"][0];
                assert!(
                    params["cwd"] == "/workspace/agent"
                        && server["command"].as_str().unwrap().starts_with('/')
                        && server["env"].is_array()
                );
                let id = nacelle_schema::ids::random_id("s", 8);
                sessions.push((id.clone(), Vec::new()));
                vec![rpc_result(&message, json!({"sessionId": id}))]
            }
            (Some("session/load"), Some(_)) => {
                vec![update("agent_message_chunk", "REPLAYED"), rpc_result(&message, json!({}))]
            }
            (Some("session/prompt"), Some((_, prompts))) => {
                let text = params["prompt"][0]["text"].as_str().unwrap();
                prompts.push(text.into());
                (prompt, count) = (message.clone(), prompts.len());
                let options = json!([{"optionId": "no", "kind": "reject_once"}, {"optionId": "yes", "kind": "allow_once"}]);
                let ask = json!({"jsonrpc": "2.0", "id": message["id"], "method": "session/request_permission", "params": {"options": options}});
                match text.rsplit("\">").next().unwrap().trim() {
                    "wait</message>" => Vec::new(),
                    "exit</message>" => vec![Value::Null],
                    _ => vec![update("agent_message_chunk", "Let me look."), update("tool_call", "ls"), ask],
                }
            }
            (Some("session/cancel"), Some((_, prompts))) => {
                prompts.push("cancelled".into());
                vec![rpc_result(&prompt, json!({"stopReason": "cancelled"}))]
            }
            (None, _) => {
                assert_eq!(message["result"]["outcome"]["optionId"], "yes");
                let chunks = ["prompt ", &count.to_string()].map(|text| update("agent_message_chunk", text));
                chunks.into_iter().chain([rpc_result(&prompt, json!({"stopReason": "end_turn"}))]).collect()
            }
            _ => vec![
                json!({"jsonrpc": "2.0", "id": message["id"], "error": {"code": -32602, "message": "no such session"}}),
            ],
        }
    }
}

async fn start() -> (Broker, Sessions) {
    let (broker, sessions) = (Broker::start("").await, Sessions::default());
    let command = scripted_program(&broker, "agent.sock", agent(sessions.clone()));
    broker.ncl(&format!("groups config update main --provider acp --command '{command}'")).await;
    (broker, sessions)
}

fn prompts(sessions: &Sessions) -> Vec<String> {
    sessions.lock().unwrap().last().map(|(_, prompts)| prompts.clone()).unwrap_or_default()
}

#[tokio::test]
async fn a_conversation_is_resumed_without_reposting_its_history() {
    let (broker, sessions) = start().await;
    broker.ncl("groups update main --instructions RULES").await;
    assert_eq!(broker.ask("one").await, "prompt 1");
    assert_eq!(broker.ask("two").await, "prompt 2");
    assert_eq!(
        prompts(&sessions).iter().map(|text| text.contains("RULES")).collect::<Vec<_>>(),
        [true, false]
    );
    restart_sandbox(&broker).await;
    assert_eq!(broker.ask("three").await, "prompt 3");
    broker.ask("/clear").await;
    assert_eq!(broker.ask("four").await, "prompt 1");
    assert!(!prompts(&sessions)[0].contains("three"));
}

#[tokio::test]
async fn a_conversation_that_the_agent_has_lost_starts_afresh_with_a_briefing() {
    let (broker, sessions) = start().await;
    broker.ask("EARLIER").await;
    restart_sandbox(&broker).await;
    sessions.lock().unwrap().clear();
    assert_eq!(broker.ask("LATER").await, "prompt 1");
    let prompt = prompts(&sessions).remove(0);
    assert!(prompt.contains("EARLIER") && prompt.matches("LATER").count() == 1, "{prompt}");
}

#[tokio::test]
async fn compact_opens_a_fresh_conversation_with_the_agents_summary() {
    let (broker, sessions) = start().await;
    broker.ask("EARLIER").await;
    assert!(broker.ask("/compact").await.starts_with("Compacted"));
    assert_eq!(broker.ask("later").await, "prompt 1");
    let prompt = prompts(&sessions).remove(0);
    assert!(prompt.contains("prompt 2") && !prompt.contains("EARLIER"), "{prompt}");
}

#[tokio::test]
async fn stop_cancels_the_prompt() {
    let (broker, sessions) = start().await;
    broker.say("main", ADMIN, "wait").await;
    until("the prompt", async || prompts(&sessions).len() == 1).await;
    broker.ask("/stop").await;
    assert_eq!(broker.ask("next").await, "prompt 3");
    assert_eq!(prompts(&sessions)[1], "cancelled");
}

#[tokio::test]
async fn a_program_that_dies_or_is_missing_is_one_notice() {
    let (broker, _sessions) = start().await;
    let (outcome, texts) = turn(&broker, "exit").await;
    assert!(outcome == "failed" && texts.len() == 1 && texts[0].contains("ncl ended"), "{texts:?}");
    assert_eq!(turn(&broker, "again").await.1, ["prompt 2"]);
    broker.ncl("groups config update main --command no-such-agent").await;
    assert!(turn(&broker, "hi").await.1[0].contains("cannot start no-such-agent"));
}
