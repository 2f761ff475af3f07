//! How one outgoing message becomes the sends that a platform takes.

use std::borrow::Cow;

use nacelle_schema::message::{Card, CardOption, Content, File};

use crate::adapter::Capabilities;

#[derive(Debug, Default, PartialEq)]
pub struct Piece<'a> {
    pub text: String,
    pub files: &'a [File],
    pub card: Option<&'a Card>,
}

/// The same content always gives the same pieces, so a retry can resume by their number.
pub fn pieces(content: &Content, can: Capabilities) -> Vec<Piece<'_>> {
    let has_buttons =
        |card: &&Card| can.buttons && can.max_buttons.is_none_or(|max| card.options.len() <= max);
    let buttons = content.card.as_ref().filter(has_buttons);
    let text: Cow<'_, str> = match &content.card {
        Some(card) if buttons.is_none() => (titled(card, &content.text) + &what_to_type(card)).into(),
        Some(card) if can.limit.is_some() => titled(card, &content.text).into(),
        _ => content.text.as_str().into(),
    };
    let mut pieces: Vec<_> = can.parts(&text).map(|text| Piece { text, ..Piece::default() }).collect();
    let separate = if can.separate_files { content.files.as_slice() } else { &[] };
    // Platforms refuse a blank message.
    if !separate.is_empty() || !text.trim().is_empty() {
        pieces.retain(|piece| !piece.text.trim().is_empty());
    }
    if let Some(last) = pieces.last_mut() {
        last.card = buttons;
        last.files = if can.separate_files { &[] } else { &content.files };
    }
    pieces.extend(separate.chunks(1).map(|files| Piece { files, ..Piece::default() }));
    pieces
}

/// A title is plain text, and can hold a name that a stranger chose.
fn titled(card: &Card, body: &str) -> String {
    let escaped = |c: char| {
        "\\*`[]<".contains(c).then_some('\\').into_iter().chain([if c.is_control() { ' ' } else { c }])
    };
    match card.title.trim().chars().flat_map(escaped).collect::<String>() {
        title if title.is_empty() => body.to_owned(),
        title => format!("**{title}**\n\n{body}"),
    }
}

fn what_to_type(card: &Card) -> String {
    let option = |option: &CardOption| format!("\n- {}: `{} {}`", option.label, card.id, option.value);
    let options: String = card.options.iter().map(option).collect();
    if options.is_empty() { options } else { format!("\n\nAnswer with one of:{options}") }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::split::Limit;

    fn shapes(content: &Content, can: Capabilities) -> Vec<(String, usize, bool)> {
        let shape = |piece: Piece<'_>| (piece.text, piece.files.len(), piece.card.is_some());
        pieces(content, can).into_iter().map(shape).collect()
    }

    #[test]
    fn files_travel_with_the_text_or_each_alone() {
        let files = vec![File { id: uuid::Uuid::nil(), name: "a".into() }; 2];
        let separate = Capabilities { separate_files: true, ..Capabilities::default() };
        let (alone, content) = ((String::new(), 1, false), Content { files, ..Content::text("hi") });
        assert_eq!(shapes(&content, Capabilities::default()), [("hi".into(), 2, false)]);
        assert_eq!(shapes(&content, separate), [("hi".into(), 0, false), alone.clone(), alone.clone()]);
        assert_eq!(shapes(&Content { text: String::new(), ..content }, separate), [alone.clone(), alone]);
    }

    #[test]
    fn a_title_is_no_markup() {
        let card = Card { id: "q-1".into(), title: "Let [a](b) in?\n# *".into(), options: Vec::new() };
        assert_eq!(titled(&card, "body"), "**Let \\[a\\](b) in? # \\***\n\nbody");
    }

    #[test]
    fn a_card_with_too_many_options_says_what_to_type() {
        let options = ["a", "b"].map(|name| CardOption { value: name.into(), label: name.into() }).into();
        let card = Some(Card { id: "q-1".into(), title: "Pick".into(), options });
        let content = Content { card, ..Content::text("one") };
        let can = Capabilities { buttons: true, limit: Some(Limit::Chars(200)), ..Capabilities::default() };
        assert_eq!(shapes(&content, can), [("**Pick**\n\none".into(), 0, true)]);
        let typed = "**Pick**\n\none\n\nAnswer with one of:\n- a: `q-1 a`\n- b: `q-1 b`";
        assert_eq!(
            shapes(&content, Capabilities { max_buttons: Some(1), ..can }),
            [(typed.into(), 0, false)]
        );
    }
}
