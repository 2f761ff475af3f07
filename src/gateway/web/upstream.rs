//! One HTTP connection to an outside server, and what changes in the requests that cross it.

use std::{io, time::Duration};

use futures_util::TryStreamExt;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response, Uri, Version, header};
use http_body_util::BodyExt;
use hyper::{
    body::Incoming,
    client::conn::http1::{self, SendRequest},
};
use hyper_util::rt::TokioIo;
use nacelle_schema::{Code, Error, Result, refuse};
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::TlsConnector;

use crate::gateway::{
    body::{self, Body},
    mask::Mask,
    root_cause,
    trust::Trust,
    vault::{Origin, Secret},
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);

/// Headers that describe one connection, and end with it.
const HOP_HEADERS: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

pub fn is_hop_header(name: &HeaderName) -> bool {
    HOP_HEADERS.contains(&name.as_str())
}

pub struct Upstream(SendRequest<Incoming>);

impl Upstream {
    pub async fn over(stream: TcpStream, origin: &Origin, trust: &Trust) -> Result<Self> {
        if !origin.tls {
            return Self::speak(stream, origin).await;
        }
        let name = ServerName::try_from(origin.target.name()).map_err(|error| failed(origin, error))?;
        let handshake = TlsConnector::from(trust.client().await?).connect(name, stream);
        let stream = tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake)
            .await
            .map_err(|error| failed(origin, error))?;
        Self::speak(stream.map_err(|error| failed(origin, error))?, origin).await
    }

    async fn speak(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        origin: &Origin,
    ) -> Result<Self> {
        let (sender, connection) =
            http1::handshake(TokioIo::new(stream)).await.map_err(|error| failed(origin, error))?;
        // Its failure shows in the response.
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    pub async fn if_open(mut self) -> Option<Self> {
        self.0.ready().await.is_ok().then_some(self)
    }

    pub async fn send(
        &mut self,
        origin: &Origin,
        secrets: Vec<Secret>,
        request: Request<Incoming>,
    ) -> Result<Response<Body>> {
        let request = rewrite(origin, &secrets, request)?;
        let mut response = self.0.send_request(request).await.map_err(|error| failed(origin, error))?;
        drop_hop_headers(response.headers_mut());
        // The reason phrase is kept there, and is the server's own text too.
        response.extensions_mut().clear();
        *response.version_mut() = Version::default();
        if secrets.is_empty() {
            return Ok(response.map(|body| body.map_err(io::Error::other).boxed_unsync()));
        }
        let mask = Mask::of(secrets.into_iter().map(|secret| secret.value));
        mask.headers(response.headers_mut());
        Ok(response
            .map(|body| body::streamed(mask.stream(body.into_data_stream().map_err(io::Error::other)))))
    }
}

fn rewrite(origin: &Origin, secrets: &[Secret], request: Request<Incoming>) -> Result<Request<Incoming>> {
    let (mut head, body) = request.into_parts();
    if matches!(head.method, Method::TRACE | Method::CONNECT) {
        refuse!(Forbidden, "{} requests are not passed on", head.method);
    }
    drop_hop_headers(&mut head.headers);
    // One server can serve many hosts, so the sandbox does not choose which of them gets the secret.
    head.uri = head.uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
    let host = HeaderValue::try_from(origin.authority()).map_err(|error| failed(origin, error))?;
    head.headers.insert(header::HOST, host);
    head.version = Version::HTTP_11;
    for secret in secrets {
        let (name, value) = secret.header()?;
        head.headers.insert(name, value);
        // A secret cannot be found in a compressed answer.
        head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    }
    Ok(Request::from_parts(head, body))
}

fn drop_hop_headers(headers: &mut HeaderMap) {
    for name in HOP_HEADERS {
        headers.remove(name);
    }
}

fn failed(origin: &Origin, error: impl Into<anyhow::Error>) -> Error {
    Code::Unavailable.because(format!("the connection to {origin} failed: {}", root_cause(error)))
}
