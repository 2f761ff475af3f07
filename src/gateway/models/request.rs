//! Checks a model request, and pins it to the configured model.
//!
//! A model's server can be told to fetch an address or run a tool of its own. That would carry data
//! past the agent's egress policy, and a local server would reach the host's own network.

use std::{borrow::Cow, collections::BTreeMap};

use nacelle_schema::{link::Api, text::preview};
use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};

use super::refusal::Refusal;

/// Claude Code gains fields often, so this API lists what is refused: the server's own tools, and
/// what routers that speak it read to choose another model or server.
const ANTHROPIC_REFUSED: &str =
    "api_base base_url container fallbacks mcp_servers models plugins route web_search_options";

/// Compatible servers each add fields of their own, so this API lists what is passed on.
const OPENAI_PASSED: &str = "cache_prompt chat_template_kwargs frequency_penalty function_call functions logit_bias \
    logprobs max_completion_tokens max_tokens messages metadata min_p model n parallel_tool_calls prediction \
    presence_penalty prompt_cache_key prompt_cache_retention reasoning reasoning_effort repeat_penalty \
    response_format safety_identifier seed stop store stream stream_options temperature thinking tool_choice \
    tools top_k top_logprobs top_p usage user verbosity";

/// Tools that the client runs, or that search only the request itself, by the start of their `type`.
const CLIENT_TOOLS: [&str; 7] =
    ["custom", "function", "bash_", "computer_", "memory_", "text_editor_", "tool_search_"];

/// A tool result holds a document, which holds an image.
const MAX_DEPTH: u8 = 6;

#[derive(Deserialize)]
struct Tool {
    #[serde(rename = "type")]
    kind: Option<String>,
}

/// A message, a block of content or a block's source: the fields that can hold an address.
#[derive(Deserialize)]
struct Part<'a> {
    #[serde(borrow)]
    content: Option<&'a RawValue>,
    #[serde(borrow)]
    source: Option<&'a RawValue>,
    #[serde(borrow, alias = "video_url", alias = "audio_url")]
    image_url: Option<&'a RawValue>,
    #[serde(borrow)]
    file: Option<&'a RawValue>,
    #[serde(borrow, alias = "file_data", alias = "file_url", alias = "file_id")]
    url: Option<Cow<'a, str>>,
}

/// Whatever model the request names, it goes to `model`. Claude Code's calls to its helper models
/// are so answered by the agent's own.
pub fn pin(api: Api, body: &[u8], model: &str) -> Result<Vec<u8>, Refusal> {
    let pinned = to_raw_value(model).map_err(malformed)?;
    let with_usage: &RawValue = serde_json::from_str(r#"{"include_usage":true}"#).map_err(malformed)?;
    // Written out again from this map, so the server cannot read a repeated key another way.
    let mut fields: BTreeMap<String, &RawValue> = serde_json::from_slice(body).map_err(malformed)?;
    if let Some(field) = fields.keys().find(|field| !is_passed(api, field)) {
        return Err(Refusal::invalid(format!(
            "the gateway does not pass on the field {:?}",
            preview(field, 80)
        )));
    }
    let tools = fields.get("tools").map(|tools| serde_json::from_str::<Option<Vec<Tool>>>(tools.get()));
    let tools = tools.transpose().map_err(malformed)?.flatten().unwrap_or_default();
    let mut kinds = tools.into_iter().filter_map(|tool| tool.kind);
    if let Some(kind) = kinds.find(|kind| !CLIENT_TOOLS.iter().any(|start| kind.starts_with(start))) {
        return Err(Refusal::invalid(format!(
            "the tool {:?} would run at the model's server, outside the agent's egress policy: use a tool \
             that runs in the sandbox",
            preview(&kind, 80)
        )));
    }
    ["messages", "system"]
        .iter()
        .filter_map(|&field| fields.get(field))
        .try_for_each(|parts| check(parts, 0))?;

    fields.insert("model".into(), &pinned);
    if api == Api::OpenAi && fields.get("stream").is_some_and(|stream| stream.get() == "true") {
        fields.insert("stream_options".into(), with_usage);
    }
    serde_json::to_vec(&fields).map_err(malformed)
}

fn is_passed(api: Api, field: &str) -> bool {
    let is_in = |list: &str| list.split_whitespace().any(|listed| listed == field);
    match api {
        // Some servers ignore letter case, and would take `Model` for `model`.
        Api::Anthropic => {
            field.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '_')) && !is_in(ANTHROPIC_REFUSED)
        }
        Api::OpenAi => is_in(OPENAI_PASSED),
    }
}

fn check(value: &RawValue, depth: u8) -> Result<(), Refusal> {
    let json = value.get();
    let parts: Vec<Part<'_>> = match json.as_bytes().first() {
        Some(b'[' | b'{') if depth > MAX_DEPTH => {
            return Err(Refusal::invalid("the content is nested too deeply"));
        }
        Some(b'[') => serde_json::from_str(json).map_err(malformed)?,
        Some(b'{') => vec![serde_json::from_str(json).map_err(malformed)?],
        _ => return Ok(()),
    };
    for Part { content, source, image_url, file, url } in parts {
        let bare_url = image_url.and_then(|url| serde_json::from_str::<String>(url.get()).ok());
        if url.as_deref().into_iter().chain(bare_url.as_deref()).any(|url| !url.starts_with("data:")) {
            return Err(Refusal::invalid(
                "the model's server would fetch a file in this request, outside the agent's egress policy: \
                 download it and send its bytes",
            ));
        }
        [content, source, image_url, file]
            .into_iter()
            .flatten()
            .try_for_each(|inner| check(inner, depth + 1))?;
    }
    Ok(())
}

fn malformed(error: serde_json::Error) -> Refusal {
    Refusal::invalid(format!("malformed model request: {}", preview(&error.to_string(), 200)))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pinned(api: Api, body: &str) -> Result<Value, String> {
        let body = pin(api, body.as_bytes(), "own").map_err(|refusal| refusal.message)?;
        Ok(serde_json::from_slice(&body).unwrap())
    }

    #[test]
    fn the_model_is_replaced_and_a_stream_reports_its_usage() {
        let body = r#"{"model":"a","stream":true,"stream_options":{"include_usage":false},"mod\u0065l":"b"}"#;
        let expected = json!({"model": "own", "stream": true, "stream_options": {"include_usage": true}});
        assert_eq!(pinned(Api::OpenAi, body), Ok(expected));
    }

    #[test]
    fn what_the_sandbox_runs_or_sends_itself_passes_unchanged() {
        let blocks = json!([
            {"type": "text", "text": "see https://example.org"},
            {"type": "tool_use", "input": {"url": "https://example.org", "source": {"url": 1}}},
            {"type": "tool_result", "content": [{"type": "image", "source": {"type": "base64", "data": "AA"}}]},
            {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}},
        ]);
        let tools = json!([{"name": "a"}, {"type": "function"}, {"type": "bash_20250124"}]);
        let body =
            json!({"model": "own", "tools": tools, "messages": [{"content": blocks}, {"content": null}]});
        for api in [Api::Anthropic, Api::OpenAi] {
            assert_eq!(pinned(api, &body.to_string()).as_ref(), Ok(&body));
        }
    }

    #[test]
    fn what_the_server_would_fetch_or_run_is_refused() {
        let block = |block: Value| json!({"messages": [{"content": [block]}]});
        let image = json!({"type": "image", "source": {"type": "url", "url": "https://example.org"}});
        let nested = (0..20).fold(json!("text"), |inner, _| json!([{"content": inner}]));
        for (api, body, expected) in [
            (Api::Anthropic, json!({"tools": [{"type": "web_search_20250305"}]}), "web_search_20250305"),
            (Api::Anthropic, json!({"tools": [{"type": "code_execution_20250825"}]}), "code_execution"),
            (Api::Anthropic, json!({"mcp_servers": []}), "mcp_servers"),
            (Api::Anthropic, json!({"Model": "other"}), "Model"),
            (Api::Anthropic, block(json!({"type": "tool_result", "content": [image]})), "would fetch"),
            (Api::Anthropic, json!({"messages": nested}), "too deeply"),
            (Api::OpenAi, json!({"web_search_options": {}}), "web_search_options"),
            (Api::OpenAi, json!({"models": ["other"]}), "models"),
            (Api::OpenAi, block(json!({"image_url": {"url": "http://example.org"}})), "would fetch"),
            (Api::OpenAi, block(json!({"image_url": "http://example.org"})), "would fetch"),
            (Api::OpenAi, block(json!({"file": {"file_data": "http://example.org"}})), "would fetch"),
            (Api::OpenAi, json!([]), "malformed"),
        ] {
            let message = pinned(api, &body.to_string()).unwrap_err();
            assert!(message.contains(expected), "{body}: {message}");
        }
    }
}
