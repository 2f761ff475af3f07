//! The external channel's protocol. Its program is a relay to a socket, behind which the test plays
//! a platform that can do everything.

use std::sync::{Arc, Mutex};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::{SinkExt, StreamExt};
use nacelle_actors::policy::split::Limit;
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::mpsc};
use tokio_util::codec::{Framed, LinesCodec};

use super::{
    fake::{self, Board, Connected, Downloads, Fake, Fault},
    peer::{Buttons, Peer, Reactions, Room, Said, Seen, Threads, Typing},
    rig::{INSTANCE, Rig, UNPACED, table},
};
use crate::harness::{Broker, eventually, until};

conformance!(
    Relay: basic, instances, quotes, direct, opens_direct, groups, threads, files, edits, reactions, buttons, typing,
    faults, reconnects
);

const RELAY: &str = r#"exec 3<>"/dev/tcp/127.0.0.1/$0"; cat <&3 & exec cat >&3"#;
const TOKEN: &str = "the-programs-token";

struct Relay {
    port: u16,
    platform: Arc<Platform>,
    /// `None` ends the program.
    lines: mpsc::UnboundedSender<Option<String>>,
}

#[derive(Default)]
struct Platform {
    board: Board,
    unacknowledged: Mutex<Vec<Value>>,
    acks: Mutex<Vec<Value>>,
}

impl Platform {
    async fn serve(
        self: Arc<Self>,
        listener: TcpListener,
        mut lines: mpsc::UnboundedReceiver<Option<String>>,
    ) {
        let mut successor = None;
        loop {
            let stream = match successor.take() {
                Some(stream) => stream,
                None => listener.accept().await.unwrap().0,
            };
            let mut program = Framed::new(stream, LinesCodec::new());
            let mut output = vec![json!({ "type": "connected" }).to_string()];
            output.extend(self.unacknowledged.lock().unwrap().iter().map(Value::to_string));
            loop {
                for line in output.drain(..) {
                    // A program that has ended shows below.
                    let _ = program.send(line).await;
                }
                tokio::select! {
                    // The relay's second process keeps the socket of a killed one open.
                    Ok((stream, _)) = listener.accept() => {
                        successor = Some(stream);
                        break;
                    }
                    line = lines.recv() => match line.flatten() {
                        Some(line) => output.push(line),
                        None => break,
                    },
                    line = program.next() => match line {
                        Some(Ok(line)) => output.extend(self.answer(&serde_json::from_str(&line).unwrap())),
                        _ => break,
                    },
                }
            }
        }
    }

    fn answer(&self, line: &Value) -> Option<String> {
        let (mut record, text) = (self.board.lock(), |key: &str| line[key].as_str().unwrap().to_owned());
        let mut result = match line["type"].as_str().unwrap() {
            "ack" => {
                self.unacknowledged.lock().unwrap().retain(|event| event["id"] != line["id"]);
                self.acks.lock().unwrap().push(line.clone());
                return None;
            }
            "typing" => {
                record.typings += 1;
                return None;
            }
            "post" => match record.next_fault() {
                Some(Fault::Throttle { seconds }) => json!({ "error": "slow down", "retry_after": seconds }),
                Some(Fault::Forbidden) => json!({ "error": "not here", "permanent": true }),
                Some(_) => json!({ "error": format!("no answer for {TOKEN}") }),
                None => {
                    let (room, seen) =
                        (if line["chat"] == "dm" { Room::Direct } else { Room::Group }, posted(line));
                    record.messages.push((room, seen.clone()));
                    json!({ "value": seen.id })
                }
            },
            "edit" => {
                record.message(&text("message")).unwrap().text = text("text");
                json!({})
            }
            "react" => {
                record.reactions.push((text("message"), text("emoji")));
                json!({})
            }
            "fetch" => {
                record.downloads_begun += 1;
                let bytes = Some(&record.files[&text("reference")])
                    .filter(|_| record.downloads == Downloads::Served)?;
                json!({ "value": BASE64_STANDARD.encode(bytes) })
            }
            "open_direct" if line["user"] == "ann" => json!({ "value": "dm" }),
            _ => panic!("undocumented: {line}"),
        };
        (result["type"], result["request"]) = ("result".into(), line["request"].clone());
        Some(result.to_string())
    }
}

fn posted(post: &Value) -> Seen {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let file = |file: &Value| (text(&file["name"]), std::fs::read(text(&file["path"])).unwrap());
    let button = |option: &Value| (text(&option["label"]), text(&option["value"]));
    Seen {
        id: post["card"]["id"].as_str().map_or_else(|| format!("m{}", fastrand::u64(..)), str::to_owned),
        text: text(&post["text"]),
        thread: post["thread"].as_str().map(str::to_owned),
        files: post["files"].as_array().unwrap().iter().map(file).collect(),
        buttons: post["card"]["options"].as_array().into_iter().flatten().map(button).collect(),
        pings_room: text(&post["text"]).contains("@everyone"),
        ..Seen::default()
    }
}

impl Relay {
    fn event(&self, room: Room, mut event: Value) -> String {
        let id = fastrand::u64(..).to_string();
        (event["type"], event["id"], event["sender"]) = ("event".into(), id.clone().into(), "ann".into());
        (event["chat"], event["direct"]) = (self.chat(room).into(), (room == Room::Direct).into());
        self.platform.unacknowledged.lock().unwrap().push(event.clone());
        self.lines.send(Some(event.to_string())).unwrap();
        id
    }
}

impl Peer for Relay {
    const TYPE: &'static str = "external";
    const LIMIT: Option<Limit> = Some(Limit::Chars(2000));

    async fn start() -> Self {
        let ((listener, _), (lines, queue)) = (fake::listen().await, mpsc::unbounded_channel());
        let (port, platform) = (listener.local_addr().unwrap().port(), Arc::<Platform>::default());
        tokio::spawn(platform.clone().serve(listener, queue));
        Self { port, platform, lines }
    }

    fn settings(&self) -> String {
        let can = "['threads', 'edits', 'reactions', 'buttons', 'typing', 'direct']";
        let command = format!("['bash', '-c', '{RELAY}', '{}']", self.port);
        format!("command = {command}\nplatform = 'external'\nmax_chars = 2000\ncan = {can}")
    }

    fn secrets(&self) -> Vec<(&'static str, String)> {
        vec![("secrets.TOKEN", TOKEN.into())]
    }

    fn ann(&self) -> String {
        "ann".into()
    }

    fn chat(&self, room: Room) -> Option<String> {
        Some(if room == Room::Direct { "dm" } else { "room" }.into())
    }

    async fn say(&self, said: Said) -> String {
        let keep = |(name, bytes): (String, _)| {
            self.board().lock().files.insert(name.clone(), bytes);
            json!({ "name": name, "reference": name })
        };
        let (attachments, quote) =
            (Vec::from_iter(said.file.map(keep)), said.quote.map(|it| json!({ "text": it.text })));
        let event = json!({ "text": said.text, "mention": said.mention, "thread": said.thread, "quote": quote, "attachments": attachments });
        self.event(said.room, event)
    }

    async fn seen(&self, room: Room) -> Vec<Seen> {
        self.board().lock().seen(room)
    }
}

impl Threads for Relay {
    async fn open_thread(&self) -> String {
        fastrand::u64(..).to_string()
    }
}

impl Buttons for Relay {
    async fn click(&self, room: Room, card: &Seen, payload: &str) {
        self.event(room, json!({ "click": { "card": card.id, "option": payload } }));
    }
}

impl Reactions for Relay {
    async fn reactions(&self, message: &str) -> Vec<String> {
        self.board().lock().reactions_to(message)
    }
}

impl Typing for Relay {
    async fn typings(&self) -> usize {
        self.board().lock().typings
    }
}

impl Fake for Relay {
    fn board(&self) -> &Board {
        &self.platform.board
    }

    async fn garble(&self) {
        for line in [
            "",
            "hello",
            "[]",
            r#"{"type":"future"}"#,
            r#"{"type":"result","request":99}"#,
            r#"{"type":"event"}"#,
        ] {
            self.lines.send(Some(line.into())).unwrap();
        }
    }
}

impl Connected for Relay {
    async fn disconnect(&self) {
        self.lines.send(None).unwrap();
    }
}

#[tokio::test]
async fn an_event_outlives_a_kill_before_it_is_stored() {
    super::cases::faults::an_event_outlives_a_kill_before_it_is_stored::<Relay>().await;
}

#[tokio::test]
async fn each_event_is_acknowledged_in_order_with_what_became_of_it() {
    let rig = Rig::<Relay>::start().await;
    let event = |id: &str, chat: &str, text: Value| json!({ "type": "event", "id": id, "chat": chat, "sender": "ann", "text": text, "direct": chat == "dm" });
    for event in [
        event("1", "dm", "a".into()),
        event("1", "dm", "a".into()),
        event("2", "dm", 5.into()),
        event("3", "x", "a".into()),
    ] {
        rig.peer.lines.send(Some(format!("{event}\r"))).unwrap();
    }
    let all = async || Some(rig.peer.platform.acks.lock().unwrap().clone()).filter(|acks| acks.len() == 4);
    let outcomes: Vec<_> =
        eventually("four acks", all).await.iter().map(|ack| json!([ack["id"], ack["outcome"]])).collect();
    assert_eq!(
        json!(outcomes),
        json!([["1", "stored"], ["1", "duplicate"], ["2", "invalid"], ["3", "dropped"]])
    );
}

#[tokio::test]
async fn text_comes_in_the_format_that_the_settings_name() {
    for (format, expected) in
        [("plain", "a <i>"), ("html", "<p><strong>a</strong> &lt;i&gt;</p>"), ("markdown", "**a** <i>")]
    {
        let rig = Rig::<Relay>::with(&format!("format = '{format}'"), "").await;
        rig.say("**a** <i>").await;
        assert_eq!(rig.heard("a").await.text, expected);
    }
}

#[tokio::test]
async fn its_users_are_named_for_the_instance_unless_a_platform_is_set() {
    let mut rig = Rig::<Relay>::configured("", "").await;
    rig.broker.configure(&table(&rig.peer, INSTANCE, UNPACED).replace("platform = 'external'", ""));
    rig.broker.keep_secrets(&rig.peer, INSTANCE);
    rig.serve().await;
    rig.say(rig.broker.ncl("pair").await["code"].as_str().unwrap()).await;
    rig.heard("you are now an owner").await;
    assert!(rig.broker.ncl("roles list").await.to_string().contains("\"bot:ann\""));
}

#[tokio::test]
async fn a_program_gets_only_its_own_secrets_and_is_started_again_when_it_ends() {
    let script = "env >>runs; echo \"failed with $TOKEN\" >&2; exit 3";
    let settings = format!(
        "[channels.x]\ntype = 'external'\ncommand = ['sh', '-c', '{script}']\nsecrets.TOKEN = 'MINE'"
    );
    let mut broker = Broker::new(&settings).await;
    broker.secret("MINE", TOKEN);
    broker.env.push(("OTHER_KEY".into(), "not-for-it".into()));
    broker.serve().await;
    let cause = broker.channel("x", "down").await["cause"].to_string();
    assert!(cause.contains("exit status: 3") && cause.contains("failed with [secret]"), "{cause}");

    let runs = || std::fs::read_to_string(broker.home.join("channels/x/runs")).unwrap();
    until("a second run", async || runs().matches(&format!("TOKEN={TOKEN}")).count() > 1).await;
    assert!(!runs().contains("not-for-it") && !runs().contains("NCL_") && !broker.log().contains(TOKEN));
}

#[tokio::test]
async fn a_command_that_cannot_start_shows_in_status() {
    for (command, remedy) in [("['/no/such/program']", "Correct `command`"), ("[]", "`command` is empty")] {
        let broker = Broker::start(&format!("[channels.external]\ncommand = {command}")).await;
        assert!(broker.channel("external", "down").await["cause"].to_string().contains(remedy));
    }
}
