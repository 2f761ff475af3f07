//! From a room's events to the broker's.

use nacelle_actors::adapter::{Enclosure, Event};
use serde_json::{Value, json};

use super::{api::each, room::Room};

pub enum Decryption {
    Clear(Value),
    Failed { key_may_come: bool },
}

/// The part of a timeline that came after the bot was invited, or joined unasked; `None` if neither
/// happened in it. What came before is history, and is not answered.
pub fn since_arrival<'a>(timeline: &'a [Value], bot: &str) -> Option<&'a [Value]> {
    let is_arrival = |event: &Value| {
        let before = event["unsigned"]["prev_content"]["membership"].as_str();
        event["type"] == "m.room.member"
            && event["state_key"] == bot
            && matches!(event["content"]["membership"].as_str(), Some("invite" | "join"))
            && !matches!(before, Some("invite" | "join"))
    };
    timeline.iter().rposition(is_arrival).map(|at| &timeline[at + 1..])
}

/// An edit or a reaction. The relation can be read even where the rest is encrypted.
pub fn is_amendment(event: &Value) -> bool {
    matches!(event["content"]["m.relates_to"]["rel_type"].as_str(), Some("m.replace" | "m.annotation"))
}

/// The id of the event that this one quotes.
pub fn quoted(event: &Value) -> Option<&str> {
    let relation = &event["content"]["m.relates_to"];
    relation["m.in_reply_to"]["event_id"].as_str().filter(|_| relation["is_falling_back"] != true)
}

/// Without the copy of the quoted message that older clients put first.
pub fn body(event: &Value) -> Option<String> {
    let body = event["content"]["body"].as_str()?;
    let is_reply = event["content"]["m.relates_to"]["m.in_reply_to"].is_object();
    let own = body
        .split_once("\n\n")
        .filter(|_| is_reply && (body.starts_with("> <@") || body.starts_with("> * <@")));
    Some(own.map_or(body, |(_, own)| own).to_owned())
}

/// `None` for all but what a person said. Bots speak in notices.
pub fn read(event: &Value, room_id: &str, room: &Room, bot: &str) -> Option<Event> {
    let (content, sender) = (&event["content"], event["sender"].as_str()?);
    if event["type"] != "m.room.message" || is_amendment(event) {
        return None;
    }
    let (mut text, mut attachments) = (body(event)?, Vec::new());
    match content["msgtype"].as_str()? {
        "m.text" => {}
        "m.emote" => text = format!("* {text}"),
        "m.location" => text = format!("{text} {}", content["geo_uri"].as_str()?),
        "m.image" | "m.file" | "m.audio" | "m.video" => {
            // The body is a caption only if it differs from the file's name.
            let name = content["filename"].as_str().unwrap_or(&text).to_owned();
            if text == name {
                text.clear();
            }
            let media_type = content["info"]["mimetype"].as_str().map(str::to_owned);
            let source = content.get("file").cloned().unwrap_or_else(|| json!({ "url": content["url"] }));
            attachments.push(Enclosure { name, media_type, reference: source.to_string() });
        }
        _ => return None,
    }
    let (direct, mention) = (room.is_direct_with(sender), mentions(content, bot));
    let relation = Some(&content["m.relates_to"]).filter(|relation| relation["rel_type"] == "m.thread");
    Some(Event {
        id: event["event_id"].as_str()?.to_owned(),
        chat: if direct { sender } else { room_id }.to_owned(),
        chat_name: room.title().cloned(),
        thread: relation.and_then(|relation| relation["event_id"].as_str()).map(str::to_owned),
        sender: sender.to_owned(),
        sender_name: room.name_of(sender),
        text: if mention { without_address(&text, bot, room.name_of(bot)).to_owned() } else { text },
        mention,
        direct,
        attachments,
        ..Event::default()
    })
}

fn mentions(content: &Value, bot: &str) -> bool {
    if let Some(mentions) = content.get("m.mentions") {
        return each(&mentions["user_ids"]).iter().any(|user| user == bot);
    }
    // Older clients only link to whom they mention.
    let html = content["formatted_body"].as_str().unwrap_or_default().replace("%40", "@").replace("%3A", ":");
    html.contains(&format!("https://matrix.to/#/{bot}\""))
}

/// Clients write a mention as the name, and a command must come first.
fn without_address<'a>(text: &'a str, bot: &str, name: Option<String>) -> &'a str {
    let after = |name: &str| {
        let rest = text.strip_prefix(name).or_else(|| text.strip_prefix('@')?.strip_prefix(name))?;
        rest.strip_prefix([':', ',', ' ']).map(str::trim_start).filter(|rest| !rest.is_empty())
    };
    after(bot).or_else(|| after(&name?)).unwrap_or(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mention_is_the_clients_signal_and_a_fallback_is_not_text() {
        const BOT: &str = "@bot:x.test";
        let room = Room { members: [(BOT.into(), Some("Bot".into()))].into(), ..Room::default() };
        let (pill, reply) =
            ("<a href=\"https://matrix.to/#/%40bot%3Ax.test\">Bot</a>", json!({ "m.in_reply_to": {} }));
        for (mut content, text, mention) in [
            (json!({ "body": "Bot: /stop", "m.mentions": { "user_ids": [BOT] } }), "/stop", true),
            (json!({ "body": "Bottles", "m.mentions": { "user_ids": [BOT] } }), "Bottles", true),
            (json!({ "body": "Bot: hi", "formatted_body": pill }), "hi", true),
            (json!({ "body": "Bot: hi", "formatted_body": pill, "m.mentions": {} }), "Bot: hi", false),
            (json!({ "body": "@bot:x.test hi" }), "@bot:x.test hi", false),
            (json!({ "body": "> <@a:x.test> old\n> more\n\nnew", "m.relates_to": reply }), "new", false),
            (json!({ "body": "> mine\n\nnew", "m.relates_to": reply }), "> mine\n\nnew", false),
        ] {
            content["msgtype"] = "m.text".into();
            let event = json!({ "type": "m.room.message", "event_id": "$1", "sender": "@a:x.test", "content": content });
            let event = read(&event, "!r", &room, BOT).unwrap();
            assert_eq!((event.text.as_str(), event.mention), (text, mention));
        }
    }
}
