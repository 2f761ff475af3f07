//! The example program of the external channel, against a real IRC server.

use std::sync::{Arc, Mutex};

use nacelle_actors::policy::split::Limit;
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpStream, tcp::OwnedWriteHalf},
};

use super::{
    daemon::{Daemon, PEERS, free_port},
    peer::{Peer, Room, Said, Seen},
    rig::{INSTANCE, Rig},
};
use crate::harness::{eventually, until};

conformance!(#[ignore = "needs ngircd and Python"] Irc: basic, token, instances, direct, groups);

const PASSWORD: &str = "irc-password";

struct Irc {
    port: u16,
    ann: tokio::sync::Mutex<OwnedWriteHalf>,
    /// All that Ann has received.
    lines: Arc<Mutex<Vec<String>>>,
    _server: Daemon,
}

impl Irc {
    /// Returns once the server has dealt with the line.
    async fn send(&self, line: &str) {
        let mark = format!(":{}", fastrand::u64(..));
        self.ann.lock().await.write_all(format!("{line}\r\nPING {mark}\r\n").as_bytes()).await.unwrap();
        until("the server", async || self.lines.lock().unwrap().iter().any(|line| line.ends_with(&mark)))
            .await;
    }
}

impl Peer for Irc {
    const TYPE: &'static str = "external";
    const LIMIT: Option<Limit> = Some(Limit::Bytes(400));

    async fn start() -> Self {
        let (server, port) = (Daemon::prepare(), free_port());
        let settings = format!(
            "[Global]\nName = irc.test\nInfo = test\nListen = 127.0.0.1\nPorts = {port}\nPassword = {PASSWORD}\n\
             MotdPhrase = test\n[Limits]\nMaxPenaltyTime = 0\n[Options]\nDNS = no\nIdent = no\nPAM = no\nIncludeDir =\n"
        );
        let (program, settings) =
            (format!("{PEERS}/irc/root/usr/sbin/ngircd"), server.write("ngircd.conf", &settings));
        let server = server.run(&[&program, "--nodaemon", "--config", &settings], port).await;
        let (reader, mut ann) = TcpStream::connect(("127.0.0.1", port)).await.unwrap().into_split();
        ann.write_all(format!("PASS {PASSWORD}\r\nNICK Ann\r\nUSER ann 0 * :Ann\r\n").as_bytes())
            .await
            .unwrap();
        let (lines, mut reader) = (Arc::<Mutex<Vec<String>>>::default(), BufReader::new(reader).lines());
        let received = lines.clone();
        tokio::spawn(async move {
            while let Ok(Some(line)) = reader.next_line().await {
                received.lock().unwrap().push(line);
            }
        });
        until("the welcome", async || lines.lock().unwrap().iter().any(|line| line.contains(" 001 "))).await;
        let irc = Self { port, ann: ann.into(), lines, _server: server };
        irc.send("JOIN #Team").await;
        irc
    }

    fn settings(&self) -> String {
        let program = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/channels/irc.py");
        let flags =
            format!("--host 127.0.0.1 --port {} --no-tls --nick bot --join #team --pace 0", self.port);
        let command: Vec<_> = ["python3", program].into_iter().chain(flags.split(' ')).collect();
        format!("command = {}\nplatform = 'external'\nmax_chars = 1000", json!(command))
    }

    fn secrets(&self) -> Vec<(&'static str, String)> {
        vec![("secrets.IRC_PASSWORD", PASSWORD.into())]
    }

    fn ann(&self) -> String {
        "ann!~ann@127.0.0.1".into()
    }

    fn chat(&self, room: Room) -> Option<String> {
        Some(if room == Room::Direct { format!("ann {}", self.ann()) } else { "#team".into() })
    }

    async fn say(&self, said: Said) -> String {
        let target = if said.room == Room::Direct { "bot" } else { "#Team" };
        self.send(&format!("PRIVMSG {target} :{}{}", if said.mention { "Bot: " } else { "" }, said.text))
            .await;
        String::new()
    }

    async fn seen(&self, room: Room) -> Vec<Seen> {
        let start = if room == Room::Direct { " PRIVMSG Ann :" } else { " PRIVMSG #Team :" };
        let read =
            |line: &String| Some(Seen { text: line.split_once(start)?.1.to_owned(), ..Seen::default() });
        self.lines.lock().unwrap().iter().filter_map(read).collect()
    }
}

#[tokio::test]
#[ignore = "needs ngircd and Python"]
async fn an_agents_text_starts_no_command() {
    let rig = Rig::<Irc>::start().await;
    rig.run(r"printf 'one\rQUIT :bye\n\001VERSION\001'").await;
    rig.heard("VERSION").await;
    assert_eq!(rig.texts().await, ["one", "QUIT :bye", "VERSION"]);
}

#[tokio::test]
#[ignore = "needs ngircd and Python"]
async fn a_refusal_by_the_server_is_a_failed_delivery() {
    let rig = Rig::<Irc>::start().await;
    rig.peer.send("MODE #Team +m").await;
    rig.peer.say(Said::new(Room::Group, "muted")).await;
    let failed =
        async || rig.broker.call("deliveries list", json!({ "status": "failed" })).await.get(0).cloned();
    assert!(eventually("a failed delivery", failed).await.to_string().contains("Cannot send to channel"));
}

#[tokio::test]
#[ignore = "needs ngircd and Python"]
async fn a_channel_that_refuses_the_bot_shows_in_status() {
    let mut rig = Rig::<Irc>::configured("", "").await;
    rig.broker.keep_secrets(&rig.peer, INSTANCE);
    rig.peer.send("MODE #Team +i").await;
    rig.broker.serve().await;
    assert!(rig.broker.channel(INSTANCE, "down").await["cause"].to_string().contains("cannot join #team"));
}
