//! A Bot API server that refuses what Telegram's refuses.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use axum::{
    Json, Router,
    body::Bytes,
    extract::{Path, State},
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use nacelle_broker::channels::markdown::Dialect;
use serde_json::{Value, json};
use tokio::sync::Notify;

use crate::channels::{
    fake::{self, Board, Fault, with},
    peer::{Room, Seen},
    readers::read,
};

pub const ANN: i64 = 7;
pub const USERNAME: &str = "test_bot";
pub const FIRST_GROUP: i64 = -5;
pub const SUPERGROUP: i64 = -1_001_234_567_890;

#[derive(Default)]
pub struct Account {
    pub bot: i64,
    pub group: i64,
    pub next_update: i64,
    pub last_message: i64,
    /// Until a poll confirms them.
    pub updates: Vec<Value>,
    pub topics: HashSet<i64>,
    pub open_clicks: HashSet<String>,
    pub has_webhook: bool,
    pub has_rival: bool,
    /// The next poll that waits is cut.
    pub cut: bool,
    pub polls: usize,
}

impl Account {
    pub fn token(&self) -> String {
        format!("{}:AAF-secret_{}", self.bot, self.bot)
    }

    pub fn next_message(&mut self) -> i64 {
        self.last_message += 1;
        self.last_message
    }
}

#[derive(Default)]
pub struct Server {
    pub board: Board,
    account: Mutex<Account>,
    pub news: Notify,
}

/// A status, a description and parameters.
struct Refusal(u16, String, Value);

type Outcome = Result<Value, Refusal>;

fn refusal(code: u16, description: &str) -> Refusal {
    Refusal(code, description.into(), json!({}))
}

/// Telegram reads a number from a string too.
fn number(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| value.as_str()?.parse().ok())
}

pub fn routes(server: Arc<Server>) -> Router {
    let download =
        async |State(server): State<Arc<Server>>, Path((bot, file)): Path<(String, String)>| match server
            .knows(&bot)
        {
            true => server.board.lock().download(&file),
            false => StatusCode::NOT_FOUND.into_response(),
        };
    Router::new()
        .route("/{bot}/{method}", post(call))
        .route("/file/{bot}/documents/{file}", get(download))
        .with_state(server)
}

async fn call(
    State(server): State<Arc<Server>>,
    Path((bot, method)): Path<(String, String)>,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let (mut parameters, mut file) = (serde_json::from_slice(&body).unwrap_or(json!({})), None);
    for field in fake::multipart(&headers, body).await.unwrap_or_default() {
        parameters[&field.name] = match field.file_name {
            Some(name) => file.insert((name, field.bytes)).0.clone().into(),
            None => serde_json::from_slice(&field.bytes).unwrap(),
        };
    }
    server.board.lock().requests.push((method.clone(), parameters.clone()));
    let is_post = ["sendMessage", "sendDocument", "sendPhoto"].contains(&method.as_str());
    let fault = is_post.then(|| server.board.lock().next_fault()).flatten();
    let outcome = match fault {
        _ if !server.knows(&bot) => Err(refusal(401, "Unauthorized")),
        Some(Fault::Hangup) => return fake::hang_up(),
        Some(Fault::Outage) => {
            return (StatusCode::SERVICE_UNAVAILABLE, format!("<p>/{bot}/{method}")).into_response();
        }
        Some(Fault::Throttle { seconds }) => {
            Err(Refusal(429, "Too Many Requests".into(), json!({ "retry_after": seconds })))
        }
        Some(Fault::Forbidden) => Err(refusal(403, "Forbidden: bot was blocked by the user")),
        Some(Fault::Markup) => Err(refusal(400, "Bad Request: can't parse entities")),
        None if method == "getUpdates" => match server.poll(&parameters).await {
            Some(outcome) => outcome,
            None => return fake::hang_up(),
        },
        None if is_post => server.post(&method, &parameters, file),
        None => server.answer(&method, &parameters),
    };
    match outcome {
        Ok(result) => Json(json!({ "ok": true, "result": result })).into_response(),
        Err(Refusal(code, description, parameters)) => {
            let error = json!({ "ok": false, "error_code": code, "description": description, "parameters": parameters });
            (StatusCode::from_u16(code).unwrap(), Json(error)).into_response()
        }
    }
}

impl Server {
    pub fn account(&self) -> MutexGuard<'_, Account> {
        self.account.lock().unwrap()
    }

    fn knows(&self, bot: &str) -> bool {
        bot == format!("bot{}", self.account().token())
    }

    pub fn push(&self, update: Value) {
        let mut account = self.account();
        let update = with(update, json!({ "update_id": account.next_update }));
        account.next_update += 1;
        account.updates.push(update);
        self.news.notify_waiters();
    }

    fn violation(&self, why: &str) -> Refusal {
        self.board.lock().violations.push(why.into());
        refusal(400, &format!("Bad Request: {why}"))
    }

    /// `None` if the connection is cut.
    async fn poll(&self, parameters: &Value) -> Option<Outcome> {
        let seconds = parameters["timeout"].as_u64().unwrap_or(0).min(50);
        let deadline = tokio::time::Instant::now() + Duration::from_secs(seconds);
        if let Some(offset) = parameters["offset"].as_i64() {
            self.account().updates.retain(|update| update["update_id"].as_i64() >= Some(offset));
        }
        self.account().polls += 1;
        loop {
            let news = self.news.notified();
            {
                let mut account = self.account();
                if account.has_webhook {
                    return Some(Err(refusal(
                        409,
                        "Conflict: can't use getUpdates method while webhook is active",
                    )));
                } else if account.has_rival {
                    return Some(Err(refusal(409, "Conflict: terminated by other getUpdates request")));
                } else if std::mem::take(&mut account.cut) {
                    return None;
                } else if !account.updates.is_empty() || tokio::time::Instant::now() >= deadline {
                    return Some(Ok(account.updates.iter().take(100).cloned().collect()));
                }
            }
            let _ = tokio::time::timeout_at(deadline, news).await;
        }
    }

    fn place(&self, parameters: &Value) -> Result<(Room, Option<String>), Refusal> {
        let (account, topic) = (self.account(), number(&parameters["message_thread_id"]));
        let room = match number(&parameters["chat_id"]) {
            Some(ANN) => Room::Direct,
            Some(id) if id == account.group => Room::Group,
            Some(FIRST_GROUP) => {
                let description = "Bad Request: group chat was upgraded to a supergroup chat".into();
                return Err(Refusal(400, description, json!({ "migrate_to_chat_id": account.group })));
            }
            _ => return Err(refusal(400, "Bad Request: chat not found")),
        };
        match topic {
            Some(topic) if !account.topics.contains(&topic) => {
                Err(self.violation("message thread not found"))
            }
            _ => Ok((room, topic.map(|topic| topic.to_string()))),
        }
    }

    fn text(&self, parameters: &Value) -> Result<String, Refusal> {
        let raw = parameters["text"].as_str().unwrap_or_default();
        let dialect = if parameters["parse_mode"] == "HTML" { Dialect::TelegramHtml } else { Dialect::Plain };
        let text =
            read(dialect, raw).map_err(|why| self.violation(&format!("can't parse entities: {why}")))?;
        match text.trim().encode_utf16().count() {
            0 => Err(self.violation("message text is empty")),
            1..=4096 if raw.len() <= 32_768 => Ok(text.trim().to_owned()),
            _ => Err(self.violation("message is too long")),
        }
    }

    fn post(&self, method: &str, parameters: &Value, file: Option<(String, Vec<u8>)>) -> Outcome {
        let (room, thread) = self.place(parameters)?;
        let text = match &file {
            None => self.text(parameters)?,
            Some((_, bytes)) if method == "sendPhoto" && !bytes.starts_with(b"PNG") => {
                return Err(refusal(400, "Bad Request: IMAGE_PROCESS_FAILED"));
            }
            Some(_) => String::new(),
        };
        let rows = parameters["reply_markup"]["inline_keyboard"].as_array().into_iter().flatten();
        let field = |button: &Value, name: &str| button[name].as_str().unwrap().to_owned();
        let buttons = rows.flat_map(|row| row.as_array().unwrap());
        let buttons: Vec<_> =
            buttons.map(|button| (field(button, "text"), field(button, "callback_data"))).collect();
        if buttons.iter().any(|(_, data)| !(1..=64).contains(&data.len())) {
            return Err(self.violation("BUTTON_DATA_INVALID"));
        }
        let id = self.account().next_message();
        let seen = Seen {
            id: id.to_string(),
            text,
            thread,
            buttons,
            files: Vec::from_iter(file),
            ..Seen::default()
        };
        self.board.lock().messages.push((room, seen));
        Ok(json!({ "message_id": id }))
    }

    fn answer(&self, method: &str, parameters: &Value) -> Outcome {
        let message = parameters["message_id"].to_string();
        if !parameters["chat_id"].is_null() {
            self.place(parameters)?;
        }
        match method {
            "getMe" => {
                return Ok(
                    json!({ "id": self.account().bot, "is_bot": true, "first_name": "Bot", "username": USERNAME }),
                );
            }
            "getFile" if parameters["file_id"] == "huge" => {
                return Err(refusal(400, "Bad Request: file is too big"));
            }
            "getFile" => {
                return Ok(
                    json!({ "file_path": format!("documents/{}", parameters["file_id"].as_str().unwrap()) }),
                );
            }
            "editMessageText" => {
                let (text, mut record) = (self.text(parameters)?, self.board.lock());
                let seen =
                    record.message(&message).ok_or(refusal(400, "Bad Request: message to edit not found"))?;
                if seen.text == text {
                    return Err(refusal(400, "Bad Request: message is not modified"));
                }
                (seen.text, seen.edits) = (text, seen.edits + 1);
                return Ok(json!({ "message_id": parameters["message_id"] }));
            }
            "deleteMessage" if self.board.lock().delete(&message) => {}
            "deleteWebhook" => self.account().has_webhook = false,
            "sendChatAction" => self.board.lock().typings += 1,
            "answerCallbackQuery"
                if self.account().open_clicks.remove(parameters["callback_query_id"].as_str().unwrap()) => {}
            "setMessageReaction" => match parameters["reaction"][0]["emoji"].as_str() {
                Some(emoji @ ("👍" | "❤")) => self.board.lock().reactions.push((message, emoji.into())),
                _ => return Err(refusal(400, "Bad Request: REACTION_INVALID")),
            },
            _ => return Err(self.violation(&format!("{method} {parameters}"))),
        }
        Ok(true.into())
    }
}
