//! The HTTP server: health, metrics, and the token that guards all but health.

use std::{fmt::Write, sync::Arc};

use axum::{
    Json, Router,
    extract::{Request, State},
    http::{StatusCode, header},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::get,
    serve::ListenerExt,
};
use nacelle_actors::{
    channel::Health,
    status::{ActorStatus, Snapshot},
};
use nacelle_schema::{Code, Error, Result};
use secrecy::{ExposeSecret, SecretString};
use serde_json::json;
use subtle::ConstantTimeEq;

use crate::{app::App, config::HttpSettings};

pub const TOKEN_ENV: &str = "NCL_HTTP_TOKEN";

pub struct HttpError(pub StatusCode, pub Error);

impl From<Error> for HttpError {
    fn from(error: Error) -> Self {
        let status = match error.code {
            Code::Usage | Code::Invalid => StatusCode::BAD_REQUEST,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self(status, error)
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        (self.0, Json(json!({ "error": self.1 }))).into_response()
    }
}

pub fn bind(settings: &HttpSettings) -> Result<tokio::net::TcpListener> {
    let bind = || {
        let socket = if settings.listen.is_ipv4() {
            tokio::net::TcpSocket::new_v4()
        } else {
            tokio::net::TcpSocket::new_v6()
        }?;
        socket.set_reuseaddr(true)?;
        socket.bind(settings.listen)?;
        socket.listen(1024)
    };
    bind().map_err(|error| {
        let listen = settings.listen;
        Code::Unavailable.because(format!(
            "cannot listen on {listen}: {error}. Choose another address with `ncl init --listen`"
        ))
    })
}

pub fn serve(app: &App, listener: tokio::net::TcpListener, channel: Router) -> Result<()> {
    let token = Arc::new(app.secrets.get(TOKEN_ENV)?);
    let not_found = || async {
        HttpError(StatusCode::NOT_FOUND, Code::NotFound.because("no such path: see docs/http.md"))
    };
    let routes = channel
        .route("/metrics", get(metrics).with_state(app.clone()))
        .fallback(not_found)
        .layer(middleware::from_fn_with_state(token, authorise))
        .route("/healthz", get(health).with_state(app.clone()));
    // A socket that refuses the option still works.
    let listener = listener.tap_io(|stream| _ = stream.set_nodelay(true));
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(())
}

async fn authorise(State(token): State<Arc<SecretString>>, request: Request, next: Next) -> Response {
    let given =
        request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let is_token = |given: &str| bool::from(given.trim().as_bytes().ct_eq(token.expose_secret().as_bytes()));
    if given.is_some_and(|(scheme, given)| scheme.eq_ignore_ascii_case("bearer") && is_token(given)) {
        return next.run(request).await;
    }
    let error = Code::Forbidden
        .because(format!("send `Authorization: Bearer` with {TOKEN_ENV} from the home's .env"));
    ([(header::WWW_AUTHENTICATE, "Bearer")], HttpError(StatusCode::UNAUTHORIZED, error)).into_response()
}

async fn health(State(app): State<App>) -> (StatusCode, &'static str) {
    match app.hub.stopping.is_cancelled() {
        false => (StatusCode::OK, "ok\n"),
        true => (StatusCode::SERVICE_UNAVAILABLE, "stopping\n"),
    }
}

async fn metrics(State(app): State<App>) -> Result<impl IntoResponse, HttpError> {
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], prometheus(&app.hub.snapshot().await?)))
}

/// Every label is a checked name, so none needs escaping.
fn prometheus(snapshot: &Snapshot) -> String {
    let mut text = String::new();
    let mut family = |name: &str, samples: Vec<(String, f64)>| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        // Writing to a string cannot fail.
        let _ = writeln!(text, "# TYPE ncl_{name} {kind}");
        samples.iter().for_each(|(labels, value)| _ = writeln!(text, "ncl_{name}{labels} {value}"));
    };
    let actors = |read: fn(&ActorStatus) -> f64| {
        snapshot.actors.iter().map(|actor| (format!("{{kind=\"{}\"}}", actor.kind), read(actor))).collect()
    };
    family("actors_live", actors(|actor| actor.live as f64));
    family("actor_queue_depth", actors(|actor| actor.queue_depth as f64));
    family("actor_handled_total", actors(|actor| actor.handled as f64));
    family("actor_handler_seconds_total", actors(|actor| actor.handler_seconds));
    family("actor_panics_total", actors(|actor| actor.panics as f64));
    family("actor_restarts_total", actors(|actor| actor.restarts as f64));
    family("sandboxes_running", vec![(String::new(), snapshot.sandboxes.running as f64)]);
    family("sandboxes_queued", vec![(String::new(), snapshot.sandboxes.queued as f64)]);
    family("problems", vec![(String::new(), snapshot.problems.len() as f64)]);
    let channels = snapshot.channels.iter();
    let connected = channels
        .map(|it| (format!("{{channel=\"{}\"}}", it.instance), f64::from(it.health == Health::Connected)));
    family("channel_connected", connected.collect());
    for (name, total) in &snapshot.totals {
        family(&format!("{name}_total"), vec![(String::new(), *total as f64)]);
    }
    text
}
