//! How each platform writes each element.

use super::escape::{self, BREAK};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    TelegramHtml,
    /// Slack's mrkdwn.
    Slack,
    Discord,
    MatrixHtml,
    WhatsApp,
    GitHub,
    /// No marks at all: for platforms that have none, and when one refuses its own.
    Plain,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Style {
    Bold,
    Italic,
    Struck,
}

fn longest_backticks(text: &str) -> usize {
    text.split(|c| c != '`').map(str::len).max().unwrap_or(0)
}

impl Dialect {
    /// Text that shows as it is.
    pub fn text(self, text: &str) -> String {
        match self {
            Self::TelegramHtml => escape::html(text),
            Self::MatrixHtml => escape::html(&escape::without_pings(text)),
            Self::Slack => escape::html(&Self::WhatsApp.text(text)),
            // Neither has an escape, and three backticks open code wherever they stand.
            Self::WhatsApp => escape::without_pings(text).replace('`', &format!("{BREAK}`{BREAK}")),
            Self::Discord => {
                let prose = |text: &str| escape::backslashed(text, "\\*_~`|[]<");
                escape::around_addresses(&escape::without_pings(text), prose, str::to_owned)
            }
            Self::GitHub => {
                let prose =
                    |text: &str| escape::backslashed(&escape::without_mentions(text), "\\*_~`|[]<&!$");
                escape::around_addresses(text, prose, |address| format!("<{address}>"))
            }
            Self::Plain => escape::without_pings(text),
        }
    }

    pub(super) fn styled(self, style: Style, inner: &str) -> String {
        let pick = |marks: [&'static str; 3]| marks[style as usize];
        let mark = match self {
            Self::TelegramHtml | Self::MatrixHtml => {
                return format!("<{0}>{inner}</{0}>", pick(["b", "i", "s"]));
            }
            Self::Slack | Self::WhatsApp => pick(["*", "_", "~"]),
            Self::Discord | Self::GitHub => pick(["**", "*", "~~"]),
            Self::Plain => "",
        };
        // A mark holds only next to a word, and on some platforms only within a line.
        let marked = |line: &str| match line.trim() {
            "" => line.to_owned(),
            words => line.replacen(words, &format!("{mark}{words}{mark}"), 1),
        };
        inner.split('\n').map(marked).collect::<Vec<_>>().join("\n")
    }

    pub(super) fn code(self, code: &str) -> String {
        match (self, longest_backticks(code)) {
            (Self::TelegramHtml | Self::MatrixHtml, _) => format!("<code>{}</code>", escape::html(code)),
            (Self::Slack, 0) => format!("`{}`", escape::html(code)),
            (Self::Discord | Self::GitHub | Self::WhatsApp, 0) => format!("`{code}`"),
            (Self::GitHub, run) | (Self::Discord, run @ 1) => format!("{0} {code} {0}", "`".repeat(run + 1)),
            _ => self.text(code),
        }
    }

    pub(super) fn code_block(self, language: &str, code: &str) -> String {
        let is_name =
            language.len() <= 32 && language.chars().all(|c| c.is_ascii_alphanumeric() || "+#-_".contains(c));
        let language = if is_name { language } else { "" };
        // These platforms have only the one fence, which the code must not close.
        let fenced = |language: &str, code: &str| {
            let code =
                if code.contains("```") { code.replace('`', &format!("`{BREAK}")) } else { code.to_owned() };
            format!("```{language}\n{code}\n```")
        };
        match self {
            Self::TelegramHtml | Self::MatrixHtml => match language {
                "" => format!("<pre>{}</pre>", escape::html(code)),
                _ => format!("<pre><code class=\"language-{language}\">{}</code></pre>", escape::html(code)),
            },
            Self::Slack => fenced("", &escape::html(code)),
            Self::Discord => fenced(language, code),
            Self::WhatsApp => fenced("", code),
            Self::GitHub => {
                format!("{0}{language}\n{code}\n{0}", "`".repeat(longest_backticks(code).max(2) + 1))
            }
            Self::Plain => self.text(code),
        }
    }

    /// `label` is rendered already.
    pub(super) fn link(self, address: &str, label: &str) -> String {
        let (is_bare, address) = (label == self.text(address), escape::address(address));
        match self {
            Self::TelegramHtml | Self::MatrixHtml => {
                format!("<a href=\"{}\">{label}</a>", escape::html(&address))
            }
            Self::Slack if is_bare => format!("<{}>", escape::html(&address)),
            Self::Slack => format!("<{}|{}>", escape::html(&address), label.replace('\n', " ")),
            _ if is_bare => label.to_owned(),
            Self::Discord | Self::GitHub => format!("[{label}](<{address}>)"),
            Self::WhatsApp | Self::Plain => format!("{label} ({})", self.text(&address)),
        }
    }

    /// Unset where a heading is a bold line.
    pub(super) fn heading_mark(self, level: usize) -> Option<String> {
        match self {
            Self::GitHub => Some("#".repeat(level)),
            Self::Discord => Some("#".repeat(level.min(3))),
            _ => None,
        }
    }

    pub(super) fn bullet(self) -> &'static str {
        if matches!(self, Self::TelegramHtml | Self::Slack) { "• " } else { "- " }
    }

    pub(super) fn rule(self) -> &'static str {
        if self == Self::GitHub { "***" } else { "———" }
    }

    pub(super) fn quote(self, inner: &str) -> String {
        match self {
            Self::TelegramHtml | Self::MatrixHtml => format!("<blockquote>{inner}</blockquote>"),
            _ => format!("> {}", inner.replace('\n', "\n> ")),
        }
    }

    /// Whether a quote or a list item can hold a code block, and a quote another quote. Elsewhere the
    /// marks before each line would become part of the code.
    pub(super) fn nests_blocks(self) -> bool {
        matches!(self, Self::GitHub | Self::Plain)
    }
}
