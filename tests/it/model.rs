//! The scripted model server. It speaks Anthropic Messages and OpenAI Chat Completions, streamed or
//! not, and refuses what the real services refuse. A malformed request fails the test.

mod check;
mod render;

use std::{
    collections::VecDeque,
    net::{SocketAddr, TcpListener},
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use axum::{
    Router,
    body::Bytes,
    extract::{DefaultBodyLimit, State},
    http::{HeaderMap, Uri},
    response::{IntoResponse, Response},
    routing::post,
    serve::ListenerExt,
};
use nacelle_schema::link::Api;
use serde_json::{Value, json};
use tokio::sync::{oneshot, watch};

pub use self::check::Seen;

pub const BOTH_APIS: [Api; 2] = [Api::Anthropic, Api::OpenAi];

/// What the model does with one request.
#[derive(Debug, Clone)]
pub enum Answer {
    /// Text, then tool calls. The arguments are raw, so that they can be broken.
    Says {
        text: String,
        calls: Vec<(String, String)>,
    },
    /// An HTTP error in the protocol's shape. It allows a retry at once.
    Fails(u16, &'static str),
    /// Status 200, some text, and then an error event.
    ErrorInStream,
    /// Status 200, some text, and then the connection ends.
    CutStream,
    Endless,
    /// Streams nothing until the client goes.
    Hangs,
    /// Waits for [`Model::release`].
    Held(Box<Answer>),
}

impl Answer {
    pub fn text(text: impl Into<String>) -> Self {
        Self::Says { text: text.into(), calls: Vec::new() }
    }

    pub fn call(name: &str, input: Value) -> Self {
        Self::Says { text: String::new(), calls: vec![(name.into(), input.to_string())] }
    }

    pub fn shell(command: &str) -> Self {
        Self::call("shell", json!({"command": command}))
    }

    pub fn held(self) -> Self {
        Self::Held(self.into())
    }
}

type Responder = Box<dyn FnMut(&Seen) -> Answer + Send>;

struct Script {
    key: Option<String>,
    window: u64,
    vision: bool,
    queued: VecDeque<Answer>,
    otherwise: Responder,
    seen: Vec<Seen>,
    malformed: Vec<String>,
    overflows: usize,
}

struct Shared {
    script: Mutex<Script>,
    requests: watch::Sender<usize>,
    released: tokio::sync::Semaphore,
}

/// Runs on its own thread until dropped, so it serves any kind of test.
pub struct Model {
    pub address: SocketAddr,
    shared: Arc<Shared>,
    _stop: oneshot::Sender<()>,
}

impl Model {
    /// Until it is scripted it answers `ok`, to any key, with a window of 200,000 tokens.
    pub fn start() -> Self {
        let script = Script {
            key: None,
            window: 200_000,
            vision: true,
            queued: VecDeque::new(),
            otherwise: Box::new(|_| Answer::text("ok")),
            seen: Vec::new(),
            malformed: Vec::new(),
            overflows: 0,
        };
        let released = tokio::sync::Semaphore::new(0);
        let shared = Arc::new(Shared { script: script.into(), requests: watch::Sender::new(0), released });
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let (address, (stop, stopped)) = (listener.local_addr().unwrap(), oneshot::channel());
        let routes = Router::new()
            .route("/v1/messages", post(converse))
            .route("/v1/chat/completions", post(converse))
            .route("/v1/audio/transcriptions", post(transcribe))
            .layer(DefaultBodyLimit::max(32 << 20))
            .with_state(shared.clone());
        std::thread::spawn(move || {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
                let listener = tokio::net::TcpListener::from_std(listener).unwrap();
                let listener = listener.tap_io(|stream| stream.set_nodelay(true).unwrap());
                tokio::select! { _ = axum::serve(listener, routes) => (), _ = stopped => () }
            });
        });
        Self { address, shared, _stop: stop }
    }

    /// A table for `nacelle.toml`, with `name` as the model's id too. More keys may follow it.
    pub fn settings(&self, name: &str, api: Api) -> String {
        let path = if api == Api::OpenAi { "/v1" } else { "" };
        format!(
            "[models.{name}]\napi = \"{api}\"\nbase_url = \"http://{}{path}\"\nmodel = \"{name}\"\n",
            self.address
        )
    }

    fn lock(&self) -> MutexGuard<'_, Script> {
        self.shared.script.lock().unwrap()
    }

    pub fn require_key(&self, key: &str) {
        self.lock().key = Some(key.into());
    }

    /// In tokens: four bytes of ASCII each, or one other character.
    pub fn set_window(&self, tokens: u64) {
        self.lock().window = tokens;
    }

    pub fn refuse_images(&self) {
        self.lock().vision = false;
    }

    /// The answers to the next requests, in order.
    pub fn script(&self, answers: impl IntoIterator<Item = Answer>) {
        self.lock().queued.extend(answers);
    }

    /// Answers whenever nothing is scripted.
    pub fn respond_with(&self, responder: impl FnMut(&Seen) -> Answer + Send + 'static) {
        self.lock().otherwise = Box::new(responder);
    }

    /// Lets one held answer go.
    pub fn release(&self) {
        self.shared.released.add_permits(1);
    }

    /// Those that passed the checks, oldest first.
    pub fn requests(&self) -> Vec<Seen> {
        self.lock().seen.clone()
    }

    /// Waits for the request with this index, from 0.
    pub async fn request(&self, index: usize) -> Seen {
        let mut count = self.shared.requests.subscribe();
        let arrived =
            tokio::time::timeout(Duration::from_secs(120), count.wait_for(|count| *count > index)).await;
        assert!(arrived.is_ok(), "the model never got request {index}");
        self.lock().seen[index].clone()
    }

    pub fn last(&self) -> Seen {
        self.lock().seen.last().expect("the model was never called").clone()
    }

    /// How many requests were refused as too long.
    pub fn overflows(&self) -> usize {
        self.lock().overflows
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        if let Ok(script) = self.shared.script.lock()
            && !script.malformed.is_empty()
        {
            eprintln!("the model refused malformed requests: {:#?}", script.malformed);
            assert!(std::thread::panicking(), "the model refused a malformed request");
        }
    }
}

impl Script {
    fn check_key(&self, api: Api, headers: &HeaderMap) -> Result<(), Answer> {
        let Some(key) = &self.key else { return Ok(()) };
        let has = |name: &str, value: &str| headers.get(name).is_some_and(|given| given == value);
        let known =
            has("authorization", &format!("Bearer {key}")) || api == Api::Anthropic && has("x-api-key", key);
        if known { Ok(()) } else { Err(Answer::Fails(401, "invalid API key")) }
    }

    fn malformed(&mut self, why: String) -> Answer {
        self.malformed.push(why);
        Answer::Fails(400, "malformed request")
    }

    fn admit(&mut self, api: Api, headers: HeaderMap, body: &[u8]) -> Result<(Seen, Answer), Answer> {
        self.check_key(api, &headers)?;
        let seen = Seen::check(api, headers, body).map_err(|why| self.malformed(why))?;
        if seen.tokens > self.window {
            self.overflows += 1;
            return Err(Answer::Fails(
                400,
                match api {
                    Api::Anthropic => "prompt is too long",
                    Api::OpenAi => "Your input exceeds the context window of this model.",
                },
            ));
        }
        if !seen.images.is_empty() && !self.vision {
            return Err(Answer::Fails(400, "this model does not take images"));
        }
        self.seen.push(seen.clone());
        let answer = self.queued.pop_front().unwrap_or_else(|| (self.otherwise)(&seen));
        Ok((seen, answer))
    }
}

async fn converse(State(shared): State<Arc<Shared>>, uri: Uri, headers: HeaderMap, body: Bytes) -> Response {
    let api = if uri.path().ends_with("messages") { Api::Anthropic } else { Api::OpenAi };
    let admitted = shared.script.lock().unwrap().admit(api, headers, &body);
    let (seen, mut answer) = match admitted {
        Ok(admitted) => admitted,
        Err(refusal) => return render::answer(&Seen::nothing(api), refusal),
    };
    shared.requests.send_modify(|count| *count += 1);
    if let Answer::Held(later) = answer {
        shared.released.acquire().await.unwrap().forget();
        answer = *later;
    }
    render::answer(&seen, answer)
}

/// Hears the words that follow `SPOKEN:` in the audio.
async fn transcribe(State(shared): State<Arc<Shared>>, headers: HeaderMap, body: Bytes) -> Response {
    let mut script = shared.script.lock().unwrap();
    let keyed = script.check_key(Api::OpenAi, &headers);
    let audio = keyed.and_then(|()| check::audio(&headers, &body).map_err(|why| script.malformed(why)));
    let heard = audio.and_then(|audio| {
        audio
            .split_once("SPOKEN:")
            .map(|(_, words)| words.to_owned())
            .ok_or(Answer::Fails(400, "the audio is damaged"))
    });
    match heard {
        Ok(text) => axum::Json(json!({"text": text})).into_response(),
        Err(refusal) => render::answer(&Seen::nothing(Api::OpenAi), refusal),
    }
}
