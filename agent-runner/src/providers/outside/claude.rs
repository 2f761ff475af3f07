//! The Claude Code CLI, kept running between turns in its `stream-json` mode.

use std::{fs, time::Duration};

use async_trait::async_trait;
use nacelle_schema::{Code, Result, link::Api, refuse, text::preview};
use serde_json::{Value, json};
use tokio::process::Command;
use uuid::Uuid;

use super::{
    Agent, Launch, PLACEHOLDER_KEY, Prompt, endpoint,
    pipe::{Pipe, greeting},
    tool_server,
};
use crate::{model::Usage, process, prompt::media::Image, tools, turn::Turn};

/// The longest that its own shell tool runs.
const TOOL_TIME: Duration = Duration::from_secs(600);

pub struct Claude {
    pipe: Pipe,
    id: String,
    system: String,
    answering: bool,
}

#[async_trait]
impl Agent for Claude {
    async fn start(turn: &Turn, launch: &Launch, system: &str, resume: Option<&str>) -> Result<Self> {
        let id = resume.map_or_else(|| Uuid::new_v4().to_string(), str::to_owned);
        let mut command = command(turn, launch, system)?;
        command.arg(format!("--{}={id}", if resume.is_some() { "resume" } else { "session-id" }));
        let mut claude =
            Self { pipe: Pipe::spawn(&mut command)?, id, system: system.into(), answering: false };
        greeting(claude.initialize()).await?;
        Ok(claude)
    }

    fn conversation_id(&self) -> &str {
        &self.id
    }

    fn accepts(&mut self, system: &str) -> bool {
        self.system == system && self.pipe.is_running()
    }

    async fn prompt(
        &mut self,
        turn: &Turn,
        Prompt { text, images, public }: &Prompt,
    ) -> Result<(String, Usage)> {
        let image = |image: &Image| json!({"type": "image", "source": {"type": "base64", "media_type": image.media_type, "data": image.base64}});
        let content: Vec<_> =
            [json!({"type": "text", "text": text})].into_iter().chain(images.iter().map(image)).collect();
        let message = json!({"role": "user", "content": content});
        self.answering = true;
        self.pipe
            .send(&json!({"type": "user", "message": message, "parent_tool_use_id": null, "session_id": ""}))
            .await?;
        let mut narration = turn.narrate(*public);
        loop {
            let line = self.pipe.receive().await?;
            let (event, own) = (&line["event"], line["parent_tool_use_id"].is_null());
            match line["type"].as_str() {
                Some("stream_event") if own && event["type"] == "message_start" => {
                    narration = turn.narrate(*public)
                }
                Some("stream_event") if own => {
                    narration.push(event["delta"]["text"].as_str().unwrap_or_default())
                }
                Some("assistant") => announce_tools(turn, &line["message"]["content"]),
                Some("result") => {
                    self.answering = false;
                    return outcome(&line);
                }
                _ => {}
            }
        }
    }

    async fn cancel(&mut self) -> Result<()> {
        if self.answering {
            self.control("interrupt").await?;
            while self.pipe.receive().await?["type"] != "result" {}
            self.answering = false;
        }
        Ok(())
    }
}

impl Claude {
    async fn control(&mut self, subtype: &str) -> Result<()> {
        let request =
            json!({"type": "control_request", "request_id": Uuid::new_v4(), "request": {"subtype": subtype}});
        self.pipe.send(&request).await
    }

    /// A conversation that cannot be resumed shows here, before a question is spent on it.
    async fn initialize(&mut self) -> Result<()> {
        self.control("initialize").await?;
        loop {
            let line = self.pipe.receive().await?;
            match line["type"].as_str() {
                Some("control_response") => return Ok(()),
                Some("result") => drop(outcome(&line)?),
                _ => {}
            }
        }
    }
}

fn command(turn: &Turn, launch: &Launch, system: &str) -> Result<Command> {
    let (setup, places) = (&turn.setup, &turn.runner.places);
    let Some(model) = launch.model.as_ref().filter(|model| model.api == Api::Anthropic) else {
        refuse!(
            Invalid,
            "provider claude needs a model with api = \"anthropic\": name one with `ncl groups config update --model`."
        );
    };
    // In a file, since an argument has a limit on its length.
    let (home, prompt) = (places.session.join("claude"), places.session.join("claude-prompt.md"));
    fs::write(&prompt, system)?;
    let (bridge, bridge_args) = tool_server::bridge(&turn.runner)?;
    let servers = json!({"mcpServers": {tool_server::NAME: {"command": bridge, "args": bridge_args}}});
    let mut command = process::command(turn, setup.command.first().map_or("claude", String::as_str));
    command
        .args(setup.command.iter().skip(1))
        .args(["--print", "--verbose", "--include-partial-messages", "--strict-mcp-config"])
        .args(["--input-format=stream-json", "--output-format=stream-json"])
        // The sandbox is what confines it, and nobody is at its terminal.
        .arg("--dangerously-skip-permissions")
        // WebSearch would run at the model's server, outside the egress policy, so the gateway refuses it.
        .arg("--disallowed-tools=AskUserQuestion,EnterPlanMode,ExitPlanMode,WebSearch")
        .args([format!("--model={}", model.model), format!("--max-turns={}", setup.max_steps)])
        .args([
            format!("--mcp-config={servers}"),
            format!("--append-system-prompt-file={}", prompt.display()),
        ])
        .arg(format!("--settings={}", json!({"skipWebFetchPreflight": true, "cleanupPeriodDays": 36500})))
        .env("ANTHROPIC_BASE_URL", endpoint(turn, model))
        .env("ANTHROPIC_API_KEY", PLACEHOLDER_KEY)
        .envs(
            ["HAIKU", "SONNET", "OPUS"].map(|tier| (format!("ANTHROPIC_DEFAULT_{tier}_MODEL"), &model.model)),
        )
        .env("CLAUDE_CONFIG_DIR", home)
        .env("CLAUDE_CODE_MAX_OUTPUT_TOKENS", model.max_tokens.to_string())
        .env("CLAUDE_CODE_MAX_RETRIES", "3")
        // Background work would end with a result that answers no message.
        .envs(
            [
                "DISABLE_NONESSENTIAL_TRAFFIC",
                "DISABLE_BACKGROUND_TASKS",
                "DISABLE_CRON",
                "DISABLE_AUTO_MEMORY",
            ]
            .map(|switch| (format!("CLAUDE_CODE_{switch}"), "1")),
        )
        .env("IS_SANDBOX", "1");
    Ok(command)
}

/// The runner's own tools announce themselves.
fn announce_tools(turn: &Turn, content: &Value) {
    let ours = format!("mcp__{}__", tool_server::NAME);
    for block in content.as_array().into_iter().flatten().filter(|block| block["type"] == "tool_use") {
        let name = block["name"].as_str().unwrap_or_default();
        let summary = ["command", "file_path", "pattern"].iter().find_map(|key| block["input"][key].as_str());
        if !name.starts_with(&ours) {
            tools::announce(&turn.runner, name, summary.unwrap_or_default(), TOOL_TIME);
        }
    }
}

/// An API failure can have the subtype `success`, so only `is_error` tells.
fn outcome(result: &Value) -> Result<(String, Usage)> {
    let text = result["result"].as_str();
    if result["is_error"] == true {
        let why = text.or(result["errors"][0].as_str()).or(result["subtype"].as_str());
        let passing = matches!(result["api_error_status"].as_u64(), Some(408 | 409 | 429 | 500..));
        let code = if passing { Code::Unavailable } else { Code::Invalid };
        return Err(code.because(format!("Claude Code failed: {}", preview(why.unwrap_or_default(), 500))));
    }
    Ok((text.unwrap_or_default().into(), Usage::default().updated_by_anthropic(&result["usage"])))
}
