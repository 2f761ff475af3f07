//! Calling the HTTP API within its rate limits.

use std::time::Duration;

use dashmap::DashMap;
use nacelle_actors::adapter::{Class, Failure};
use reqwest::{Method, RequestBuilder, header};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::time::Instant;

use crate::channels::web::{BaseUrl, Reply, Web, seconds};

const USER_AGENT: &str = concat!("DiscordBot (nacelle, ", env!("CARGO_PKG_VERSION"), ")");
/// A longer wait for a route is the caller's.
const MAX_WAIT: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
pub struct Identified {
    pub id: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Error {
    code: u32,
    message: String,
    retry_after: Option<f64>,
    global: bool,
}

pub struct Api {
    pub web: Web,
    pub base: BaseUrl,
    pub token: SecretString,
    variable: String,
    /// When each route that is used up opens again; `None` stands for all. Discord blocks an address
    /// that is refused too often.
    closed: DashMap<Option<String>, Instant>,
}

impl Api {
    pub fn new(web: Web, base: BaseUrl, token: SecretString, variable: String) -> Self {
        Self { web, base, token, variable, closed: DashMap::new() }
    }

    pub fn token_remedy(&self) -> String {
        format!("reset the token on the Bot page of the Developer Portal, and set {} to it", self.variable)
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &[&str]) -> Result<T, Failure> {
        self.call(Method::GET, path, |request| request).await?.json()
    }

    /// A request with no body either way.
    pub async fn act(&self, method: Method, path: &[&str]) -> Result<(), Failure> {
        self.call(method, path, |request| request.header(header::CONTENT_LENGTH, 0)).await.map(drop)
    }

    pub async fn call(
        &self,
        method: Method,
        path: &[&str],
        body: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<Reply, Failure> {
        let route = Some(format!("{method} {}", path[..path.len().min(3)].join("/")));
        self.wait_for(&route).await?;
        let request = |client: &reqwest::Client| {
            let request = client.request(method, self.base.at(path.iter().copied()));
            let signed = request.header(header::AUTHORIZATION, format!("Bot {}", self.token.expose_secret()));
            body(signed.header(header::USER_AGENT, USER_AGENT))
        };
        let reply = self.web.send(request).await?;
        let number = |name: &str| reply.headers.get(name)?.to_str().ok()?.parse::<f64>().ok();
        if number("x-ratelimit-remaining") == Some(0.0) {
            self.close(route.clone(), number("x-ratelimit-reset-after"));
        }
        if reply.status.is_success() { Ok(reply) } else { Err(self.refusal(&reply, route)) }
    }

    async fn wait_for(&self, route: &Option<String>) -> Result<(), Failure> {
        let now = Instant::now();
        self.closed.retain(|_, opens| *opens > now);
        let opens =
            [route, &None].into_iter().filter_map(|route| self.closed.get(route).map(|opens| *opens)).max();
        match opens.map(|opens| opens - now) {
            Some(wait) if wait > MAX_WAIT => {
                return Err(Failure::throttled(wait, "Discord has asked for a pause"));
            }
            Some(wait) => tokio::time::sleep(wait).await,
            None => {}
        }
        Ok(())
    }

    fn close(&self, route: Option<String>, for_seconds: Option<f64>) {
        if let Some(wait) = for_seconds.and_then(seconds) {
            self.closed.insert(route, Instant::now() + wait);
        }
    }

    fn refusal(&self, reply: &Reply, route: Option<String>) -> Failure {
        // The proxy in front of the API answers with web pages, of which the status says enough.
        let Error { code, message, retry_after, global } = reply.json().unwrap_or_default();
        self.close(route.filter(|_| !global), retry_after);
        let class = retry_after
            .and_then(seconds)
            .map_or(reply.class(), |wait| Class::Transient { retry_after: Some(wait) });
        let remedy = match (reply.status.as_u16(), code) {
            (401, _) => format!(": {}", self.token_remedy()),
            (_, 50001 | 50013) => {
                ": in that channel, let the bot view it, read its history, send messages (in \
                                   threads too), attach files and add reactions"
                    .to_owned()
            }
            (_, 50007) => {
                ": the person must share a server with the bot, and allow direct messages there".to_owned()
            }
            _ => String::new(),
        };
        self.web.failure(class, format!("Discord answered {} ({message}){remedy}", reply.status))
    }
}
