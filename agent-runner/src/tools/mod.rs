//! The agent's tools. Each is one type, and reaches the native loop, outside agents and `ncl tool` from here.

mod definition;
mod files;
mod later;
mod mcp;
mod memory;
mod messaging;
mod programs;
mod questions;
mod web;

use std::{
    path::PathBuf,
    sync::{Arc, LazyLock},
    time::Duration,
};

use nacelle_schema::{Code, Result, link::Activity, refuse, text::preview};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use uuid::Uuid;

use self::definition::{Definition, define};
pub use self::{definition::Spec, mcp::Servers, messaging::upload};
use crate::{clip::clip, runner::Runner, turn::Turn};

/// Of one result, in bytes.
pub const MAX_OUTPUT: usize = 30_000;

/// In the order that a model sees them.
static BUILT_IN: LazyLock<Vec<Definition>> = LazyLock::new(|| {
    vec![
        define::<programs::Shell>(),
        define::<files::ReadFile>(),
        define::<files::WriteFile>(),
        define::<files::EditFile>(),
        define::<web::WebFetch>(),
        define::<memory::SearchMemory>(),
        define::<messaging::SendMessage>().extended::<later::Later>(),
        define::<messaging::SendFile>().extended::<later::Later>(),
        define::<messaging::EditMessage>(),
        define::<messaging::AddReaction>(),
        define::<questions::SendCard>(),
        define::<questions::AskUserQuestion>(),
        define::<messaging::CreateAgent>(),
        define::<programs::Ncl>(),
    ]
});

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Output {
    pub text: String,
    pub images: Vec<PathBuf>,
    pub is_error: bool,
}

impl Output {
    pub fn text(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    pub fn error(text: impl Into<String>) -> Self {
        Self { is_error: true, ..Self::text(text) }
    }

    pub fn sent(id: Uuid) -> Self {
        Self::text(format!("Sent, with id {id}"))
    }

    /// Never blank, which the APIs refuse.
    pub fn for_model(&self) -> &str {
        if self.text.trim().is_empty() { "(no output)" } else { &self.text }
    }
}

/// What a turn can use.
pub struct Catalogue {
    pub specs: Vec<Arc<Spec>>,
    /// The first this many are the runner's own, and the rest come from MCP servers.
    pub built_in: usize,
    /// One line for each MCP server that could not be reached.
    pub troubles: Vec<String>,
}

fn offered(turn: &Turn) -> impl Iterator<Item = &'static Definition> {
    BUILT_IN.iter().filter(|tool| (tool.offered)(&turn.setup))
}

/// Starts the agent's MCP servers if they are not running.
pub async fn catalogue(turn: &Turn) -> Catalogue {
    let mut specs: Vec<_> = offered(turn).map(|tool| tool.spec.clone()).collect();
    let built_in = specs.len();
    let (theirs, troubles) = turn.runner.mcp.list(turn).await;
    specs.extend(theirs);
    Catalogue { specs, built_in, troubles }
}

/// Whatever the call sends goes out under `id`.
pub async fn call(turn: &Turn, id: Uuid, name: &str, input: Map<String, Value>) -> Result<Output> {
    let mut output = match offered(turn).find(|tool| tool.spec.name == name) {
        Some(tool) => tool.call(turn, id, input).await?,
        None => match turn.runner.mcp.call(turn, name, input).await {
            Some(result) => result?,
            None => {
                announce_refused(turn, name);
                let known: Vec<_> =
                    catalogue(turn).await.specs.iter().map(|spec| spec.name.clone()).collect();
                refuse!(
                    NotFound,
                    "there is no tool {:?}: use one of {}",
                    preview(name, 80),
                    known.join(", ")
                );
            }
        },
    };
    output.text = clip(&output.text, MAX_OUTPUT).into_owned();
    Ok(output)
}

/// A call from another process, which `/stop` must end too.
pub async fn call_from_outside(turn: &Turn, name: &str, input: Map<String, Value>) -> Result<Output> {
    let called = turn.stop.run_until_cancelled(call(turn, Uuid::new_v4(), name, input)).await;
    called.ok_or_else(|| Code::Conflict.because("the turn was stopped"))?
}

/// `ncl tool [NAME [JSON]]`.
pub async fn for_script(turn: &Turn, args: &Value) -> Result<Value> {
    let Some(name) = args["name"].as_str() else {
        let usages: Vec<_> = catalogue(turn).await.specs.iter().map(|spec| spec.usage()).collect();
        return Ok(usages.join("\n").into());
    };
    let input = match &args["input"] {
        Value::Null => Map::new(),
        Value::Object(input) => input.clone(),
        _ => refuse!(
            Usage,
            "a tool's input is one JSON object, as in: ncl tool send_message '{{\"text\": \"hi\"}}'"
        ),
    };
    match call_from_outside(turn, name, input).await? {
        Output { text, is_error: true, .. } => Err(Code::Invalid.because(text)),
        Output { text, .. } => Ok(text.into()),
    }
}

/// Tells the broker, for the chat's sign of life and for the audit log.
pub fn announce(runner: &Runner, name: &str, summary: &str, time: Duration) {
    let (name, summary) = (preview(name, 100).into(), preview(summary, 200).into());
    runner.show(Activity::Tool { name, summary, timeout_secs: time.as_secs() });
}

fn announce_refused(turn: &Turn, name: &str) {
    announce(&turn.runner, name, "(not a valid call)", Duration::ZERO);
}

/// What both protocols accept as a tool's name or a call's id.
pub fn wire_name(name: &str) -> String {
    let safe = name.chars().map(|c| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' });
    if name.is_empty() { "_".into() } else { safe.take(64).collect() }
}
