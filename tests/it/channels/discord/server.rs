//! An HTTP API that refuses what Discord's refuses.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use axum::{
    Json, Router,
    body::Bytes,
    extract::{Path, Query, State},
    http::{HeaderMap, Method, StatusCode, header},
    response::{IntoResponse, Response},
    routing::{any, get},
};
use nacelle_broker::channels::markdown::Dialect;
use serde_json::{Value, json};

use super::gateway::{self, Gateway};
use crate::channels::{
    fake::{self, Board, Fault, with},
    peer::{Room, Seen},
    readers::read,
};

pub const ANN: &str = "7";
pub const BOT: &str = "8";
pub const BOT_ROLE: &str = "9";
pub const GUILD: &str = "10";
pub const DIRECT: &str = "11";
pub const CHANNEL: &str = "12";

#[derive(Default)]
pub struct Guild {
    /// Every message, oldest first.
    pub history: Vec<Value>,
    pub threads: HashSet<String>,
    pub open_clicks: HashSet<String>,
    /// The next post is made, and its answer is lost.
    pub loses_answer: bool,
    /// Each post uses up its route for this long.
    pub route_rests: Option<Duration>,
    pub sessions_used: u32,
    route_opens: Option<Instant>,
    nonces: HashMap<String, Value>,
    clock: u64,
}

impl Guild {
    pub fn next_id(&mut self) -> String {
        self.clock += 1;
        (1_300_000_000_000_000_000 + self.clock).to_string()
    }
}

pub struct Server {
    pub board: Board,
    pub address: String,
    pub gateway_address: String,
    pub token: String,
    guild: Mutex<Guild>,
    gateway: Mutex<Gateway>,
}

/// A status, and its body.
type Outcome = Result<Value, (u16, Value)>;

fn error(status: u16, code: u32, message: &str) -> (u16, Value) {
    (status, json!({ "code": code, "message": message }))
}

pub fn user(id: &str) -> Value {
    json!({ "id": id, "username": format!("user{id}"), "global_name": null, "bot": id != ANN })
}

async fn call(
    State(server): State<Arc<Server>>,
    (method, Path(path), Query(query)): (Method, Path<String>, Query<HashMap<String, u64>>),
    headers: HeaderMap,
    bytes: Bytes,
) -> Response {
    let (mut body, mut file) = (serde_json::from_slice(&bytes).unwrap_or(Value::Null), None);
    for field in fake::multipart(&headers, bytes).await.unwrap_or_default() {
        match field.name.as_str() {
            "payload_json" => body = serde_json::from_slice(&field.bytes).unwrap(),
            "files[0]" => file = field.file_name.zip(Some(field.bytes)),
            other => server.board.lock().violations.push(format!("the field {other}")),
        }
    }
    server.board.lock().requests.push((format!("{method} /{path}"), json!({ "body": body, "query": query })));
    let given = |name| headers.get(name).map_or("", |value: &header::HeaderValue| value.to_str().unwrap());
    let (method, path) = (method.as_str(), Vec::from_iter(path.split('/')));
    let outcome = match (method, path.as_slice()) {
        _ if given(header::AUTHORIZATION) != format!("Bot {}", server.token) => {
            Err(error(401, 0, "401: Unauthorized"))
        }
        _ if !given(header::USER_AGENT).starts_with("DiscordBot (") => {
            Err(server.violation("the user agent"))
        }
        ("POST" | "PUT", _) if given(header::CONTENT_LENGTH).is_empty() => Err(server.violation("no length")),
        ("POST", ["channels", channel, "messages"]) => {
            return server.answer_post(channel, &body, file, &headers);
        }
        _ => server.answer(method, &path, &body, &query),
    };
    respond(outcome)
}

fn respond(outcome: Outcome) -> Response {
    match outcome {
        Ok(Value::Null) => StatusCode::NO_CONTENT.into_response(),
        Ok(answer) => Json(answer).into_response(),
        Err((status, error)) => (StatusCode::from_u16(status).unwrap(), Json(error)).into_response(),
    }
}

impl Server {
    pub async fn start() -> Arc<Self> {
        let ((web, address), (socket, gateway_address)) = (fake::listen().await, fake::listen().await);
        let ((board, guild, gateway), token) =
            (Default::default(), format!("OA.secret.{}", fastrand::u64(..)));
        let server = Arc::new(Self { board, address, gateway_address, token, guild, gateway });
        let download =
            async |State(server): State<Arc<Self>>, Path(id): Path<String>| server.board.lock().download(&id);
        let routes =
            Router::new().route("/api/v10/{*path}", any(call)).route("/attachments/{id}", get(download));
        fake::serve(web, routes.with_state(server.clone()));
        gateway::serve(socket, server.clone());
        server
    }

    pub fn guild(&self) -> MutexGuard<'_, Guild> {
        self.guild.lock().unwrap()
    }

    pub fn gateway(&self) -> MutexGuard<'_, Gateway> {
        self.gateway.lock().unwrap()
    }

    /// Puts a message in a channel. Only the gateway's copy names the server.
    pub fn publish(&self, channel: &str, author: &str, fields: Value) -> Value {
        let id = self.guild().next_id();
        let message =
            with(json!({ "id": id, "channel_id": channel, "type": 0, "author": user(author) }), fields);
        self.guild().history.push(message.clone());
        let guild = json!({ "guild_id": (channel != DIRECT).then_some(GUILD) });
        self.gateway().dispatch("MESSAGE_CREATE", with(message.clone(), guild));
        message
    }

    fn violation(&self, why: &str) -> (u16, Value) {
        self.board.lock().violations.push(why.into());
        error(400, 50035, "Invalid Form Body")
    }

    fn channel(&self, id: &str) -> Outcome {
        match id {
            DIRECT => Ok(json!({ "id": id, "type": 1 })),
            // A channel's parent is its category.
            CHANNEL => {
                Ok(json!({ "id": id, "type": 0, "name": "team", "guild_id": GUILD, "parent_id": "13" }))
            }
            _ if self.guild().threads.contains(id) => {
                Ok(json!({ "id": id, "type": 11, "guild_id": GUILD, "parent_id": CHANNEL }))
            }
            _ => Err(error(404, 10003, "Unknown Channel")),
        }
    }

    fn message(&self, channel: &str, id: &str) -> Outcome {
        let found = self
            .guild()
            .history
            .iter()
            .find(|known| known["id"] == id && known["channel_id"] == channel)
            .cloned();
        found.ok_or(error(404, 10008, "Unknown Message"))
    }

    fn answer(&self, method: &str, path: &[&str], body: &Value, query: &HashMap<String, u64>) -> Outcome {
        if let ["channels", channel, "messages", id, ..] = path {
            self.message(channel, id)?;
        }
        match (method, path) {
            ("GET", ["users", "@me"]) => return Ok(user(BOT)),
            ("GET", ["gateway", "bot"]) => {
                let limit =
                    json!({ "remaining": 1000 - self.guild().sessions_used, "reset_after": 3_600_000 });
                return Ok(
                    json!({ "url": format!("ws://{}", self.gateway_address), "session_start_limit": limit }),
                );
            }
            ("GET", ["channels", id]) => return self.channel(id),
            ("GET", ["guilds", GUILD, "roles", id]) => {
                return Ok(json!({ "tags": { "bot_id": (*id == BOT_ROLE).then_some(BOT) } }));
            }
            ("GET", ["channels", channel, "messages", id]) => return self.message(channel, id),
            ("GET", ["channels", channel, "messages"]) => {
                let is_after = |message: &&Value| {
                    message["id"].as_str().unwrap().parse::<u64>().unwrap() > query["after"]
                };
                let history = self.guild().history.clone();
                let page =
                    history.iter().filter(|message| message["channel_id"] == *channel).filter(is_after);
                return Ok(Vec::from_iter(page.take(query["limit"] as usize))
                    .into_iter()
                    .rev()
                    .cloned()
                    .collect());
            }
            ("POST", ["users", "@me", "channels"]) if body["recipient_id"] == ANN => {
                return self.channel(DIRECT);
            }
            ("POST", ["channels", _, "typing"]) => self.board.lock().typings += 1,
            ("POST", ["interactions", id, "click-token", "callback"])
                if body["type"] == 6 && self.guild().open_clicks.remove(*id) => {}
            ("PUT", ["channels", _, "messages", id, "reactions", emoji, "@me"]) => {
                self.board.lock().reactions.push(((*id).into(), (*emoji).into()));
            }
            ("DELETE", ["channels", _, "messages", id]) if self.board.lock().delete(id) => {}
            ("PATCH", ["channels", channel, "messages", id]) => {
                let (written, mut record) = (self.written(body, false)?, self.board.lock());
                let seen = record.message(id).ok_or(error(403, 50005, "Cannot edit another's message"))?;
                (seen.text, seen.pings_room, seen.edits) = (written.text, written.pings_room, seen.edits + 1);
                return self.message(channel, id);
            }
            _ => return Err(self.violation(&format!("{method} {path:?} {body}"))),
        }
        Ok(Value::Null)
    }

    fn written(&self, body: &Value, has_file: bool) -> Result<Seen, (u16, Value)> {
        let content = body["content"].as_str().unwrap_or_default();
        let rows: Vec<_> = body["components"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|row| row["components"].as_array().unwrap())
            .collect();
        let field = |button: &Value, name: &str| button[name].as_str().unwrap().to_owned();
        let buttons: Vec<_> = rows
            .iter()
            .copied()
            .flatten()
            .map(|button| (field(button, "label"), field(button, "custom_id")))
            .collect();
        let faults = [
            ("an empty message", content.trim().is_empty() && !has_file),
            ("a long message", content.chars().count() > 2000),
            ("a long nonce", body["nonce"].as_str().is_some_and(|nonce| nonce.len() > 25)),
            ("too many buttons", rows.len() > 5 || rows.iter().any(|row| row.len() > 5)),
            ("a long button", buttons.iter().any(|(label, id)| label.chars().count() > 80 || id.len() > 100)),
            (
                "equal buttons",
                HashSet::<_>::from_iter(buttons.iter().map(|(_, id)| id)).len() < buttons.len(),
            ),
        ];
        if let Some((fault, _)) = faults.iter().find(|(_, found)| *found) {
            return Err(self.violation(fault));
        }
        let text = read(Dialect::Discord, content).map_err(|why| self.violation(&why))?;
        Ok(Seen {
            text,
            buttons,
            pings_room: body["allowed_mentions"]["parse"] != json!([]),
            ..Seen::default()
        })
    }

    fn answer_post(
        &self,
        channel: &str,
        body: &Value,
        file: Option<(String, Vec<u8>)>,
        headers: &HeaderMap,
    ) -> Response {
        let fault = self.board.lock().next_fault();
        let outcome = match fault {
            Some(Fault::Hangup) => return fake::hang_up(),
            Some(Fault::Outage) => {
                return (StatusCode::SERVICE_UNAVAILABLE, format!("{headers:?}")).into_response();
            }
            Some(Fault::Throttle { seconds }) => {
                Err((429, json!({ "retry_after": seconds as f64 + 0.01, "global": false })))
            }
            Some(Fault::Forbidden) => Err(error(403, 50013, "Missing Permissions")),
            Some(Fault::Markup) => unreachable!("Discord takes any text"),
            None if self.guild().route_opens > Some(Instant::now()) => {
                Err(self.violation("a post to a route that was used up"))
            }
            None => self.post(channel, body, file),
        };
        let mut guild = self.guild();
        guild.route_opens = guild.route_rests.map(|rest| Instant::now() + rest);
        let rests = guild.route_rests;
        match rests {
            _ if std::mem::take(&mut guild.loses_answer) => fake::hang_up(),
            Some(rest) => {
                let limits = [
                    ("x-ratelimit-remaining", "0".into()),
                    ("x-ratelimit-reset-after", rest.as_secs_f64().to_string()),
                ];
                (limits, respond(outcome)).into_response()
            }
            None => respond(outcome),
        }
    }

    fn post(&self, channel: &str, body: &Value, file: Option<(String, Vec<u8>)>) -> Outcome {
        let thread = (self.channel(channel)?["type"] == 11).then(|| channel.to_owned());
        let (written, nonce) = (self.written(body, file.is_some())?, body["nonce"].to_string());
        if let Some(id) = body["message_reference"]["message_id"].as_str() {
            self.message(channel, id)
                .map_err(|_| self.violation("a reply to a message in another channel"))?;
        }
        if let Some(known) = self.guild().nonces.get(&nonce).filter(|_| body["enforce_nonce"] == true) {
            return Ok(known.clone());
        }
        let message = self.publish(channel, BOT, json!({ "content": body["content"] }));
        self.guild().nonces.insert(nonce, message.clone());
        let seen = Seen {
            id: message["id"].as_str().unwrap().into(),
            thread,
            files: Vec::from_iter(file),
            ..written
        };
        self.board.lock().messages.push((if channel == DIRECT { Room::Direct } else { Room::Group }, seen));
        Ok(message)
    }
}
