//! The HTTP channel: programs post messages and fetch the replies. The token's holder vouches for
//! every sender, and can read every chat.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use axum::{
    Json, Router,
    body::HttpBody,
    extract::{Path, Query, Request, State, rejection::QueryRejection},
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response, Sse, sse},
    routing::{get, post},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt, stream};
use nacelle_actors::{
    adapter::{Adapter, Capabilities, Click, Enclosure, Event, Failure, Part, Presence, Threads},
    blocking,
    channel::Intake,
    registry::Registry,
    router::Disposition,
};
use nacelle_schema::{
    Code, Error, Result,
    link::{MAX_FILE, MAX_TEXT},
    message::Quote,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::json;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::transcript::{Entry, EntryFile, Listener, Signal, Transcript, Which};
use crate::{app::App, config::suggest_key, http::HttpError};

pub const CHANNEL: &str = "http";
const MAX_BODY: usize = MAX_FILE as usize / 3 * 4 + 8 * MAX_TEXT;
/// Larger bodies are read a few at a time, and parsed off the actors' thread.
const SMALL_BODY: u64 = 256 << 10;
const MAX_WAIT: Duration = Duration::from_secs(300);

struct Channel {
    transcript: Transcript,
    intake: Intake,
    large_bodies: Semaphore,
}

pub fn start(app: &App, registry: &mut Registry) -> Result<Router> {
    let transcript = Transcript::open(&app.hub, CHANNEL)?;
    transcript.install(registry);
    let intake = app.hub.add_channel(CHANNEL, CHANNEL, Arc::new(HttpAdapter(transcript.clone())));
    Ok(Router::new()
        .route("/v1/messages", post(post_message))
        .route("/v1/responses", post(post_response))
        .route("/v1/chats/{chat}/messages", get(get_messages))
        .with_state(Arc::new(Channel { transcript, intake, large_bodies: Semaphore::new(4) })))
}

struct HttpAdapter(Transcript);

#[async_trait]
impl Adapter for HttpAdapter {
    fn capabilities(&self) -> Capabilities {
        Capabilities { threads: Threads::OnByDefault, buttons: true, ..Transcript::capabilities() }
    }

    async fn run(&self, intake: Intake) -> Failure {
        intake.connected();
        std::future::pending().await
    }

    async fn deliver(&self, part: Part) -> Result<String, Failure> {
        let mut files = Vec::new();
        for file in part.files.clone() {
            let data =
                blocking(move || std::fs::read(file.path).map(|bytes| BASE64_STANDARD.encode(bytes))).await;
            files.push(EntryFile::Base64 { name: file.name, data: data.map_err(Failure::unclassified)? });
        }
        Ok(self.0.append(part, files).await?)
    }

    /// The reference is the data itself.
    async fn fetch(&self, reference: &str) -> Result<Bytes, Failure> {
        let data = reference.to_owned();
        blocking(move || BASE64_STANDARD.decode(data)).await.map(Bytes::from).map_err(Failure::permanent)
    }

    /// Until a person has written directly, their chat is the one named after them.
    async fn open_direct(&self, handle: &str) -> Result<String, Failure> {
        Ok(handle.to_owned())
    }

    fn show(&self, chat: &str, thread: Option<&str>, presence: Presence) {
        self.0.show(chat, thread, presence);
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Posted {
    chat: String,
    sender: String,
    text: Option<String>,
    id: Option<String>,
    thread: Option<String>,
    sender_name: Option<String>,
    mention: Option<bool>,
    direct: Option<bool>,
    quote: Option<Quote>,
    #[serde(default)]
    attachments: Vec<PostedFile>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PostedFile {
    name: String,
    data: String,
    media_type: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Clicked {
    chat: String,
    sender: String,
    card: String,
    option: String,
}

#[derive(Serialize)]
struct Accepted {
    id: String,
    outcome: Disposition,
    reason: Option<&'static str>,
}

fn too_large(why: String) -> HttpError {
    HttpError(StatusCode::PAYLOAD_TOO_LARGE, Code::Invalid.because(why))
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(body)).map_err(|error| {
        let field =
            error.path().iter().next().map_or("the JSON body".to_owned(), |_| error.path().to_string());
        Code::Usage.because(format!("{field:.80}: {:.300}", suggest_key(&error.inner().to_string())))
    })
}

fn new_id() -> String {
    uuid::Uuid::now_v7().to_string()
}

fn message(body: &[u8]) -> Result<Event, HttpError> {
    let posted: Posted = parse(body)?;
    if posted.text.is_none() && posted.attachments.is_empty() {
        return Err(Code::Usage.because("a message needs `text` or `attachments`").into());
    }
    if posted.text.as_ref().is_some_and(|text| text.len() > MAX_TEXT) {
        return Err(too_large(format!("text is over {MAX_TEXT} bytes: send it as an attachment")));
    }
    let (mut attachments, mut bytes) = (Vec::new(), 0);
    for PostedFile { name, mut data, media_type } in posted.attachments {
        // `base64` wraps its output unless told not to.
        data.retain(|c| !c.is_ascii_whitespace());
        let decoded = std::io::copy(
            &mut base64::read::DecoderReader::new(data.as_bytes(), &BASE64_STANDARD),
            &mut std::io::sink(),
        );
        bytes += decoded.map_err(|error| {
            Code::Usage.because(format!("the data of attachment {name:.80} is not base64: {error}"))
        })?;
        attachments.push(Enclosure { name, media_type, reference: data });
    }
    if bytes > MAX_FILE {
        return Err(too_large(format!("a message can carry {} MiB of files", MAX_FILE >> 20)));
    }
    Ok(Event {
        id: posted.id.unwrap_or_else(new_id),
        chat: posted.chat,
        thread: posted.thread,
        sender: posted.sender,
        sender_name: posted.sender_name,
        text: posted.text.unwrap_or_default(),
        mention: posted.mention.unwrap_or(false),
        direct: posted.direct.unwrap_or(false),
        quote: posted.quote,
        attachments,
        ..Event::default()
    })
}

fn click(body: &[u8]) -> Result<Event, HttpError> {
    let Clicked { chat, sender, card, option } = parse(body)?;
    Ok(Event { id: new_id(), chat, sender, click: Some(Click { card, option }), ..Event::default() })
}

impl Channel {
    async fn accept(
        &self,
        request: Request,
        read: fn(&[u8]) -> Result<Event, HttpError>,
    ) -> Result<Response, HttpError> {
        let (body, over) = (request.into_body(), || too_large(format!("the body is over {MAX_BODY} bytes")));
        let size = body.size_hint();
        if size.lower() > MAX_BODY as u64 {
            return Err(over());
        }
        let permit: Option<SemaphorePermit> = match size.upper().is_some_and(|bytes| bytes <= SMALL_BODY) {
            true => None,
            false => self.large_bodies.acquire().await.ok(),
        };
        let body = axum::body::to_bytes(body, MAX_BODY).await.map_err(|_| over())?;
        let event = if permit.is_some() { blocking(move || read(&body)).await } else { read(&body) }?;
        let id = event.id.clone();
        let queued = self.intake.queue(event).await?;
        drop(permit);
        let receipt = queued.await?;
        Ok((StatusCode::ACCEPTED, Json(Accepted { id, outcome: receipt.outcome, reason: receipt.reason }))
            .into_response())
    }
}

async fn post_message(State(channel): State<Arc<Channel>>, request: Request) -> Result<Response, HttpError> {
    channel.accept(request, message).await
}

async fn post_response(State(channel): State<Arc<Channel>>, request: Request) -> Result<Response, HttpError> {
    channel.accept(request, click).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Poll {
    #[serde(default)]
    after: u64,
    #[serde(default)]
    wait: f64,
    /// An event stream also shows what the agent is doing.
    #[serde(default)]
    activity: bool,
}

#[derive(Serialize)]
struct Page {
    messages: Vec<Entry>,
}

async fn get_messages(
    State(channel): State<Arc<Channel>>,
    Path(chat): Path<String>,
    poll: Result<Query<Poll>, QueryRejection>,
    headers: HeaderMap,
) -> Result<Response, HttpError> {
    let Query(poll) = poll.map_err(|rejection| Code::Usage.because(rejection.body_text()))?;
    let wait = Duration::try_from_secs_f64(poll.wait).map(|wait| wait.min(MAX_WAIT));
    let deadline = tokio::time::Instant::now()
        + wait.map_err(|_| Code::Usage.because("wait must be a number of seconds"))?;
    let (transcript, after) = (channel.transcript.clone(), poll.after.min(i64::MAX as u64) as i64);
    let mut listener = transcript.listen(&chat);

    let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
    if header(header::ACCEPT.as_str()).is_some_and(|accept| accept.contains("text/event-stream")) {
        let after = header("last-event-id").and_then(|id| id.parse().ok()).unwrap_or(after);
        let events =
            events(Feed { transcript, listener, chat, after, behind: true, activity: poll.activity });
        return Ok(Sse::new(events).keep_alive(sse::KeepAlive::default()).into_response());
    }
    loop {
        let messages = transcript.page(&chat, after, Which::All).await?;
        let delivered = async { while !matches!(listener.next().await, Signal::Delivered) {} };
        if !messages.is_empty() || tokio::time::timeout_at(deadline, delivered).await.is_err() {
            return Ok(Json(Page { messages }).into_response());
        }
    }
}

struct Feed {
    transcript: Transcript,
    listener: Listener,
    chat: String,
    after: i64,
    behind: bool,
    activity: bool,
}

impl Feed {
    async fn next(&mut self) -> Result<Vec<sse::Event>> {
        if !self.behind
            && let Signal::Presence { thread, presence } = self.listener.next().await
        {
            let event = || {
                sse::Event::default()
                    .event("activity")
                    .data(json!({ "thread": thread, "activity": presence }).to_string())
            };
            return Ok(self.activity.then(event).into_iter().collect());
        }
        let page = self.transcript.page(&self.chat, self.after, Which::All).await?;
        self.behind = !page.is_empty();
        self.after = page.last().map_or(self.after, |last| last.cursor);
        page.iter()
            .map(|entry| {
                Ok(sse::Event::default().id(entry.cursor.to_string()).data(serde_json::to_string(entry)?))
            })
            .collect()
    }
}

fn events(feed: Feed) -> impl Stream<Item = Result<sse::Event>> {
    let batch = |mut feed: Feed| async move {
        Ok::<_, Error>(Some((stream::iter(feed.next().await?.into_iter().map(Ok)), feed)))
    };
    stream::try_unfold(feed, batch).try_flatten()
}
