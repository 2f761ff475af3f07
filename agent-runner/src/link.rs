//! The runner's end of the link. [`nacelle_schema::link`] lists what travels on it.

use std::{error::Error as StdError, io};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use http::{Method, Request, Response};
use http_body_util::{BodyExt, Full, Limited, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    body::{Frame, Incoming},
    client::conn::http2,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use nacelle_schema::{
    Code, Error, Result,
    link::{self, Frames, FromRunner, ToRunner},
    refuse, socket,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::mpsc,
};
use tokio_util::{codec::FramedRead, io::StreamReader};

pub type Body = UnsyncBoxBody<Bytes, io::Error>;

/// A turn's frame holds many rows, each of which may be as long as a message can be.
const MAX_INCOMING_FRAME: usize = 256 << 20;
const MAX_CALL_ANSWER: usize = 32 << 20;

pub struct Link {
    requests: http2::SendRequest<Body>,
    /// Never waits, so that a cancelled turn cannot leave a journalled commit unsent. What a turn
    /// queues is bounded by the limits on its steps and its text.
    frames: mpsc::UnboundedSender<Bytes>,
}

impl Link {
    /// Opens the mailbox. Its stream ends when the link closes.
    pub async fn open(
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<(Self, impl Stream<Item = Result<ToRunner>>)> {
        let (requests, connection) = http2::Builder::new(TokioExecutor::new())
            .initial_stream_window_size(link::STREAM_WINDOW)
            .initial_connection_window_size(link::CONNECTION_WINDOW)
            .handshake(TokioIo::new(io))
            .await
            .map_err(broken)?;
        // A failure of the connection also ends the mailbox, which is where it is acted on.
        tokio::spawn(connection);
        let (frames, mut queued) = mpsc::unbounded_channel();
        let link = Self { requests, frames };
        let up = streamed(stream::poll_fn(move |context| queued.poll_recv(context)).map(Ok));
        let opening = link.requests.clone().send_request(to_broker(Method::POST, link::MAILBOX, up)?);
        let down = stream::once(opening).map_ok(|response| response.into_body().into_data_stream());
        let bytes =
            down.try_flatten().scan((), |(), chunk| std::future::ready(chunk.ok().map(io::Result::Ok)));
        Ok((link, FramedRead::new(StreamReader::new(bytes), Frames::up_to(MAX_INCOMING_FRAME))))
    }

    pub fn send(&self, frame: &FromRunner) {
        // The queue is gone only once the link has closed, and then the runner is exiting.
        let _ = self.frames.send(link::encode(frame));
    }

    pub async fn request(&self, request: Request<Body>) -> Result<Response<Incoming>> {
        self.requests.clone().send_request(request).await.map_err(broken)
    }

    pub async fn call(&self, request: &socket::Request) -> Result<serde_json::Value> {
        let response =
            self.request(to_broker(Method::POST, link::CALL, full(link::encode(request)))?).await?;
        let answer = read(expect_success(response).await?, MAX_CALL_ANSWER).await?;
        serde_json::from_slice::<socket::Response>(&answer)?.into_result()
    }
}

pub fn to_broker(method: Method, path: &str, body: Body) -> Result<Request<Body>> {
    let uri = format!("http://{}{path}", link::BROKER);
    Request::builder()
        .method(method)
        .uri(uri)
        .body(body)
        .map_err(|error| Code::Invalid.because(error.to_string()))
}

pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

pub fn streamed(chunks: impl Stream<Item = io::Result<Bytes>> + Send + 'static) -> Body {
    StreamBody::new(chunks.map_ok(Frame::data)).boxed_unsync()
}

/// The whole body, or an error if it is longer than `limit`.
pub async fn read(response: Response<Incoming>, limit: usize) -> Result<Bytes> {
    let body = Limited::new(response.into_body(), limit).collect().await;
    Ok(body.map_err(|error| Code::Unavailable.because(format!("reading the answer: {error}")))?.to_bytes())
}

/// Turns any other status into an error that quotes the body.
pub async fn expect_success(response: Response<Incoming>) -> Result<Response<Incoming>> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    // The status says enough when the body cannot be read.
    let body = read(response, 1 << 20).await.unwrap_or_default();
    refuse!(Unavailable, "{status}: {:.500}", String::from_utf8_lossy(&body).trim())
}

pub fn broken(error: hyper::Error) -> Error {
    let cause = error.source().map(|cause| format!(": {cause}")).unwrap_or_default();
    Code::Unavailable.because(format!("{error}{cause}"))
}
