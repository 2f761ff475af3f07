//! What a reader sees of each platform's markup, or why the markup is invalid. Written from the
//! platforms' rules, and sharing no code with the renderer.

use nacelle_broker::channels::markdown::Dialect;
use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

const TELEGRAM_TAGS: &str = "b i u s a code pre blockquote";
const MATRIX_TAGS: &str =
    "p h1 h2 h3 h4 h5 h6 ul ol li blockquote pre code em strong del a table thead tbody tr th td";

pub fn read(dialect: Dialect, text: &str) -> Result<String, String> {
    match dialect {
        Dialect::TelegramHtml => html(text, TELEGRAM_TAGS, dialect),
        Dialect::MatrixHtml => html(&text.replace("<br />", "").replace("<hr />", ""), MATRIX_TAGS, dialect),
        Dialect::Slack => unfenced(text, slack, unescaped),
        Dialect::Discord => unfenced(text, discord, |code| Ok(code.to_owned())),
        Dialect::GitHub => github(text),
        Dialect::WhatsApp | Dialect::Plain => Ok(text.to_owned()),
    }
}

fn is_web_or_mail(address: &str) -> bool {
    ["http://", "https://", "mailto:"].iter().any(|scheme| address.to_lowercase().starts_with(scheme))
}

fn unescaped(text: &str) -> Result<String, String> {
    let mut pieces = text.split('&');
    let mut shown = pieces.next().unwrap().to_owned();
    for piece in pieces {
        let known = [("lt;", "<"), ("gt;", ">"), ("amp;", "&"), ("quot;", "\"")];
        let found = known.iter().find_map(|(name, sign)| Some([sign, piece.strip_prefix(name)?]));
        shown.extend(found.ok_or(format!("a bare & before {piece:?}"))?);
    }
    Ok(shown)
}

fn html(text: &str, allowed: &str, dialect: Dialect) -> Result<String, String> {
    let mut pieces = text.split('<');
    let (mut shown, mut open) = (unescaped(pieces.next().unwrap())?, Vec::new());
    for piece in pieces {
        let (tag, rest) =
            piece.split_once('>').filter(|(_, rest)| !rest.contains('>')).ok_or("a bare < or >")?;
        let (name, attributes) = tag.split_once(' ').unwrap_or((tag, ""));
        if let Some(name) = name.strip_prefix('/') {
            open.pop().filter(|open| *open == name).ok_or(format!("</{name}> closes nothing"))?;
        } else {
            let value =
                attributes.split_once("=\"").and_then(|(key, value)| Some((key, value.strip_suffix('"')?)));
            let attributes_fit = match (name, value.filter(|(_, value)| !value.contains('"'))) {
                ("a", Some(("href", address))) => is_web_or_mail(address),
                ("code", Some(("class", class))) => class.starts_with("language-"),
                ("ol", Some(("start", _))) | ("th" | "td", Some(("style", _))) => true,
                _ => attributes.is_empty(),
            };
            let in_code =
                open.last().is_some_and(|outer| *outer == "code" || (*outer == "pre" && name != "code"));
            let nests = open.contains(&name) && (name == "a" || dialect == Dialect::TelegramHtml);
            if !allowed.split(' ').any(|known| known == name) || !attributes_fit || in_code || nests {
                return Err(format!("<{tag}> cannot stand in {open:?}"));
            }
            open.push(name);
        }
        shown += &unescaped(rest)?;
    }
    open.pop().map_or(Ok(shown), |name| Err(format!("<{name}> is not closed")))
}

type Reader = fn(&str) -> Result<String, String>;

/// Three backticks open and close code wherever they stand.
fn unfenced(text: &str, prose: Reader, code: Reader) -> Result<String, String> {
    let pieces: Vec<_> = text.split("```").collect();
    if pieces.len() % 2 == 0 {
        return Err("a fence is not closed".into());
    }
    let piece = |(index, piece): (usize, &&str)| match piece.split_once('\n') {
        Some((_language, lines)) if index % 2 == 1 => code(lines),
        _ => prose(piece),
    };
    pieces.iter().enumerate().map(piece).collect()
}

fn slack(text: &str) -> Result<String, String> {
    let mut pieces = text.split('<');
    let mut shown = unescaped(pieces.next().unwrap())?;
    for piece in pieces {
        let (token, rest) = piece.split_once('>').ok_or("a bare <")?;
        let (address, label) = token.split_once('|').unwrap_or((token, token));
        if !is_web_or_mail(address) {
            return Err(format!("<{token}> is a mention or a command"));
        }
        shown += &unescaped(&format!("{label}{rest}"))?;
    }
    Ok(shown)
}

fn discord(text: &str) -> Result<String, String> {
    let (mut shown, mut rest) = (String::new(), text);
    while let Some(next) = rest.chars().next() {
        let mut after = rest.chars();
        after.next();
        if next == '`' {
            let marks = if rest.starts_with("``") { "``" } else { "`" };
            let (code, after) =
                rest.strip_prefix(marks).unwrap().split_once(marks).ok_or("code is not closed")?;
            (shown, rest) = (shown + code, after);
            continue;
        }
        if next == '<' && !is_web_or_mail(after.as_str()) {
            return Err(format!("{rest:?} may be a mention"));
        }
        shown.extend(if next == '\\' {
            after.next().filter(|c| c.is_ascii_punctuation())
        } else {
            Some(next)
        });
        rest = after.as_str();
    }
    Ok(shown)
}

fn github(text: &str) -> Result<String, String> {
    let (mut shown, mut inert) = (String::new(), 0);
    let events = Parser::new_ext(text, Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH);
    for event in pulldown_cmark::TextMergeStream::new(events) {
        match event {
            Event::Html(html) | Event::InlineHtml(html) => return Err(format!("raw HTML: {html}")),
            Event::Start(Tag::Image { .. }) => return Err("an image".into()),
            Event::Start(Tag::Link { dest_url, .. }) if !is_web_or_mail(&dest_url) => {
                return Err(format!("a link to {dest_url}"));
            }
            Event::Start(Tag::Link { .. } | Tag::CodeBlock(_)) => inert += 1,
            Event::End(TagEnd::Link | TagEnd::CodeBlock) => inert -= 1,
            Event::Text(text)
                if inert == 0
                    && text
                        .split(' ')
                        .any(|word| word.starts_with('@') && !word.starts_with("@\u{200b}")) =>
            {
                return Err(format!("a mention in {text:?}"));
            }
            Event::Text(text) | Event::Code(text) => shown += &text,
            Event::SoftBreak | Event::End(TagEnd::Paragraph | TagEnd::Item) => shown.push('\n'),
            _ => {}
        }
    }
    Ok(shown)
}

#[test]
fn the_readers_refuse_what_the_platforms_would_misread() {
    for (dialect, text) in [
        (Dialect::TelegramHtml, "a < b"),
        (Dialect::TelegramHtml, "a && b"),
        (Dialect::TelegramHtml, "<b>a"),
        (Dialect::TelegramHtml, "<p>a</p>"),
        (Dialect::TelegramHtml, "<code><b>a</b></code>"),
        (Dialect::MatrixHtml, "<a href=\"javascript:a\">a</a>"),
        (Dialect::Slack, "<!channel>"),
        (Dialect::Slack, "```\na"),
        (Dialect::Discord, "<@&1>"),
        (Dialect::GitHub, "hi @org/team"),
        (Dialect::GitHub, "a <img src=x>"),
    ] {
        assert!(read(dialect, text).is_err(), "{dialect:?} {text}");
    }
}
