//! The broker's end of a sandbox's link: an HTTP/2 server whose one client is the runner.
//!
//! Everything that arrives is untrusted. Who sent it is the [`Peer`] for which the sandbox was started.

mod setup;
mod upload;

use std::{
    convert::Infallible,
    sync::{Arc, Mutex, PoisonError},
};

use async_trait::async_trait;
use axum::{
    Json,
    body::Body,
    response::{IntoResponse, Response},
};
use futures_util::{FutureExt, StreamExt, future::ready, stream};
use http::{Method, Request, StatusCode};
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use nacelle_actors::{
    Peer,
    container::{Launched, Launcher},
    runtime::{Runtime, Sandbox},
};
use nacelle_schema::{
    Code, Result,
    entities::Agent,
    link::{self, Activity, Frames, FromRunner, MAX_FRAME, Setup, ToRunner},
    refuse, socket,
};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio_util::{codec::FramedRead, io::StreamReader, sync::CancellationToken};

use crate::{
    app::App,
    command::{self, Caller},
    gateway::ledger::Kind,
    http::HttpError,
    runtimes,
};

pub struct LinkServer {
    app: App,
    runtime: Arc<dyn Runtime>,
}

impl LinkServer {
    pub fn new(app: App, runtime: Arc<dyn Runtime>) -> Self {
        Self { app, runtime }
    }
}

#[async_trait]
impl Launcher for LinkServer {
    async fn launch(&self, peer: Peer, kill: CancellationToken) -> Result<Launched> {
        let (hub, settings) = (&self.app.hub, &self.app.settings.runtime);
        let spec = runtimes::spec(settings, &hub.home, &*hub.directory.agent(&peer.agent)?, &peer.session);
        self.app.gateway.trust.publish().await?;
        let Sandbox { link, exit } = self.runtime.start(spec, kill.clone()).await?;

        let ((outbox, down), (up, opened)) = (mpsc::channel(16), oneshot::channel());
        let mailbox = Mutex::new(Some((up, down)));
        let (ledger, audited) = (self.app.gateway.ledger.clone(), peer.clone());
        let connection =
            Arc::new(Connection { app: self.app.clone(), peer, mailbox, calls: Semaphore::new(4) });
        let service = service_fn(move |request| connection.clone().answer(request).map(Ok::<_, Infallible>));
        let mut server = http2::Builder::new(TokioExecutor::new());
        server
            .initial_stream_window_size(link::STREAM_WINDOW)
            .initial_connection_window_size(link::CONNECTION_WINDOW)
            .max_concurrent_streams(link::MAX_STREAMS);
        tokio::spawn(kill.run_until_cancelled_owned(server.serve_connection(TokioIo::new(link), service)));

        // A broken or closed link ends the frames, and the sandbox's exit says why.
        let chunks =
            stream::once(opened).filter_map(|body| ready(body.ok())).flat_map(Incoming::into_data_stream);
        let bytes = StreamReader::new(chunks.map(|chunk| chunk.map_err(std::io::Error::other)));
        let frames = FramedRead::new(bytes, Frames::up_to(MAX_FRAME))
            .take_while(|frame| ready(!frame.as_ref().is_err_and(|error| error.code == Code::Unavailable)))
            .inspect(move |frame| {
                if let Ok(FromRunner::Activity(Activity::Tool { name, summary, .. })) = frame {
                    ledger.note(&audited, Kind::Tool, &format!("{name} {summary}"), "started");
                }
            });
        Ok(Launched { frames: frames.boxed(), outbox, exit })
    }

    async fn setup(&self, agent: &Agent) -> Result<Setup> {
        setup::of(&self.app, agent).await
    }
}

type Mailbox = (oneshot::Sender<Incoming>, mpsc::Receiver<ToRunner>);

struct Connection {
    app: App,
    peer: Peer,
    /// Until the runner opens it.
    mailbox: Mutex<Option<Mailbox>>,
    /// Each call is read whole, so this bounds their memory.
    calls: Semaphore,
}

impl Connection {
    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Response {
        let for_broker = request.uri().host() == Some(link::BROKER);
        let path = if for_broker { request.uri().path().to_owned() } else { String::new() };
        let answer = match (request.method(), path.as_str(), path.strip_prefix(link::FILES)) {
            (&Method::POST, link::MAILBOX, _) => self.open_mailbox(request.into_body()),
            (&Method::POST, link::CALL, _) => self.call(request.into_body()).await,
            (&Method::PUT, _, Some(id)) => {
                let stored =
                    upload::receive(self.app.hub.home.session(&self.peer.session), id, request.into_body());
                stored.await.map(|()| StatusCode::NO_CONTENT.into_response())
            }
            _ => Ok(self.app.gateway.handle(&self.peer, request).await.into_response()),
        };
        answer.unwrap_or_else(|error| HttpError::from(error).into_response())
    }

    fn open_mailbox(&self, frames: Incoming) -> Result<Response> {
        let Some((up, mut down)) = self.mailbox.lock().unwrap_or_else(PoisonError::into_inner).take() else {
            refuse!(Usage, "the mailbox is open already")
        };
        // If the container has stopped listening, the sandbox is about to end.
        let _ = up.send(frames);
        let lines = stream::poll_fn(move |cx| down.poll_recv(cx))
            .map(|frame| Ok::<_, Infallible>(link::encode(&frame)));
        Ok(Body::from_stream(lines).into_response())
    }

    async fn call(&self, body: Incoming) -> Result<Response> {
        let _permit = self.calls.acquire().await;
        let body = axum::body::to_bytes(Body::new(body), MAX_FRAME).await;
        let request: socket::Request =
            serde_json::from_slice(&body.map_err(|error| Code::Usage.because(error.to_string()))?)?;
        let (id, app, caller) = (request.id.clone(), self.app.clone(), Caller::agent(self.peer.clone()));
        // A task of its own, so that a change is finished even if the sandbox dies.
        let result = tokio::spawn(async move { command::run(&app, caller, request, None).await }).await;
        let result = result.unwrap_or_else(|_| Err(Code::Internal.because("the command panicked")));
        Ok(Json(socket::Response::new(id, result)).into_response())
    }
}
