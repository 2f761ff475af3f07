//! Any agent that speaks version 1 of the Agent Client Protocol.

use std::time::Duration;

use async_trait::async_trait;
use nacelle_schema::{
    Result,
    link::{Api, MAX_TEXT},
    refuse,
    text::preview,
};
use serde_json::{Value, json};
use tokio::process::Command;

use super::{
    Agent, Launch, PLACEHOLDER_KEY, Prompt, endpoint,
    pipe::{Pipe, greeting},
    tool_server,
};
use crate::{model::Usage, process, tools, turn::Turn};

const TOOL_TIME: Duration = Duration::from_secs(600);
const METHOD_NOT_FOUND: i64 = -32601;

pub struct Acp {
    pipe: Pipe,
    session: String,
    takes_images: bool,
    /// The protocol has no system prompt, so it goes before the first message, and again when it changes.
    system: String,
    system_is_new: bool,
    last_request: u64,
    awaiting: bool,
}

#[async_trait]
impl Agent for Acp {
    async fn start(turn: &Turn, launch: &Launch, system: &str, resume: Option<&str>) -> Result<Self> {
        let mut acp = Self {
            pipe: Pipe::spawn(&mut command(turn, launch)?)?,
            session: String::new(),
            takes_images: false,
            system: system.into(),
            system_is_new: true,
            last_request: 0,
            awaiting: false,
        };
        greeting(acp.open_session(turn, resume)).await?;
        Ok(acp)
    }

    fn conversation_id(&self) -> &str {
        &self.session
    }

    fn accepts(&mut self, system: &str) -> bool {
        if self.system != system {
            (self.system, self.system_is_new) = (system.into(), true);
        }
        self.pipe.is_running()
    }

    async fn prompt(
        &mut self,
        turn: &Turn,
        Prompt { text, images, public }: &Prompt,
    ) -> Result<(String, Usage)> {
        let system = std::mem::take(&mut self.system_is_new)
            .then(|| format!("<instructions>\n{}</instructions>\n", self.system));
        let mut prompt = vec![json!({"type": "text", "text": system.unwrap_or_default() + text})];
        let shown = images.iter().filter(|_| self.takes_images);
        prompt.extend(
            shown.map(|image| json!({"type": "image", "mimeType": image.media_type, "data": image.base64})),
        );
        let (mut reply, mut narration) = (String::new(), turn.narrate(*public));
        self.begin("session/prompt", json!({"sessionId": self.session, "prompt": prompt})).await?;
        let on_update = |update: &Value| {
            match update["sessionUpdate"].as_str() {
                Some("agent_message_chunk") if reply.len() <= MAX_TEXT => {
                    let more = update["content"]["text"].as_str().unwrap_or_default();
                    narration.push(more);
                    reply += more;
                }
                // As with a model, only the text after the last tool is the reply.
                Some("tool_call") => {
                    (reply, narration) = (String::new(), turn.narrate(*public));
                    announce(turn, update);
                }
                _ => {}
            }
        };
        let result = self.finish(true, on_update).await?;
        let tokens = |name: &str| result["usage"][name].as_u64().unwrap_or_default();
        let usage = Usage {
            input: tokens("inputTokens"),
            cached: tokens("cachedReadTokens"),
            output: tokens("outputTokens"),
        };
        match result["stopReason"].as_str() {
            Some("refusal") => refuse!(Invalid, "the agent declined this request."),
            Some(reason) if reason != "end_turn" && reply.trim().is_empty() => {
                refuse!(Invalid, "the agent stopped early ({}).", preview(reason, 50))
            }
            _ => Ok((reply, usage)),
        }
    }

    async fn cancel(&mut self) -> Result<()> {
        if self.awaiting {
            let params = json!({"sessionId": self.session});
            self.pipe.send(&json!({"jsonrpc": "2.0", "method": "session/cancel", "params": params})).await?;
            self.finish(false, |_| ()).await?;
        }
        Ok(())
    }
}

impl Acp {
    async fn open_session(&mut self, turn: &Turn, resume: Option<&str>) -> Result<()> {
        let client = json!({"name": "nacelle", "version": env!("CARGO_PKG_VERSION")});
        let hello = json!({"protocolVersion": 1, "clientCapabilities": {}, "clientInfo": client});
        let agent = self.request("initialize", hello).await?;
        if agent["protocolVersion"] != 1 {
            refuse!(
                Invalid,
                "the agent speaks version {} of ACP, and only 1 is supported.",
                agent["protocolVersion"]
            );
        }
        let can = &agent["agentCapabilities"];
        self.takes_images = can["promptCapabilities"]["image"] == true;
        let (bridge, args) = tool_server::bridge(&turn.runner)?;
        let server = json!({"name": tool_server::NAME, "command": bridge, "args": args, "env": []});
        let mut params = json!({"cwd": turn.runner.places.workspace, "mcpServers": [server]});
        let reopen = match () {
            () if can["sessionCapabilities"]["resume"].is_object() => Some("session/resume"),
            () if can["loadSession"] == true => Some("session/load"),
            () => None,
        };
        self.session = if let Some((id, method)) = resume.zip(reopen) {
            params["sessionId"] = id.into();
            self.request(method, params).await?;
            id.into()
        } else {
            let opened = self.request("session/new", params).await?;
            let Some(id) = opened["sessionId"].as_str() else {
                refuse!(Invalid, "the agent opened no session.")
            };
            id.into()
        };
        Ok(())
    }

    /// Updates meanwhile are ignored: loading a session replays its history as such.
    async fn request(&mut self, method: &str, params: Value) -> Result<Value> {
        self.begin(method, params).await?;
        self.finish(true, |_| ()).await
    }

    async fn begin(&mut self, method: &str, params: Value) -> Result<()> {
        (self.last_request, self.awaiting) = (self.last_request + 1, true);
        self.pipe
            .send(&json!({"jsonrpc": "2.0", "id": self.last_request, "method": method, "params": params}))
            .await
    }

    /// Serves the agent's own requests until it answers ours.
    async fn finish(&mut self, permit: bool, mut on_update: impl FnMut(&Value)) -> Result<Value> {
        loop {
            let message = self.pipe.receive().await?;
            match (message["method"].as_str(), &message["id"]) {
                (Some("session/update"), Value::Null) => on_update(&message["params"]["update"]),
                (Some(_), Value::Null) => {}
                (Some(method), id) => {
                    self.pipe.send(&response(id, method, &message["params"], permit)).await?
                }
                (None, id) if *id == self.last_request => {
                    self.awaiting = false;
                    return match message["error"]["message"].as_str() {
                        Some(why) => refuse!(Invalid, "the agent failed: {}", preview(why, 500)),
                        None => Ok(message["result"].clone()),
                    };
                }
                (None, _) => {}
            }
        }
    }
}

/// The runner's own tools announce themselves. An agent titles them `<server>.<tool>` or the like.
fn announce(turn: &Turn, call: &Value) {
    let (kind, title) =
        (call["kind"].as_str().unwrap_or("other"), call["title"].as_str().unwrap_or_default());
    if kind != "other" || !title.contains(tool_server::NAME) {
        tools::announce(&turn.runner, kind, title, TOOL_TIME);
    }
}

/// Everything is permitted, since the sandbox is what confines the agent.
fn response(id: &Value, method: &str, params: &Value, permit: bool) -> Value {
    if method != "session/request_permission" {
        return json!({"jsonrpc": "2.0", "id": id, "error": {"code": METHOD_NOT_FOUND, "message": "Method not found"}});
    }
    let option = |kind: &&str| params["options"].as_array()?.iter().find(|option| option["kind"] == *kind);
    let outcome = match ["allow_once", "allow_always"].iter().find_map(option).filter(|_| permit) {
        Some(option) => json!({"outcome": "selected", "optionId": option["optionId"]}),
        None => json!({"outcome": "cancelled"}),
    };
    json!({"jsonrpc": "2.0", "id": id, "result": {"outcome": outcome}})
}

fn command(turn: &Turn, launch: &Launch) -> Result<Command> {
    let Some((program, args)) = turn.setup.command.split_first() else {
        refuse!(
            Invalid,
            "provider acp needs a program to run: name it with `ncl groups config update --command`."
        );
    };
    let mut command = process::command(turn, program);
    command.args(args);
    if let Some(model) = &launch.model {
        let (vendor, url) = match model.api {
            Api::Anthropic => ("ANTHROPIC", endpoint(turn, model)),
            Api::OpenAi => ("OPENAI", endpoint(turn, model) + "/v1"),
        };
        let variables = [("BASE_URL", url.as_str()), ("API_KEY", PLACEHOLDER_KEY), ("MODEL", &model.model)];
        command.envs(variables.map(|(name, value)| (format!("{vendor}_{name}"), value)));
    }
    Ok(command)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn permission_is_chosen_by_kind_and_withheld_once_cancelled() {
        let params = json!({"options": [{"optionId": "allow", "kind": "reject_once"}, {"optionId": "7", "kind": "allow_once"}]});
        let check = |method, permit| response(&json!(1), method, &params, permit);
        assert_eq!(check("session/request_permission", true)["result"]["outcome"]["optionId"], "7");
        assert_eq!(check("session/request_permission", false)["result"]["outcome"]["outcome"], "cancelled");
        assert_eq!(check("fs/read_text_file", true)["error"]["code"], METHOD_NOT_FOUND);
    }
}
