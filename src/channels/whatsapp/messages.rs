//! The shapes and limits of what can be sent.

use nacelle_actors::adapter::Click;
use nacelle_schema::message::{Card, CardOption};
use serde_json::{Value, json};

pub const MAX_ROWS: usize = 10;
const MAX_BUTTONS: usize = 3;
const BUTTON_TITLE: usize = 20;
const ROW_TITLE: usize = 24;
const ROW_DESCRIPTION: usize = 72;
const CARD_BODY: usize = 1024;
const IMAGE_BYTES: u64 = 5_000_000;
const AUDIO_VIDEO_BYTES: u64 = 16_000_000;

pub fn fits_a_card(text: &str) -> bool {
    (1..=CARD_BODY).contains(&text.encode_utf16().count())
}

/// Buttons where the labels are few, short and distinct, as WhatsApp demands; otherwise a list.
pub fn interactive(card: &Card, body: &str) -> Value {
    let options = &card.options;
    let is_button = |option: &CardOption| {
        cut(&option.label, BUTTON_TITLE) == option.label
            && options.iter().filter(|other| other.label == option.label).count() == 1
    };
    if options.len() <= MAX_BUTTONS && options.iter().all(is_button) {
        let button = |option: &CardOption| json!({ "type": "reply", "reply": { "id": Click::payload(card, option), "title": option.label } });
        let buttons: Vec<_> = options.iter().map(button).collect();
        return json!({ "type": "button", "body": { "text": body }, "action": { "buttons": buttons } });
    }
    let row = |option: &CardOption| {
        let mut row = json!({ "id": Click::payload(card, option), "title": cut(&option.label, ROW_TITLE) });
        if row["title"] != option.label {
            row["description"] = cut(&option.label, ROW_DESCRIPTION).into();
        }
        row
    };
    let sections = [json!({ "rows": options.iter().map(row).collect::<Vec<_>>() })];
    json!({ "type": "list", "body": { "text": body }, "action": { "button": "Choose", "sections": sections } })
}

fn cut(label: &str, max: usize) -> String {
    let mut used = 0;
    let fits = |c: &char| {
        used += c.len_utf16();
        used <= max
    };
    label.chars().take_while(fits).collect()
}

/// The type of message that can carry the file, and the media type to declare. Only listed types can
/// be uploaded, but a document keeps its name and bytes whatever it was declared as.
pub fn media(name: &str, size: u64) -> (&'static str, &'static str) {
    let guessed = mime_guess::from_path(name).first_raw().unwrap_or_default();
    let is_office =
        ["officedocument", "ms-excel", "ms-powerpoint", "msword"].iter().any(|it| guessed.contains(it));
    match guessed {
        "image/jpeg" | "image/png" if size <= IMAGE_BYTES => ("image", guessed),
        "audio/mpeg" | "audio/aac" if size <= AUDIO_VIDEO_BYTES => ("audio", guessed),
        "video/mp4" if size <= AUDIO_VIDEO_BYTES => ("video", guessed),
        _ if is_office || guessed == "application/pdf" => ("document", guessed),
        _ => ("document", "text/plain"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_goes_as_what_its_type_and_size_allow() {
        assert_eq!(media("a.PNG", 10), ("image", "image/png"));
        assert_eq!(media("a.png", 6_000_000), ("document", "text/plain"));
        assert_eq!(media("a.pdf", 10), ("document", "application/pdf"));
    }
}
