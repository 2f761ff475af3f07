//! One Synapse for all tests, its users, and a proxy before it through which a test injects faults.

use std::sync::Arc;

use axum::{
    Json, Router,
    body::Bytes,
    extract::State,
    http::{HeaderMap, Method, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};
use tokio::sync::{OnceCell, watch};

use crate::{
    channels::{
        daemon::{Daemon, PEERS, free_port},
        fake::{self, Board, Downloads, Fault},
    },
    harness::Broker,
};

/// It federates with nobody and asks no key server.
fn settings(port: u16) -> Value {
    let free = json!({ "per_second": 1000, "burst_count": 1000 });
    json!({
        "server_name": "localhost", "report_stats": false, "signing_key_path": "key", "macaroon_secret_key": "test",
        "listeners": [{ "port": port, "bind_addresses": ["127.0.0.1"], "type": "http", "resources": [{ "names": ["client"] }] }],
        "trusted_key_servers": [], "federation_domain_whitelist": [], "federation_sender_instances": [],
        "send_federation": false, "presence": { "enabled": false },
        "database": { "name": "sqlite3", "args": { "database": ":memory:" } },
        "caches": { "sync_response_cache_duration": 0 },
        "enable_registration": true, "enable_registration_without_verification": true, "bcrypt_rounds": 4,
        "rc_message": free, "rc_registration": free, "rc_room_creation": free, "rc_joins": { "local": free },
        "rc_invites": { "per_room": free, "per_user": free, "per_issuer": free },
    })
}

pub async fn address() -> &'static str {
    static SERVER: OnceCell<(Daemon, String)> = OnceCell::const_new();
    let start = async || {
        let (server, port) = (Daemon::prepare(), free_port());
        server.write("key", &format!("ed25519 test {}\n", "A".repeat(43)));
        let (python, settings) =
            (format!("{PEERS}/synapse/bin/python"), server.write("s.yaml", &settings(port).to_string()));
        let server = server.run(&[&python, "-m", "synapse.app.homeserver", "-c", &settings], port).await;
        (server, format!("http://127.0.0.1:{port}"))
    };
    &SERVER.get_or_init(start).await.1
}

pub struct User {
    pub id: String,
    #[cfg_attr(not(feature = "matrix-encryption"), expect(dead_code, reason = "only encryption needs it"))]
    pub device: String,
    pub token: String,
    http: reqwest::Client,
}

impl User {
    pub async fn register(name: &str) -> Self {
        let nobody = Self {
            id: String::new(),
            device: String::new(),
            token: String::new(),
            http: Broker::blank().http.clone(),
        };
        let name = format!("{name}{}", fastrand::u32(..));
        let account = json!({ "username": name, "password": "test", "auth": { "type": "m.login.dummy" } });
        let account = nobody.call(Method::POST, "register", account).await;
        let [id, device, token] =
            ["user_id", "device_id", "access_token"].map(|key| account[key].as_str().unwrap().into());
        Self { id, device, token, ..nobody }
    }

    /// Expects success.
    pub async fn raw(&self, method: Method, path: &str, body: Vec<u8>) -> Bytes {
        let request = self.http.request(method, format!("{}/_matrix/{path}", address().await));
        let request = if self.token.is_empty() { request } else { request.bearer_auth(&self.token) };
        let response = request.body(body).send().await.unwrap();
        let (status, body) = (response.status(), response.bytes().await.unwrap());
        assert!(status.is_success(), "{path}: {body:?}");
        body
    }

    pub async fn call(&self, method: Method, path: &str, body: Value) -> Value {
        serde_json::from_slice(&self.raw(method, &format!("client/v3/{path}"), body.to_string().into()).await)
            .unwrap()
    }

    pub async fn get(&self, path: &str) -> Value {
        self.call(Method::GET, path, json!({})).await
    }

    pub async fn create(&self, room: Value) -> String {
        self.call(Method::POST, "createRoom", room).await["room_id"].as_str().unwrap().into()
    }

    pub async fn join(&self, room: &str) {
        self.call(Method::POST, &format!("join/{room}"), json!({})).await;
    }

    pub async fn send(&self, room: &str, kind: &str, content: Value) -> String {
        let path = format!("rooms/{room}/send/{kind}/{}", fastrand::u64(..));
        self.call(Method::PUT, &path, content).await["event_id"].as_str().unwrap().into()
    }

    /// Oldest first.
    pub async fn events(&self, room: &str) -> Vec<Value> {
        serde_json::from_value(
            self.get(&format!("rooms/{room}/messages?dir=f&limit=1000")).await["chunk"].take(),
        )
        .unwrap()
    }
}

pub struct Proxy {
    pub address: String,
    pub board: Board,
    upstream: &'static str,
    /// Each change breaks the requests in flight.
    pub cut: watch::Sender<()>,
    http: reqwest::Client,
}

impl Proxy {
    pub async fn start() -> Arc<Self> {
        let ((listener, address), http) = (fake::listen().await, Broker::blank().http.clone());
        let proxy = Arc::new(Self {
            address,
            upstream: self::address().await,
            board: Board::default(),
            cut: watch::Sender::new(()),
            http,
        });
        fake::serve(listener, Router::new().fallback(forward).with_state(proxy.clone()));
        proxy
    }

    fn intercept(&self, path: &str, headers: &HeaderMap) -> Option<Response> {
        let mut record = self.board.lock();
        if path.contains("/media/download/") && record.downloads != Downloads::Served {
            record.files.insert(path.into(), Vec::new());
            return Some(record.download(path));
        }
        Some(match path.contains("/send/").then(|| record.next_fault())?? {
            Fault::Throttle { seconds } => {
                let error = json!({ "errcode": "M_LIMIT_EXCEEDED", "retry_after_ms": seconds * 1000 });
                (StatusCode::TOO_MANY_REQUESTS, Json(error)).into_response()
            }
            Fault::Outage => (StatusCode::SERVICE_UNAVAILABLE, format!("{headers:?}")).into_response(),
            Fault::Hangup => fake::hang_up(),
            _ => (StatusCode::FORBIDDEN, Json(json!({ "errcode": "M_FORBIDDEN" }))).into_response(),
        })
    }
}

async fn forward(
    State(proxy): State<Arc<Proxy>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    if let Some(fault) = proxy.intercept(uri.path(), &headers) {
        return fault;
    }
    let (request, mut cut) =
        (proxy.http.request(method, format!("{}{uri}", proxy.upstream)), proxy.cut.subscribe());
    tokio::select! {
        Ok(response) = request.headers(headers).body(body).send() => {
            (response.status(), response.bytes().await.unwrap()).into_response()
        }
        _ = cut.changed() => fake::hang_up(),
    }
}
