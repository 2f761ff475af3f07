//! The only way out of a sandbox. It adds credentials, applies the agent's egress policy and
//! budget, and records what it sees. All that arrives here is untrusted except the [`Peer`].

mod body;
pub mod egress;
pub mod ledger;
mod mask;
mod models;
pub mod trust;
pub mod vault;
mod web;

use std::sync::Arc;

use http::{Method, Request, Response};
use hyper::body::Incoming;
use nacelle_actors::{Hub, Peer};
use nacelle_schema::link::BROKER;

pub use self::body::Body;
use self::{ledger::Ledger, models::Models, trust::Trust, vault::Vault, web::Web};
use crate::config::{Secrets, Settings};

#[derive(Clone)]
pub struct Gateway {
    pub ledger: Arc<Ledger>,
    pub trust: Arc<Trust>,
    pub vault: Arc<Vault>,
    models: Arc<Models>,
    web: Arc<Web>,
}

impl Gateway {
    /// Reads no file and builds no client: each is made when it is first needed.
    pub fn new(hub: &Hub, settings: Arc<Settings>, keys: Arc<Secrets>) -> Self {
        let ledger = Ledger::start(hub, &settings);
        let trust = Arc::new(Trust::new(&hub.home, &settings.gateway));
        let vault = Arc::new(Vault::new(&hub.home));
        let web =
            Web { hub: hub.clone(), ledger: ledger.clone(), trust: trust.clone(), vault: vault.clone() };
        let models = Models::new(hub.clone(), settings, keys, ledger.clone(), trust.clone());
        Self { ledger, trust, vault, models: models.into(), web: web.into() }
    }

    pub async fn handle(&self, peer: &Peer, request: Request<Incoming>) -> Response<Body> {
        if request.method() == Method::CONNECT {
            self.web.connect(peer, request).await
        } else if request.uri().host() == Some(BROKER) {
            self.models.call(peer, request).await
        } else {
            self.web.fetch(peer, request).await
        }
    }
}

/// The innermost cause, which is the one that a person can act on.
fn root_cause(error: impl Into<anyhow::Error>) -> String {
    error.into().root_cause().to_string()
}
