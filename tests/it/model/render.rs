//! An answer as each protocol puts it on the wire.

use std::convert::Infallible;

use axum::{
    Json,
    body::Body,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, stream};
use nacelle_schema::{ids::random_id, link::Api, text::slug};
use serde_json::{Value, json};

use super::{Answer, Seen};

/// Of the thinking block that opens every Anthropic answer with a tool call.
pub const SIGNATURE: &str = "signed";
const OUTPUT_TOKENS: u64 = 7;

type Calls = [(String, String)];

/// Starts the id of each Anthropic call, so that a later request shows which model made it.
pub fn call_prefix(request: &Value) -> String {
    format!("toolu_{}", slug(request["model"].as_str().unwrap(), "model"))
}

pub fn answer(seen: &Seen, answer: Answer) -> Response {
    let events = |text: &str, calls: &Calls| match seen.api {
        Api::Anthropic => anthropic_events(seen, text, calls),
        Api::OpenAi => openai_events(seen, text, calls),
    };
    // Up to and including the first piece of text, and that piece's event.
    let opening = |text: &str| {
        let all = events(text, &[]);
        let end = all.iter().position(|event| event.contains("partial")).unwrap();
        (all[..=end].concat(), all[end].clone())
    };
    let start = |text: &str| stream::iter([opening(text).0]);
    let chunks = match answer {
        Answer::Fails(status, message) => {
            let status = StatusCode::from_u16(status).unwrap();
            let headers = (status != StatusCode::PAYMENT_REQUIRED).then_some([("retry-after", "0")]);
            return (status, headers, Json(error(seen.api, status.as_u16(), message))).into_response();
        }
        Answer::Says { text, calls } if seen.body["stream"] != true => {
            return Json(whole(seen, &text, &calls)).into_response();
        }
        Answer::Says { text, calls } => stream::iter([events(&text, &calls).concat()]).boxed(),
        Answer::CutStream => start("partial").boxed(),
        Answer::ErrorInStream => start("partial")
            .chain(stream::iter([event(seen.api, &error(seen.api, 529, "Overloaded"))]))
            .boxed(),
        Answer::Endless => start("partial")
            .chain(stream::repeat(opening("partial").1.replace("partial", &"more ".repeat(2000))))
            .boxed(),
        Answer::Hangs => stream::pending().boxed(),
        Answer::Held(_) => panic!("an answer is held once"),
    };
    ([("content-type", "text/event-stream")], Body::from_stream(chunks.map(Ok::<_, Infallible>)))
        .into_response()
}

fn error(api: Api, status: u16, message: &str) -> Value {
    let kind = match status {
        401 => "authentication_error",
        402 => "billing_error",
        403 => "permission_error",
        429 => "rate_limit_error",
        529 => "overloaded_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    match api {
        Api::Anthropic => json!({"type": "error", "error": {"type": kind, "message": message}}),
        Api::OpenAi => json!({"error": {"type": kind, "message": message, "code": null}}),
    }
}

fn event(api: Api, data: &Value) -> String {
    match api {
        Api::Anthropic => format!("event: {}\ndata: {data}\n\n", data["type"].as_str().unwrap()),
        Api::OpenAi => format!("data: {data}\n\n"),
    }
}

/// Small enough to split tags and arguments, and few enough for a long text.
fn fragments(text: &str) -> Vec<String> {
    let characters: Vec<_> = text.chars().collect();
    characters.chunks(7.max(characters.len() / 50)).map(String::from_iter).collect()
}

fn anthropic_events(seen: &Seen, text: &str, calls: &Calls) -> Vec<String> {
    let deltas = |kind: &str, field: &str, text: &str| {
        fragments(text).iter().map(|part| json!({"type": kind, field: part})).collect()
    };
    let mut blocks = Vec::<(Value, Vec<Value>)>::new();
    if !calls.is_empty() {
        blocks.push((
            json!({"type": "thinking", "thinking": "", "signature": ""}),
            deltas("signature_delta", "signature", SIGNATURE),
        ));
    }
    if !text.is_empty() {
        blocks.push((json!({"type": "text", "text": ""}), deltas("text_delta", "text", text)));
    }
    for (name, arguments) in calls {
        let block = json!({"type": "tool_use", "id": random_id(&call_prefix(&seen.body), 12), "name": name, "input": {}});
        blocks.push((block, deltas("input_json_delta", "partial_json", arguments)));
    }
    let mut message = whole(seen, "", &[]);
    (message["stop_reason"], message["usage"]["output_tokens"]) = (Value::Null, 1.into());
    let mut events = vec![json!({"type": "message_start", "message": message}), json!({"type": "ping"})];
    for (index, (block, deltas)) in blocks.into_iter().enumerate() {
        events.push(json!({"type": "content_block_start", "index": index, "content_block": block}));
        events.extend(
            deltas.iter().map(|delta| json!({"type": "content_block_delta", "index": index, "delta": delta})),
        );
        events.push(json!({"type": "content_block_stop", "index": index}));
    }
    let delta = json!({"stop_reason": stop_reason(seen.api, calls), "stop_sequence": null});
    events.push(json!({"type": "message_delta", "delta": delta, "usage": {"output_tokens": OUTPUT_TOKENS}}));
    events.push(json!({"type": "message_stop"}));
    events.iter().map(|data| event(seen.api, data)).collect()
}

fn openai_events(seen: &Seen, text: &str, calls: &Calls) -> Vec<String> {
    let mut deltas = vec![json!({"role": "assistant", "content": ""})];
    deltas.extend(fragments(text).iter().map(|part| json!({"content": part})));
    for (index, (name, arguments)) in calls.iter().enumerate() {
        let function = json!({"name": name, "arguments": ""});
        deltas.push(json!({"tool_calls": [{"index": index, "id": random_id("call", 12), "type": "function", "function": function}]}));
        deltas.extend(
            fragments(arguments)
                .iter()
                .map(|part| json!({"tool_calls": [{"index": index, "function": {"arguments": part}}]})),
        );
    }
    let chunk = |choices: Value, usage: Value| {
        let model = &seen.body["model"];
        event(
            seen.api,
            &json!({"id": "c", "object": "chat.completion.chunk", "created": 0, "model": model, "choices": choices, "usage": usage}),
        )
    };
    let choice = |delta: &Value, finish: Option<&str>| {
        chunk(json!([{"index": 0, "delta": delta, "finish_reason": finish}]), Value::Null)
    };
    let mut events = vec![": keep-alive\n\n".to_owned()];
    events.extend(deltas.iter().map(|delta| choice(delta, None)));
    events.push(choice(&json!({}), Some(stop_reason(seen.api, calls))));
    if seen.body["stream_options"]["include_usage"] == true {
        events.push(chunk(json!([]), whole(seen, "", &[])["usage"].take()));
    }
    events.push("data: [DONE]\n\n".into());
    events
}

fn stop_reason(api: Api, calls: &Calls) -> &'static str {
    match (api, calls.is_empty()) {
        (Api::Anthropic, true) => "end_turn",
        (Api::Anthropic, false) => "tool_use",
        (Api::OpenAi, true) => "stop",
        (Api::OpenAi, false) => "tool_calls",
    }
}

fn whole(seen: &Seen, text: &str, calls: &Calls) -> Value {
    assert!(calls.is_empty(), "tool calls are scripted for streams only");
    let (id, model, stop) = (random_id("msg", 12), &seen.body["model"], stop_reason(seen.api, calls));
    match seen.api {
        Api::Anthropic => json!({
            "id": id, "type": "message", "role": "assistant", "model": model, "stop_reason": stop,
            "content": if text.is_empty() { json!([]) } else { json!([{"type": "text", "text": text}]) },
            "usage": {"input_tokens": seen.tokens, "output_tokens": OUTPUT_TOKENS, "cache_read_input_tokens": null},
        }),
        Api::OpenAi => json!({
            "id": id, "object": "chat.completion", "created": 0, "model": model,
            "choices": [{"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": stop}],
            "usage": {"prompt_tokens": seen.tokens, "completion_tokens": OUTPUT_TOKENS, "total_tokens": seen.tokens + OUTPUT_TOKENS},
        }),
    }
}
