//! Discord as its people use it.

use std::sync::Arc;

use nacelle_actors::policy::split::Limit;
use serde_json::json;

use super::server::{ANN, BOT, CHANNEL, DIRECT, Server, user};
use crate::{
    channels::{
        fake::{Board, Connected, Fake, with},
        peer::{Buttons, Peer, Reactions, Room, Said, Seen, Threads, Typing, Who},
    },
    harness::until,
};

pub struct Discord(pub Arc<Server>);

impl Peer for Discord {
    const TYPE: &'static str = "discord";
    const LIMIT: Option<Limit> = Some(Limit::Chars(2000));

    async fn start() -> Self {
        Self(Server::start().await)
    }

    fn settings(&self) -> String {
        format!("api_url = 'http://{}/api/v10'", self.0.address)
    }

    fn secrets(&self) -> Vec<(&'static str, String)> {
        vec![("token_env", self.0.token.clone())]
    }

    fn ann(&self) -> String {
        ANN.into()
    }

    fn chat(&self, room: Room) -> Option<String> {
        Some(if room == Room::Direct { DIRECT } else { CHANNEL }.into())
    }

    async fn say(&self, said: Said) -> String {
        let channel = said.thread.or(self.chat(said.room)).unwrap();
        let mut fields = match said.mention {
            true => json!({ "content": format!("<@{BOT}> {}", said.text), "mentions": [user(BOT)] }),
            false => json!({ "content": said.text }),
        };
        if let Some(quoted) = said.quote {
            let quoted =
                self.0.guild().history.iter().find(|message| message["id"] == quoted.id.as_str()).cloned();
            fields = with(fields, json!({ "type": 19, "referenced_message": quoted }));
        }
        if let Some((name, bytes)) = said.file {
            let (id, (stem, extension)) = (self.0.guild().next_id(), name.rsplit_once('.').unwrap());
            let url = format!("http://{}/attachments/{id}", self.0.address);
            fields["attachments"] =
                json!([{ "id": id, "filename": format!("1.{extension}"), "title": stem, "url": url }]);
            self.0.board.lock().files.insert(id, bytes);
        }
        let message = self.0.publish(&channel, if said.who == Who::Ann { ANN } else { "6" }, fields);
        message["id"].as_str().unwrap().into()
    }

    async fn seen(&self, room: Room) -> Vec<Seen> {
        self.0.board.lock().seen(room)
    }
}

impl Threads for Discord {
    async fn open_thread(&self) -> String {
        let id = self.0.guild().next_id();
        self.0.guild().threads.insert(id.clone());
        id
    }
}

impl Buttons for Discord {
    async fn click(&self, room: Room, card: &Seen, payload: &str) {
        let (id, channel) = (self.0.guild().next_id(), card.thread.clone().or(self.chat(room)));
        self.0.guild().open_clicks.insert(id.clone());
        let who = if room == Room::Direct {
            json!({ "user": user(ANN) })
        } else {
            json!({ "member": { "user": user(ANN) } })
        };
        let click = json!({ "id": id, "type": 3, "token": "click-token", "channel_id": channel, "data": { "custom_id": payload } });
        self.0.gateway().dispatch("INTERACTION_CREATE", with(click, who));
        until("the click to be answered", async || self.0.guild().open_clicks.is_empty()).await;
    }
}

impl Reactions for Discord {
    async fn reactions(&self, message: &str) -> Vec<String> {
        self.0.board.lock().reactions_to(message)
    }
}

impl Typing for Discord {
    async fn typings(&self) -> usize {
        self.0.board.lock().typings
    }
}

impl Fake for Discord {
    fn board(&self) -> &Board {
        &self.0.board
    }

    async fn garble(&self) {
        self.0.publish("404", ANN, json!({ "content": "in a channel that is gone" }));
        self.0.publish(DIRECT, ANN, json!({ "type": 6, "content": "a pin" }));
        let mut gateway = self.0.gateway();
        ["not JSON", "[]", r#"{"op": 99}"#]
            .into_iter()
            .for_each(|text| gateway.line.as_ref().unwrap().send(text));
        for name in ["NEW_KIND", "MESSAGE_CREATE", "INTERACTION_CREATE"] {
            gateway.dispatch(name, json!({ "id": 5 }));
        }
    }
}

impl Connected for Discord {
    async fn disconnect(&self) {
        self.0.gateway().line = None;
    }
}
