//! Text that must stay text.

/// Invisible, and enough to break a mention or a run of marks.
pub const BREAK: char = '\u{200b}';

/// The words that call everyone in a room on some platform.
const ROOM_WIDE: [&str; 4] = ["everyone", "here", "channel", "room"];

pub fn is_link(address: &str) -> bool {
    let has_scheme =
        |scheme: &str| address.get(..scheme.len()).is_some_and(|start| start.eq_ignore_ascii_case(scheme));
    ["https://", "http://", "mailto:"].into_iter().any(has_scheme) && url::Url::parse(address).is_ok()
}

/// An address with nothing in it that ends a link in any dialect.
pub fn address(address: &str) -> String {
    let escaped = |c: char| match c {
        '<' | '>' | '|' | '"' | '\\' | '`' | '\0'..=' ' => format!("%{:02X}", u32::from(c)),
        _ => c.into(),
    };
    address.chars().map(escaped).collect()
}

pub fn html(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

/// Undoes the three escapes that Slack and Telegram use.
pub fn unescape_html(text: &str) -> String {
    text.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")
}

/// Puts a [`BREAK`] after each `@` for which `pings` holds, given the text before and after it.
fn break_mentions(text: &str, pings: impl Fn(&str, &str) -> bool) -> String {
    let mut pieces = text.split('@');
    let mut quiet = pieces.next().unwrap_or_default().to_owned();
    for after in pieces {
        let broken = pings(&quiet, after).then_some(BREAK);
        quiet.extend(std::iter::once('@').chain(broken).chain(after.chars()));
    }
    quiet
}

pub fn without_pings(text: &str) -> String {
    break_mentions(text, |_, after| {
        let word = after.split(|c: char| !c.is_ascii_alphanumeric()).next().unwrap_or_default();
        ROOM_WIDE.iter().any(|call| word.eq_ignore_ascii_case(call))
    })
}

/// For GitHub, where any name can be a team's. A mail address is none.
pub fn without_mentions(text: &str) -> String {
    break_mentions(text, |before, _| !before.ends_with(|c: char| c.is_ascii_alphanumeric()))
}

/// Applies `prose` to all but the bare web addresses, which an escape would break, and `bare` to those.
pub fn around_addresses(text: &str, prose: impl Fn(&str) -> String, bare: impl Fn(&str) -> String) -> String {
    let (mut escaped, mut rest) = (String::new(), text);
    let start_of = |text: &str| {
        text.match_indices("http").map(|(at, _)| at).find(|&at| {
            let (_, tail) = text.split_at(at);
            tail.starts_with("http://") || tail.starts_with("https://")
        })
    };
    while let Some(start) = start_of(rest) {
        let (before, tail) = rest.split_at(start);
        let run = tail.split(|c: char| !c.is_alphanumeric() && !"-._~:/?#&=%+@,;!$".contains(c)).next();
        let (address, after) =
            tail.split_at(run.unwrap_or(tail).trim_end_matches(['.', ',', ';', '!', '?']).len());
        escaped.extend([prose(before), bare(address)]);
        rest = after;
    }
    escaped + &prose(rest)
}

/// Backslashes before `marks`, and before whatever would start a block if this text started a line.
pub fn backslashed(text: &str, marks: &str) -> String {
    let first = text.find(|c: char| !c.is_ascii_digit() && c != ' ');
    let is_numbered = text.trim_start().starts_with(|c: char| c.is_ascii_digit());
    let mut escaped = String::new();
    for (at, c) in text.char_indices() {
        let ends_word = text.split_at(at + c.len_utf8()).1.chars().next().is_none_or(char::is_whitespace);
        let starts_block = if is_numbered { ".)".contains(c) && ends_word } else { "#>-+=".contains(c) };
        escaped.extend((marks.contains(c) || (Some(at) == first && starts_block)).then_some('\\'));
        escaped.push(c);
    }
    escaped
}
