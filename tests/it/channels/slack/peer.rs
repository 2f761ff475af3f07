//! Slack as its people use it.

use std::sync::Arc;

use nacelle_actors::policy::split::Limit;
use serde_json::json;

use super::server::{ANN, BOT, CHANNEL, DIRECT, Server};
use crate::{
    channels::{
        fake::{Board, Connected, Fake, with},
        peer::{Buttons, Peer, Reactions, Room, Said, Seen, Threads, Typing, Who},
    },
    harness::until,
};

pub struct Slack(pub Arc<Server>);

impl Slack {
    pub async fn acknowledged(&self) {
        until("every envelope to be acknowledged", async || self.0.workspace().unacknowledged.is_empty())
            .await;
    }
}

impl Peer for Slack {
    const TYPE: &'static str = "slack";
    const LIMIT: Option<Limit> = Some(Limit::Bytes(4000));

    async fn start() -> Self {
        Self(Server::start().await)
    }

    fn settings(&self) -> String {
        format!("api_url = 'http://{}/api/'", self.0.address)
    }

    fn secrets(&self) -> Vec<(&'static str, String)> {
        vec![("token_env", self.0.bot_token.clone()), ("app_token_env", self.0.app_token.clone())]
    }

    fn ann(&self) -> String {
        ANN.into()
    }

    fn chat(&self, room: Room) -> Option<String> {
        Some(if room == Room::Direct { DIRECT } else { CHANNEL }.into())
    }

    async fn say(&self, said: Said) -> String {
        let ts = if said.thread.is_some() { self.0.workspace().next_ts() } else { self.open_thread().await };
        let escaped = said.text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        let linked = escaped
            .split(' ')
            .map(|word| if word.starts_with("https://") { format!("<{word}>") } else { word.into() });
        let words: Vec<_> = said.mention.then(|| format!("<@{BOT}>")).into_iter().chain(linked).collect();
        let mut event = json!({
            "type": "message", "ts": ts, "user": ANN, "text": words.join(" "), "thread_ts": said.thread,
            "channel": self.chat(said.room), "channel_type": if said.room == Room::Direct { "im" } else { "channel" },
        });
        if said.who == Who::OtherBot {
            event = with(event, json!({ "user": "U0OTHER", "bot_id": "B0OTHER" }));
        }
        if let Some(quoted) = said.quote {
            event["attachments"] = json!([{ "is_share": true, "author_name": "Bot", "text": quoted.text }]);
        }
        if said.mention {
            self.0.push(
                "events_api",
                json!({ "event": with(event.clone(), json!({ "type": "app_mention" })) }),
            );
        }
        if let Some((name, bytes)) = said.file {
            self.0.board.lock().files.insert(ts.clone(), bytes);
            event = with(event, json!({ "subtype": "file_share", "files": [{ "id": ts, "name": name }] }));
        }
        self.0.push("events_api", json!({ "event": event }));
        ts
    }

    async fn seen(&self, room: Room) -> Vec<Seen> {
        self.0.board.lock().seen(room)
    }
}

impl Threads for Slack {
    async fn open_thread(&self) -> String {
        let mut workspace = self.0.workspace();
        let ts = workspace.next_ts();
        workspace.roots.insert(ts.clone());
        ts
    }
}

impl Buttons for Slack {
    async fn click(&self, room: Room, card: &Seen, payload: &str) {
        let actions =
            json!([{ "type": "button", "value": payload, "action_ts": self.0.workspace().next_ts() }]);
        let click = json!({
            "type": "block_actions", "user": { "id": ANN }, "channel": { "id": self.chat(room) },
            "message": { "ts": card.id, "thread_ts": card.thread }, "actions": actions,
        });
        self.0.push("interactive", click);
        self.acknowledged().await;
    }
}

impl Reactions for Slack {
    async fn reactions(&self, message: &str) -> Vec<String> {
        self.0.board.lock().reactions_to(message)
    }
}

impl Typing for Slack {
    const TYPES_IN: Room = Room::Group;

    async fn typings(&self) -> usize {
        self.0.board.lock().typings
    }
}

impl Fake for Slack {
    fn board(&self) -> &Board {
        &self.0.board
    }

    async fn garble(&self) {
        let line = self.0.workspace().lines.last().unwrap().clone();
        ["not JSON", "[]", r#"{"type": "new_kind"}"#].into_iter().for_each(|text| line.send(text));
        let edit = json!({ "type": "message", "subtype": "message_changed", "channel": DIRECT, "channel_type": "im",
            "ts": "1.0", "user": ANN, "text": "edited" });
        let nameless = with(edit.clone(), json!({ "subtype": null, "user": "" }));
        for event in [json!(5), json!({ "type": "message", "text": 5 }), edit, nameless] {
            self.0.push("events_api", json!({ "event": event }));
        }
        self.0.push("slash_commands", json!({}));
        self.acknowledged().await;
    }
}

impl Connected for Slack {
    async fn disconnect(&self) {
        self.0.workspace().lines.clear();
    }
}
