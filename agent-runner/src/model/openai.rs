//! OpenAI's Chat Completions protocol, which most other servers also speak.

use std::{borrow::Cow, path::PathBuf};

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::{
    Failure, Images, Request, Stop, Usage,
    reply::{Draft, Piece, extend_field},
};
use crate::conversation::{Call, Item, Part};

/// Tool calls have the indexes that the stream gives them, which start at 0.
const TEXT: u64 = u64::MAX;
const REASONING: u64 = u64::MAX - 1;

#[derive(Serialize)]
struct Body<'a> {
    model: &'a str,
    max_completion_tokens: u64,
    stream: bool,
    stream_options: Value,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tools: Vec<Tool<'a>>,
    messages: Vec<Message<'a>>,
}

#[derive(Serialize)]
#[serde(tag = "type", content = "function")]
enum Tool<'a> {
    #[serde(rename = "function")]
    Function { name: &'a str, description: &'a str, parameters: &'a Map<String, Value> },
}

#[derive(Serialize)]
#[serde(tag = "role", rename_all = "snake_case")]
enum Message<'a> {
    System {
        content: &'a str,
    },
    User {
        content: Content<'a>,
    },
    Assistant {
        content: Option<String>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        tool_calls: Vec<Value>,
        #[serde(flatten)]
        reasoning: Option<&'a Map<String, Value>>,
    },
    Tool {
        tool_call_id: &'a str,
        content: &'a str,
    },
}

/// Plain text where possible, since not every server takes parts.
#[derive(Serialize)]
#[serde(untagged)]
enum Content<'a> {
    Text(Cow<'a, str>),
    Parts(Vec<Value>),
}

pub fn encode(request: &Request<'_>, images: &Images<'_>) -> serde_json::Result<Vec<u8>> {
    let mut messages = vec![Message::System { content: request.system }];
    for item in &request.items {
        match item {
            Item::Input { text, images: paths } => add_input(&mut messages, text, pictures(paths, images)),
            Item::Step { .. } => add_step(&mut messages, request, item, images),
        }
    }
    let tools = request.tools.iter().map(|spec| Tool::Function {
        name: &spec.name,
        description: &spec.description,
        parameters: &spec.schema,
    });
    serde_json::to_vec(&Body {
        model: &request.model.model,
        max_completion_tokens: request.model.max_tokens,
        stream: true,
        stream_options: json!({"include_usage": true}),
        tools: tools.collect(),
        messages,
    })
}

fn pictures<'a>(paths: impl IntoIterator<Item = &'a PathBuf>, images: &Images<'_>) -> Vec<Value> {
    let shown = paths.into_iter().filter_map(|path| images.get(path.as_path()));
    let urls = shown.map(|image| format!("data:{};base64,{}", image.media_type, image.base64));
    urls.map(|url| json!({"type": "image_url", "image_url": {"url": url}})).collect()
}

/// Joins the message before it if that is also the user's, as many chat templates require.
fn add_input<'a>(messages: &mut Vec<Message<'a>>, text: &'a str, pictures: Vec<Value>) {
    let part = |text: &str| json!({"type": "text", "text": text});
    let earlier = match messages.pop_if(|last| matches!(last, Message::User { .. })) {
        Some(Message::User { content }) => Some(content),
        _ => None,
    };
    let content = match earlier {
        None if pictures.is_empty() => Content::Text(text.into()),
        Some(Content::Text(earlier)) if pictures.is_empty() => Content::Text(earlier + "\n" + text),
        None => Content::Parts([vec![part(text)], pictures].concat()),
        Some(Content::Text(earlier)) => Content::Parts([vec![part(&earlier), part(text)], pictures].concat()),
        Some(Content::Parts(earlier)) => Content::Parts([earlier, vec![part(text)], pictures].concat()),
    };
    messages.push(Message::User { content });
}

fn add_step<'a>(messages: &mut Vec<Message<'a>>, request: &Request<'a>, step: &'a Item, images: &Images<'_>) {
    let content = Some(step.text()).filter(|text| !text.trim().is_empty());
    let tool_calls: Vec<_> = step.calls().map(tool_call).collect();
    if content.is_none() && tool_calls.is_empty() {
        return;
    }
    // Servers want reasoning back only between a tool call and its result.
    let reasoning = request.parts(step).find_map(|part| match part {
        Part::Reasoning(fields) if !tool_calls.is_empty() && !fields.contains_key("type") => Some(fields),
        _ => None,
    });
    messages.push(Message::Assistant { content, tool_calls, reasoning });
    for (call, result) in step.calls().filter_map(|call| Some((call, call.result.as_ref()?))) {
        messages.push(Message::Tool { tool_call_id: &call.id, content: result.for_model() });
    }
    let pictures = pictures(step.images(), images);
    if !pictures.is_empty() {
        add_input(messages, "<note>The images from those tool results:</note>", pictures);
    }
}

fn tool_call(call: &Call) -> Value {
    let function = json!({"name": call.name, "arguments": Value::from(call.input.clone()).to_string()});
    let mut encoded = json!({"id": call.id, "type": "function", "function": function});
    if let Some(extra) = &call.extra_content {
        encoded["extra_content"] = extra.clone();
    }
    encoded
}

/// Adds one chunk to the draft, and returns any text for people that it holds.
pub fn decode(draft: &mut Draft, chunk: &Value) -> Result<String, Failure> {
    let (choice, usage) = (&chunk["choices"][0], &chunk["usage"]);
    if let Some(prompt) = usage["prompt_tokens"].as_u64() {
        let cached = usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap_or_default();
        let output = usage["completion_tokens"].as_u64().unwrap_or_default();
        draft.usage = Usage { input: prompt.saturating_sub(cached), cached, output };
    }
    draft.stop = match choice["finish_reason"].as_str() {
        None | Some("") => draft.stop,
        Some("length") => Some(Stop::Length),
        Some("content_filter") => Some(Stop::Refused),
        Some("error") => return Err(Failure::transient("the server ended the answer with an error")),
        Some(_) => Some(Stop::Done),
    };
    let delta = &choice["delta"];
    add_reasoning(draft, delta);
    for fragment in delta["tool_calls"].as_array().into_iter().flatten() {
        add_fragment(draft, fragment);
    }
    let more = delta["content"].as_str().or(delta["refusal"].as_str()).unwrap_or_default();
    draft.length += more.len();
    match draft.piece(TEXT) {
        Some(Piece::Text(text)) => text.push_str(more),
        _ => draft.pieces.push((TEXT, Piece::Text(more.to_owned()))),
    }
    Ok(more.to_owned())
}

fn add_reasoning(draft: &mut Draft, delta: &Value) {
    let (text, details) = (delta["reasoning_content"].as_str(), delta["reasoning_details"].as_array());
    if text.is_none() && details.is_none() {
        return;
    }
    draft.length += text.map_or(0, str::len);
    if draft.piece(REASONING).is_none() {
        draft.pieces.push((REASONING, Piece::Reasoning(Map::new())));
    }
    let Some(Piece::Reasoning(fields)) = draft.piece(REASONING) else { return };
    if let Some(text) = text {
        extend_field(fields, "reasoning_content", text);
    }
    if let Some(details) = details
        && let Value::Array(all) = fields.entry("reasoning_details").or_insert(json!([]))
    {
        all.extend(details.iter().cloned());
    }
}

fn add_fragment(draft: &mut Draft, fragment: &Value) {
    let (index, function) = (fragment["index"].as_u64().unwrap_or_default(), &fragment["function"]);
    let new_id = fragment["id"].as_str().unwrap_or_default();
    // Some servers give every call the index 0, and tell them apart by id alone.
    let continues = matches!(draft.piece(index), Some(Piece::Call { id, .. }) if new_id.is_empty() || id.is_empty() || id == new_id);
    if !continues {
        let (id, name, arguments) = Default::default();
        draft.pieces.push((index, Piece::Call { id, name, arguments, extra_content: None }));
    }
    let more = match &function["arguments"] {
        Value::String(more) => more.clone(),
        Value::Null => String::new(),
        whole => whole.to_string(),
    };
    draft.length += more.len();
    let Some(Piece::Call { id, name, arguments, extra_content }) = draft.piece(index) else { return };
    for (field, given) in [(id, new_id), (name, function["name"].as_str().unwrap_or_default())] {
        if !given.is_empty() {
            given.clone_into(field);
        }
    }
    arguments.push_str(&more);
    *extra_content = fragment.get("extra_content").cloned().or(extra_content.take());
}

#[cfg(test)]
mod tests {
    use super::*;

    fn calls(fragments: Value) -> Vec<String> {
        let mut draft = Draft::default();
        for fragment in fragments.as_array().unwrap() {
            decode(&mut draft, &json!({"choices": [{"delta": {"tool_calls": [fragment]}}]})).unwrap();
        }
        let describe = |(_, piece)| match piece {
            Piece::Call { id, name, arguments, .. } => Some(format!("{id} {name} {arguments}")),
            _ => None,
        };
        draft.pieces.into_iter().filter_map(describe).collect()
    }

    #[test]
    fn interleaved_fragments_are_joined_by_index() {
        let fragments = json!([
            {"index": 0, "id": "a", "function": {"name": "x", "arguments": "{\"k\""}},
            {"index": 1, "function": {"name": "y"}},
            {"index": 0, "id": "", "function": {"name": "", "arguments": ":1}"}},
            {"index": 1, "id": "b", "function": {"arguments": "{}"}},
        ]);
        assert_eq!(calls(fragments), ["a x {\"k\":1}", "b y {}"]);
    }

    #[test]
    fn calls_without_an_index_are_told_apart_by_id() {
        let fragments = json!([
            {"id": "a", "function": {"name": "x", "arguments": "{}"}},
            {"id": "b", "function": {"name": "y", "arguments": {"k": 1}}},
        ]);
        assert_eq!(calls(fragments), ["a x {}", "b y {\"k\":1}"]);
    }
}
