//! GitHub, against a fake of its comments API and its webhooks.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use axum::{
    Json, Router,
    extract::State,
    http::{HeaderMap, Method, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use nacelle_actors::policy::split::Limit;
use pulldown_cmark::{Event, Parser, Tag, TagEnd};
use serde_json::{Value, json};

use super::{
    fake::{self, Board, Fake, Fault},
    peer::{Peer, Reactions, Room, Said, Seen, Threads, Who},
    rig::{INSTANCE, Rig, UNPACED, table, tool},
    webhook::{Caller, SECRET},
};
use crate::harness::{Broker, eventually};

conformance!(GitHub: basic, token, instances, bots, groups, threads, edits, reactions, faults);

const TOKEN: &str = "github_pat_of-the-test";

struct GitHub {
    address: String,
    server: Arc<Server>,
}

#[derive(Default)]
struct Server {
    board: Board,
    caller: Caller,
    ids: AtomicU64,
}

fn user(login: &str) -> Value {
    json!({ "id": if login == "ann" { 7 } else { 8 }, "login": login, "type": if login.ends_with("[bot]") { "Bot" } else { "User" } })
}

fn payload(action: &str, number: u64) -> Value {
    json!({
        "action": action,
        "repository": { "full_name": "Org/Repo" },
        "issue": { "id": 1, "number": number, "title": "Title", "html_url": "https://github.test", "body": null, "user": user("ann") },
    })
}

/// What a reader sees of a comment.
fn read(markdown: &str) -> Seen {
    let (mut seen, mut in_code) = (Seen::default(), false);
    for event in Parser::new(markdown) {
        match event {
            Event::Start(Tag::CodeBlock(_)) => in_code = true,
            Event::End(TagEnd::CodeBlock) => in_code = false,
            Event::Text(text) => {
                seen.pings_room |= !in_code && text.contains("@org/");
                seen.text += &text;
            }
            Event::Code(text) => seen.text += &text,
            Event::SoftBreak | Event::HardBreak | Event::End(TagEnd::Paragraph) => seen.text += "\n",
            _ => {}
        }
    }
    seen
}

fn refuse(status: u16, message: &str) -> Response {
    (StatusCode::from_u16(status).unwrap(), Json(json!({ "message": message }))).into_response()
}

impl Server {
    fn next_id(&self) -> u64 {
        self.ids.fetch_add(1, Ordering::Relaxed) + 100
    }

    async fn notify(&self, event: &str, payload: &Value) -> u16 {
        self.caller.post_signed(&[("x-github-event", event)], &payload.to_string()).await
    }

    fn comment(self: &Arc<Self>, thread: String, body: &str) -> Response {
        let mut record = self.board.lock();
        match record.next_fault() {
            Some(Fault::Throttle { seconds }) => {
                let refusal = refuse(403, "You have exceeded a secondary rate limit.");
                return ([("retry-after", seconds.to_string())], refusal).into_response();
            }
            Some(Fault::Outage) => return refuse(503, &format!("no upstream for Bearer {TOKEN}")),
            Some(Fault::Hangup) => return fake::hang_up(),
            Some(_) => return refuse(403, "Resource not accessible by personal access token"),
            None => {}
        }
        let (id, server, mut echo) = (self.next_id(), self.clone(), payload("created", 1));
        record.messages.push((Room::Group, Seen { id: id.to_string(), thread: Some(thread), ..read(body) }));
        // The bot's own comments come back, and this one would engage it.
        echo["comment"] = json!({ "id": id, "user": user("My-Bot"), "body": "@my-bot echo" });
        tokio::spawn(async move { server.notify("issue_comment", &echo).await });
        (StatusCode::CREATED, Json(json!({ "id": id }))).into_response()
    }
}

async fn api(
    State(server): State<Arc<Server>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: String,
) -> Response {
    if headers["authorization"] != format!("Bearer {TOKEN}") {
        return refuse(401, "Bad credentials");
    }
    let (fields, board) = (serde_json::from_str::<Value>(&body).unwrap_or_default(), &server.board);
    let text = fields["body"].as_str().filter(|text| (1..=65_536).contains(&text.trim().chars().count()));
    let path = uri.path().strip_prefix("/repos/org/repo").unwrap_or(uri.path());
    let path: Vec<_> = path.split('/').skip(1).filter(|_| headers.contains_key("user-agent")).collect();
    match (method.as_str(), path.as_slice(), text) {
        ("GET", ["user"], _) => Json(user("My-Bot")).into_response(),
        ("POST", ["issues", number, "comments"], Some(text)) => server.comment(number.to_string(), text),
        ("POST", ["pulls", number, "comments", root, "replies"], Some(text)) => {
            server.comment(format!("{number} under {root}"), text)
        }
        ("PATCH", ["issues", "comments", id], Some(text)) => {
            board.lock().message(id).unwrap().text = read(text).text;
            Json(json!({ "id": id })).into_response()
        }
        ("POST", ["issues", "comments", id, "reactions"], _) if fields["content"] == "+1" => {
            board.lock().reactions.push((id.to_string(), "👍".into()));
            (StatusCode::CREATED, Json(json!({ "id": 1 }))).into_response()
        }
        _ => {
            board.lock().violations.push(format!("{method} {uri} {body}"));
            refuse(422, "Validation Failed")
        }
    }
}

impl Peer for GitHub {
    const TYPE: &'static str = "github";
    const LIMIT: Option<Limit> = Some(Limit::Chars(65_536));
    const HOME: Room = Room::Group;

    async fn start() -> Self {
        let ((listener, address), server) = (fake::listen().await, Arc::<Server>::default());
        fake::serve(listener, Router::new().fallback(api).with_state(server.clone()));
        Self { address, server }
    }

    fn settings(&self) -> String {
        format!("login = 'my-bot'\napi_url = 'http://{}'", self.address)
    }

    fn secrets(&self) -> Vec<(&'static str, String)> {
        vec![("token_env", TOKEN.into()), ("secret_env", SECRET.into())]
    }

    fn ann(&self) -> String {
        "7".into()
    }

    fn chat(&self, room: Room) -> Option<String> {
        (room == Room::Group).then(|| "org/repo".into())
    }

    async fn meet(&self, broker: &Broker, instance: &str) {
        self.server.caller.meet(broker, instance).await;
    }

    async fn say(&self, said: Said) -> String {
        let (id, mut event) =
            (self.server.next_id(), payload("created", said.thread.map_or(1, |it| it.parse().unwrap())));
        let body = format!("{}{}", if said.mention { "@my-bot " } else { "" }, said.text);
        let author = user(if said.who == Who::Ann { "ann" } else { "other[bot]" });
        event["comment"] = json!({ "id": id, "user": author, "body": body });
        assert_eq!(self.server.notify("issue_comment", &event).await, 200);
        id.to_string()
    }

    async fn seen(&self, room: Room) -> Vec<Seen> {
        self.board().lock().seen(room)
    }
}

impl Threads for GitHub {
    async fn open_thread(&self) -> String {
        self.server.next_id().to_string()
    }
}

impl Reactions for GitHub {
    async fn reactions(&self, message: &str) -> Vec<String> {
        self.board().lock().reactions_to(message)
    }
}

impl Fake for GitHub {
    fn board(&self) -> &Board {
        &self.server.board
    }

    async fn garble(&self) {
        let mut edited = payload("edited", 1);
        edited["comment"] = json!({ "id": 1, "user": user("ann"), "body": "@my-bot edited" });
        assert_eq!(self.server.notify("issue_comment", &edited).await, 200);
        assert_eq!(self.server.notify("ping", &json!({ "zen": "" })).await, 200);
        assert_eq!(self.server.notify("issue_comment", &json!({ "issue": 1 })).await, 400);
    }
}

#[tokio::test]
async fn openings_reviews_and_comments_on_lines_are_answered_once_where_they_were_made() {
    let rig = Rig::<GitHub>::start().await;
    let writing = |text: &str| json!({ "id": 5, "in_reply_to_id": 4, "user": user("ann"), "body": format!("@my-bot {text}") });
    let pull = |action: &str, key: &str, text: &str| {
        let mut event = payload(action, 3);
        json!({ "action": action, "repository": event["repository"].take(), "pull_request": event["issue"].take(), key: writing(text) })
    };
    let mut opened = payload("opened", 2);
    opened["issue"]["body"] = "@my-bot opened".into();
    for (name, event, text, thread) in [
        ("issues", opened, "opened", "2"),
        ("pull_request_review", pull("submitted", "review", "reviewed"), "reviewed", "3"),
        ("pull_request_review_comment", pull("created", "comment", "this line"), "this line", "3 under 4"),
    ] {
        for _redelivery in 0..2 {
            assert_eq!(rig.peer.server.notify(name, &event).await, 200);
        }
        assert_eq!(rig.heard(text).await.thread.unwrap(), thread);
    }
    rig.echo("last").await;
    assert_eq!(rig.texts().await, ["opened", "reviewed", "this line", "last"]);
}

#[tokio::test]
async fn a_token_of_another_account_shows_in_status() {
    let mut rig = Rig::<GitHub>::configured("", "").await;
    rig.broker.configure(&table(&rig.peer, INSTANCE, UNPACED).replace("my-bot", "someone"));
    rig.broker.keep_secrets(&rig.peer, INSTANCE);
    rig.broker.serve().await;
    assert!(rig.broker.channel(INSTANCE, "down").await["cause"].to_string().contains("correct `login`"));
}

#[tokio::test]
async fn a_file_fails_with_the_reason() {
    let rig = Rig::<GitHub>::start().await;
    rig.run(&format!("echo a >a.txt\n{}", tool("send_file", json!({ "path": "a.txt" })))).await;
    let failed =
        async || rig.broker.call("deliveries list", json!({ "status": "failed" })).await.get(0).cloned();
    assert!(eventually("a failed delivery", failed).await.to_string().contains("cannot attach a file"));
}
