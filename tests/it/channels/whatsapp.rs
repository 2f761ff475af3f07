//! WhatsApp, against a fake of the Cloud API and its webhooks.

use std::sync::{Arc, Mutex};

use axum::{
    Json, Router,
    body::Bytes,
    extract::State,
    http::{HeaderMap, Method, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use nacelle_actors::policy::split::Limit;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::{
    fake::{self, Board, Fake, Fault},
    peer::{Buttons, Peer, Reactions, Room, Said, Seen, Typing},
    rig::{Rig, tool},
    webhook::{Caller, SECRET},
};
use crate::harness::{Broker, until};

conformance!(WhatsApp: basic, token, instances, quotes, direct, files, reactions, buttons, typing, faults, downloads);

const TOKEN: &str = "EAAG-token-of-the-test";
const VERIFY_TOKEN: &str = "the-verify-token";
const NUMBER: &str = "1055";
/// Ann has a username, so no phone number of hers is ever sent.
const ANN: &str = "US.13491208655302741918";
const PHONE: &str = "15550100";

struct WhatsApp {
    server: Arc<Server>,
    webhooks: mpsc::UnboundedSender<String>,
}

#[derive(Default)]
struct Server {
    address: String,
    board: Board,
    caller: Caller,
    /// The ids of Ann's messages.
    said: Mutex<Vec<String>>,
}

fn new_id() -> String {
    format!("wamid.{}", fastrand::u64(..))
}

fn refuse(status: u16, code: u32, message: &str) -> Response {
    let error = json!({ "error": { "code": code, "message": message } });
    (StatusCode::from_u16(status).unwrap(), Json(error)).into_response()
}

fn within(text: &Value, max: usize) -> Option<String> {
    text.as_str().filter(|text| (1..=max).contains(&text.trim().chars().count())).map(str::to_owned)
}

/// `None` for what the real service refuses.
fn card(card: &Value) -> Option<Seen> {
    let (options, most, longest): (Vec<_>, _, _) = match card["type"].as_str()? {
        "button" => (card["action"]["buttons"].as_array()?.iter().map(|it| &it["reply"]).collect(), 3, 20),
        "list" => {
            within(&card["action"]["button"], 20)?;
            (card["action"]["sections"][0]["rows"].as_array()?.iter().collect(), 10, 24)
        }
        _ => return None,
    };
    let button = |option: &&Value| {
        option.get("description").map_or(Some(String::new()), |text| within(text, 72))?;
        Some((within(&option["title"], longest)?, within(&option["id"], 200)?))
    };
    let buttons = options
        .iter()
        .map(button)
        .collect::<Option<Vec<_>>>()
        .filter(|all| (1..=most).contains(&all.len()))?;
    Some(Seen { text: within(&card["body"]["text"], 1024)?, buttons, ..Seen::default() })
}

impl Server {
    fn message(&self, message: &Value) -> Option<Response> {
        let (mut record, id) = (self.board.lock(), new_id());
        let is_anns = |id: &Value| self.said.lock().unwrap().iter().any(|said| id == said);
        (message["messaging_product"] == "whatsapp").then_some(())?;
        if message["status"] == "read" && is_anns(&message["message_id"]) {
            record.typings += usize::from(message["typing_indicator"]["type"] == "text");
            return Some(Json(json!({ "success": true })).into_response());
        }
        let room = match (message["recipient"].as_str(), message["to"].as_str()) {
            (Some(ANN), None) => Room::Direct,
            // The record has no third room for a second person.
            (None, Some(PHONE)) => Room::Group,
            _ => return None,
        };
        let kind = message["type"].as_str()?;
        let (content, sent) = (&message[kind], Json(json!({ "messages": [{ "id": id }] })).into_response());
        let seen = match kind {
            "text" => Seen { text: within(&content["body"], 4096)?.replace("```", ""), ..Seen::default() },
            "interactive" => card(content)?,
            "document" => {
                let file =
                    (within(&content["filename"], 240)?, record.files.get(content["id"].as_str()?)?.clone());
                Seen { files: vec![file], ..Seen::default() }
            }
            "reaction" if is_anns(&content["message_id"]) => {
                record.reactions.push((within(&content["message_id"], 99)?, within(&content["emoji"], 9)?));
                return Some(sent);
            }
            _ => return None,
        };
        Some(match record.next_fault() {
            Some(Fault::Throttle { .. }) => refuse(400, 131_056, "Pair rate limit hit"),
            Some(Fault::Outage) => refuse(503, 2, &format!("no upstream for {TOKEN}")),
            Some(Fault::Hangup) => fake::hang_up(),
            Some(_) => refuse(400, 131_047, "Re-engagement message"),
            None => {
                record.messages.push((room, Seen { id, ..seen }));
                sent
            }
        })
    }

    async fn upload(&self, headers: &HeaderMap, body: Bytes) -> Option<Response> {
        let (fields, id) = (fake::multipart(headers, body).await?, fastrand::u64(..).to_string());
        let field =
            |name: &str| fields.iter().find(|field| field.name == name).map(|field| field.bytes.clone());
        let is_listed = [&b"text/plain"[..], b"application/pdf", b"image/png"].contains(&&*field("type")?);
        (is_listed && field("messaging_product")? == b"whatsapp").then_some(())?;
        self.board.lock().files.insert(id.clone(), field("file")?);
        Some(Json(json!({ "id": id })).into_response())
    }
}

async fn api(
    State(server): State<Arc<Server>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    if headers.get("authorization").is_none_or(|given| *given != format!("Bearer {TOKEN}")) {
        return refuse(401, 190, "Invalid OAuth access token");
    }
    let message = serde_json::from_slice(&body).unwrap_or_default();
    let answer = match (method.as_str(), uri.path().split('/').skip(1).collect::<Vec<_>>().as_slice()) {
        ("GET", ["v23.0", NUMBER]) => Some(Json(json!({ "id": NUMBER })).into_response()),
        ("POST", ["v23.0", NUMBER, "messages"]) => server.message(&message),
        ("POST", ["v23.0", NUMBER, "media"]) => server.upload(&headers, body).await,
        ("GET", ["v23.0", media]) => {
            Some(Json(json!({ "url": format!("http://{}/files/{media}", server.address) })).into_response())
        }
        ("GET", ["files", media]) => Some(server.board.lock().download(media)),
        _ => None,
    };
    answer.unwrap_or_else(|| {
        server.board.lock().violations.push(format!("{method} {uri} {message}"));
        refuse(400, 100, "Invalid parameter")
    })
}

fn change(number: &str, key: &str, list: Value) -> String {
    let contacts = json!([{ "user_id": ANN, "profile": { "name": "Ann" } }]);
    let value = json!({ "metadata": { "phone_number_id": number }, "contacts": contacts, key: list });
    json!({ "object": "whatsapp_business_account", "entry": [{ "changes": [{ "field": "messages", "value": value }] }] })
        .to_string()
}

impl WhatsApp {
    /// Meta may deliver anything twice.
    fn send(&self, kind: &str, content: Value, quotes: Option<Seen>) -> String {
        let id = new_id();
        self.server.said.lock().unwrap().push(id.clone());
        let context = quotes.map(|quoted| json!({ "id": quoted.id }));
        let message =
            json!([{ "id": id, "from_user_id": ANN, "type": kind, kind: content, "context": context }]);
        (0..2).for_each(|_| self.webhooks.send(change(NUMBER, "messages", message.clone())).unwrap());
        id
    }
}

impl Peer for WhatsApp {
    const TYPE: &'static str = "whatsapp";
    const LIMIT: Option<Limit> = Some(Limit::Chars(4096));

    async fn start() -> Self {
        let ((listener, address), (webhooks, mut queue)) =
            (fake::listen().await, mpsc::unbounded_channel::<String>());
        let server = Arc::new(Server { address, ..Server::default() });
        fake::serve(listener, Router::new().fallback(api).with_state(server.clone()));
        let meta = server.clone();
        tokio::spawn(async move {
            while let Some(body) = queue.recv().await {
                while meta.caller.post_signed(&[], &body).await != 200 {
                    tokio::time::sleep(std::time::Duration::from_millis(20)).await;
                }
            }
        });
        Self { server, webhooks }
    }

    fn settings(&self) -> String {
        format!("phone_number_id = '{NUMBER}'\napi_url = 'http://{}/v23.0'", self.server.address)
    }

    fn secrets(&self) -> Vec<(&'static str, String)> {
        let secrets = [("token_env", TOKEN), ("app_secret_env", SECRET), ("verify_token_env", VERIFY_TOKEN)];
        secrets.map(|(key, secret)| (key, secret.to_owned())).into()
    }

    fn ann(&self) -> String {
        ANN.into()
    }

    fn chat(&self, room: Room) -> Option<String> {
        (room == Room::Direct).then(|| ANN.into())
    }

    async fn meet(&self, broker: &Broker, instance: &str) {
        self.server.caller.meet(broker, instance).await;
    }

    async fn say(&self, said: Said) -> String {
        let Some((name, bytes)) = said.file else {
            return self.send("text", json!({ "body": said.text }), said.quote);
        };
        let id = fastrand::u64(..).to_string();
        self.board().lock().files.insert(id.clone(), bytes);
        self.send("document", json!({ "id": id, "filename": name, "caption": said.text }), said.quote)
    }

    async fn seen(&self, room: Room) -> Vec<Seen> {
        self.board().lock().seen(room)
    }
}

impl Buttons for WhatsApp {
    async fn click(&self, _: Room, card: &Seen, payload: &str) {
        self.send(
            "interactive",
            json!({ "type": "list_reply", "list_reply": { "id": payload } }),
            Some(card.clone()),
        );
    }
}

impl Reactions for WhatsApp {
    async fn reactions(&self, message: &str) -> Vec<String> {
        self.board().lock().reactions_to(message)
    }
}

impl Typing for WhatsApp {
    async fn typings(&self) -> usize {
        self.board().lock().typings
    }
}

impl Fake for WhatsApp {
    fn board(&self) -> &Board {
        &self.server.board
    }

    async fn garble(&self) {
        let text =
            json!([{ "id": "1", "from_user_id": ANN, "type": "text", "text": { "body": "not ours" } }]);
        for body in [
            "{".to_owned(),
            change("another number", "messages", text),
            change(NUMBER, "statuses", json!([{ "status": "read" }, 1])),
            change(NUMBER, "messages", json!([7, { "id": "2", "from_user_id": ANN, "type": "hologram" }])),
        ] {
            self.webhooks.send(body).unwrap();
        }
    }
}

#[tokio::test]
async fn the_address_is_confirmed_only_for_the_verify_token() {
    let rig = Rig::<WhatsApp>::start().await;
    for (token, status) in [(VERIFY_TOKEN, 200), (SECRET, 403), ("", 403)] {
        let query = [("hub.mode", "subscribe"), ("hub.verify_token", token), ("hub.challenge", "1158")];
        let response = rig.peer.server.caller.request(Method::GET).query(&query).send().await.unwrap();
        assert_eq!(response.status(), status);
        assert_eq!(response.text().await.unwrap() == "1158", status == 200);
    }
}

#[tokio::test]
async fn the_bot_writes_first_to_a_phone_number() {
    let rig = Rig::<WhatsApp>::unwired("", "").await;
    rig.broker.ncl(&format!("roles grant --user whatsapp:{PHONE} --role owner")).await;
    rig.broker.ncl(&format!("roles revoke --user http:{} --role admin", crate::harness::ADMIN)).await;
    rig.say("let me in").await;
    rig.heard_in(Room::Group, "let me in").await;
}

#[tokio::test]
async fn a_message_that_fails_after_it_was_accepted_is_reported() {
    let rig = Rig::<WhatsApp>::start().await;
    rig.echo("hello").await;
    let failed = json!([{ "status": "failed", "recipient_id": PHONE, "errors": [{ "code": 131_047 }] }]);
    rig.peer.webhooks.send(change(NUMBER, "statuses", failed)).unwrap();
    rig.heard("within 24 hours").await;
    until("the problem", async || rig.broker.status().await["problems"].to_string().contains(PHONE)).await;
}

#[tokio::test]
async fn a_long_card_is_shown_whole_before_its_buttons() {
    let (rig, text) = (Rig::<WhatsApp>::start().await, "word ".repeat(400) + "end");
    rig.run(&tool("send_card", json!({ "title": "Read", "text": text, "options": ["Yes", "No"] }))).await;
    rig.find(Room::Direct, "the buttons", |seen| seen.buttons.len() == 2).await;
    assert!(rig.texts().await[0].ends_with(&text));
}
