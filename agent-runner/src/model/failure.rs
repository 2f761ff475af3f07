//! Why a model call failed, sorted by what can be done about it.

use std::time::Duration;

use http::{HeaderMap, StatusCode};
use nacelle_schema::text::preview;
use serde_json::Value;

#[derive(Debug, Clone, PartialEq)]
pub struct Failure {
    pub cause: Cause,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Cause {
    /// Worth another try, after this long if the server says so.
    Transient(Option<Duration>),
    /// The request does not fit the model's window.
    Overflow,
    /// Something in the request is not acceptable.
    Rejected,
    /// No request would do better: a key, a bill, a budget, a wrong name.
    Denied,
}

const OVERFLOW: [&str; 9] = [
    "prompt is too long",
    "context_length_exceeded",
    "context window",
    "maximum context length",
    "exceed_context_size",
    "context size",
    "context limit",
    "request_too_large",
    "exceeds the maximum number of tokens",
];
const DENIED: [&str; 6] = [
    "insufficient_quota",
    "credit balance",
    "billing_error",
    "authentication_error",
    "permission_error",
    "not_found_error",
];

impl Cause {
    pub fn because(self, message: impl Into<String>) -> Failure {
        Failure { cause: self, message: message.into() }
    }
}

impl Failure {
    pub fn transient(message: impl ToString) -> Self {
        Cause::Transient(None).because(message.to_string())
    }

    /// `status` may be 200, for an error inside a stream.
    pub fn from_answer(status: StatusCode, headers: &HeaderMap, body: &str) -> Self {
        // A proxy's error page is not JSON, and is quoted as it is.
        let json: Value = serde_json::from_str(body).unwrap_or_default();
        let error = &json["error"];
        let said =
            [&error["message"], error, &json["message"], &json["detail"]].into_iter().find_map(Value::as_str);
        let said = preview(said.unwrap_or(body).trim(), 400);
        let inner = error["code"].as_u64().filter(|code| status.is_success() && (400..600).contains(code));
        let code = inner.unwrap_or(status.as_u16().into());
        let message = if code < 300 { said.into_owned() } else { format!("{said} (HTTP {code})") };
        classify(code, headers, &body.to_lowercase()).because(message.trim())
    }
}

fn classify(code: u64, headers: &HeaderMap, body: &str) -> Cause {
    let header = |name: &str| headers.get(name)?.to_str().ok();
    let wait =
        |name: &str, unit: f64| Duration::try_from_secs_f64(header(name)?.parse::<f64>().ok()? * unit).ok();
    let after = wait("retry-after-ms", 0.001).or_else(|| wait("retry-after", 1.0));
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| body.contains(phrase));
    match (code, header("x-should-retry")) {
        (413, _) => Cause::Overflow,
        (..=400 | 422 | 500, _) if says(&OVERFLOW) => Cause::Overflow,
        _ if says(&DENIED) => Cause::Denied,
        (_, Some("true")) => Cause::Transient(after),
        (400 | 415 | 422, _) => Cause::Rejected,
        // llama.cpp and OpenRouter report a model that cannot see with these.
        (404 | 500, _) if says(&["image input"]) => Cause::Rejected,
        (..300, _) if says(&["invalid_request_error"]) => Cause::Rejected,
        (_, Some("false")) => Cause::Denied,
        (..300 | 408 | 409 | 429 | 500.., _) => Cause::Transient(after),
        (402, _) if after.is_some() => Cause::Transient(after),
        _ => Cause::Denied,
    }
}

#[cfg(test)]
mod tests {
    use super::{Cause::*, *};

    fn check(status: u16, header: Option<(&'static str, &'static str)>, body: &str) -> Failure {
        let headers = header.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        Failure::from_answer(StatusCode::from_u16(status).unwrap(), &headers.into_iter().collect(), body)
    }

    #[test]
    fn failures_are_sorted_by_their_remedy() {
        let seconds = |seconds| Transient(Some(Duration::from_secs(seconds)));
        let cases = [
            (529, None, r#"{"error":{"type":"overloaded_error"}}"#, Transient(None)),
            (200, None, r#"{"error":{"type":"overloaded_error"}}"#, Transient(None)),
            (502, None, "<html>Bad gateway</html>", Transient(None)),
            (429, Some(("retry-after", "7")), "too many tokens for this context window", seconds(7)),
            (429, Some(("retry-after-ms", "2000")), "", seconds(2)),
            (429, Some(("retry-after", "-1")), "", Transient(None)),
            (429, None, r#"{"error":{"code":"insufficient_quota"}}"#, Denied),
            (500, Some(("x-should-retry", "false")), "", Denied),
            (402, None, "", Denied),
            (403, None, "", Denied),
            (200, None, r#"{"error":{"code":402,"message":"No credits"}}"#, Denied),
            (400, None, r#"{"error":{"message":"Your credit balance is too low"}}"#, Denied),
            (400, None, r#"{"error":{"message":"prompt is too long: 9 > 8"}}"#, Overflow),
            (400, None, r#"{"error":{"type":"exceed_context_size_error"}}"#, Overflow),
            (413, None, "", Overflow),
            (400, None, r#"{"error":{"message":"bad image"}}"#, Rejected),
            (500, None, r#"{"error":{"message":"image input is not supported"}}"#, Rejected),
        ];
        for (status, header, body, cause) in cases {
            assert_eq!(check(status, header, body).cause, cause, "{status} {body}");
        }
    }

    #[test]
    fn the_message_is_the_servers_own_sentence() {
        assert_eq!(check(402, None, r#"{"error":{"message":"Pay up"}}"#).message, "Pay up (HTTP 402)");
        assert_eq!(check(404, None, r#"{"error":"no such model"}"#).message, "no such model (HTTP 404)");
    }
}
