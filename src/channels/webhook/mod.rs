//! Signed webhooks. They have a listener of their own, so exposing it exposes nothing else.

pub mod plain;
mod signature;

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use axum::{
    Router,
    body::Body,
    extract::{Path, Query, State},
    http::{HeaderMap, StatusCode},
    routing::get,
};
use dashmap::DashMap;
use nacelle_actors::{
    adapter::{Event, Failure},
    channel::Intake,
};
use nacelle_schema::Result;
use tokio::{
    net::TcpListener,
    sync::{OnceCell, Semaphore},
    time::timeout,
};

use self::signature::Key;
use super::Site;

/// Meta sends up to 3 MB.
const MAX_BODY: usize = 4 << 20;
/// Bodies are in memory before anything says who sent them.
const MAX_READING: usize = 16;
const READ_WITHIN: Duration = Duration::from_secs(10);
pub const SIGNATURE_HEADER: &str = "x-hub-signature-256";

/// What one platform makes of the requests to its address.
#[async_trait::async_trait]
pub trait Receiver: Send + Sync {
    /// The signature has been checked. An error says why the body is of no use.
    async fn events(&self, headers: &HeaderMap, body: &[u8], intake: &Intake) -> Result<Vec<Event>, String>;

    /// The answer to a GET by which the platform tests the address.
    fn challenge(&self, _query: &HashMap<String, String>) -> Option<String> {
        None
    }
}

/// One instance's address.
#[derive(Clone)]
pub struct Endpoint {
    listener: Arc<Listener>,
    instance: String,
    key: Arc<Key>,
    secret_env: String,
    header: String,
}

impl Endpoint {
    pub fn new(site: &mut Site<'_>, secret_env: &str, header: &str) -> Result<Self> {
        Ok(Self {
            key: Key::new(&site.secret(secret_env)?).into(),
            listener: site.app.webhooks.clone(),
            instance: site.instance.to_owned(),
            secret_env: secret_env.to_owned(),
            header: header.to_owned(),
        })
    }

    /// It stays open whatever becomes of the channel's way out, since some platforms send nothing twice.
    pub async fn open(&self, intake: &Intake, receiver: Arc<dyn Receiver>) -> Result<(), Failure> {
        let hook = Hook { endpoint: self.clone(), intake: intake.clone(), receiver, suspect: false.into() };
        self.listener.hooks.insert(self.instance.clone(), Arc::new(hook));
        self.listener.bound.get_or_try_init(|| self.listener.clone().serve()).await.map(drop)
    }
}

struct Hook {
    endpoint: Endpoint,
    intake: Intake,
    receiver: Arc<dyn Receiver>,
    /// Whether `ncl status` lists a wrong signature. Strangers must not be able to fill the log.
    suspect: AtomicBool,
}

impl Hook {
    fn verify(&self, headers: &HeaderMap, body: &[u8]) -> bool {
        let Endpoint { key, header, secret_env, .. } = &self.endpoint;
        let signature = headers.get(header).and_then(|value| value.to_str().ok());
        let signed = signature.is_some_and(|signature| key.signed(body, signature));
        if self.suspect.swap(!signed, Ordering::Relaxed) == signed {
            let remedy =
                format!("a request was not signed with {secret_env}: if it was yours, correct the secret");
            self.intake.report("webhook", (!signed).then_some(&remedy));
        }
        signed
    }
}

/// Listens once the first channel needs it.
pub struct Listener {
    address: SocketAddr,
    bound: OnceCell<SocketAddr>,
    hooks: DashMap<String, Arc<Hook>>,
    reading: Semaphore,
}

type Answer<T> = Result<T, (StatusCode, String)>;

impl Listener {
    pub fn new(address: SocketAddr) -> Arc<Self> {
        let reading = Semaphore::new(MAX_READING);
        Arc::new(Self { address, bound: OnceCell::new(), hooks: DashMap::new(), reading })
    }

    pub fn address(&self) -> Option<SocketAddr> {
        self.bound.get().copied()
    }

    async fn serve(self: Arc<Self>) -> Result<SocketAddr, Failure> {
        let address = self.address;
        let failure = |error| {
            Failure::transient(format!("cannot listen on {address}: {error}. Change `webhooks.listen`"))
        };
        let socket = TcpListener::bind(address).await.map_err(failure)?;
        let bound = socket.local_addr().map_err(failure)?;
        let routes = Router::new().route("/{instance}", get(challenge).post(receive)).with_state(self);
        tokio::spawn(axum::serve(socket, routes).into_future());
        Ok(bound)
    }

    fn hook(&self, instance: &str) -> Answer<Arc<Hook>> {
        let hook = self.hooks.get(instance).map(|hook| hook.clone());
        hook.ok_or((StatusCode::NOT_FOUND, "no channel of that name takes webhooks\n".into()))
    }
}

async fn challenge(
    State(listener): State<Arc<Listener>>,
    Path(instance): Path<String>,
    Query(query): Query<HashMap<String, String>>,
) -> Answer<String> {
    let answer = listener.hook(&instance)?.receiver.challenge(&query);
    answer.ok_or((StatusCode::FORBIDDEN, "that is not this channel's verify token\n".into()))
}

/// A success means that the events are on disk.
async fn receive(
    State(listener): State<Arc<Listener>>,
    Path(instance): Path<String>,
    headers: HeaderMap,
    body: Body,
) -> Answer<&'static str> {
    let hook = listener.hook(&instance)?;
    let body = {
        let _permit = listener.reading.acquire().await;
        timeout(READ_WITHIN, axum::body::to_bytes(body, MAX_BODY))
            .await
            .map_err(|_| (StatusCode::REQUEST_TIMEOUT, "the body did not arrive in time\n".into()))?
            .map_err(|_| {
                (StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over {} MiB\n", MAX_BODY >> 20))
            })?
    };
    if !hook.verify(&headers, &body) {
        let remedy = format!("send the body's HMAC-SHA256 in hex as {}\n", hook.endpoint.header);
        return Err((StatusCode::UNAUTHORIZED, remedy));
    }
    let events = hook.receiver.events(&headers, &body, &hook.intake).await.map_err(|why| {
        hook.intake.skipped(&why);
        (StatusCode::BAD_REQUEST, why + "\n")
    })?;
    let stored = hook.intake.hand_over(events).await;
    stored
        .map(|()| "ok\n")
        .map_err(|_| (StatusCode::SERVICE_UNAVAILABLE, "not stored: send it again\n".into()))
}
