//! Where a model call goes, and which headers travel each way.

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, HeaderName, HeaderValue, header, request::Parts};
use nacelle_schema::{Code, Result, link::Api, refuse};
use reqwest::{Client, RequestBuilder, redirect};
use secrecy::{ExposeSecret, SecretString};
use tokio::sync::OnceCell;
use url::Url;

use super::Endpoint;
use crate::{
    config::ModelSettings,
    gateway::trust::{self, Trust},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// The start of a token from `claude setup-token`, and the feature that a request with one needs.
const OAUTH_PREFIX: &str = "sk-ant-oat";
const OAUTH_BETA: &str = "oauth-2025-04-20";
/// Anthropic's own name for a key that goes in `Authorization`.
const BEARER_VARIABLE: &str = "ANTHROPIC_AUTH_TOKEN";

/// Others could choose the account to bill, or ask for a compressed answer that hides its usage.
const PASSED_ON: [&str; 5] = ["accept", "anthropic-beta", "anthropic-version", "user-agent", "x-app"];

pub fn is_passed_back(name: &HeaderName) -> bool {
    const NAMES: [&str; 6] =
        ["content-type", "request-id", "retry-after", "retry-after-ms", "x-request-id", "x-should-retry"];
    NAMES.contains(&name.as_str()) || name.as_str().contains("-ratelimit-")
}

pub struct Clients {
    trust: Arc<Trust>,
    /// Loads no certificates, and never shows a key to a proxy from the environment.
    plain: OnceCell<Client>,
    secure: OnceCell<Client>,
}

impl Clients {
    pub fn new(trust: Arc<Trust>) -> Self {
        Self { trust, plain: OnceCell::new(), secure: OnceCell::new() }
    }

    async fn client(&self, url: &Url) -> Result<&Client> {
        let builder =
            || Client::builder().redirect(redirect::Policy::none()).connect_timeout(CONNECT_TIMEOUT);
        let built = match url.scheme() {
            "http" => {
                let build = || async {
                    Ok(builder()
                        .no_proxy()
                        .tls_backend_preconfigured(trust::client_trusting(Vec::new())?)
                        .build()?)
                };
                self.plain.get_or_try_init(build).await
            }
            "https" => {
                let build = || async {
                    let tls = Arc::unwrap_or_clone(self.trust.client().await?);
                    anyhow::Ok(builder().tls_backend_preconfigured(tls).build()?)
                };
                self.secure.get_or_try_init(build).await
            }
            _ => refuse!(Invalid, "a model's base_url in nacelle.toml starts with http:// or https://"),
        };
        built.map_err(|error| Code::Unavailable.because(format!("{error:#}")))
    }

    pub async fn request(
        &self,
        model: &ModelSettings,
        endpoint: Endpoint,
        head: &Parts,
        key: Option<&SecretString>,
    ) -> Result<RequestBuilder> {
        let mut url = address(model, endpoint);
        if head.uri.query() == Some("beta=true") {
            url.query_pairs_mut().append_pair("beta", "true");
        }
        let passed = head.headers.iter().filter(|(name, _)| PASSED_ON.contains(&name.as_str()));
        let mut headers: HeaderMap = passed.map(|(name, value)| (name.clone(), value.clone())).collect();
        if let Some(key) = key {
            authorize(&mut headers, model, key.expose_secret())?;
        }
        Ok(self.client(&url).await?.post(url).headers(headers))
    }
}

/// An Anthropic base stops before `/v1` and an OpenAI base includes it. People mix the two up, so
/// `/v1` is not repeated, and is supplied for a bare host.
fn address(model: &ModelSettings, endpoint: Endpoint) -> Url {
    let mut url = model.base_url.clone().unwrap_or_else(|| {
        let service = match model.api {
            Api::Anthropic => "https://api.anthropic.com",
            Api::OpenAi => "https://api.openai.com",
        };
        service.parse().expect("both are addresses")
    });
    let base = url.path().trim_end_matches('/');
    let has_version = match model.api {
        Api::Anthropic => base.ends_with("/v1"),
        Api::OpenAi => !base.is_empty(),
    };
    let path = format!("{base}{}/{}", if has_version { "" } else { "/v1" }, endpoint.path());
    url.set_path(&path);
    url
}

fn authorize(headers: &mut HeaderMap, model: &ModelSettings, key: &str) -> Result<()> {
    let variable = model.key_env.as_deref().unwrap_or_default();
    let is_oauth = model.api == Api::Anthropic && key.starts_with(OAUTH_PREFIX);
    let (name, value) = match model.api {
        Api::Anthropic if !is_oauth && variable != BEARER_VARIABLE => {
            (HeaderName::from_static("x-api-key"), key.to_owned())
        }
        _ => (header::AUTHORIZATION, format!("Bearer {key}")),
    };
    let Ok(mut value) = HeaderValue::try_from(value) else {
        refuse!(Invalid, "{variable} holds a line break or a control character: correct it in .env");
    };
    value.set_sensitive(true);
    headers.insert(name, value);
    if is_oauth {
        let asked = headers.get_all("anthropic-beta").iter().filter_map(|value| value.to_str().ok());
        let features =
            asked.flat_map(|list| list.split(',')).map(str::trim).filter(|&feature| feature != OAUTH_BETA);
        let features = features.chain([OAUTH_BETA]).collect::<Vec<_>>().join(",");
        headers.insert("anthropic-beta", features.try_into().expect("made of valid header text"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn model(table: &str) -> ModelSettings {
        toml::from_str(&format!("model = 'm'\n{table}")).unwrap()
    }

    #[test]
    fn the_version_appears_once_in_an_address() {
        for (endpoint, base, expected) in [
            (Endpoint::Messages, "", "https://api.anthropic.com/v1/messages"),
            (Endpoint::Messages, "http://a/v1/", "http://a/v1/messages"),
            (Endpoint::CountTokens, "http://a/anthropic", "http://a/anthropic/v1/messages/count_tokens"),
            (Endpoint::Chat, "", "https://api.openai.com/v1/chat/completions"),
            (Endpoint::Chat, "http://a:11434", "http://a:11434/v1/chat/completions"),
            (Endpoint::Chat, "http://a/v1beta/openai/?v=2", "http://a/v1beta/openai/chat/completions?v=2"),
        ] {
            let base = if base.is_empty() { String::new() } else { format!("base_url = '{base}'") };
            let model = model(&format!("api = '{}'\n{base}", endpoint.api()));
            assert_eq!(address(&model, endpoint).as_str(), expected);
        }
    }

    #[test]
    fn each_kind_of_key_goes_in_its_own_header() {
        for (table, key, name, value, beta) in [
            ("api = 'anthropic'", "sk-ant-api1", "x-api-key", "sk-ant-api1", "a"),
            ("api = 'anthropic'", "sk-ant-oat1", "authorization", "Bearer sk-ant-oat1", "a,oauth-2025-04-20"),
            ("api = 'anthropic'\nkey_env = 'ANTHROPIC_AUTH_TOKEN'", "t", "authorization", "Bearer t", "a"),
            ("api = 'openai'", "k", "authorization", "Bearer k", "a"),
        ] {
            let mut headers = HeaderMap::new();
            headers.insert("anthropic-beta", HeaderValue::from_static("a"));
            authorize(&mut headers, &model(table), key).unwrap();
            assert_eq!(
                (&headers[name], &headers["anthropic-beta"], headers.len()),
                (&value.parse().unwrap(), &beta.parse().unwrap(), 2)
            );
        }
    }
}
