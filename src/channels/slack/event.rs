//! Reading an envelope as an event.

use std::time::Duration;

use nacelle_actors::adapter::{Class, Click, Enclosure, Event};
use nacelle_schema::message::Quote;
use serde_json::Value;

use super::Slack;
use crate::channels::markdown::unescape_html;

const MAX_NAMES: usize = 5000;
/// Slack wants its acknowledgement within three seconds, and a name is not worth missing that.
const NAME_TIMEOUT: Duration = Duration::from_secs(1);

fn text(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned)
}

impl Slack {
    pub(super) async fn event(&self, envelope: &Value, bot: &str) -> Option<Event> {
        let mut event = match envelope["type"].as_str()? {
            "events_api" => message(&envelope["payload"]["event"], bot)?,
            "interactive" => click(&envelope["payload"])?,
            _ => return None,
        };
        event.sender_name = self.name("users.info", "user", &event.sender).await;
        if event.mention && !event.direct {
            event.chat_name = self.name("conversations.info", "channel", &event.chat).await;
        }
        Some(event)
    }

    async fn name(&self, method: &str, kind: &str, id: &str) -> Option<String> {
        if let Some(known) = self.names.get(id) {
            return known.clone();
        }
        let name =
            match tokio::time::timeout(NAME_TIMEOUT, self.api.call(method, &[(kind, id)])).await.ok()? {
                Ok(answer) => text(&answer[kind]["real_name"]).or(text(&answer[kind]["name"])),
                Err(refusal) if refusal.failure.class == Class::Permanent => None,
                Err(_) => return None,
            };
        if self.names.len() >= MAX_NAMES {
            self.names.clear();
        }
        self.names.insert(id.to_owned(), name.clone());
        name
    }
}

/// `app_mention` is passed over: it repeats a `message`, and may lack its files.
fn message(message: &Value, bot: &str) -> Option<Event> {
    let is_said =
        matches!(message["subtype"].as_str(), None | Some("file_share" | "thread_broadcast" | "me_message"));
    if message["type"] != "message" || !is_said || message["bot_id"].is_string() || message["user"] == bot {
        return None;
    }
    let (id, direct) = (text(&message["ts"])?, message["channel_type"] == "im");
    let (written, call) = (message["text"].as_str().unwrap_or_default(), format!("<@{bot}>"));
    let unaddressed = written.trim_start().strip_prefix(&call).map(str::trim_start);
    let file = |file: &Value| {
        let name = text(&file["name"]).unwrap_or_default();
        Some(Enclosure { name, media_type: text(&file["mimetype"]), reference: text(&file["id"])? })
    };
    let is_shared =
        |attachment: &&Value| attachment["is_share"] == true || attachment["is_msg_unfurl"] == true;
    let shared = message["attachments"].as_array().into_iter().flatten().find(is_shared);
    Some(Event {
        chat: text(&message["channel"])?,
        // In a channel, an answer starts a thread under its question.
        thread: text(&message["thread_ts"]).or_else(|| (!direct).then(|| id.clone())),
        sender: text(&message["user"])?,
        text: as_typed(unaddressed.filter(|rest| !rest.is_empty()).unwrap_or(written)),
        mention: written.contains(&call),
        quote: shared.map(|shared| Quote {
            sender: text(&shared["author_name"]),
            text: as_typed(shared["text"].as_str().unwrap_or_default()),
        }),
        attachments: message["files"].as_array().into_iter().flatten().filter_map(file).collect(),
        id,
        direct,
        ..Event::default()
    })
}

fn click(payload: &Value) -> Option<Event> {
    let (action, chat) = (&payload["actions"][0], text(&payload["channel"]["id"])?);
    Some(Event {
        id: format!("click:{}", action["action_ts"].as_str()?),
        direct: chat.starts_with('D'),
        thread: text(&payload["message"]["thread_ts"]),
        sender: text(&payload["user"]["id"])?,
        click: Some(Click::typed(action["value"].as_str()?)?),
        chat,
        ..Event::default()
    })
}

/// Undoes what Slack does to a person's text: links and mentions in angle brackets, and three escapes.
fn as_typed(written: &str) -> String {
    let mut pieces = written.split('<');
    let mut typed = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (token, rest) = piece.split_once('>').unwrap_or((piece, ""));
        let (target, label) = token.split_once('|').unwrap_or((token, ""));
        let shown = match (target.split_at_checked(1), label) {
            (Some(("!", name)), "") => format!("@{name}"),
            (_, "") => target.to_owned(),
            (Some((sign @ ("#" | "@"), _)), _) => format!("{sign}{label}"),
            (Some(("!", _)), _) => label.to_owned(),
            _ if target.ends_with(label) => label.to_owned(),
            _ => format!("{label} ({target})"),
        };
        typed.extend([&shown, rest]);
    }
    unescape_html(&typed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_reads_as_it_was_typed() {
        for (written, typed) in [
            ("a &lt; b &amp;&amp; &amp;lt;", "a < b && &lt;"),
            ("<https://x.test/?a&amp;b> <http://x.test|x.test>", "https://x.test/?a&b x.test"),
            ("<https://x.test|the docs> <mailto:a@x.test|a@x.test>", "the docs (https://x.test) a@x.test"),
            ("<@U1> <#C1|ops> <!here> <!subteam^S1|@team>", "@U1 #ops @here @team"),
        ] {
            assert_eq!(as_typed(written), typed);
        }
    }
}
