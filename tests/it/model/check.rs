//! The rules by which the two services refuse a request.

use std::collections::HashSet;

use axum::http::HeaderMap;
use base64::{Engine, prelude::BASE64_STANDARD};
use nacelle_schema::link::Api;
use serde_json::Value;

/// A request that passed, with its parts in one form for both protocols.
#[derive(Debug, Clone)]
pub struct Seen {
    pub api: Api,
    pub headers: HeaderMap,
    pub body: Value,
    pub system: String,
    pub tools: Vec<String>,
    /// `user`, `assistant`, `call` (the tool's name and input) or `result`, each with its text.
    pub pieces: Vec<(&'static str, String)>,
    pub images: Vec<Vec<u8>>,
    pub tokens: u64,
}

type Checked<T = ()> = Result<T, String>;

fn require(holds: bool, rule: &str) -> Checked {
    if holds { Ok(()) } else { Err(rule.into()) }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A string stands for one text block.
fn blocks(content: &Value) -> Vec<Value> {
    content.as_str().map_or_else(
        || list(content).to_vec(),
        |text| vec![serde_json::json!({"type": "text", "text": text})],
    )
}

fn is_name(name: &str, limit: usize) -> bool {
    (1..=limit).contains(&name.len()) && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
}

impl Seen {
    pub(super) fn nothing(api: Api) -> Self {
        let (headers, body, system, tools, pieces, images, tokens) = Default::default();
        Self { api, headers, body, system, tools, pieces, images, tokens }
    }

    /// The texts of one kind of piece.
    pub fn all(&self, kind: &str) -> Vec<&str> {
        self.pieces.iter().filter(|(own, _)| *own == kind).map(|(_, text)| text.as_str()).collect()
    }

    /// All that the user's side has said.
    pub fn said(&self) -> String {
        self.all("user").join("\n")
    }

    pub fn last_result(&self) -> &str {
        self.all("result").pop().expect("the request has no tool result")
    }

    pub(super) fn check(api: Api, headers: HeaderMap, body: &[u8]) -> Checked<Self> {
        let body: Value = serde_json::from_slice(body).map_err(|error| error.to_string())?;
        require(
            headers.get("content-type").is_some_and(|kind| kind.as_bytes().starts_with(b"application/json")),
            "content-type",
        )?;
        require(!text(&body["model"]).is_empty(), "model is required")?;
        require(!list(&body["messages"]).is_empty(), "at least one message is required")?;
        let mut seen = Self { headers, ..Self::nothing(api) };
        match api {
            Api::Anthropic => seen.anthropic(&body),
            Api::OpenAi => seen.openai(&body),
        }?;
        let tools = body["tools"].to_string();
        let all = seen.pieces.iter().map(|(_, text)| text).chain([&seen.system, &tools]);
        let quarters: usize =
            all.map(|text| 16 + text.chars().map(|c| if c.is_ascii() { 1 } else { 4 }).sum::<usize>()).sum();
        Ok(Self { tokens: (quarters / 4 + 1000 * seen.images.len()) as u64, body, ..seen })
    }

    fn tool(&mut self, name: &Value, schema: &Value) -> Checked {
        require(
            is_name(text(name), 64) && !self.tools.iter().any(|known| known == name),
            "tool names must be plain and unique",
        )?;
        let combined = ["oneOf", "anyOf", "allOf"].iter().any(|keyword| schema.get(keyword).is_some());
        require(schema["type"] == "object" && !combined, "a tool's schema must be a plain object")?;
        self.tools.push(text(name).into());
        Ok(())
    }

    fn image(&mut self, media_type: &str, data: &str) -> Checked {
        let bytes = BASE64_STANDARD.decode(data).map_err(|error| error.to_string())?;
        let signatures: [(&str, &[u8]); 4] = [
            ("image/png", b"\x89PNG"),
            ("image/jpeg", b"\xff\xd8"),
            ("image/gif", b"GIF8"),
            ("image/webp", b"RIFF"),
        ];
        require(
            signatures.iter().any(|(kind, start)| *kind == media_type && bytes.starts_with(start)),
            "an image must match its type",
        )?;
        require(data.len() <= 5 << 20, "an image is 5 MB at most")?;
        self.images.push(bytes);
        Ok(())
    }

    fn anthropic(&mut self, body: &Value) -> Checked {
        require(self.headers.contains_key("anthropic-version"), "anthropic-version is required")?;
        require(body["max_tokens"].as_u64() > Some(0), "max_tokens is required")?;
        let marked = [&body["tools"], &body["system"]]
            .into_iter()
            .chain(list(&body["messages"]).iter().map(|message| &message["content"]));
        require(
            marked.flat_map(list).filter(|block| block.get("cache_control").is_some()).count() <= 4,
            "4 breakpoints at most",
        )?;
        self.system = self.anthropic_content(&body["system"])?;
        for tool in
            list(&body["tools"]).iter().filter(|tool| tool.get("type").is_none_or(|kind| kind == "custom"))
        {
            self.tool(&tool["name"], &tool["input_schema"])?;
        }
        let (messages, mut ids, mut unanswered) = (list(&body["messages"]), HashSet::new(), Vec::new());
        require(messages[0]["role"] == "user", "the first message must be the user's")?;
        require(messages[messages.len() - 1]["role"] != "assistant", "prefill is not supported")?;
        for message in messages {
            let (content, mut called) = (blocks(&message["content"]), Vec::new());
            require(!content.is_empty(), "a message must have content")?;
            for block in &content {
                let id = |name: &str| text(&block[name]).to_owned();
                match (text(&message["role"]), text(&block["type"])) {
                    ("user", "tool_result") => {
                        require(
                            unanswered.extract_if(.., |known| *known == id("tool_use_id")).count() == 1,
                            "a tool_result must follow its tool_use",
                        )?;
                        let result = self.anthropic_content(&block["content"])?;
                        require(
                            block["is_error"] != true || !result.is_empty(),
                            "an error result must have content",
                        )?;
                        self.pieces.push(("result", result));
                    }
                    _ if !unanswered.is_empty() => {
                        return Err("a tool_use needs its tool_result first in the next message".into());
                    }
                    ("assistant", "tool_use") => {
                        require(
                            is_name(&id("id"), 256) && ids.insert(id("id")),
                            "tool_use ids must be plain and unique",
                        )?;
                        require(
                            is_name(&id("name"), 200) && block["input"].is_object(),
                            "a tool_use needs a name and an object",
                        )?;
                        self.pieces.push(("call", format!("{} {}", id("name"), block["input"])));
                        called.push(id("id"));
                    }
                    ("assistant", "thinking") => {
                        require(block["signature"] == super::render::SIGNATURE, "invalid signature")?
                    }
                    (role @ ("user" | "assistant" | "system"), _) => {
                        let said = self.anthropic_content(&Value::Array(vec![block.clone()]))?;
                        self.pieces.push((if role == "assistant" { "assistant" } else { "user" }, said));
                    }
                    (role, _) => return Err(format!("unknown role {role}")),
                }
            }
            require(unanswered.is_empty(), "a tool_use has no tool_result")?;
            require(
                called.iter().all(|id| !id.starts_with(&super::render::call_prefix(body)))
                    || content[0]["type"] == "thinking",
                "a model's own thinking must come back with its tool_use",
            )?;
            unanswered = called;
        }
        Ok(())
    }

    fn anthropic_content(&mut self, content: &Value) -> Checked<String> {
        let mut said = String::new();
        for block in blocks(content) {
            match text(&block["type"]) {
                "text" => {
                    require(!text(&block["text"]).trim().is_empty(), "text blocks must not be blank")?;
                    said += text(&block["text"]);
                }
                "image" if block["source"]["type"] == "base64" => {
                    self.image(text(&block["source"]["media_type"]), text(&block["source"]["data"]))?;
                }
                other => return Err(format!("unknown block {other}")),
            }
        }
        Ok(said)
    }

    fn openai(&mut self, body: &Value) -> Checked {
        require(
            body.get("tools").is_none_or(|tools| (1..=128).contains(&list(tools).len())),
            "give 1 to 128 tools",
        )?;
        require(
            body["stream"] == true || body.get("stream_options").is_none(),
            "stream_options needs stream",
        )?;
        for tool in list(&body["tools"]) {
            require(tool["type"] == "function", "a tool must be a function")?;
            self.tool(&tool["function"]["name"], &tool["function"]["parameters"])?;
        }
        let mut unanswered = Vec::<&str>::new();
        for message in list(&body["messages"]) {
            let (role, calls, images) =
                (text(&message["role"]), list(&message["tool_calls"]), self.images.len());
            let said = self.openai_content(&message["content"])?;
            require(role == "user" || self.images.len() == images, "only a user message may hold an image")?;
            require(!message["content"].is_null() || !calls.is_empty(), "a message must have content")?;
            require(message["tool_calls"].is_null() || !calls.is_empty(), "tool_calls must not be empty")?;
            match role {
                "tool" => {
                    require(
                        unanswered.extract_if(.., |id| message["tool_call_id"] == *id).count() == 1,
                        "a tool message must follow its call",
                    )?;
                    self.pieces.push(("result", said));
                }
                _ if !unanswered.is_empty() => return Err("a tool call needs its tool message next".into()),
                "system" | "developer" => self.system += &said,
                "user" => self.pieces.push(("user", said)),
                "assistant" => self.pieces.extend((!said.is_empty()).then_some(("assistant", said))),
                _ => return Err(format!("unknown role {role}")),
            }
            for call in calls {
                let (name, arguments) =
                    (text(&call["function"]["name"]), text(&call["function"]["arguments"]));
                require(
                    is_name(name, 64) && serde_json::from_str::<Value>(arguments).is_ok(),
                    "a call needs a name and JSON",
                )?;
                require((1..=40).contains(&text(&call["id"]).len()), "a call's id is 40 characters at most")?;
                self.pieces.push(("call", format!("{name} {arguments}")));
                unanswered.push(text(&call["id"]));
            }
        }
        require(unanswered.is_empty(), "a tool call has no tool message")
    }

    fn openai_content(&mut self, content: &Value) -> Checked<String> {
        let mut said = String::new();
        for part in blocks(content) {
            let inline = text(&part["image_url"]["url"])
                .strip_prefix("data:")
                .and_then(|url| url.split_once(";base64,"));
            match (text(&part["type"]), inline) {
                ("text", _) => said += text(&part["text"]),
                ("image_url", Some((media_type, data))) => self.image(media_type, data)?,
                (other, _) => return Err(format!("unknown part {other}")),
            }
        }
        Ok(said)
    }
}

/// The file of a transcription request.
pub fn audio(headers: &HeaderMap, body: &[u8]) -> Checked<String> {
    let content_type = headers.get("content-type").and_then(|kind| kind.to_str().ok()).unwrap_or_default();
    let boundary = content_type.strip_prefix("multipart/form-data; boundary=").ok_or("a form is required")?;
    let body = format!("\r\n{}", String::from_utf8_lossy(body));
    require(body.ends_with(&format!("\r\n--{boundary}--\r\n")), "the form must be closed")?;
    let separator = format!("\r\n--{boundary}");
    let fields: Vec<_> = body.split(&separator).filter_map(|part| part.split_once("\r\n\r\n")).collect();
    let field = |name: &str| {
        fields
            .iter()
            .find(|(head, _)| head.contains(&format!(" name=\"{name}\"")))
            .ok_or(format!("{name} is required"))
    };
    require(!field("model")?.1.is_empty(), "model is required")?;
    let (head, file) = field("file")?;
    let formats = ["flac", "m4a", "mp3", "mp4", "mpeg", "mpga", "oga", "ogg", "wav", "webm"];
    require(formats.iter().any(|format| head.contains(&format!(".{format}\""))), "unknown audio format")?;
    Ok((*file).to_owned())
}

#[test]
fn the_scripted_model_refuses_what_the_real_ones_refuse() {
    use serde_json::json;
    let check = |api, messages: Value| {
        let headers = [("content-type", "application/json"), ("anthropic-version", "2023-06-01")];
        let headers = headers
            .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
            .into_iter()
            .collect();
        let body = json!({"model": "m", "max_tokens": 1, "messages": messages});
        Seen::check(api, headers, body.to_string().as_bytes()).is_ok()
    };
    let user = json!({"role": "user", "content": "hi"});
    let thinking = json!({"type": "thinking", "thinking": "", "signature": super::render::SIGNATURE});
    let pairs = [
        (
            Api::Anthropic,
            json!({"role": "assistant", "content": [thinking, {"type": "tool_use", "id": "a", "name": "n", "input": {}}]}),
            json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]}),
        ),
        (
            Api::OpenAi,
            json!({"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "n", "arguments": "{}"}}]}),
            json!({"role": "tool", "tool_call_id": "a", "content": ""}),
        ),
    ];
    for (api, call, result) in pairs {
        assert!(check(api, json!([user, call, result])));
        assert!(!check(api, json!([user, call, user])));
        assert!(!check(api, json!([user, result])));
        assert!(!check(api, json!([user, call, user, result])));
    }
    assert!(!check(Api::Anthropic, json!([{"role": "user", "content": " "}])));
}
