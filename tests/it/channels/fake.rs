//! What the loopback fakes share: the record of what the bot did, and the faults that a test injects.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard},
    time::Instant,
};

use axum::{
    Router,
    body::{Body, Bytes},
    extract::DefaultBodyLimit,
    http::{HeaderMap, header},
    response::{IntoResponse, Response},
};
use futures_util::stream;
use serde_json::Value;
use tokio::net::TcpListener;

use super::peer::{Peer, Room, Seen};

/// How a fake answers one post, in its platform's own words.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    Throttle {
        seconds: u64,
    },
    /// A 503 whose page quotes the request, token and all.
    Outage,
    /// See [`hang_up`].
    Hangup,
    /// The bot may not write in the chat.
    Forbidden,
    Markup,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Downloads {
    #[default]
    Served,
    Stalled,
    /// Each goes on for ever.
    Endless,
}

#[derive(Default)]
pub struct Record {
    pub messages: Vec<(Room, Seen)>,
    /// The message, and the emoji.
    pub reactions: Vec<(String, String)>,
    pub typings: usize,
    pub faults: VecDeque<Fault>,
    /// When each post arrived, the failed ones too.
    pub posts: Vec<Instant>,
    pub files: HashMap<String, Vec<u8>>,
    pub downloads: Downloads,
    pub downloads_begun: usize,
    /// Requests that the real service refuses as malformed. Any of them fails the test.
    pub violations: Vec<String>,
    /// Each request's name and parameters, where a public description can check them.
    pub requests: Vec<(String, Value)>,
}

impl Record {
    /// Call for each post.
    pub fn next_fault(&mut self) -> Option<Fault> {
        self.posts.push(Instant::now());
        self.faults.pop_front()
    }

    pub fn message(&mut self, id: &str) -> Option<&mut Seen> {
        self.messages.iter_mut().map(|(_, seen)| seen).find(|seen| seen.id == id)
    }

    /// Whether it was there.
    pub fn delete(&mut self, id: &str) -> bool {
        let before = self.messages.len();
        self.messages.retain(|(_, seen)| seen.id != id);
        self.messages.len() < before
    }

    pub fn seen(&self, room: Room) -> Vec<Seen> {
        assert_eq!(self.violations, [""; 0]);
        self.messages.iter().filter(|(at, _)| *at == room).map(|(_, seen)| seen.clone()).collect()
    }

    pub fn reactions_to(&self, message: &str) -> Vec<String> {
        self.reactions.iter().filter(|(to, _)| to == message).map(|(_, emoji)| emoji.clone()).collect()
    }

    pub fn download(&mut self, id: &str) -> Response {
        self.downloads_begun += 1;
        let chunk = Ok::<_, std::convert::Infallible>(Bytes::from(vec![0; 1 << 20]));
        match (self.downloads, self.files.get(id)) {
            (_, None) => axum::http::StatusCode::NOT_FOUND.into_response(),
            (Downloads::Served, Some(bytes)) => bytes.clone().into_response(),
            (Downloads::Endless, _) => Body::from_stream(stream::repeat(chunk)).into_response(),
            (Downloads::Stalled, _) => {
                Body::from_stream(stream::pending::<std::io::Result<Bytes>>()).into_response()
            }
        }
    }
}

#[derive(Clone, Default)]
pub struct Board(Arc<Mutex<Record>>);

impl Board {
    pub fn lock(&self) -> MutexGuard<'_, Record> {
        self.0.lock().unwrap()
    }
}

pub trait Fake: Peer {
    fn board(&self) -> &Board;

    /// Sends events of unknown kinds and of wrong shapes.
    async fn garble(&self);
}

pub trait Connected: Fake {
    /// Cuts the connection on which events arrive.
    async fn disconnect(&self);
}

/// Breaks the connection instead of answering.
pub fn hang_up() -> Response {
    Body::from_stream(stream::iter([Err::<Bytes, _>(std::io::Error::other("hung up"))])).into_response()
}

/// A free port on loopback, and its address without a scheme.
pub async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

/// For as long as the test runs.
pub fn serve(listener: TcpListener, routes: Router) {
    tokio::spawn(axum::serve(listener, routes.layer(DefaultBodyLimit::disable())).into_future());
}

/// A file of `../shared/specs`.
pub fn public_file(name: &str) -> Value {
    let path = format!("{}/../shared/specs/{name}", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_slice(&std::fs::read(&path).expect(&path)).unwrap()
}

/// Adds the fields of one object to another.
pub fn with(mut object: Value, fields: Value) -> Value {
    object.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    object
}

pub struct Field {
    pub name: String,
    pub file_name: Option<String>,
    pub bytes: Vec<u8>,
}

/// `None` unless the request is a multipart form.
pub async fn multipart(headers: &HeaderMap, body: Bytes) -> Option<Vec<Field>> {
    let boundary = multer::parse_boundary(headers.get(header::CONTENT_TYPE)?.to_str().ok()?).ok()?;
    let mut form = multer::Multipart::new(stream::iter([std::io::Result::Ok(body)]), boundary);
    let mut fields = Vec::new();
    while let Some(field) = form.next_field().await.unwrap() {
        let (name, file_name) = (field.name()?.to_owned(), field.file_name().map(str::to_owned));
        fields.push(Field { name, file_name, bytes: field.bytes().await.unwrap().into() });
    }
    Some(fields)
}
