//! HTTP and WebSockets for adapters: bounded answers, classed failures, and no secret in either.

use std::{sync::Arc, time::Duration};

use bytes::{Bytes, BytesMut};
use nacelle_actors::adapter::{Class, Failure, PartFile};
use nacelle_schema::text::preview;
use reqwest::{Client, RequestBuilder, Response, StatusCode, header, multipart};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::sync::OnceCell;
use tokio_tungstenite::tungstenite::handshake::{client::generate_key, derive_accept_key};
use url::Url;

use super::wire::Wire;
use crate::gateway::trust::Trust;

const MAX_ANSWER: u64 = 16 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// Longer than any long poll.
const READ_TIMEOUT: Duration = Duration::from_secs(90);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(24 * 3600);
const USER_AGENT: &str = concat!("Nacelle/", env!("CARGO_PKG_VERSION"));

/// A setting such as `api_url`: an http or https address, with or without a closing slash.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "Url")]
pub struct BaseUrl(Url);

impl TryFrom<Url> for BaseUrl {
    type Error = &'static str;

    fn try_from(url: Url) -> Result<Self, Self::Error> {
        let is_web = matches!(url.scheme(), "http" | "https");
        is_web.then_some(Self(url)).ok_or("the address must start with https:// or http://")
    }
}

impl BaseUrl {
    /// For a default, which is a constant.
    pub fn of(address: &'static str) -> Self {
        Self(address.parse().expect("a default address is well formed"))
    }

    /// Each segment is escaped, so an id from outside cannot reach another path.
    pub fn at<'a>(&self, segments: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.0.clone();
        url.path_segments_mut().expect("a web address has a path").pop_if_empty().extend(segments);
        url
    }

    /// Whether an address that the platform gave is this server, or on one of its domains over TLS.
    pub fn covers(&self, url: &Url, domains: &[&str]) -> bool {
        let host = url.domain().unwrap_or_default();
        let is_under = |domain: &&str| {
            host.strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        };
        url.origin() == self.0.origin() || (url.scheme() == "https" && domains.iter().any(is_under))
    }
}

/// An answer of any status, read whole.
pub struct Reply {
    pub status: StatusCode,
    pub headers: header::HeaderMap,
    pub body: Bytes,
}

impl Reply {
    /// The error does not quote the body, which may hold a secret.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        serde_json::from_slice(&self.body).map_err(|_| Failure {
            class: self.class(),
            cause: format!("the server answered {}, and not as its API does: check its address", self.status),
        })
    }

    /// What kind of failure this is, if it is one.
    pub fn class(&self) -> Class {
        let asked =
            self.headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.trim().parse().ok());
        match self.status.as_u16() {
            408 | 425 | 429 | 500.. => Class::Transient { retry_after: asked.and_then(seconds) },
            400.. => Class::Permanent,
            _ => Class::Unclassified,
        }
    }
}

/// A wait that a platform has asked for.
pub fn seconds(seconds: f64) -> Option<Duration> {
    Duration::try_from_secs_f64(seconds).ok().map(|wait| wait.min(MAX_RETRY_AFTER))
}

/// Nothing is set up before the first request.
pub struct Web {
    trust: Arc<Trust>,
    client: OnceCell<Client>,
    secrets: Vec<SecretString>,
}

impl Web {
    pub(super) fn new(trust: Arc<Trust>, secrets: Vec<SecretString>) -> Self {
        Self { trust, client: OnceCell::new(), secrets }
    }

    async fn client(&self) -> Result<&Client, Failure> {
        let build = || async {
            let tls = Arc::unwrap_or_clone(self.trust.client().await.map_err(Failure::transient)?);
            // A redirect's Referer would carry a token that is part of an address.
            let builder = Client::builder().user_agent(USER_AGENT).referer(false);
            let builder = builder.connect_timeout(CONNECT_TIMEOUT).read_timeout(READ_TIMEOUT);
            builder.tls_backend_preconfigured(tls).build().map_err(|error| self.broken(error))
        };
        self.client.get_or_try_init(build).await
    }

    /// Any text that came from the platform goes through here before it is shown.
    pub fn failure(&self, class: Class, cause: impl ToString) -> Failure {
        let secrets =
            self.secrets.iter().map(ExposeSecret::expose_secret).filter(|secret| !secret.is_empty());
        let cause = secrets.fold(cause.to_string(), |cause, secret| cause.replace(secret, "[secret]"));
        Failure { class, cause: preview(&cause, 500).into_owned() }
    }

    fn broken(&self, error: reqwest::Error) -> Failure {
        let class =
            if error.is_builder() { Class::Permanent } else { Class::Transient { retry_after: None } };
        let host = error.url().and_then(Url::host_str).unwrap_or("the platform").to_owned();
        self.failure(class, format!("cannot reach {host}: {:#}", anyhow::Error::from(error.without_url())))
    }

    async fn start(&self, request: impl FnOnce(&Client) -> RequestBuilder) -> Result<Response, Failure> {
        request(self.client().await?).send().await.map_err(|error| self.broken(error))
    }

    async fn read(&self, mut response: Response, max: u64) -> Result<Reply, Failure> {
        let too_large = || Failure::permanent(format!("it is larger than {} MiB", max >> 20));
        if response.content_length().is_some_and(|length| length > max) {
            return Err(too_large());
        }
        let mut body = BytesMut::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| self.broken(error))? {
            if (body.len() + chunk.len()) as u64 > max {
                return Err(too_large());
            }
            body.extend_from_slice(&chunk);
        }
        Ok(Reply {
            status: response.status(),
            headers: std::mem::take(response.headers_mut()),
            body: body.freeze(),
        })
    }

    /// Fails only if no answer came: the caller judges the status.
    pub async fn send(&self, request: impl FnOnce(&Client) -> RequestBuilder) -> Result<Reply, Failure> {
        self.read(self.start(request).await?, MAX_ANSWER).await
    }

    /// A successful answer of at most `max` bytes.
    pub async fn download(
        &self,
        max: u64,
        request: impl FnOnce(&Client) -> RequestBuilder,
    ) -> Result<Reply, Failure> {
        let reply = self.read(self.start(request).await?, max).await?;
        match reply.status.is_success() {
            true => Ok(reply),
            false => Err(self.failure(reply.class(), format!("its download was answered {}", reply.status))),
        }
    }

    /// Opens a `ws` or `wss` address, with the same certificates and proxy as any request.
    pub async fn socket(&self, address: &str) -> Result<Wire, Failure> {
        let (key, address) = (generate_key(), address.replacen("ws", "http", 1));
        let upgrade = |client: &Client| {
            let request = client.get(address).version(reqwest::Version::HTTP_11);
            let request = request.header(header::CONNECTION, "Upgrade").header(header::UPGRADE, "websocket");
            request.header(header::SEC_WEBSOCKET_VERSION, "13").header(header::SEC_WEBSOCKET_KEY, &key)
        };
        let response = self.start(upgrade).await?;
        let accepted = response.headers().get(header::SEC_WEBSOCKET_ACCEPT);
        if accepted.is_none_or(|accepted| *accepted != derive_accept_key(key.as_bytes())) {
            return Err(Failure::transient(format!("the WebSocket was refused with {}", response.status())));
        }
        Ok(Wire::over(response.upgrade().await.map_err(|error| self.broken(error))?).await)
    }
}

/// An outgoing file, read from disk as it is sent.
pub struct Upload {
    pub name: String,
    pub size: u64,
    pub body: reqwest::Body,
}

impl Upload {
    pub async fn open(file: &PartFile, max: u64) -> Result<Self, Failure> {
        let unreadable = |error| Failure::unclassified(format!("cannot read {:?}: {error}", file.name));
        let handle = tokio::fs::File::open(&file.path).await.map_err(unreadable)?;
        match handle.metadata().await.map_err(unreadable)?.len() {
            size if size > max => Err(Failure::permanent(format!(
                "{:?} is over the {} MB that this platform takes: compress or split it",
                file.name,
                max / 1_000_000
            ))),
            size => Ok(Self { name: file.name.clone(), size, body: handle.into() }),
        }
    }

    pub fn into_form_part(self) -> multipart::Part {
        multipart::Part::stream_with_length(self.body, self.size).file_name(self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_has_its_class() {
        let waits = |seconds| Class::Transient { retry_after: Some(Duration::from_secs_f64(seconds)) };
        let transient = Class::Transient { retry_after: None };
        for (status, retry_after, class) in [
            (429, "5", waits(5.0)),
            (503, "0.5", waits(0.5)),
            (429, "1e12", waits(86_400.0)),
            (429, "-1", transient),
            (502, "", transient),
            (403, "5", Class::Permanent),
            (200, "", Class::Unclassified),
        ] {
            let headers = [(header::RETRY_AFTER, retry_after.parse().unwrap())].into_iter().collect();
            let reply = Reply { status: status.try_into().unwrap(), headers, body: Bytes::new() };
            assert_eq!(reply.class(), class, "{status} {retry_after}");
        }
    }

    #[test]
    fn an_id_stays_in_its_segment_and_a_token_with_its_platform() {
        let base = BaseUrl::of("http://chat.test:81/api/");
        assert_eq!(base.at(["a", "../b?c"]).as_str(), "http://chat.test:81/api/a/..%2Fb%3Fc");
        for (url, covered) in [
            ("http://chat.test:81/file", true),
            ("https://files.platform.test/a", true),
            ("http://files.platform.test/a", false),
            ("https://otherplatform.test/a", false),
            ("https://platform.test.other.test/a", false),
            ("http://chat.test:82/file", false),
        ] {
            assert_eq!(base.covers(&url.parse().unwrap(), &["platform.test"]), covered, "{url}");
        }
    }
}
