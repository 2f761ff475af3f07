//! Matrix as Ann sees it.

use std::sync::Arc;

use nacelle_actors::policy::split::Limit;
use nacelle_broker::channels::markdown::unescape_html;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::synapse::{Proxy, User};
use crate::channels::{
    fake::{Board, Connected, Fake},
    peer::{Peer, Reactions, Room, Said, Seen, Threads, Typing, Who},
};

pub struct Matrix {
    pub ann: User,
    pub bot: User,
    pub group: String,
    /// Made by Ann's first word in it, before the bot has joined, or by the bot.
    pub direct: Mutex<Option<String>>,
    proxy: Arc<Proxy>,
}

fn shown(content: &Value) -> String {
    let Some(html) = content["formatted_body"].as_str() else {
        return content["body"].as_str().unwrap().into();
    };
    unescape_html(
        &html
            .split('<')
            .map(|piece| piece.split_once('>').map_or(piece, |(_, text)| text))
            .collect::<String>(),
    )
}

impl Matrix {
    pub async fn room(&self, room: Room) -> Option<String> {
        if room == Room::Group {
            return Some(self.group.clone());
        }
        let mut direct = self.direct.lock().await;
        if direct.is_none() {
            *direct = self.ann.get("sync").await["rooms"]["invite"].as_object()?.keys().next().cloned();
            self.ann.join(direct.as_ref()?).await;
        }
        direct.clone()
    }

    async fn read(&self, event: &Value) -> Seen {
        let content = &event["content"];
        let mut seen = Seen {
            id: event["event_id"].as_str().unwrap().into(),
            text: shown(content),
            thread: content["m.relates_to"]["event_id"].as_str().map(str::to_owned),
            pings_room: content["m.mentions"] != json!({}),
            ..Seen::default()
        };
        if let Some(media) = content["url"].as_str().and_then(|url| url.strip_prefix("mxc://")) {
            let bytes =
                self.ann.raw(Method::GET, &format!("client/v1/media/download/{media}"), Vec::new()).await;
            seen.files.push((seen.text.clone(), bytes.into()));
        }
        seen
    }
}

impl Peer for Matrix {
    const TYPE: &'static str = "matrix";
    const LIMIT: Option<Limit> = Some(Limit::Bytes(32_000));

    async fn start() -> Self {
        let (ann, bot) = (User::register("ann").await, User::register("bot").await);
        let group = ann.create(json!({ "name": "Team", "invite": [bot.id] })).await;
        bot.join(&group).await;
        Self { ann, bot, group, direct: Mutex::default(), proxy: Proxy::start().await }
    }

    fn settings(&self) -> String {
        format!("api_url = 'http://{}'", self.proxy.address)
    }

    fn secrets(&self) -> Vec<(&'static str, String)> {
        vec![("token_env", self.bot.token.clone())]
    }

    fn ann(&self) -> String {
        self.ann.id.clone()
    }

    fn chat(&self, room: Room) -> Option<String> {
        Some(if room == Room::Direct { self.ann() } else { self.group.clone() })
    }

    async fn say(&self, said: Said) -> String {
        let mut room = self.group.clone();
        if said.room == Room::Direct {
            let mut direct = self.direct.lock().await;
            if direct.is_none() {
                *direct = Some(self.ann.create(json!({ "is_direct": true, "invite": [self.bot.id] })).await);
            }
            room = direct.clone().unwrap();
        }
        let kind = if said.who == Who::Ann { "m.text" } else { "m.notice" };
        let mut content = json!({ "msgtype": kind, "body": said.text, "m.mentions": {} });
        if said.mention {
            content["body"] = format!("{}: {}", self.bot.id, said.text).into();
            content["m.mentions"]["user_ids"] = json!([self.bot.id]);
        }
        if let Some(root) = said.thread {
            content["m.relates_to"] = json!({ "rel_type": "m.thread", "event_id": root });
        }
        if let Some(quoted) = said.quote {
            content["m.relates_to"]["m.in_reply_to"]["event_id"] = quoted.id.into();
        }
        if let Some((name, bytes)) = said.file {
            let mut uploaded: Value =
                serde_json::from_slice(&self.ann.raw(Method::POST, "media/v3/upload", bytes).await).unwrap();
            (content["msgtype"], content["filename"]) = ("m.file".into(), name.into());
            content["url"] = uploaded["content_uri"].take();
        }
        self.ann.send(&room, "m.room.message", content).await
    }

    async fn seen(&self, room: Room) -> Vec<Seen> {
        // Looking without a pause would leave Synapse no time for the bot.
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        let (Some(room), mut all) = (self.room(room).await, Vec::<Seen>::new()) else { return Vec::new() };
        for event in self.ann.events(&room).await {
            let content = &event["content"];
            if event["sender"] != self.bot.id || content.get("msgtype").is_none() {
                continue;
            }
            match all.iter_mut().find(|seen| {
                content["m.relates_to"] == json!({ "rel_type": "m.replace", "event_id": seen.id })
            }) {
                Some(seen) => (seen.text, seen.edits) = (shown(&content["m.new_content"]), seen.edits + 1),
                None => all.push(self.read(&event).await),
            }
        }
        all
    }
}

impl Threads for Matrix {
    async fn open_thread(&self) -> String {
        self.say(Said { mention: false, ..Said::new(Room::Group, "a topic") }).await
    }
}

impl Reactions for Matrix {
    async fn reactions(&self, message: &str) -> Vec<String> {
        let events = self.ann.events(&self.room(Room::Direct).await.unwrap()).await;
        let relations = events.iter().map(|event| &event["content"]["m.relates_to"]);
        relations
            .filter(|it| it["event_id"] == message)
            .filter_map(|it| it["key"].as_str().map(str::to_owned))
            .collect()
    }
}

impl Typing for Matrix {
    async fn typings(&self) -> usize {
        let (room, sync) = (self.room(Room::Direct).await.unwrap(), self.ann.get("sync").await);
        sync["rooms"]["join"][room]["ephemeral"].to_string().matches(&self.bot.id).count()
    }
}

impl Fake for Matrix {
    fn board(&self) -> &Board {
        &self.proxy.board
    }

    async fn garble(&self) {
        let mention = json!({ "user_ids": [self.bot.id] });
        for (kind, content) in [
            ("org.example.future", json!({ "body": 1 })),
            (
                "m.room.message",
                json!({ "msgtype": "org.example.future", "body": "?", "m.mentions": mention }),
            ),
            (
                "m.room.message",
                json!({ "msgtype": "m.text", "body": "?", "m.relates_to": { "m.in_reply_to": { "event_id": "../x" } } }),
            ),
        ] {
            self.ann.send(&self.group, kind, content).await;
        }
    }
}

impl Connected for Matrix {
    async fn disconnect(&self) {
        self.proxy.cut.send_replace(());
    }
}
