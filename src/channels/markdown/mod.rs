//! An agent's Markdown in each platform's own markup.
//!
//! The text is parsed and written anew, so nothing in it passes as markup that the parser did not see:
//! raw HTML shows as text, only web and mail addresses become links, and no mention reaches a room.

mod dialect;
mod escape;
mod walk;

use pulldown_cmark::{CowStr, Event, Options, Parser, Tag, TagEnd, TextMergeStream};

pub use self::{dialect::Dialect, escape::unescape_html};

/// Never blank, unless the Markdown is.
pub fn render(markdown: &str, dialect: Dialect) -> String {
    let events = events(markdown);
    let is_visible = |event: &Event<'_>| match event {
        Event::Text(text) | Event::Code(text) => !text.trim().is_empty(),
        _ => false,
    };
    if !events.iter().any(is_visible) {
        return dialect.text(markdown.trim());
    }
    match dialect {
        Dialect::MatrixHtml => html(events),
        _ => walk::write(events, dialect),
    }
}

/// The parser's events, with raw HTML as text, and with no image and no link that is unfit to follow.
fn events(markdown: &str) -> Vec<Event<'_>> {
    let parser = Parser::new_ext(markdown, Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH);
    let mut definitions: Vec<_> = parser.reference_definitions().iter().collect();
    definitions.sort_by_key(|(_, definition)| definition.span.start);
    let mut unused: Vec<_> = definitions
        .into_iter()
        .map(|(label, definition)| (label.to_owned(), definition.dest.to_string()))
        .collect();

    let (mut events, mut links) = (Vec::new(), Vec::<Link<'_>>::new());
    for event in parser {
        match event {
            Event::Start(Tag::Link { link_type, dest_url, .. } | Tag::Image { link_type, dest_url, .. }) => {
                unused.retain(|(_, address)| *address != *dest_url);
                let live = escape::is_link(&dest_url) && !links.iter().any(|outer| outer.live);
                if live {
                    let (dest_url, title, id) = (dest_url.clone(), "".into(), "".into());
                    events.push(Event::Start(Tag::Link { link_type, dest_url, title, id }));
                }
                links.push(Link { address: dest_url, live, label: events.len() });
            }
            Event::End(TagEnd::Link | TagEnd::Image) => {
                links.pop().into_iter().for_each(|link| link.end(&mut events))
            }
            Event::Start(Tag::HtmlBlock) => events.push(Event::Start(Tag::Paragraph)),
            Event::End(TagEnd::HtmlBlock) => {
                events.pop_if(|last| *last == Event::HardBreak);
                events.push(Event::End(TagEnd::Paragraph));
            }
            Event::Html(html) | Event::InlineHtml(html) => {
                for line in html.split_inclusive('\n') {
                    events.push(Event::Text(line.trim_end_matches(['\r', '\n']).to_owned().into()));
                    events.extend(line.ends_with('\n').then_some(Event::HardBreak));
                }
            }
            // In a chat, a line ends where it was ended.
            Event::SoftBreak => events.push(Event::HardBreak),
            other => events.push(other),
        }
    }
    // Agents list their sources in this form, with nothing that refers to them.
    for (label, address) in unused {
        let line = Event::Text(format!("[{label}]: {address}").into());
        events.extend([Event::Start(Tag::Paragraph), line, Event::End(TagEnd::Paragraph)]);
    }
    TextMergeStream::new(events.into_iter()).collect()
}

struct Link<'a> {
    address: CowStr<'a>,
    /// Otherwise its address is shown beside its label.
    live: bool,
    /// Where its label starts among the events.
    label: usize,
}

impl<'a> Link<'a> {
    fn end(self, events: &mut Vec<Event<'a>>) {
        let address = Event::Text(self.address.replace(char::is_control, " ").into());
        match events.get(self.label..).unwrap_or_default() {
            [] => events.push(address),
            [label] if *label == address => {}
            _ if self.live || self.address.is_empty() => {}
            _ => events.extend([Event::Text(" (".into()), address, Event::Text(")".into())]),
        }
        events.extend(self.live.then_some(Event::End(TagEnd::Link)));
    }
}

fn html(events: Vec<Event<'_>>) -> String {
    let mut in_code = false;
    let events = events.into_iter().map(|event| {
        in_code =
            matches!(event, Event::Start(Tag::CodeBlock(_))) || (in_code && matches!(event, Event::Text(_)));
        match event {
            Event::Text(text) if !in_code => Event::Text(escape::without_pings(&text).into()),
            other => other,
        }
    });
    let mut html = String::new();
    pulldown_cmark::html::push_html(&mut html, events);
    html.trim_end().to_owned()
}

#[cfg(test)]
mod tests {
    use super::{Dialect::*, *};

    #[test]
    fn each_dialect_has_its_own_marks() {
        let text = "# Plan\n\n**a** *b* ~~c~~ `d<` [e](https://x.test/?f&g)\n\n1. one\n   - two\n\n> said\n\n```rs\n1 < 2\n```";
        for (dialect, expected) in [
            (
                TelegramHtml,
                "<b>Plan</b>\n\n<b>a</b> <i>b</i> <s>c</s> <code>d&lt;</code> <a href=\"https://x.test/?f&amp;g\">e</a>\n\n\
                 1. one\n   • two\n\n<blockquote>said</blockquote>\n\n<pre><code class=\"language-rs\">1 &lt; 2</code></pre>",
            ),
            (
                Slack,
                "*Plan*\n\n*a* _b_ ~c~ `d&lt;` <https://x.test/?f&amp;g|e>\n\n1. one\n   • two\n\n> said\n\n```\n1 &lt; 2\n```",
            ),
            (
                Discord,
                "# Plan\n\n**a** *b* ~~c~~ `d<` [e](<https://x.test/?f&g>)\n\n1. one\n   - two\n\n> said\n\n```rs\n1 < 2\n```",
            ),
            (
                WhatsApp,
                "*Plan*\n\n*a* _b_ ~c~ `d<` e (https://x.test/?f&g)\n\n1. one\n   - two\n\n> said\n\n```\n1 < 2\n```",
            ),
            (Plain, "Plan\n\na b c d< e (https://x.test/?f&g)\n\n1. one\n   - two\n\n> said\n\n1 < 2"),
        ] {
            assert_eq!(render(text, dialect), expected, "{dialect:?}");
        }
        assert_eq!(render(text, GitHub), render(text, Discord));
        assert_eq!(render("*a*\nb", MatrixHtml), "<p><em>a</em><br />\nb</p>");
    }

    #[test]
    fn a_table_is_aligned_where_there_are_none() {
        let table = "| name | n |\n|---|---|\n| **ann** | 10 |";
        assert_eq!(render(table, TelegramHtml), "<pre>name | n\nann  | 10</pre>");
        assert_eq!(render(table, GitHub), "| name | n |\n| --- | --- |\n| **ann** | 10 |");
    }

    #[test]
    fn text_is_neither_markup_nor_a_ping() {
        for (text, dialect, expected) in [
            ("<b>x</b> [y](tg://user?id=1)", TelegramHtml, "&lt;b&gt;x&lt;/b&gt; y (tg://user?id=1)"),
            ("a <!channel> [x](!here) @here", Slack, "a &lt;!channel&gt; x (!here) @\u{200b}here"),
            (
                "@everyone <@&1> \\*a\\* https://x.test/a_b",
                Discord,
                "@\u{200b}everyone \\<@&1> \\*a\\* https://x.test/a_b",
            ),
            ("&#64;org/team <img src=x> a@b.test", GitHub, "@\u{200b}org/team \\<img src=x> a@b.test"),
            ("@room [a](javascript:b) <i>", MatrixHtml, "<p>@\u{200b}room a (javascript:b) &lt;i&gt;</p>"),
            ("see\n\n[1]: https://x.test", Plain, "see\n\n[1]: https://x.test"),
            ("```", TelegramHtml, "```"),
        ] {
            assert_eq!(render(text, dialect), expected);
        }
    }
}
