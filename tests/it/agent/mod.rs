//! The agent in its sandbox, under the real broker and against the scripted model.

mod acp;
mod context;
mod failures;
mod mcp;
mod media;
mod peers;
mod recovery;
mod sending;
mod tools;
mod turns;

use std::{fs, os::unix::fs::PermissionsExt};

use nacelle_schema::link::{Api, WORKSPACE};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::UnixListener,
};

use crate::{
    harness::Broker,
    model::{Answer, Model},
};

/// Agent `main` on the model `default`. `more` continues that model's table.
async fn start_with(api: Api, more: &str) -> (Broker, Model) {
    let model = Model::start();
    (Broker::start(&(model.settings("default", api) + more)).await, model)
}

async fn start() -> (Broker, Model) {
    start_with(Api::Anthropic, "").await
}

/// One turn in the terminal's chat: how it ended, and the text of each message that it sent there.
async fn turn(broker: &Broker, text: &str) -> (String, Vec<String>) {
    let output = broker.output(&format!("--json chat {}", shlex::try_quote(text).unwrap())).await;
    let end: Value = serde_json::from_slice(&output.stdout).unwrap();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    (
        text(&end["outcome"]),
        end["messages"].as_array().unwrap().iter().map(|message| text(&message["text"])).collect(),
    )
}

/// Has the model call one tool in the chat `main`, and returns the result that it gets.
async fn use_tool(broker: &Broker, model: &Model, name: &str, input: Value) -> String {
    let done = nacelle_schema::ids::random_id("done", 8);
    model.script([Answer::call(name, input), Answer::text(&done)]);
    broker.say("main", crate::harness::ADMIN, "go").await;
    broker.heard("main", &done).await;
    model.last().last_result().to_owned()
}

/// Writes into the workspace of `main`, as its operator would.
fn put(broker: &Broker, path: &str, bytes: impl AsRef<[u8]>) {
    let path = broker.workspace("main").join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

/// A command line for the sandbox whose standard input and output lead to `respond`, a JSON line at a time.
fn scripted_program(
    broker: &Broker,
    name: &str,
    respond: impl FnMut(Value) -> Vec<Value> + Clone + Send + 'static,
) -> String {
    put(broker, "keep", "");
    let path = broker.workspace("main").join(name);
    let listener = UnixListener::bind(&path).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o777)).unwrap();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let ((reader, mut writer), mut respond) = (stream.into_split(), respond.clone());
            tokio::spawn(async move {
                let mut lines = BufReader::new(reader).lines();
                while let Ok(Some(line)) = lines.next_line().await {
                    for answer in respond(serde_json::from_str(&line).unwrap()) {
                        // Null stands for the program's exit.
                        if answer.is_null()
                            || writer.write_all(format!("{answer}\n").as_bytes()).await.is_err()
                        {
                            return;
                        }
                    }
                }
            });
        }
    });
    format!("ncl runner mcp {WORKSPACE}/{name}")
}

fn rpc_result(request: &Value, result: Value) -> Value {
    assert_eq!(request["jsonrpc"], "2.0");
    json!({"jsonrpc": "2.0", "id": request["id"], "result": result})
}

/// Serves on loopback, and lets `main` reach that address. Returns its URL.
async fn website(broker: &Broker, routes: axum::Router) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, routes).into_future());
    broker.ncl(&format!("groups config update main --egress {address}")).await;
    format!("http://{address}")
}

/// The next turn runs in a new sandbox.
async fn restart_sandbox(broker: &Broker) {
    let old = broker.runners();
    broker.ncl("groups restart main").await;
    crate::harness::until("the sandbox to go", async || {
        broker.runners().iter().all(|pid| !old.contains(pid))
    })
    .await;
}

/// Whether some process in the broker's sandboxes has a command line that starts so.
fn is_running(broker: &Broker, part: &str) -> bool {
    let lines = crate::harness::descendants(broker.pid())
        .into_iter()
        .filter_map(|pid| fs::read(format!("/proc/{pid}/cmdline")).ok());
    lines.map(|line| String::from_utf8_lossy(&line).replace('\0', " ")).any(|line| line.starts_with(part))
}
