//! The agent's MCP servers, started when first needed. A broken one costs its tools and nothing else.

use std::{collections::BTreeMap, error::Error, sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::future::join_all;
use nacelle_schema::{Code, Result, entities::McpServer, text::preview};
use rmcp::{
    Peer, RoleClient, ServiceExt,
    model::{CallToolRequestParams, CallToolResult, ContentBlock, ResourceContents},
    service::RunningService,
    transport::{
        StreamableHttpClientTransport, async_rw::AsyncRwTransport,
        streamable_http_client::StreamableHttpClientTransportConfig,
    },
};
use serde_json::{Map, Value, json};
use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};

use super::{Output, Spec, announce, wire_name};
use crate::{
    process::{self, Piped, Tree},
    proxy,
    runner::Places,
    turn::Turn,
};

const START_TIME: Duration = Duration::from_secs(45);
const CALL_TIME: Duration = Duration::from_secs(300);
/// Until then a failed server is left alone, so that one that hangs does not slow every turn.
const RETRY_AFTER: Duration = Duration::from_secs(300);
const MAX_MESSAGE: usize = 32 << 20;
/// With the built-in ones, within the 128 that OpenAI allows.
const MAX_TOOLS: usize = 110;

#[derive(Default)]
pub struct Servers(Mutex<BTreeMap<String, (McpServer, State)>>);

enum State {
    Up(Box<Connection>),
    Down { why: String, since: Instant },
}

struct Connection {
    service: RunningService<RoleClient, ()>,
    /// Each with the name that its server knows it by.
    tools: Vec<(String, Arc<Spec>)>,
    _process: Option<Tree>,
}

impl Servers {
    /// Their tools, and a line for each server that is down.
    pub async fn list(&self, turn: &Turn) -> (Vec<Arc<Spec>>, Vec<String>) {
        let (mut specs, mut troubles) = (Vec::<Arc<Spec>>::new(), Vec::new());
        for (name, (_, state)) in self.started(turn).await.iter() {
            match state {
                State::Up(connection) => specs.extend(connection.tools.iter().map(|(_, spec)| spec.clone())),
                State::Down { why, .. } => troubles.push(format!("MCP server {name}: {why}")),
            }
        }
        specs.sort_by(|a, b| a.name.cmp(&b.name));
        specs.dedup_by(|a, b| a.name == b.name);
        if specs.len() > MAX_TOOLS {
            troubles.push(format!("{} MCP tools past the limit of {MAX_TOOLS}", specs.len() - MAX_TOOLS));
            specs.truncate(MAX_TOOLS);
        }
        (specs, troubles)
    }

    /// `None` if no server has that tool.
    pub async fn call(&self, turn: &Turn, name: &str, input: Map<String, Value>) -> Option<Result<Output>> {
        let (peer, tool) = self.started(turn).await.values().find_map(|(_, state)| {
            let State::Up(connection) = state else { return None };
            let (tool, _) = connection.tools.iter().find(|(_, spec)| spec.name == name)?;
            Some((connection.service.peer().clone(), tool.clone()))
        })?;
        announce(&turn.runner, name, "", CALL_TIME);
        Some(call(&peer, tool, input).await.and_then(|result| output(&turn.runner.places, result)))
    }

    async fn started(
        &self,
        turn: &Turn,
    ) -> tokio::sync::MutexGuard<'_, BTreeMap<String, (McpServer, State)>> {
        let (mut servers, wanted) = (self.0.lock().await, &turn.setup.mcp_servers);
        servers.retain(|name, (config, state)| {
            wanted.get(name) == Some(config)
                && match state {
                    State::Up(connection) => !connection.service.is_transport_closed(),
                    State::Down { since, .. } => since.elapsed() < RETRY_AFTER,
                }
        });
        let missing = wanted.iter().filter(|(name, _)| !servers.contains_key(*name));
        let starts = join_all(missing.map(|(name, config)| async move {
            (name.clone(), (config.clone(), start(turn, name, config).await))
        }));
        let started = starts.await;
        servers.extend(started);
        servers
    }
}

async fn start(turn: &Turn, name: &str, config: &McpServer) -> State {
    let why = match timeout(START_TIME, connect(turn, name, config)).await {
        Ok(Ok(connection)) => return State::Up(connection.into()),
        Ok(Err(error)) => preview(&error.to_string().replace('\n', " "), 600).into_owned(),
        Err(_) => format!("no answer within {} s", START_TIME.as_secs()),
    };
    eprintln!("runner: MCP server {name}: {why}");
    State::Down { why, since: Instant::now() }
}

async fn connect(
    turn: &Turn,
    name: &str,
    config: &McpServer,
) -> Result<Connection, Box<dyn Error + Send + Sync>> {
    let (service, process) = match config {
        McpServer::Stdio { command, args, env } => {
            let Piped { tree, input, output, errors } =
                Piped::spawn(process::command(turn, command).args(args).envs(env))?;
            match ().serve(AsyncRwTransport::new_client(output, input).with_max_line_length(MAX_MESSAGE)).await {
                Ok(service) => (service, Some(tree)),
                Err(error) => return Err(format!("{error}. {}", errors.text().await).into()),
            }
        }
        McpServer::Http { url } => {
            let (socket, config) =
                (proxy::on_socket(&turn.runner)?, StreamableHttpClientTransportConfig::with_uri(&**url));
            let transport = StreamableHttpClientTransport::from_unix_socket_with_config(
                &socket.to_string_lossy(),
                config,
            );
            (().serve(transport).await?, None)
        }
    };
    let spec = |tool: rmcp::model::Tool| {
        let description = preview(tool.description.as_deref().unwrap_or(&tool.name), 1024).into_owned();
        let name = wire_name(&format!("{name}__{}", tool.name));
        (tool.name.into_owned(), Spec::new(name, description, acceptable(&tool.input_schema)))
    };
    let tools = service.list_all_tools().await?.into_iter().map(spec).collect();
    Ok(Connection { service, tools, _process: process })
}

/// Both APIs refuse a whole request over one schema that is not a plain object at the top.
fn acceptable(schema: &Map<String, Value>) -> Map<String, Value> {
    let mut schema = schema.clone();
    schema.retain(|keyword, _| {
        !["$schema", "allOf", "anyOf", "enum", "not", "oneOf"].contains(&keyword.as_str())
    });
    schema.insert("type".into(), "object".into());
    schema.entry("properties").or_insert(json!({}));
    schema
}

async fn call(peer: &Peer<RoleClient>, tool: String, input: Map<String, Value>) -> Result<CallToolResult> {
    let failed = |why: String| Code::Unavailable.because(format!("the MCP server failed: {why}"));
    let answer =
        timeout(CALL_TIME, peer.call_tool(CallToolRequestParams::new(tool).with_arguments(input))).await;
    answer
        .map_err(|_| failed(format!("no answer within {} s", CALL_TIME.as_secs())))?
        .map_err(|error| failed(error.to_string()))
}

fn output(places: &Places, result: CallToolResult) -> Result<Output> {
    let (mut lines, mut images) = (Vec::new(), Vec::new());
    let keep = |base64: &str| {
        let bytes =
            BASE64_STANDARD.decode(base64).map_err(|error| Code::Invalid.because(error.to_string()))?;
        Result::<_>::Ok(places.keep(infer::get(&bytes).map_or("bin", |kind| kind.extension()), &bytes)?)
    };
    for block in result.content {
        lines.push(match block {
            ContentBlock::Text(text) => text.text,
            ContentBlock::Image(image) => {
                let path = keep(&image.data)?;
                images.push(path.clone());
                format!("Image saved as {}", path.display())
            }
            ContentBlock::Audio(audio) => format!("Audio saved as {}", keep(&audio.data)?.display()),
            ContentBlock::Resource(embedded) => match embedded.resource {
                ResourceContents::TextResourceContents { text, .. } => text,
                ResourceContents::BlobResourceContents { blob, .. } => {
                    format!("Saved as {}", keep(&blob)?.display())
                }
                other => serde_json::to_string(&other)?,
            },
            other => serde_json::to_string(&other)?,
        });
    }
    if lines.is_empty() {
        lines.extend(result.structured_content.map(|value| value.to_string()));
    }
    Ok(Output { text: lines.join("\n"), images, is_error: result.is_error == Some(true) })
}
