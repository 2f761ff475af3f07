//! The proxy: a sandbox's web traffic, within its agent's egress policy.
//!
//! A tunnel's bytes pass through unread, unless its host has a secret. Then the gateway ends the
//! TLS itself and sends each request on. It follows no redirect, so a secret meets no other host.

mod dial;
mod upstream;

use std::{convert::Infallible, io, sync::Arc, time::Duration};

use http::{Request, Response, StatusCode};
use hyper::{body::Incoming, server::conn::http1, service::service_fn, upgrade::Upgraded};
use hyper_util::rt::TokioIo;
use nacelle_actors::{Hub, Peer};
use nacelle_schema::{Code, Error, Result};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader},
    net::TcpStream,
    sync::Mutex,
};
use tokio_rustls::TlsAcceptor;

use self::upstream::Upstream;
pub(super) use self::upstream::is_hop_header;
use super::{
    body::{self, Body},
    egress::Target,
    ledger::{Kind, Ledger},
    trust::Trust,
    vault::{Origin, Vault},
};

const BUFFER: usize = 64 << 10;
/// How long one direction of a tunnel may outlive the other, which bounds what a dead sandbox holds.
const HALF_CLOSED: Duration = Duration::from_secs(300);

pub struct Web {
    pub hub: Hub,
    pub ledger: Arc<Ledger>,
    pub trust: Arc<Trust>,
    pub vault: Arc<Vault>,
}

impl Web {
    pub async fn connect(self: &Arc<Self>, peer: &Peer, request: Request<Incoming>) -> Response<Body> {
        let authority = authority_of(&request);
        let opened = self.open_tunnel(peer, &authority, request).await;
        let outcome = opened.as_deref().unwrap_or_else(|error| &error.message);
        self.ledger.note(peer, Kind::Web, &format!("CONNECT {authority}"), outcome);
        opened.map_or_else(refusal, |_| Response::new(body::full("")))
    }

    async fn open_tunnel(
        self: &Arc<Self>,
        peer: &Peer,
        authority: &str,
        request: Request<Incoming>,
    ) -> Result<&'static str> {
        let origin = Origin { tls: true, target: Target::parse(authority, 443)? };
        let agent = self.hub.directory.agent(&peer.agent)?;
        let server = dial::dial(&agent, &origin.target).await?;
        let upgrade = async { hyper::upgrade::on(request).await.map(TokioIo::new).map_err(io::Error::other) };
        // A failure from here on closes the tunnel, which is all that either end can be told.
        if self.vault.find(&peer.agent, &origin).await?.is_empty() {
            tokio::spawn(async { splice(upgrade.await?, server).await });
            return Ok("connected");
        }
        let upstream = Upstream::over(server, &origin, &self.trust).await?;
        let acceptor =
            TlsAcceptor::from(self.trust.server_for(origin.target.name(), self.hub.clock.now()).await?);
        let (web, peer) = (self.clone(), peer.clone());
        tokio::spawn(async move {
            let client = TokioIo::new(acceptor.accept(upgrade.await?).await?);
            let upstream = Mutex::new(Some(upstream));
            let service = service_fn(|request| async {
                Ok::<_, Infallible>(web.forward(&peer, &origin, &mut *upstream.lock().await, request).await)
            });
            http1::Builder::new().serve_connection(client, service).await.map_err(io::Error::other)
        });
        Ok("connected; the gateway reads it to add a secret")
    }

    /// A request with an absolute address.
    pub async fn fetch(&self, peer: &Peer, request: Request<Incoming>) -> Response<Body> {
        let scheme = request.uri().scheme_str().unwrap_or_default();
        match format!("{scheme}://{}", authority_of(&request)).parse() {
            Ok(origin) => self.forward(peer, &origin, &mut None, request).await,
            Err(error) => refusal(error),
        }
    }

    /// `upstream` is the connection to `origin` that an earlier request of the same tunnel left.
    async fn forward(
        &self,
        peer: &Peer,
        origin: &Origin,
        upstream: &mut Option<Upstream>,
        request: Request<Incoming>,
    ) -> Response<Body> {
        // A query often holds a token.
        let subject = format!("{} {origin}{}", request.method(), request.uri().path());
        // Whether or not the sandbox waits for the answer, the request may have gone out.
        let mut entry = self.ledger.begin(peer, Kind::Web, &subject);
        let sent = async {
            let agent = self.hub.directory.agent(&peer.agent)?;
            dial::permit(&agent, &origin.target)?;
            let secrets = self.vault.find(&peer.agent, origin).await?;
            let names: Vec<_> =
                secrets.iter().map(|secret| format!(", with secret {}", secret.label.name)).collect();
            let usable = match upstream.take() {
                Some(kept) => kept.if_open().await,
                None => None,
            };
            let upstream = upstream.insert(match usable {
                Some(kept) => kept,
                None => {
                    Upstream::over(dial::dial(&agent, &origin.target).await?, origin, &self.trust).await?
                }
            });
            upstream.send(origin, secrets, request).await.map(|response| (response, names.concat()))
        };
        match sent.await {
            Ok((response, secrets)) => {
                entry.outcome = format!("{}{secrets}", response.status().as_u16());
                response
            }
            Err(error) => {
                entry.outcome = error.message.clone();
                refusal(error)
            }
        }
    }
}

/// Without a name and password, which are no part of where a request goes.
fn authority_of(request: &Request<Incoming>) -> String {
    let authority = request.uri().authority().map_or("", |authority| authority.as_str());
    authority.rsplit('@').next().unwrap_or_default().to_owned()
}

fn refusal(error: Error) -> Response<Body> {
    let status = match error.code {
        Code::Invalid => StatusCode::BAD_REQUEST,
        Code::Forbidden | Code::NotFound => StatusCode::FORBIDDEN,
        _ => StatusCode::BAD_GATEWAY,
    };
    body::answer(status, "text/plain; charset=utf-8", format!("Nacelle gateway: {error}\n"))
}

async fn splice(client: TokioIo<Upgraded>, mut server: TcpStream) -> io::Result<()> {
    async fn pipe(from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
        tokio::io::copy_buf(&mut BufReader::with_capacity(BUFFER, from), &mut to).await?;
        to.shutdown().await?;
        Ok(())
    }
    let ((from_client, to_client), (from_server, to_server)) = (tokio::io::split(client), server.split());
    let (mut up, mut down) =
        (std::pin::pin!(pipe(from_client, to_server)), std::pin::pin!(pipe(from_server, to_client)));
    tokio::select! {
        done = &mut up => { done?; tokio::time::timeout(HALF_CLOSED, down).await? }
        done = &mut down => { done?; tokio::time::timeout(HALF_CLOSED, up).await? }
    }
}
