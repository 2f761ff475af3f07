//! Web servers on loopback, with and without TLS, that note each request they get.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use axum::{
    Router,
    body::Bytes,
    extract::Request,
    response::{IntoResponse, Response},
};
use http::request::Parts;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use nacelle_broker::gateway::trust;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose};
use rustls::{ServerConfig, pki_types::PrivateKeyDer};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_util::{either::Either, task::AbortOnDropHandle};

use crate::harness::Broker;

pub const AUTHORITY_NAME: &str = "Test authority";
/// The setting that goes with [`Authority::install`].
pub const TRUSTED: &str = "gateway.ca_file = 'ca.pem'";

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn generate() -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, AUTHORITY_NAME);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    /// As an editor on Windows would save it.
    pub fn install(&self, broker: &Broker) {
        std::fs::write(broker.home.join("ca.pem"), format!("\u{feff}{}", self.0.pem().replace('\n', "\r\n")))
            .unwrap();
    }

    fn acceptor(&self) -> TlsAcceptor {
        let mut params = CertificateParams::new(["127.0.0.1".into(), "localhost".into()]).unwrap();
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate().unwrap();
        let chain = vec![params.signed_by(&key, &self.0).unwrap().into()];
        let builder =
            ServerConfig::builder_with_provider(trust::provider()).with_safe_default_protocol_versions();
        let config = builder
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::Pkcs8(key.serialize_der().into()));
        Arc::new(config.unwrap()).into()
    }
}

pub struct Site {
    pub address: SocketAddr,
    /// With no slash at the end.
    pub url: String,
    seen: Arc<Mutex<Vec<Parts>>>,
    _serving: AbortOnDropHandle<()>,
}

impl Site {
    /// Serves HTTPS if it is given an authority.
    pub async fn start<R: IntoResponse>(
        authority: Option<&Authority>,
        answer: impl Fn(&Parts, Bytes) -> R + Clone + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, acceptor) = (listener.local_addr().unwrap(), authority.map(Authority::acceptor));
        let seen = Arc::<Mutex<Vec<Parts>>>::default();
        let noted = seen.clone();
        let handler = async move |request: Request| -> Response {
            let (head, body) = request.into_parts();
            let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
            noted.lock().unwrap().push(head.clone());
            answer(&head, body).into_response()
        };
        let service = TowerToHyperService::new(Router::new().fallback(handler));
        let serving = tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (acceptor, service) = (acceptor.clone(), service.clone());
                tokio::spawn(async move {
                    stream.set_nodelay(true)?;
                    let stream = match acceptor {
                        Some(acceptor) => Either::Left(acceptor.accept(stream).await?),
                        None => Either::Right(stream),
                    };
                    anyhow::Ok(
                        hyper::server::conn::http1::Builder::new()
                            .serve_connection(TokioIo::new(stream), service)
                            .await?,
                    )
                });
            }
        });
        let url = format!("{}://{address}", if authority.is_some() { "https" } else { "http" });
        Self { address, url, seen, _serving: AbortOnDropHandle::new(serving) }
    }

    /// Hands back the `Authorization` header, and answers `/go?<address>` with a redirect there.
    pub async fn echo(authority: Option<&Authority>) -> Self {
        Self::start(authority, |head, _| match head.uri.query().filter(|_| head.uri.path() == "/go") {
            Some(address) => axum::response::Redirect::temporary(address).into_response(),
            None => {
                let authorization =
                    head.headers.get("authorization").map_or("none", |value| value.to_str().unwrap());
                ([("x-echo", authorization)], format!("echo: {authorization}\n")).into_response()
            }
        })
        .await
    }

    pub fn requests(&self) -> Vec<Parts> {
        self.seen.lock().unwrap().clone()
    }

    /// One header of each request so far, empty where it was missing.
    pub fn headers(&self, name: &str) -> Vec<String> {
        let value =
            |head: &Parts| head.headers.get(name).map_or("", |value| value.to_str().unwrap()).to_owned();
        self.requests().iter().map(value).collect()
    }
}
