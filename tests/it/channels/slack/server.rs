//! A Web API and a Socket Mode server that refuse what Slack's refuse.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex, MutexGuard},
};

use axum::{
    Json, Router,
    body::Bytes,
    extract::{Path, State},
    http::{HeaderMap, StatusCode, header},
    response::{Html, IntoResponse, Response},
    routing::{get, post},
};
use nacelle_broker::channels::markdown::Dialect;
use serde_json::{Value, json};

use crate::channels::{
    fake::{self, Board, Fault, with},
    peer::{Room, Seen},
    readers::read,
    sockets::{self, Line},
};

pub const ANN: &str = "U0ANN";
pub const BOT: &str = "U0BOT";
pub const DIRECT: &str = "D0ANN";
pub const CHANNEL: &str = "C0TEAM";

#[derive(Default)]
pub struct Workspace {
    /// Oldest first. The newest gets the events.
    pub lines: Vec<Line>,
    /// Each new connection is sent them again.
    pub unacknowledged: Vec<Value>,
    pub missing_scope: Option<&'static str>,
    pub status: String,
    /// Messages that are in no thread, and so can start one.
    pub roots: HashSet<String>,
    tickets: HashSet<String>,
    /// By id: the name and the length that were announced.
    uploads: HashMap<String, (String, usize)>,
    clock: u64,
}

impl Workspace {
    /// With trailing zeros, which a float would lose.
    pub fn next_ts(&mut self) -> String {
        self.clock += 1;
        format!("1700000000.{:04}00", self.clock)
    }
}

pub struct Server {
    pub board: Board,
    pub address: String,
    pub bot_token: String,
    pub app_token: String,
    socket_address: String,
    workspace: Mutex<Workspace>,
}

type Form = HashMap<String, String>;
type Outcome = Result<Value, &'static str>;

async fn call(
    State(server): State<Arc<Server>>,
    Path(method): Path<String>,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let form: Form = url::form_urlencoded::parse(&body).into_owned().collect();
    let is_post = ["chat.postMessage", "files.completeUploadExternal"].contains(&method.as_str());
    let fault = is_post.then(|| server.board.lock().next_fault()).flatten();
    let token = if method == "apps.connections.open" { &server.app_token } else { &server.bot_token };
    let needed =
        server.workspace().missing_scope.filter(|scope| method.split('.').next() == scope.split(':').next());
    let outcome = match fault {
        _ if !is_signed(&headers, token) => Err("invalid_auth"),
        _ if needed.is_some() => Err("missing_scope"),
        Some(Fault::Hangup) => return fake::hang_up(),
        Some(Fault::Outage) => {
            return (StatusCode::SERVICE_UNAVAILABLE, format!("{headers:?}")).into_response();
        }
        Some(Fault::Throttle { seconds }) => {
            let error = Json(json!({ "ok": false, "error": "ratelimited" }));
            return (StatusCode::TOO_MANY_REQUESTS, [(header::RETRY_AFTER, seconds)], error).into_response();
        }
        Some(Fault::Forbidden) => Err("not_in_channel"),
        Some(Fault::Markup) => Err("invalid_blocks"),
        None => server.answer(&method, &form),
    };
    Json(match outcome {
        Ok(answer) => with(answer, json!({ "ok": true })),
        Err(error) => json!({ "ok": false, "error": error, "needed": needed }),
    })
    .into_response()
}

fn is_signed(headers: &HeaderMap, token: &str) -> bool {
    headers.get(header::AUTHORIZATION).is_some_and(|given| *given == format!("Bearer {token}"))
}

async fn download(State(server): State<Arc<Server>>, Path(id): Path<String>, headers: HeaderMap) -> Response {
    match is_signed(&headers, &server.bot_token) {
        true => server.board.lock().download(&id),
        false => Html("<p>Sign in").into_response(),
    }
}

async fn upload(
    State(server): State<Arc<Server>>,
    Path(id): Path<String>,
    headers: HeaderMap,
    body: Bytes,
) -> StatusCode {
    let announced = server.workspace().uploads.get(&id).map(|(_, length)| *length);
    if announced != Some(body.len()) || !headers.contains_key(header::CONTENT_LENGTH) {
        return StatusCode::BAD_REQUEST;
    }
    server.board.lock().files.insert(id, body.into());
    StatusCode::OK
}

impl Server {
    pub async fn start() -> Arc<Self> {
        let ((web, address), (socket, socket_address)) = (fake::listen().await, fake::listen().await);
        let [bot_token, app_token] = ["xoxb", "xapp"].map(|kind| format!("{kind}-1-{}", fastrand::u64(..)));
        let (board, workspace) = Default::default();
        let server = Arc::new(Self { board, address, bot_token, app_token, socket_address, workspace });
        let routes =
            Router::new().route("/api/{method}", post(call)).route("/files/{id}", get(download).post(upload));
        fake::serve(web, routes.with_state(server.clone()));
        let own = server.clone();
        sockets::serve(socket, move |target, line| {
            let (server, mut workspace) = (own.clone(), own.workspace());
            // An address is good for one connection.
            if workspace.tickets.remove(&target) {
                line.send(json!({ "type": "hello" }));
                workspace.unacknowledged.iter().for_each(|envelope| line.send(envelope));
                workspace.lines.push(line);
            }
            move |frame: Value| {
                server.workspace().unacknowledged.retain(|sent| sent["envelope_id"] != frame["envelope_id"])
            }
        });
        server
    }

    pub fn workspace(&self) -> MutexGuard<'_, Workspace> {
        self.workspace.lock().unwrap()
    }

    pub fn push(&self, kind: &str, payload: Value) {
        let mut workspace = self.workspace();
        let envelope = json!({ "type": kind, "envelope_id": workspace.next_ts(), "payload": payload });
        workspace.lines.last().into_iter().for_each(|line| line.send(&envelope));
        workspace.unacknowledged.push(envelope);
    }

    fn violation(&self, error: &'static str, detail: impl std::fmt::Debug) -> &'static str {
        self.board.lock().violations.push(format!("{error}: {detail:?}"));
        error
    }

    fn answer(&self, method: &str, form: &Form) -> Outcome {
        let field = |name: &str| {
            form.get(name).cloned().ok_or_else(|| self.violation("invalid_arguments", (method, name)))
        };
        match method {
            "auth.test" => return Ok(json!({ "user_id": BOT })),
            "apps.connections.open" => {
                let target = format!("/link/?ticket={}", fastrand::u64(..));
                self.workspace().tickets.insert(target.clone());
                return Ok(json!({ "url": format!("ws://{}{target}", self.socket_address) }));
            }
            "users.info" => {
                return Ok(
                    json!({ "user": { "id": field("user")?, "name": "ann", "real_name": "Ann Lee" } }),
                );
            }
            "conversations.info" => {
                return Ok(json!({ "channel": { "id": field("channel")?, "name": "team" } }));
            }
            "conversations.open" if field("users")? == ANN => {
                return Ok(json!({ "channel": { "id": DIRECT } }));
            }
            "files.info" => {
                let address = format!("http://{}/files/{}", self.address, field("file")?);
                return Ok(json!({ "file": { "url_private_download": address } }));
            }
            "files.getUploadURLExternal" => {
                let id = format!("F{}", fastrand::u32(..));
                self.workspace()
                    .uploads
                    .insert(id.clone(), (field("filename")?, field("length")?.parse().unwrap()));
                return Ok(
                    json!({ "file_id": id, "upload_url": format!("http://{}/files/{id}", self.address) }),
                );
            }
            "files.completeUploadExternal" => {
                let files: Value = serde_json::from_str(&field("files")?).unwrap();
                let id = files[0]["id"].as_str().unwrap();
                let (name, _) = self.workspace().uploads.remove(id).ok_or("file_not_found")?;
                let bytes = self.board.lock().files.remove(id).ok_or("file_not_found")?;
                self.post(
                    &field("channel_id")?,
                    form,
                    Seen { files: vec![(name, bytes)], ..Seen::default() },
                )?;
            }
            "chat.postMessage" => return self.post(&field("channel")?, form, self.written(form, 40_000)?),
            "chat.update" => {
                let (text, ts, mut record) =
                    (self.written(form, 4000)?.text, field("ts")?, self.board.lock());
                let seen = record.message(&ts).ok_or("message_not_found")?;
                (seen.text, seen.edits) = (text, seen.edits + 1);
                return Ok(json!({ "ts": ts }));
            }
            "chat.delete" => {
                let ts = field("ts")?;
                self.board.lock().delete(&ts).then_some(()).ok_or("message_not_found")?;
            }
            "reactions.add" if field("name")? == "+1" => {
                let ts = field("timestamp")?;
                self.board.lock().reactions.push((ts, "👍".into()));
            }
            "assistant.threads.setStatus" => {
                field("channel_id").and(field("thread_ts"))?;
                self.workspace().status = field("status")?;
                self.board.lock().typings += usize::from(!form["status"].is_empty());
            }
            _ => return Err(self.violation("unknown_method", (method, form))),
        }
        Ok(json!({}))
    }

    fn written(&self, form: &Form, limit: usize) -> Result<Seen, &'static str> {
        let raw = form
            .get("text")
            .filter(|text| !text.is_empty())
            .ok_or_else(|| self.violation("no_text", form))?;
        if raw.len() > limit {
            return Err(self.violation("msg_too_long", raw.len()));
        }
        let blocks: Value =
            form.get("blocks").map_or(json!([]), |blocks| serde_json::from_str(blocks).unwrap());
        let (section, elements) =
            (&blocks[0]["text"], blocks[1]["elements"].as_array().cloned().unwrap_or_default());
        let length = |text: &Value| text.as_str().map_or(0, |text| text.chars().count());
        let ids: HashSet<_> = elements.iter().map(|button| button["action_id"].as_str()).collect();
        let is_button = |button: &Value| {
            button["text"]["type"] == "plain_text" && (1..=75).contains(&length(&button["text"]["text"]))
        };
        if length(&section["text"]) > 3000
            || elements.len() > 25
            || ids.len() < elements.len()
            || !elements.iter().all(is_button)
        {
            return Err(self.violation("invalid_blocks", &blocks));
        }
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let buttons =
            elements.iter().map(|button| (text(&button["text"]["text"]), text(&button["value"]))).collect();
        let pings_room = raw.contains("<!")
            || (section["type"] == "mrkdwn" && section["verbatim"] != true && raw.contains('@'));
        let text = read(Dialect::Slack, raw).map_err(|why| self.violation("misread", why))?;
        Ok(Seen { text, buttons, pings_room, ..Seen::default() })
    }

    fn post(&self, channel: &str, form: &Form, seen: Seen) -> Outcome {
        let room = match channel {
            DIRECT => Room::Direct,
            CHANNEL => Room::Group,
            _ => return Err("channel_not_found"),
        };
        let (thread, ts) = (form.get("thread_ts").cloned(), self.workspace().next_ts());
        if thread.as_ref().is_some_and(|thread| !self.workspace().roots.contains(thread)) {
            return Err(self.violation("invalid_thread_ts", thread));
        }
        // The bot hears itself.
        let echo = json!({ "type": "message", "channel": channel, "channel_type": "im", "ts": ts, "user": BOT, "text": seen.text });
        self.board.lock().messages.push((room, Seen { id: ts.clone(), thread, ..seen }));
        self.push("events_api", json!({ "event": echo }));
        Ok(json!({ "ts": ts, "channel": channel }))
    }
}
