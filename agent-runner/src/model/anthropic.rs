//! Anthropic's Messages protocol.

use serde::Serialize;
use serde_json::{Map, Value};

use super::{
    Cause, Failure, Images, Request, Stop, Usage,
    reply::{Draft, Piece, extend_field},
};
use crate::conversation::{Item, Part};

#[derive(Serialize)]
struct Body<'a> {
    model: &'a str,
    max_tokens: u64,
    stream: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tools: Vec<Cacheable<Tool<'a>>>,
    system: [Cacheable<Block<'a>>; 1],
    messages: Vec<Message<'a>>,
}

#[derive(Serialize)]
struct Tool<'a> {
    name: &'a str,
    description: &'a str,
    input_schema: &'a Map<String, Value>,
}

#[derive(Serialize)]
struct Message<'a> {
    role: &'static str,
    content: Vec<Cacheable<Block<'a>>>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Block<'a> {
    Text {
        text: &'a str,
    },
    Image {
        source: Source<'a>,
    },
    ToolUse {
        id: &'a str,
        name: &'a str,
        input: &'a Map<String, Value>,
    },
    ToolResult {
        tool_use_id: &'a str,
        content: Vec<Block<'a>>,
        is_error: bool,
    },
    #[serde(untagged)]
    Verbatim(&'a Map<String, Value>),
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "base64")]
struct Source<'a> {
    media_type: &'static str,
    data: &'a str,
}

#[derive(Serialize)]
struct Cacheable<T> {
    #[serde(flatten)]
    inner: T,
    #[serde(skip_serializing_if = "Option::is_none")]
    cache_control: Option<Breakpoint>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "ephemeral")]
struct Breakpoint {}

fn plain<T>(inner: T) -> Cacheable<T> {
    Cacheable { inner, cache_control: None }
}

fn break_after<T>(list: &mut [Cacheable<T>]) {
    if let Some(last) = list.last_mut() {
        last.cache_control = Some(Breakpoint {});
    }
}

pub fn encode(request: &Request<'_>, images: &Images<'_>) -> serde_json::Result<Vec<u8>> {
    let tools = request.tools.iter().map(|spec| {
        plain(Tool { name: &spec.name, description: &spec.description, input_schema: &spec.schema })
    });
    let mut body = Body {
        model: &request.model.model,
        max_tokens: request.model.max_tokens,
        stream: true,
        tools: tools.collect(),
        system: [plain(Block::Text { text: request.system })],
        messages: messages(request, images),
    };
    // A request without tools is a summary's, which nothing will repeat.
    if !body.tools.is_empty() {
        // The four that are allowed. The last but one is where the request before this one ended.
        break_after(&mut body.tools);
        break_after(&mut body.system);
        let inputs = body.messages.iter_mut().rev().filter(|message| message.role == "user");
        inputs.take(2).for_each(|message| break_after(&mut message.content));
    }
    serde_json::to_vec(&body)
}

fn messages<'a>(request: &Request<'a>, images: &'a Images<'_>) -> Vec<Message<'a>> {
    let mut messages = Vec::<Message<'_>>::new();
    let mut add = |role, blocks: Vec<Block<'a>>| match messages.last_mut() {
        _ if blocks.is_empty() => {}
        Some(last) if last.role == role => last.content.extend(blocks.into_iter().map(plain)),
        _ => messages.push(Message { role, content: blocks.into_iter().map(plain).collect() }),
    };
    let content = |text: &'a str, paths: &[std::path::PathBuf]| {
        let shown = paths.iter().filter_map(|path| images.get(path.as_path()));
        let shown = shown.map(|image| Block::Image {
            source: Source { media_type: image.media_type, data: &image.base64 },
        });
        text_block(text).into_iter().chain(shown).collect()
    };
    for item in &request.items {
        if let Item::Input { text, images } = item {
            add("user", content(text, images));
            continue;
        }
        let blocks = request.parts(item).filter_map(|part| match part {
            Part::Text(text) => text_block(text),
            Part::Call(call) => Some(Block::ToolUse { id: &call.id, name: &call.name, input: &call.input }),
            Part::Reasoning(block) => block.contains_key("type").then_some(Block::Verbatim(block)),
        });
        let blocks: Vec<_> = blocks.collect();
        // A message of nothing but reasoning is refused.
        if blocks.iter().any(|block| !matches!(block, Block::Verbatim(_))) {
            add("assistant", blocks);
        }
        let results =
            item.calls().filter_map(|call| Some((call, call.result.as_ref()?))).map(|(call, result)| {
                let content = content(result.for_model(), &result.images);
                Block::ToolResult { tool_use_id: &call.id, content, is_error: result.is_error }
            });
        add("user", results.collect());
    }
    messages
}

fn text_block(text: &str) -> Option<Block<'_>> {
    (!text.trim().is_empty()).then_some(Block::Text { text })
}

/// Adds one event to the draft, and returns any text for people that it holds.
pub fn decode(draft: &mut Draft, event: &Value) -> Result<String, Failure> {
    let index = event["index"].as_u64().unwrap_or_default();
    match event["type"].as_str().unwrap_or_default() {
        "message_start" => draft.usage = draft.usage.updated_by_anthropic(&event["message"]["usage"]),
        "content_block_start" => return Ok(start(draft, index, &event["content_block"])),
        "content_block_delta" => return Ok(extend(draft, index, &event["delta"])),
        "message_delta" => {
            draft.usage = draft.usage.updated_by_anthropic(&event["usage"]);
            draft.stop = Some(match event["delta"]["stop_reason"].as_str() {
                Some("max_tokens") => Stop::Length,
                Some("refusal") => Stop::Refused,
                Some("model_context_window_exceeded") => {
                    return Err(Cause::Overflow.because("the answer did not fit the context window"));
                }
                _ => Stop::Done,
            });
        }
        "message_stop" => draft.ended = true,
        _ => {}
    }
    Ok(String::new())
}

fn start(draft: &mut Draft, index: u64, block: &Value) -> String {
    let field = |name: &str| block[name].as_str().unwrap_or_default().to_owned();
    let piece = match (block["type"].as_str(), block.as_object()) {
        (Some("text"), _) => Piece::Text(field("text")),
        (Some("tool_use"), _) => {
            // Some compatible servers give the whole input here.
            let whole = block["input"].as_object().is_some_and(|input| !input.is_empty());
            let arguments = if whole { block["input"].to_string() } else { String::new() };
            Piece::Call { id: field("id"), name: field("name"), arguments, extra_content: None }
        }
        (Some("thinking" | "redacted_thinking"), Some(fields)) => Piece::Reasoning(fields.clone()),
        _ => return String::new(),
    };
    draft.pieces.push((index, piece));
    field("text")
}

fn extend(draft: &mut Draft, index: u64, delta: &Value) -> String {
    let mut fields = ["text", "partial_json", "thinking", "signature"].into_iter();
    let Some((field, more)) = fields.find_map(|field| Some((field, delta[field].as_str()?))) else {
        return String::new();
    };
    draft.length += more.len();
    match draft.piece(index) {
        Some(Piece::Text(text)) => {
            text.push_str(more);
            return more.to_owned();
        }
        Some(Piece::Call { arguments, .. }) => arguments.push_str(more),
        Some(Piece::Reasoning(fields)) => extend_field(fields, field, more),
        None => {}
    }
    String::new()
}

impl Usage {
    /// The counts are running totals, and any may be missing.
    pub fn updated_by_anthropic(self, usage: &Value) -> Self {
        let tokens = |name: &str| usage[name].as_u64();
        let written = tokens("cache_creation_input_tokens").unwrap_or_default();
        Self {
            input: tokens("input_tokens").map_or(self.input, |input| input.saturating_add(written)),
            cached: tokens("cache_read_input_tokens").unwrap_or(self.cached),
            output: tokens("output_tokens").unwrap_or(self.output),
        }
    }
}
