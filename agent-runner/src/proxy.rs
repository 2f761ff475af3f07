//! The sandbox's only way out: `HTTP(S)_PROXY` and the model endpoint, on one loopback port.

use std::{convert::Infallible, io, net::Ipv4Addr, path::PathBuf, sync::Arc};

use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Uri, Version, header};
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http1, service::service_fn, upgrade};
use hyper_util::rt::TokioIo;
use nacelle_schema::{Code, Result, link, refuse};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore},
};

use crate::{
    link::{Body, broken, full},
    runner::{Runner, pause_after},
};

/// Leaves the link some streams for the mailbox, the model and `ncl`.
const MAX_CONNECTIONS: usize = link::MAX_STREAMS as usize - 16;

/// One of the [`MAX_CONNECTIONS`]. The runner's own connections need none.
type Place = Option<Arc<OwnedSemaphorePermit>>;

pub async fn serve(runner: &Arc<Runner>, listener: TcpListener) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        match listener.accept().await.and_then(|(stream, _)| stream.set_nodelay(true).map(|()| stream)) {
            Ok(stream) => drop(tokio::spawn(converse(runner.clone(), stream, Some(place.into())))),
            Err(error) => pause_after(error).await,
        }
    }
}

/// The same proxy on a Unix socket, for the MCP library's HTTP client, which has no TLS of its own.
pub fn on_socket(runner: &Arc<Runner>) -> Result<PathBuf> {
    runner.listen_once("proxy", |runner, stream| converse(runner, stream, None))
}

/// The client sees a failed connection for itself, so the error has no other reader.
async fn converse(
    runner: Arc<Runner>,
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    place: Place,
) -> Result<()> {
    let service = service_fn(|request| async {
        Ok::<_, Infallible>(forward(&runner, request, place.clone()).await.unwrap_or_else(|error| {
            let mut response = Response::new(full(format!("{error}\n")));
            *response.status_mut() =
                if error.code == Code::Forbidden { StatusCode::FORBIDDEN } else { StatusCode::BAD_GATEWAY };
            response
        }))
    });
    http1::Builder::new()
        .serve_connection(TokioIo::new(stream), service)
        .with_upgrades()
        .await
        .map_err(broken)
}

async fn forward(runner: &Runner, request: Request<Incoming>, place: Place) -> Result<Response<Body>> {
    if request.method() == Method::CONNECT {
        return tunnel(runner, request, place).await;
    }
    let mut request = request.map(boxed);
    drop_hop_headers(request.headers_mut());
    let mut response = if request.uri().host().is_some() {
        fetch(runner, request).await?
    } else {
        *request.uri_mut() = model_uri(request.uri())?;
        over_link(runner, request).await?
    };
    drop_hop_headers(response.headers_mut());
    *response.version_mut() = Version::HTTP_11;
    Ok(response.map(boxed))
}

fn model_uri(local: &Uri) -> Result<Uri> {
    if !local.path().starts_with(link::MODELS) {
        refuse!(Forbidden, "this port is a proxy, and serves only {}<name>/… itself", link::MODELS);
    }
    format!("http://{}{local}", link::BROKER).parse().map_err(|_| Code::Forbidden.because("malformed path"))
}

/// Sends a request with an absolute address. The gateway does the TLS of an `https` one.
pub async fn fetch(runner: &Runner, mut request: Request<Body>) -> Result<Response<Incoming>> {
    refuse_broker(request.uri())?;
    let local =
        if request.uri().scheme_str() == Some("http") { own_server(request.uri()).await } else { None };
    let Some(stream) = local else { return over_link(runner, request).await };
    let parts = std::mem::take(request.uri_mut()).into_parts();
    if let Some(host) = parts.authority.and_then(|authority| HeaderValue::from_str(authority.as_str()).ok()) {
        request.headers_mut().insert(header::HOST, host);
    }
    *request.uri_mut() = parts.path_and_query.map(Uri::from).unwrap_or_default();
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(broken)?;
    // Its failure shows in the response.
    tokio::spawn(connection);
    sender.send_request(request).await.map_err(broken)
}

async fn over_link(runner: &Runner, mut request: Request<Body>) -> Result<Response<Incoming>> {
    request.headers_mut().remove(header::HOST);
    *request.version_mut() = Version::HTTP_2;
    runner.link.request(request).await
}

/// The mailbox and its like are the runner's alone.
fn refuse_broker(uri: &Uri) -> Result<()> {
    if uri.host().is_some_and(|host| host.trim_end_matches('.').eq_ignore_ascii_case(link::BROKER)) {
        refuse!(Forbidden, "{} is not reachable through the proxy: use `ncl`", link::BROKER);
    }
    Ok(())
}

/// A loopback address means a server in this sandbox if one listens there. Otherwise it means the
/// host's, which the gateway allows only when the agent's policy lists it.
async fn own_server(uri: &Uri) -> Option<TcpStream> {
    let host = uri.host()?.trim_matches(['[', ']']);
    let address: std::net::IpAddr = if host.eq_ignore_ascii_case("localhost") {
        Ipv4Addr::LOCALHOST.into()
    } else {
        host.parse().ok()?
    };
    if !address.is_loopback() {
        return None;
    }
    TcpStream::connect((address, uri.port_u16().unwrap_or(80))).await.ok()
}

async fn tunnel(runner: &Runner, request: Request<Incoming>, place: Place) -> Result<Response<Body>> {
    refuse_broker(request.uri())?;
    if let Some(server) = own_server(request.uri()).await {
        tokio::spawn(splice(request, server, place));
        return Ok(Response::new(full("")));
    }
    let mut connect = Request::new(full(""));
    (*connect.method_mut(), *connect.uri_mut()) = (Method::CONNECT, request.uri().clone());
    let mut response = over_link(runner, connect).await?;
    if !response.status().is_success() {
        *response.version_mut() = Version::HTTP_11;
        return Ok(response.map(boxed));
    }
    let server = upgrade::on(response).await.map_err(broken)?;
    tokio::spawn(splice(request, TokioIo::new(server), place));
    Ok(Response::new(full("")))
}

/// An error closes both ends, which is all that either can be told.
async fn splice(
    request: Request<Incoming>,
    mut server: impl AsyncRead + AsyncWrite + Unpin,
    _place: Place,
) -> io::Result<(u64, u64)> {
    const BUFFER: usize = 64 << 10;
    let mut client = TokioIo::new(upgrade::on(request).await.map_err(io::Error::other)?);
    tokio::io::copy_bidirectional_with_sizes(&mut client, &mut server, BUFFER, BUFFER).await
}

fn boxed(body: Incoming) -> Body {
    body.map_err(io::Error::other).boxed_unsync()
}

fn drop_hop_headers(headers: &mut HeaderMap) {
    for name in
        ["connection", "keep-alive", "proxy-authorization", "proxy-connection", "te", "transfer-encoding"]
    {
        headers.remove(name);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tool_process_can_name_only_the_models_of_the_broker() {
        let uri = |text: &str| text.parse::<Uri>().unwrap();
        for target in
            ["http://broker.invalid/mailbox", "https://BROKER.invalid.:80/call", "broker.invalid:80"]
        {
            assert!(refuse_broker(&uri(target)).is_err(), "{target}");
        }
        assert!(refuse_broker(&uri("http://example.org/mailbox")).is_ok());
        assert!(model_uri(&uri("/mailbox")).is_err());
        assert_eq!(model_uri(&uri("/models/a/v1?b")).unwrap(), "http://broker.invalid/models/a/v1?b");
    }
}
