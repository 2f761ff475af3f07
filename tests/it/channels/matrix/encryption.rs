//! Encrypted rooms, with an independent client at the other end.

use std::{process::Stdio, time::Duration};

use reqwest::Method;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
};

use super::{peer::Matrix, synapse};
use crate::{
    channels::{
        daemon::PEERS,
        peer::{Peer, Room, Said},
        rig::{INSTANCE, Rig, UNPACED, tool},
    },
    harness::ADMIN,
};

struct Client {
    process: Child,
    output: Lines<BufReader<ChildStdout>>,
    decrypted: Vec<Value>,
}

impl Client {
    async fn start(rig: &Rig<Matrix>) -> Self {
        let (ann, mut python) = (&rig.peer.ann, Command::new(format!("{PEERS}/synapse/bin/python")));
        python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/channels/matrix/client.py"));
        python.args([synapse::address().await, &ann.id, &ann.device, &ann.token]).arg(rig.broker.dir.path());
        let mut process =
            python.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        let output = BufReader::new(process.stdout.take().unwrap()).lines();
        let mut client = Self { process, output, decrypted: Vec::new() };
        client.done().await;
        client
    }

    async fn next(&mut self) -> Value {
        let line = tokio::time::timeout(Duration::from_secs(120), self.output.next_line()).await;
        self.decrypted.push(serde_json::from_str(&line.unwrap().unwrap().unwrap()).unwrap());
        self.decrypted.last().unwrap().clone()
    }

    async fn done(&mut self) {
        while self.next().await != json!({}) {}
    }

    async fn send(&mut self, order: Value) {
        self.process.stdin.as_mut().unwrap().write_all(format!("{order}\n").as_bytes()).await.unwrap();
        self.done().await;
    }

    async fn heard(&mut self, part: &str) -> Value {
        loop {
            let has = |content: &&Value| content["body"].as_str().is_some_and(|body| body.contains(part));
            if let Some(content) = self.decrypted.iter().find(has) {
                return content.clone();
            }
            self.next().await;
        }
    }
}

#[tokio::test]
#[ignore = "needs Synapse"]
async fn text_and_files_travel_encrypted_both_ways_also_across_a_kill() {
    let mut rig = Rig::<Matrix>::start().await;
    let mut ann = Client::start(&rig).await;
    let encrypted =
        json!({ "type": "m.room.encryption", "content": { "algorithm": "m.megolm.v1.aes-sha2" } });
    let room =
        rig.peer.ann.create(json!({ "invite": [rig.peer.bot.id], "initial_state": [encrypted] })).await;
    ann.send(json!({ "room": room, "text": "marker one", "file": "marker in a file" })).await;
    ann.heard("marker one").await;

    // This uses the key that the killed broker was given.
    rig.broker.kill().await;
    let script = format!("!cp /workspace/inbox/*/* b.txt; {}", tool("send_file", json!({ "path": "b.txt" })));
    ann.send(json!({ "room": room, "text": script })).await;
    rig.serve().await;
    assert_eq!(ann.heard("b.txt").await["data"], "marker in a file");

    let on_the_server = json!(rig.peer.ann.events(&room).await).to_string();
    assert!(
        !on_the_server.contains("marker") && !on_the_server.contains("m.room.message"),
        "{on_the_server}"
    );
    assert_eq!(rig.broker.status().await["problems"], json!([]));
}

#[tokio::test]
#[ignore = "needs Synapse"]
async fn the_bot_signs_its_device_and_opens_an_encrypted_direct_chat() {
    let rig = Rig::<Matrix>::unwired(UNPACED, "").await;
    let (mut ann, bot) = (Client::start(&rig).await, &rig.peer.bot);
    rig.make_ann_owner().await;
    rig.broker.ncl(&format!("roles revoke --user http:{ADMIN} --role admin")).await;
    rig.peer.say(Said::new(Room::Group, "anyone there")).await;
    ann.heard("anyone there").await;

    let keys = rig.peer.ann.call(Method::POST, "keys/query", json!({ "device_keys": { &bot.id: [] } })).await;
    let signer = keys["self_signing_keys"][&bot.id]["keys"].as_object().unwrap().keys().next().unwrap();
    assert!(keys["device_keys"][&bot.id][&bot.device]["signatures"][&bot.id][signer].is_string(), "{keys}");
}

#[tokio::test]
#[ignore = "needs Synapse"]
async fn a_device_whose_keys_are_elsewhere_shows_in_status() {
    let mut rig = Rig::<Matrix>::unwired("", "").await;
    rig.broker.stop().await;
    std::fs::remove_dir_all(rig.broker.home.join("channels").join(INSTANCE).join("keys")).unwrap();
    rig.broker.serve().await;
    assert!(rig.broker.channel(INSTANCE, "down").await["cause"].to_string().contains("log in again"));
}

#[tokio::test]
#[ignore = "needs Synapse"]
async fn an_unreadable_message_gets_a_notice_and_holds_up_nothing() {
    super::an_unreadable_message_gets_a_notice("Send it again").await;
}
