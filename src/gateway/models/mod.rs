//! Model calls: `/models/<name>/v1/…`, to the agent's own models, with the key added.

mod meter;
mod refusal;
mod request;
mod transcription;
mod upstream;

use std::{io, sync::Arc};

use bytes::Bytes;
use dashmap::DashMap;
use futures_util::TryStreamExt;
use http::{HeaderMap, Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body as _, Incoming};
use nacelle_actors::{Hub, Peer};
use nacelle_schema::{
    AgentId, Code,
    entities::AgentConfig,
    link::{Api, MAX_FILE, MODELS},
    text::preview,
};
use secrecy::{ExposeSecret, SecretString};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use self::{meter::Meter, refusal::Refusal, upstream::Clients};
use super::{
    body::{self, Body},
    ledger::{Kind, Ledger},
    mask::Mask,
    root_cause,
    trust::Trust,
};
use crate::config::{DEFAULT_MODEL, ModelSettings, Secrets, Settings};

/// Room for the largest attachment and the form around it.
const MAX_REQUEST: u32 = MAX_FILE as u32 + (1 << 20);
/// The requests that one agent can have in the broker's memory, in bytes.
const MAX_HELD: usize = 2 * MAX_REQUEST as usize;
const MAX_ERROR: usize = 1 << 20;
/// A shorter key is a word such as `ollama`, which a local server takes. Masking it would garble text.
const MASKED_IN_ERRORS: usize = 8;
const MASKED_IN_ANSWERS: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Endpoint {
    Messages,
    CountTokens,
    Chat,
    Transcription,
}

impl Endpoint {
    const ALL: [Self; 4] = [Self::Messages, Self::CountTokens, Self::Chat, Self::Transcription];

    /// What follows `/v1/`.
    fn path(self) -> &'static str {
        match self {
            Self::Messages => "messages",
            Self::CountTokens => "messages/count_tokens",
            Self::Chat => "chat/completions",
            Self::Transcription => "audio/transcriptions",
        }
    }

    fn api(self) -> Api {
        match self {
            Self::Messages | Self::CountTokens => Api::Anthropic,
            Self::Chat | Self::Transcription => Api::OpenAi,
        }
    }

    fn of(request: &Request<Incoming>) -> Option<(&str, Self)> {
        let (name, path) = request.uri().path().strip_prefix(MODELS)?.split_once("/v1/")?;
        let endpoint = Self::ALL.into_iter().find(|endpoint| endpoint.path() == path)?;
        (request.method() == Method::POST).then_some((name, endpoint))
    }
}

pub struct Models {
    hub: Hub,
    settings: Arc<Settings>,
    keys: Arc<Secrets>,
    ledger: Arc<Ledger>,
    clients: Clients,
    room: DashMap<AgentId, Arc<Semaphore>>,
}

impl Models {
    pub fn new(
        hub: Hub,
        settings: Arc<Settings>,
        keys: Arc<Secrets>,
        ledger: Arc<Ledger>,
        trust: Arc<Trust>,
    ) -> Self {
        Self { hub, settings, keys, ledger, clients: Clients::new(trust), room: DashMap::new() }
    }

    pub async fn call(&self, peer: &Peer, request: Request<Incoming>) -> Response<Body> {
        let Some((name, endpoint)) = Endpoint::of(&request) else {
            let paths = Endpoint::ALL.map(Endpoint::path).join(", ");
            let message = format!("the gateway passes on only POST {MODELS}<name>/v1/ with one of: {paths}");
            return Refusal::new(StatusCode::NOT_FOUND, message).into_response(Api::Anthropic);
        };
        let name = preview(name, 80).into_owned();
        self.forward(peer, &name, endpoint, request).await.unwrap_or_else(|refusal| {
            self.ledger.note(peer, Kind::Model, &format!("{name} {}", endpoint.path()), &refusal.message);
            refusal.into_response(endpoint.api())
        })
    }

    async fn forward(
        &self,
        peer: &Peer,
        name: &str,
        endpoint: Endpoint,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, Refusal> {
        let agent = self.hub.directory.agent(&peer.agent)?;
        let model = self.own_model(&agent.config, name, endpoint)?;
        let key = model.key_env.as_deref().map(|variable| self.keys.get(variable)).transpose();
        let key = key.map_err(|error| {
            Refusal::new(StatusCode::UNAUTHORIZED, format!("model {name} has no key: {error}"))
        })?;
        let key = key.map(|key| SecretString::from(key.expose_secret().trim()));

        let (head, body) = request.into_parts();
        let (body, _room) = self.read(&peer.agent, body).await?;
        // Checked after the body has arrived, so that requests cannot be held ready to pass together.
        let account = self.ledger.admit(&agent).await.map_err(|error| match error.code {
            Code::Forbidden => Refusal::new(StatusCode::PAYMENT_REQUIRED, error.message),
            _ => error.into(),
        })?;
        let outgoing = self.clients.request(model, endpoint, &head, key.as_ref()).await?;
        let (outgoing, prompt_bytes) = match endpoint {
            Endpoint::Transcription => {
                (outgoing.multipart(transcription::pin(&head.headers, body, &model.model).await?), 0)
            }
            _ => {
                let body = request::pin(endpoint.api(), &body, &model.model)?;
                let length = body.len();
                (outgoing.header(header::CONTENT_TYPE, "application/json").body(body), length)
            }
        };

        let entry =
            self.ledger.begin(peer, Kind::Model, &format!("{name} {} {}", endpoint.path(), model.model));
        let mut meter = Meter::new(entry, account, model, prompt_bytes);
        if endpoint == Endpoint::CountTokens {
            meter.waive("counted a prompt");
        }
        let answered = match outgoing.send().await {
            Ok(response) => relay(response, key, meter).await,
            Err(error) => {
                let cause = root_cause(error.without_url());
                Err((
                    meter,
                    Refusal::new(
                        StatusCode::BAD_GATEWAY,
                        format!("cannot reach the server of model {name}: {cause}"),
                    ),
                ))
            }
        };
        Ok(answered.unwrap_or_else(|(mut meter, refusal)| {
            meter.waive(&refusal.message);
            refusal.into_response(endpoint.api())
        }))
    }

    fn own_model(
        &self,
        config: &AgentConfig,
        name: &str,
        endpoint: Endpoint,
    ) -> Result<&ModelSettings, Refusal> {
        let own = match endpoint {
            Endpoint::Transcription => [self.settings.transcription_model.as_deref(), None],
            _ => [Some(config.model.as_deref().unwrap_or(DEFAULT_MODEL)), config.fallback_model.as_deref()],
        };
        if !own.contains(&Some(name)) {
            return Err(Refusal::new(
                StatusCode::FORBIDDEN,
                format!("{name} is not this agent's model for {}", endpoint.path()),
            ));
        }
        match self.settings.model(name)? {
            model if model.api == endpoint.api() => Ok(model),
            model => Err(Refusal::invalid(format!(
                "model {name} has api = \"{}\", which has no {}",
                model.api,
                endpoint.path()
            ))),
        }
    }

    /// The whole request, which has to be checked before any of it leaves.
    async fn read(
        &self,
        agent: &AgentId,
        body: Incoming,
    ) -> Result<(Bytes, Option<OwnedSemaphorePermit>), Refusal> {
        let too_large = || {
            Refusal::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("a model request has at most {MAX_REQUEST} bytes"),
            )
        };
        let declared = body.size_hint().exact().unwrap_or(MAX_REQUEST.into());
        let length =
            u32::try_from(declared).ok().filter(|&length| length <= MAX_REQUEST).ok_or_else(too_large)?;
        let room = self.room.entry(agent.clone()).or_insert_with(|| Semaphore::new(MAX_HELD).into()).clone();
        // The semaphore is never closed.
        let room = room.acquire_many_owned(length).await.ok();
        match Limited::new(body, length as usize).collect().await {
            Ok(collected) => Ok((collected.to_bytes(), room)),
            Err(error) if error.is::<http_body_util::LengthLimitError>() => Err(too_large()),
            Err(error) => Err(Refusal::invalid(format!("the request was cut short: {error}"))),
        }
    }
}

/// A successful answer is passed on chunk by chunk, as it arrives.
async fn relay(
    response: reqwest::Response,
    key: Option<SecretString>,
    mut meter: Meter,
) -> Result<Response<Body>, (Meter, Refusal)> {
    let (head, body) = Response::from(response).into_parts();
    if head.status.is_redirection() {
        let message =
            "the model's server redirects, and the gateway does not follow: correct base_url in nacelle.toml";
        return Err((meter, Refusal::new(StatusCode::MISDIRECTED_REQUEST, message.into())));
    }
    let mut headers: HeaderMap = head
        .headers
        .iter()
        .filter(|(name, _)| upstream::is_passed_back(name))
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect();
    let shortest = if head.status.is_success() { MASKED_IN_ANSWERS } else { MASKED_IN_ERRORS };
    let mask = Mask::of(key.filter(|key| key.expose_secret().len() >= shortest));
    mask.headers(&mut headers);
    let body = if head.status.is_success() {
        meter.answered(&headers);
        let chunks = body.into_data_stream().map_err(|error| io::Error::other(error.without_url()));
        body::streamed(mask.stream(chunks.inspect_ok(move |chunk| meter.see(chunk))))
    } else {
        meter.waive(head.status.as_str());
        // The status says enough where the text is endless or cut short.
        let text =
            Limited::new(body, MAX_ERROR).collect().await.map(|text| text.to_bytes()).unwrap_or_default();
        body::full(mask.whole(text))
    };
    let mut response = Response::new(body);
    (*response.status_mut(), *response.headers_mut()) = (head.status, headers);
    Ok(response)
}
