//! Calls to the homeserver's client API.

use bytes::Bytes;
use nacelle_actors::adapter::{Class, Failure};
use nacelle_schema::link::MAX_FILE;
use reqwest::{Body, Client, Method, RequestBuilder};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;
use url::Url;

use super::Settings;
use crate::channels::web::{Web, seconds};

pub struct Api {
    pub settings: Settings,
    pub token: SecretString,
    pub web: Web,
}

impl Api {
    fn url(&self, area: [&str; 2], path: &[&str]) -> Url {
        self.settings.api_url.at(["_matrix"].into_iter().chain(area).chain(path.iter().copied()))
    }

    async fn call(&self, request: impl FnOnce(&Client) -> RequestBuilder) -> Result<Value, Failure> {
        let reply = self.web.send(|client| request(client).bearer_auth(self.token.expose_secret())).await?;
        let answer: Value = reply.json()?;
        if reply.status.is_success() {
            return Ok(answer);
        }
        let class = match reply.class() {
            Class::Transient { retry_after: None } => Class::Transient {
                retry_after: answer["retry_after_ms"].as_f64().and_then(|ms| seconds(ms / 1e3)),
            },
            class => class,
        };
        let [code, said] = ["errcode", "error"].map(|key| answer[key].as_str().unwrap_or_default());
        let remedy = match code {
            "M_UNKNOWN_TOKEN" => {
                format!(": log in again, and put the new token in {}", self.settings.token_env)
            }
            "M_FORBIDDEN" => ": invite the bot, or raise its power level".into(),
            _ => String::new(),
        };
        Err(self.web.failure(class, format!("the homeserver answered {code} ({said}){remedy}")))
    }

    pub async fn get(&self, path: &[&str], query: &[(&str, &str)]) -> Result<Value, Failure> {
        self.call(|client| client.get(self.url(["client", "v3"], path)).query(query)).await
    }

    pub async fn send(&self, method: Method, path: &[&str], body: &Value) -> Result<Value, Failure> {
        self.call(|client| client.request(method, self.url(["client", "v3"], path)).json(body)).await
    }

    /// Returns the file's `mxc:` address.
    pub async fn upload(&self, media_type: &str, size: u64, body: Body) -> Result<Value, Failure> {
        let upload = |client: &Client| {
            let request = client.post(self.url(["media", "v3"], &["upload"]));
            request.header("content-type", media_type).header("content-length", size).body(body)
        };
        Ok(self.call(upload).await?["content_uri"].take())
    }

    pub async fn download(&self, address: &str) -> Result<Bytes, Failure> {
        let parts = address.strip_prefix("mxc://").and_then(|rest| rest.split_once('/'));
        let (server, id) = parts.ok_or_else(|| Failure::permanent("it has no Matrix address"))?;
        let url = self.url(["client", "v1"], &["media", "download", server, id]);
        let download =
            self.web.download(MAX_FILE, |client| client.get(url).bearer_auth(self.token.expose_secret()));
        Ok(download.await?.body)
    }
}

/// A text field that the homeserver must give.
pub fn required(answer: &Value, key: &str) -> Result<String, Failure> {
    let missing = || Failure::transient(format!("the homeserver's answer has no {key}"));
    answer[key].as_str().map(str::to_owned).ok_or_else(missing)
}

/// `None` for what the homeserver will never give, so that it holds up nothing.
pub fn unless_refused<T>(answer: Result<T, Failure>) -> Result<Option<T>, Failure> {
    match answer {
        Err(Failure { class: Class::Permanent, .. }) => Ok(None),
        answer => answer.map(Some),
    }
}

pub fn each(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
