//! MCP servers, played by the test. `peers.rs` has a real one.

use axum::{Json, Router, http::StatusCode, response::IntoResponse, routing::post};
use serde_json::{Value, json};

use super::{rpc_result, scripted_program, start, use_tool, website};
use crate::{harness::Broker, model::Answer};

/// `add.up` sums its arguments, under a name and a schema that no model's API takes as they are.
fn server(request: Value) -> Vec<Value> {
    let params = &request["params"];
    let result = match (request["method"].as_str().unwrap(), params["name"].as_str()) {
        ("initialize", _) => {
            json!({"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "sums", "version": "1"}})
        }
        ("notifications/initialized", _) => return Vec::new(),
        ("tools/list", _) => json!({"tools": [
            {"name": "add.up", "inputSchema": {"type": "object", "anyOf": [{"required": ["a"]}]}},
            {"name": "crash", "inputSchema": {"type": "object"}},
        ]}),
        ("tools/call", Some("add.up")) => {
            let sum: i64 = params["arguments"].as_object().unwrap().values().filter_map(Value::as_i64).sum();
            json!({"content": [{"type": "text", "text": sum.to_string()}]})
        }
        ("tools/call", Some("crash")) => return vec![Value::Null],
        other => panic!("{other:?}"),
    };
    vec![rpc_result(&request, result)]
}

async fn add(broker: &Broker, name: &str, how: &str) {
    broker.ncl(&format!("groups config add-mcp-server main --name {name} {how}")).await;
}

#[tokio::test]
async fn a_server_on_standard_io_is_used_restarted_and_removed() {
    let (broker, model) = start().await;
    add(&broker, "sums", &format!("--command '{}'", scripted_program(&broker, "sums.sock", server))).await;
    let tool = async |name| use_tool(&broker, &model, name, json!({"a": 2, "b": 3})).await;
    assert_eq!(tool("sums__add_up").await, "5");
    assert!(tool("sums__crash").await.contains("the MCP server failed"));
    assert_eq!(tool("sums__add_up").await, "5");
    broker.ncl("groups config remove-mcp-server main --name sums").await;
    assert!(tool("sums__add_up").await.contains("there is no tool"));
}

#[tokio::test]
async fn a_server_on_http_is_reached_through_the_gateway() {
    let (broker, model) = start().await;
    let handler = async |Json(request): Json<Value>| match server(request).pop() {
        Some(answer) => {
            ([("content-type", "text/event-stream")], format!("data: {answer}\n\n")).into_response()
        }
        None => StatusCode::ACCEPTED.into_response(),
    };
    let site = website(&broker, Router::new().route("/mcp", post(handler))).await;
    add(&broker, "sums", &format!("--url {site}/mcp")).await;
    assert_eq!(use_tool(&broker, &model, "sums__add_up", json!({"a": 4, "b": 3})).await, "7");
}

#[tokio::test]
async fn a_broken_server_costs_its_tools_and_not_the_turn() {
    let (broker, model) = start().await;
    add(&broker, "absent", "--command no-such-program").await;
    add(&broker, "dying", "--env WHY=misconfigured --command 'sh -c \"echo $WHY >&2\"'").await;
    add(&broker, "sums", &format!("--command '{}'", scripted_program(&broker, "sums.sock", server))).await;
    assert_eq!(use_tool(&broker, &model, "sums__add_up", json!({"a": 1})).await, "1");
    let system = model.last().system;
    assert!(system.contains("cannot start no-such-program") && system.contains("misconfigured"), "{system}");

    model.respond_with(|seen| match seen.tools.iter().any(|name| name.starts_with("sums")) {
        true => Answer::Fails(400, "invalid schema"),
        false => Answer::text("without them"),
    });
    assert_eq!(broker.ask("hi").await, "without them");
}
