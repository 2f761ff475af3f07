//! Counts a model call's tokens from the answer as it passes, however the call ends.

use std::sync::Arc;

use http::{HeaderMap, header::CONTENT_TYPE};
use serde::Deserialize;
use serde_json::Value;

use crate::{
    config::ModelSettings,
    gateway::ledger::{Account, Open, Tokens},
};

/// For estimates, where the server's own count never arrives.
const BYTES_PER_TOKEN: usize = 4;
/// A longer event, or answer without events, is estimated from its size.
const MAX_EVENT: usize = 4 << 20;

/// Charges the account when it is dropped.
pub struct Meter {
    entry: Open,
    account: Arc<Account>,
    model: String,
    /// Unset for a call that costs nothing.
    tally: Option<Tally>,
}

impl Meter {
    pub fn new(entry: Open, account: Arc<Account>, model: &ModelSettings, prompt_bytes: usize) -> Self {
        // An image's bytes far outnumber its tokens, but no prompt is longer than the window.
        let prompt_estimate = estimate(prompt_bytes).min(model.context_window.try_into().unwrap_or(u32::MAX));
        Self {
            entry,
            account,
            model: model.model.clone(),
            tally: Some(Tally { prompt_estimate, ..Tally::default() }),
        }
    }

    pub fn waive(&mut self, outcome: &str) {
        self.entry.outcome = outcome.into();
        self.tally = None;
    }

    pub fn answered(&mut self, headers: &HeaderMap) {
        if let Some(tally) = &mut self.tally {
            self.entry.outcome = "200".into();
            tally.is_stream = headers
                .get(CONTENT_TYPE)
                .is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"));
        }
    }

    pub fn see(&mut self, chunk: &[u8]) {
        self.tally.iter_mut().for_each(|tally| tally.push(chunk));
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        let Some((tokens, is_exact)) = self.tally.take().map(Tally::finish) else { return };
        self.entry.ledger.charge(&self.entry.peer.agent, &self.account, &self.model, tokens);
        let about = if is_exact { "" } else { "about " };
        self.entry.outcome += &format!(", {about}{} tokens", tokens.counted());
    }
}

#[derive(Default)]
struct Tally {
    is_stream: bool,
    /// The line, or the whole answer, so far.
    unparsed: Vec<u8>,
    prompt_estimate: u32,
    generated_bytes: usize,
    input: Option<u32>,
    /// Unset again by any text that follows a count.
    output: Option<u32>,
    output_so_far: u32,
    cache_write: u32,
    cache_read: u32,
}

/// Both APIs' names. Counts are running totals, and a missing or null one keeps its last value.
#[derive(Deserialize)]
struct Counts {
    input_tokens: Option<u32>,
    output_tokens: Option<u32>,
    cache_creation_input_tokens: Option<u32>,
    cache_read_input_tokens: Option<u32>,
    /// Unlike `input_tokens`, this includes what was read from the cache.
    prompt_tokens: Option<u32>,
    completion_tokens: Option<u32>,
    prompt_tokens_details: Option<Details>,
}

#[derive(Deserialize)]
struct Details {
    cached_tokens: Option<u32>,
}

impl Tally {
    fn push(&mut self, chunk: &[u8]) {
        for piece in chunk.split_inclusive(|&byte| byte == b'\n') {
            self.unparsed.extend_from_slice(piece);
            if self.unparsed.len() > MAX_EVENT || (self.is_stream && piece.ends_with(b"\n")) {
                self.parse();
            }
        }
    }

    fn parse(&mut self) {
        let json =
            if self.is_stream { self.unparsed.strip_prefix(b"data:") } else { Some(&self.unparsed[..]) };
        match json.map(serde_json::from_slice::<Value>) {
            Some(Ok(event)) => self.read(&event),
            _ if self.is_stream && self.unparsed.len() <= MAX_EVENT => {}
            _ => self.generated(self.unparsed.len()),
        }
        self.unparsed.clear();
    }

    fn generated(&mut self, bytes: usize) {
        self.generated_bytes += bytes;
        self.output = self.output.filter(|_| bytes == 0);
    }

    fn read(&mut self, event: &Value) {
        self.generated(
            ["delta", "choices", "content", "text"].iter().map(|&field| text_bytes(&event[field])).sum(),
        );
        for usage in [&event["message"]["usage"], &event["usage"]] {
            let Ok(counts) = Counts::deserialize(usage) else { continue };
            let cached = counts.prompt_tokens_details.and_then(|details| details.cached_tokens);
            let uncached = counts.prompt_tokens.map(|prompt| prompt.saturating_sub(cached.unwrap_or(0)));
            self.input = counts.input_tokens.or(uncached).or(self.input);
            self.output = counts.output_tokens.or(counts.completion_tokens).or(self.output);
            self.output_so_far = self.output.unwrap_or(self.output_so_far);
            self.cache_write = counts.cache_creation_input_tokens.unwrap_or(self.cache_write);
            self.cache_read = counts.cache_read_input_tokens.or(cached).unwrap_or(self.cache_read);
        }
    }

    /// The tokens, and whether the server counted all of them.
    fn finish(mut self) -> (Tokens, bool) {
        self.parse();
        let tokens = Tokens {
            input: self.input.unwrap_or(self.prompt_estimate),
            output: self.output.unwrap_or(self.output_so_far.max(estimate(self.generated_bytes))),
            cache_write: self.cache_write,
            cache_read: self.cache_read,
        };
        (tokens, self.input.is_some() && self.output.is_some())
    }
}

/// What the model wrote, without the labels around it.
fn text_bytes(value: &Value) -> usize {
    const LABELS: [&str; 7] =
        ["finish_reason", "id", "native_finish_reason", "role", "signature", "stop_reason", "type"];
    match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(text_bytes).sum(),
        Value::Object(fields) => fields
            .iter()
            .filter(|(name, _)| !LABELS.contains(&name.as_str()))
            .map(|(_, value)| text_bytes(value))
            .sum(),
        _ => 0,
    }
}

fn estimate(bytes: usize) -> u32 {
    bytes.div_ceil(BYTES_PER_TOKEN).try_into().unwrap_or(u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: &str = r#"{"message":{"usage":{"input_tokens":10,"output_tokens":1,"cache_creation_input_tokens":20,"cache_read_input_tokens":30}}}"#;
    const TEXT: &str =
        r#"{"type":"content_block_delta","delta":{"type":"text_delta","text":"twelve bytes"}}"#;
    const END: &str =
        r#"{"delta":{"stop_reason":"end_turn"},"usage":{"output_tokens":7,"input_tokens":null}}"#;
    const CHUNK: &str =
        r#"{"choices":[{"delta":{"role":"assistant","content":"twelve bytes"}}],"usage":null}"#;
    const USAGE: &str = r#"{"choices":[],"usage":{"prompt_tokens":40,"completion_tokens":7,"prompt_tokens_details":{"cached_tokens":30}}}"#;

    fn check(
        is_stream: bool,
        answer: &str,
        [input, output, cache_write, cache_read]: [u32; 4],
        is_exact: bool,
    ) {
        for size in [1, 7, usize::MAX] {
            let mut tally = Tally { is_stream, prompt_estimate: 99, ..Tally::default() };
            answer.as_bytes().chunks(size).for_each(|chunk| tally.push(chunk));
            assert_eq!(
                tally.finish(),
                (Tokens { input, output, cache_write, cache_read }, is_exact),
                "{answer}"
            );
        }
    }

    fn events(data: &[&str]) -> String {
        data.iter().map(|data| format!(": comment\r\nevent: e\r\ndata: {data}\r\n\r\n")).collect()
    }

    #[test]
    fn the_servers_own_counts_are_taken() {
        check(true, &events(&[START, TEXT, END]), [10, 7, 20, 30], true);
        check(true, &events(&[CHUNK, USAGE, "[DONE]"]), [10, 7, 0, 30], true);
        check(false, &USAGE.replace(',', ",\n"), [10, 7, 0, 30], true);
    }

    #[test]
    fn what_a_cut_answer_leaves_uncounted_is_estimated() {
        check(true, &events(&[START, TEXT, TEXT]), [10, 6, 20, 30], false);
        check(true, &events(&[CHUNK]), [99, 3, 0, 0], false);
        check(false, r#"{"content":"cut"#, [99, 4, 0, 0], false);
        check(false, "", [99, 0, 0, 0], false);
    }
}
