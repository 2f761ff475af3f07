//! Reading an update as an event.

use nacelle_actors::adapter::{Click, Enclosure, Event};
use nacelle_schema::message::Quote;
use serde::Deserialize;
use serde_json::Value;

use super::Ids;

pub struct Bot {
    pub ids: Ids,
    pub username: String,
}

#[derive(Deserialize)]
pub struct Update {
    message: Option<Message>,
    pub callback_query: Option<CallbackQuery>,
}

#[derive(Deserialize)]
pub struct CallbackQuery {
    pub id: String,
    from: User,
    message: Option<Message>,
    data: Option<String>,
}

/// A user or a chat.
#[derive(Deserialize)]
pub struct User {
    id: i64,
    #[serde(default)]
    is_bot: bool,
    #[serde(rename = "type")]
    kind: Option<String>,
    title: Option<String>,
    first_name: Option<String>,
    last_name: Option<String>,
    pub username: Option<String>,
}

#[derive(Deserialize)]
struct Message {
    message_id: i64,
    chat: User,
    from: Option<User>,
    sender_chat: Option<User>,
    message_thread_id: Option<i64>,
    #[serde(default)]
    is_topic_message: bool,
    #[serde(default, alias = "caption")]
    text: String,
    #[serde(default, alias = "caption_entities")]
    entities: Vec<Entity>,
    reply_to_message: Option<Box<Message>>,
    migrate_to_chat_id: Option<i64>,
    migrate_from_chat_id: Option<i64>,
    /// Media, and the kinds of message that have no text.
    #[serde(flatten)]
    rest: Value,
}

/// Its place is counted in UTF-16 units.
#[derive(Deserialize)]
struct Entity {
    #[serde(rename = "type")]
    kind: String,
    offset: usize,
    length: usize,
    url: Option<String>,
    user: Option<User>,
}

impl User {
    fn name(&self) -> Option<String> {
        let names: Vec<_> =
            [&self.title, &self.first_name, &self.last_name].into_iter().flatten().cloned().collect();
        (!names.is_empty()).then(|| names.join(" "))
    }
}

impl Update {
    /// A group's old id, and its id as a supergroup.
    pub fn migration(&self) -> Option<(i64, i64)> {
        let message = self.message.as_ref()?;
        let leaving = message.migrate_to_chat_id.map(|new| (message.chat.id, new));
        leaving.or(message.migrate_from_chat_id.map(|old| (old, message.chat.id)))
    }

    /// `None` for what no person has said or clicked.
    pub fn into_event(self, bot: &Bot) -> Option<Event> {
        let Some(CallbackQuery { id, from, message, data }) = self.callback_query else {
            return self.message?.into_event(bot);
        };
        let click = Some(Click::typed(&data?)?);
        Some(Event { id: format!("click:{id}"), click, ..message?.placed(&from) })
    }
}

impl Message {
    fn placed(&self, sender: &User) -> Event {
        Event {
            chat: self.chat.id.to_string(),
            chat_name: self.chat.title.clone(),
            direct: self.chat.kind.as_deref() == Some("private"),
            // A chain of replies has a thread id too.
            thread: self.message_thread_id.filter(|_| self.is_topic_message).map(|id| id.to_string()),
            sender: sender.id.to_string(),
            sender_name: sender.name(),
            ..Event::default()
        }
    }

    /// For an anonymous admin or a channel, `from` is a stand-in that all of them share.
    fn sender(&self) -> Option<&User> {
        self.sender_chat.as_ref().or(self.from.as_ref())
    }

    fn into_event(self, bot: &Bot) -> Option<Event> {
        let sender = self.sender().filter(|sender| !sender.is_bot)?;
        let (mut text, mut mention) = self.words(bot)?;
        let attachments = Vec::from_iter(self.attachment());
        if text.is_empty() && attachments.is_empty() {
            return None;
        }
        if !self.rest["forward_origin"].is_null() {
            // Someone else's words must not run as this sender's command.
            text.insert_str(0, "[Forwarded] ");
        }
        // Within a topic, a message that replies to nothing replies to the topic's creation.
        let replied =
            self.reply_to_message.as_ref().filter(|replied| replied.rest["forum_topic_created"].is_null());
        mention |=
            replied.and_then(|replied| replied.sender()).is_some_and(|sender| sender.id == bot.ids.bot);
        let quote = replied.map(|replied| Quote {
            sender: replied.sender().and_then(User::name),
            text: self.rest["quote"]["text"].as_str().unwrap_or(&replied.text).to_owned(),
        });
        let id = bot.ids.of(self.chat.id, self.message_id);
        Some(Event { id, text, mention, quote, attachments, ..self.placed(sender) })
    }

    /// The text with its links spelled out and without a leading mention of the bot, and whether it
    /// mentions the bot. `None` for another bot's command.
    fn words(&self, bot: &Bot) -> Option<(String, bool)> {
        if self.text.is_empty() {
            return Some((self.description().unwrap_or_default(), false));
        }
        let units: Vec<u16> = self.text.encode_utf16().collect();
        let (mut text, mut copied, mut mention) = (String::new(), 0, false);
        for entity in &self.entities {
            let end = entity.offset.saturating_add(entity.length);
            let Some(covered) = units.get(entity.offset..end).map(String::from_utf16_lossy) else { continue };
            let (before, name) = covered.split_once('@').unwrap_or_default();
            let is_bot = name.eq_ignore_ascii_case(&bot.username);
            let leads = entity.offset == 0;
            let replacement = match (entity.kind.as_str(), &entity.url, &entity.user) {
                ("bot_command", ..) if leads && !name.is_empty() && !is_bot => return None,
                ("bot_command" | "mention", ..) if is_bot => {
                    mention = true;
                    (leads && (end < units.len() || !before.is_empty())).then(|| before.to_owned())
                }
                ("text_mention", _, Some(user)) => {
                    mention |= user.id == bot.ids.bot;
                    None
                }
                ("text_link", Some(url), _) => Some(format!("{covered} ({url})")),
                _ => None,
            };
            if let (Some(replacement), Some(between)) = (replacement, units.get(copied..entity.offset)) {
                text.extend([String::from_utf16_lossy(between), replacement]);
                copied = end;
            }
        }
        text.push_str(&String::from_utf16_lossy(&units[copied..]));
        Some((text.trim_start().to_owned(), mention))
    }

    /// Words for a message that has none.
    fn description(&self) -> Option<String> {
        let field = |kind: &str, name: &str| self.rest[kind][name].as_str().unwrap_or_default();
        let kinds = ["sticker", "location", "contact", "poll", "rich_message"];
        let kind = kinds.into_iter().find(|kind| self.rest[kind].is_object())?;
        let content = &self.rest[kind];
        Some(match kind {
            "sticker" => format!("[Sticker {}]", field(kind, "emoji")),
            "location" => format!("[Location {}, {}]", content["latitude"], content["longitude"]),
            "contact" => format!("[Contact {}, {}]", field(kind, "first_name"), field(kind, "phone_number")),
            "poll" => format!("[Poll: {}]", field(kind, "question")),
            _ => rich_text(content).trim().to_owned(),
        })
    }

    fn attachment(&self) -> Option<Enclosure> {
        // An animation is a document too, and a photo comes in several sizes, the largest last.
        let kinds = [
            ("document", "file", None),
            ("photo", "photo.jpg", Some("image/jpeg")),
            ("voice", "voice.ogg", Some("audio/ogg")),
            ("audio", "audio.mp3", None),
            ("video", "video.mp4", None),
            ("video_note", "video.mp4", Some("video/mp4")),
        ];
        kinds.into_iter().find_map(|(kind, name, media_type)| {
            let file = self.rest[kind].as_array().and_then(|sizes| sizes.last()).unwrap_or(&self.rest[kind]);
            Some(Enclosure {
                reference: file["file_id"].as_str()?.to_owned(),
                name: file["file_name"].as_str().unwrap_or(name).to_owned(),
                media_type: file["mime_type"].as_str().or(media_type).map(str::to_owned),
            })
        })
    }
}

/// The words of a rich message, a block to a line.
fn rich_text(node: &Value) -> String {
    let lines = |blocks: &Value| {
        blocks.as_array().into_iter().flatten().map(|block| rich_text(block) + "\n").collect()
    };
    match node {
        Value::String(text) => text.clone(),
        Value::Array(pieces) => pieces.iter().map(rich_text).collect(),
        Value::Object(_) => {
            let inline = ["summary", "text", "expression", "caption"].map(|key| rich_text(&node[key]));
            let blocks: [String; 3] = ["blocks", "items", "cells"].map(|key| lines(&node[key]));
            inline.concat() + &blocks.concat()
        }
        _ => String::new(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(fields: Value) -> Option<Event> {
        let mut message =
            json!({ "message_id": 5, "chat": { "id": -9, "type": "group" }, "from": { "id": 7 } });
        message.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let update = Update::deserialize(&json!({ "message": message })).unwrap();
        update.into_event(&Bot { ids: Ids { bot: 1 }, username: "my_bot".into() })
    }

    #[test]
    fn entities_decide_what_is_a_mention() {
        for (text, kind, offset, length, expected) in [
            ("@My_Bot /stop", "mention", 0, 7, Some(("/stop", true))),
            ("@my_bot", "mention", 0, 7, Some(("@my_bot", true))),
            ("🙂 @my_bot hi", "mention", 3, 7, Some(("🙂 @my_bot hi", true))),
            ("@my_bot2 hi", "mention", 0, 8, Some(("@my_bot2 hi", false))),
            ("@my_bot hi", "code", 0, 7, Some(("@my_bot hi", false))),
            ("/clear@my_bot x", "bot_command", 0, 13, Some(("/clear x", true))),
            ("/clear@other", "bot_command", 0, 12, None),
            ("🙂 see it", "text_link", 3, 3, Some(("🙂 see (https://x.test) it", false))),
            ("short", "mention", 3, usize::MAX, Some(("short", false))),
        ] {
            let entity = json!({ "type": kind, "offset": offset, "length": length, "url": "https://x.test" });
            let event = read(json!({ "caption": text, "caption_entities": [entity] }));
            assert_eq!(event.as_ref().map(|event| (event.text.as_str(), event.mention)), expected);
        }
    }

    #[test]
    fn only_a_topic_is_a_thread_and_its_creation_is_no_quote() {
        let by_bot = json!({ "message_id": 3, "chat": { "id": -9 }, "from": { "id": 1 }, "text": "earlier" });
        let reply = read(json!({ "text": "a", "message_thread_id": 3, "reply_to_message": by_bot })).unwrap();
        assert_eq!(
            (reply.thread, reply.mention, reply.quote.unwrap().text.as_str()),
            (None, true, "earlier")
        );
        let root =
            json!({ "message_id": 3, "chat": { "id": -9 }, "from": { "id": 1 }, "forum_topic_created": {} });
        let topic = json!({ "text": "a", "message_thread_id": 3, "is_topic_message": true, "reply_to_message": root });
        let topic = read(topic).unwrap();
        assert_eq!((topic.thread.as_deref(), topic.mention, topic.quote), (Some("3"), false, None));
    }

    #[test]
    fn an_anonymous_admin_is_the_chat_and_not_the_stand_in() {
        let fields =
            json!({ "text": "a", "from": { "id": 1087968824, "is_bot": true }, "sender_chat": { "id": -9 } });
        assert_eq!(read(fields).unwrap().sender, "-9");
    }

    #[test]
    fn a_message_without_text_is_described_or_left_out() {
        let bold = json!({ "type": "bold", "text": "b" });
        for (fields, expected) in [
            (json!({ "sticker": { "emoji": "🙂" } }), Some("[Sticker 🙂]")),
            (json!({ "location": { "latitude": 1.5, "longitude": 2.5 } }), Some("[Location 1.5, 2.5]")),
            (
                json!({ "rich_message": { "blocks": [{ "text": ["a ", bold] }, { "text": "c" }] } }),
                Some("a b\nc"),
            ),
            (json!({ "text": "!rm x", "forward_origin": {} }), Some("[Forwarded] !rm x")),
            (json!({ "new_chat_title": "x" }), None),
        ] {
            assert_eq!(read(fields).map(|event| event.text).as_deref(), expected);
        }
        let voice = read(json!({ "voice": { "file_id": "f" } })).unwrap().attachments.remove(0);
        assert_eq!((voice.name.as_str(), voice.media_type.as_deref()), ("voice.ogg", Some("audio/ogg")));
    }
}
