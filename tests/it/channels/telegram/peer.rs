//! Telegram as its people use it.

use std::sync::Arc;

use nacelle_actors::policy::split::Limit;
use serde_json::{Value, json};

use super::server::{self, ANN, Account, FIRST_GROUP, Server, USERNAME};
use crate::{
    channels::{
        fake::{self, Board, Connected, Fake, with},
        peer::{Buttons, Peer, Reactions, Room, Said, Seen, Threads, Typing, Who},
    },
    harness::until,
};

pub struct Telegram {
    pub server: Arc<Server>,
    address: String,
}

fn user(id: i64, is_bot: bool) -> Value {
    json!({ "id": id, "is_bot": is_bot, "first_name": "Ann" })
}

impl Telegram {
    /// A message from Ann with these fields.
    pub fn message(&self, room: Room, fields: Value) -> Value {
        let mut account = self.server.account();
        let chat = match room {
            Room::Direct => json!({ "id": ANN, "type": "private", "first_name": "Ann" }),
            Room::Group => json!({ "id": account.group, "type": "group", "title": "Team" }),
        };
        with(
            json!({ "message_id": account.next_message(), "date": 1, "chat": chat, "from": user(ANN, false) }),
            fields,
        )
    }

    fn by_bot(&self, room: Room, seen: &Seen) -> Value {
        let from = user(self.server.account().bot, true);
        self.message(
            room,
            json!({ "message_id": seen.id.parse::<i64>().unwrap(), "from": from, "text": seen.text }),
        )
    }

    pub fn keep(&self, bytes: &[u8]) -> Value {
        let id = format!("file{}", self.server.account().next_message());
        self.server.board.lock().files.insert(id.clone(), bytes.into());
        json!({ "file_id": id, "file_unique_id": id })
    }
}

impl Peer for Telegram {
    const TYPE: &'static str = "telegram";
    const LIMIT: Option<Limit> = Some(Limit::Utf16(4096));

    async fn start() -> Self {
        let (server, (listener, address)) = (Arc::new(Server::default()), fake::listen().await);
        let bot = fastrand::i64(100_000..1_000_000_000);
        *server.account() = Account { bot, group: FIRST_GROUP, next_update: 9000, ..Account::default() };
        fake::serve(listener, server::routes(server.clone()));
        Self { server, address }
    }

    fn settings(&self) -> String {
        format!("api_url = 'http://{}'", self.address)
    }

    fn secrets(&self) -> Vec<(&'static str, String)> {
        vec![("token_env", self.server.account().token())]
    }

    fn ann(&self) -> String {
        ANN.to_string()
    }

    fn chat(&self, room: Room) -> Option<String> {
        Some(if room == Room::Direct { ANN } else { self.server.account().group }.to_string())
    }

    async fn say(&self, said: Said) -> String {
        let mut fields = if said.who == Who::OtherBot { json!({ "from": user(8, true) }) } else { json!({}) };
        let (text, entities) =
            if said.file.is_some() { ("caption", "caption_entities") } else { ("text", "entities") };
        fields[text] = said.text.as_str().into();
        if said.mention {
            fields[text] = format!("@{USERNAME} {}", said.text).into();
            fields[entities] = json!([{ "type": "mention", "offset": 0, "length": USERNAME.len() + 1 }]);
        }
        if let Some(topic) = said.thread {
            fields = with(
                fields,
                json!({ "message_thread_id": topic.parse::<i64>().unwrap(), "is_topic_message": true }),
            );
        }
        if let Some(quoted) = said.quote {
            fields["reply_to_message"] = self.by_bot(said.room, &quoted);
        }
        if let Some((name, bytes)) = said.file {
            fields["document"] = with(self.keep(&bytes), json!({ "file_name": name }));
        }
        let message = self.message(said.room, fields);
        self.server.board.lock().requests.push(("Message".into(), message.clone()));
        self.server.push(json!({ "message": message }));
        message["message_id"].to_string()
    }

    async fn seen(&self, room: Room) -> Vec<Seen> {
        self.server.board.lock().seen(room)
    }
}

impl Threads for Telegram {
    async fn open_thread(&self) -> String {
        let mut account = self.server.account();
        let topic = account.next_message() + 1;
        account.topics.insert(topic);
        topic.to_string()
    }
}

impl Buttons for Telegram {
    async fn click(&self, room: Room, card: &Seen, payload: &str) {
        let (id, message) = (fastrand::u64(..).to_string(), self.by_bot(room, card));
        self.server.account().open_clicks.insert(id.clone());
        let query = json!({ "id": id, "from": user(ANN, false), "message": message, "chat_instance": "1", "data": payload });
        self.server.push(json!({ "callback_query": query }));
        until("the click to be answered", async || self.server.account().open_clicks.is_empty()).await;
    }
}

impl Reactions for Telegram {
    async fn reactions(&self, message: &str) -> Vec<String> {
        self.server.board.lock().reactions_to(message)
    }
}

impl Typing for Telegram {
    async fn typings(&self) -> usize {
        self.server.board.lock().typings
    }
}

impl Fake for Telegram {
    fn board(&self) -> &Board {
        &self.server.board
    }

    async fn garble(&self) {
        let wrong_entities = self.message(Room::Direct, json!({ "text": "a", "entities": "b" }));
        for update in
            [json!({ "new_kind": {} }), json!({ "message": 5 }), json!({ "message": wrong_entities })]
        {
            self.server.push(update);
        }
        until("the updates to be confirmed", async || self.server.account().updates.is_empty()).await;
    }
}

impl Connected for Telegram {
    async fn disconnect(&self) {
        self.server.account().cut = true;
        self.server.news.notify_waiters();
    }
}
