//! Calling the Web API, which reports most failures with status 200.

use nacelle_actors::adapter::{Class, Failure};
use reqwest::RequestBuilder;
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

use crate::channels::web::{BaseUrl, Web};

pub type Form<'a> = [(&'a str, &'a str)];

pub struct Token {
    pub secret: SecretString,
    pub variable: String,
    /// What Slack's pages call it.
    pub which: &'static str,
}

impl Token {
    pub fn sign(&self, request: RequestBuilder) -> RequestBuilder {
        request.bearer_auth(self.secret.expose_secret())
    }
}

pub struct Api {
    pub web: Web,
    pub base: BaseUrl,
    pub bot: Token,
    pub app: Token,
}

pub struct Refusal {
    pub failure: Failure,
    /// Slack's name for it, or empty.
    pub error: String,
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self { failure, error: String::new() }
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        refusal.failure
    }
}

/// A string that a successful answer must have, by its JSON pointer.
pub fn text_at(answer: &Value, pointer: &str) -> Result<String, Failure> {
    let text = answer.pointer(pointer).and_then(Value::as_str).map(str::to_owned);
    text.ok_or_else(|| Failure::unclassified(format!("Slack's answer has no {pointer}")))
}

impl Api {
    pub async fn call(&self, method: &str, form: &Form<'_>) -> Result<Value, Refusal> {
        self.call_as(&self.bot, method, form).await
    }

    pub async fn call_as(&self, token: &Token, method: &str, form: &Form<'_>) -> Result<Value, Refusal> {
        let reply =
            self.web.send(|client| token.sign(client.post(self.base.at([method])).form(form))).await?;
        let answer: Value = reply.json()?;
        if answer["ok"] == true {
            return Ok(answer);
        }
        let error = answer["error"].as_str().unwrap_or("no reason").to_owned();
        let class = match (reply.class(), error.as_str()) {
            (class @ Class::Transient { .. }, _) => class,
            (_, "ratelimited" | "rate_limited" | "internal_error" | "fatal_error")
            | (_, "service_unavailable" | "request_timeout") => Class::Transient { retry_after: None },
            _ => Class::Permanent,
        };
        let remedy = match error.as_str() {
            "invalid_auth"
            | "not_authed"
            | "not_allowed_token_type"
            | "account_inactive"
            | "token_revoked"
            | "token_expired" => format!(": set {} to {}", token.variable, token.which),
            "missing_scope" => {
                let scope = answer["needed"].as_str().unwrap_or("that it lacks");
                format!(": give the app the scope {scope}, and install it again")
            }
            "not_in_channel" | "channel_not_found" => ": add the bot to the channel with /invite".to_owned(),
            _ => String::new(),
        };
        Err(Refusal {
            failure: self.web.failure(class, format!("Slack refused {method} ({error}){remedy}")),
            error,
        })
    }
}
