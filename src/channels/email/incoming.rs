//! From a mail to an event.

use mail_parser::{HeaderValue, Message, MessagePart, MimeHeaders, PartType};
use nacelle_actors::{
    adapter::{Enclosure, Event},
    channel::MAX_ATTACHMENTS,
};
use nacelle_schema::{link::MAX_TEXT, message::Quote, text::preview};
use serde::{Deserialize, Serialize};

use super::{quoting, thread::Thread};

/// Where an attachment is on the server.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Location {
    pub validity: u32,
    pub uid: u32,
    pub index: usize,
}

/// One that can go back into a header.
pub fn is_message_id(id: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_graphic() && !"<>".contains(c);
    id.len() <= 200 && id.contains('@') && id.chars().all(is_allowed)
}

/// `address` is its authenticated author, and `at` is where its first attachment would be.
pub fn event(mail: &Message, address: &str, name: Option<&str>, at: Location, is_cut: bool) -> Event {
    let id = mail.message_id().filter(|id| is_message_id(id));
    let id = id.map_or_else(|| format!("{}.{}", at.validity, at.uid), str::to_owned);
    let parent = first_id(mail.references()).or_else(|| first_id(mail.in_reply_to()));
    let (subject, body) = (mail.subject().unwrap_or_default(), body(mail));
    let is_forward = ["fw:", "fwd:", "wg:", "tr:"].iter().any(|it| subject.to_lowercase().starts_with(it));
    let (text, quoted) = match parent {
        Some(_) if !is_forward => quoting::separate(&body),
        _ => (quoting::without_signature(&body), String::new()),
    };
    // The subject stays out of the text, so that a command or a pairing code is alone in it.
    let context = format!("Subject: {subject}\n\n{quoted}").trim().to_owned();
    let mut attachments: Vec<_> = mail
        .attachments()
        .enumerate()
        .map(|(index, part)| enclosure(part, Location { index, ..at }))
        .collect();
    if is_cut || attachments.len() > MAX_ATTACHMENTS {
        // It cannot be fetched, so the sender and the agent are told that something is missing.
        attachments.truncate(if is_cut { 0 } else { MAX_ATTACHMENTS - 1 });
        attachments.push(Enclosure { name: "the rest".into(), media_type: None, reference: String::new() });
    }
    Event {
        thread: Some(Thread::new(parent.unwrap_or(&id), subject).to_string()),
        id,
        chat: address.to_owned(),
        sender: address.to_owned(),
        sender_name: name.map(str::to_owned),
        text: preview(if text.is_empty() { subject } else { &text }, MAX_TEXT / 4 - 1).into_owned(),
        direct: true,
        quote: Some(Quote { sender: None, text: context }),
        attachments,
        ..Event::default()
    }
}

fn first_id<'a>(header: &'a HeaderValue) -> Option<&'a str> {
    header.as_text_list()?.iter().map(|id| &**id).find(|id| is_message_id(id))
}

fn body(mail: &Message) -> String {
    let text = |part: &MessagePart| match &part.body {
        PartType::Text(text) => Some(text.to_string()),
        // This converter marks quotations as plain mail does. What it refuses is passed on as it is.
        PartType::Html(html) => {
            let converter = html2text::config::plain().raw_mode(true).allow_width_overflow();
            Some(converter.string_from_read(html.as_bytes(), 1000).unwrap_or_else(|_| html.to_string()))
        }
        _ => None,
    };
    mail.text_bodies().filter_map(text).collect::<Vec<_>>().join("\n")
}

fn enclosure(part: &MessagePart, at: Location) -> Enclosure {
    let unnamed = if part.is_message() { "message.eml" } else { "attachment" };
    Enclosure {
        name: part.attachment_name().unwrap_or(unnamed).to_owned(),
        media_type: part.content_type().and_then(|it| Some(format!("{}/{}", it.ctype(), it.subtype()?))),
        reference: serde_json::json!(at).to_string(),
    }
}
