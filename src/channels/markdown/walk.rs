//! One pass over the parser's events. Each open element collects its content, and is written into its
//! parent when it ends.

use pulldown_cmark::{CodeBlockKind, Event, Tag};

use super::dialect::{Dialect, Style};

/// Elements nested deeper keep their text and lose their marks.
const MAX_DEPTH: usize = 24;
/// A line break in code, which indenting and quoting pass over. The parser lets no NUL through.
const CODE_NEWLINE: &str = "\0";

#[derive(Default)]
struct Element<'a> {
    /// Unset for the document.
    tag: Option<Tag<'a>>,
    content: String,
    /// What separates the next inline content from a block before it.
    gap: &'static str,
    items: u64,
    rows: Vec<Vec<String>>,
}

struct Walk<'a> {
    dialect: Dialect,
    current: Element<'a>,
    outer: Vec<Element<'a>>,
    too_deep: usize,
}

pub(super) fn write(events: Vec<Event<'_>>, dialect: Dialect) -> String {
    let mut walk = Walk { dialect, current: Element::default(), outer: Vec::new(), too_deep: 0 };
    events.into_iter().for_each(|event| walk.take(event));
    walk.current.content.replace(CODE_NEWLINE, "\n")
}

impl<'a> Walk<'a> {
    fn is_in(&self, wanted: impl Fn(&Tag<'a>) -> bool) -> bool {
        self.outer.iter().chain([&self.current]).filter_map(|element| element.tag.as_ref()).any(wanted)
    }

    /// A table that becomes a code block can hold no marks.
    fn inline_dialect(&self) -> Dialect {
        let is_plain = self.dialect != Dialect::GitHub && self.is_in(|tag| matches!(tag, Tag::Table(_)));
        if is_plain { Dialect::Plain } else { self.dialect }
    }

    fn take(&mut self, event: Event<'a>) {
        let dialect = self.inline_dialect();
        match event {
            Event::Start(_) if self.outer.len() >= MAX_DEPTH => self.too_deep += 1,
            Event::End(_) if self.too_deep > 0 => {
                self.too_deep -= 1;
                self.current.gap = " ";
            }
            Event::Start(tag) => {
                let element = Element { tag: Some(tag), ..Element::default() };
                self.outer.push(std::mem::replace(&mut self.current, element));
            }
            Event::End(_) => {
                let parent = self.outer.pop().unwrap_or_default();
                let element = std::mem::replace(&mut self.current, parent);
                self.close(element);
            }
            Event::Text(code) if matches!(self.current.tag, Some(Tag::CodeBlock(_))) => self.inline(&code),
            // An entity can hide a line break in text, behind which a block could start.
            Event::Text(text) => self.inline(&dialect.text(&text.replace(['\n', '\r'], " "))),
            Event::Code(code) => self.inline(&dialect.code(&code)),
            Event::HardBreak => self.inline("\n"),
            Event::Rule => self.block(dialect.rule()),
            // The rest are turned into the above, or belong to extensions that are off.
            _ => {}
        }
    }

    fn inline(&mut self, text: &str) {
        self.current.content.extend([std::mem::take(&mut self.current.gap), text]);
    }

    fn block(&mut self, text: &str) {
        if !text.trim().is_empty() {
            let gap = if matches!(self.current.tag, Some(Tag::List(_) | Tag::Item)) { "\n" } else { "\n\n" };
            self.current.gap = if self.current.content.is_empty() { "" } else { gap };
            self.inline(text);
            self.current.gap = gap;
        }
    }

    fn code_block(&mut self, language: &str, code: &str) {
        if !code.trim().is_empty() {
            let block = self.dialect.code_block(language, code.strip_suffix('\n').unwrap_or(code));
            self.block(&block.replace('\n', if self.dialect.nests_blocks() { "\n" } else { CODE_NEWLINE }));
        }
    }

    fn styled(&self, style: Style, content: String) -> String {
        let repeats = |tag: &Tag<'_>| match tag {
            Tag::Heading { .. } | Tag::Strong => style == Style::Bold,
            Tag::Emphasis => style == Style::Italic,
            Tag::Strikethrough => style == Style::Struck,
            _ => false,
        };
        if content.is_empty() || self.is_in(repeats) {
            content
        } else {
            self.inline_dialect().styled(style, &content)
        }
    }

    fn close(&mut self, Element { tag, content, mut rows, .. }: Element<'a>) {
        let (dialect, Some(tag)) = (self.inline_dialect(), tag) else { return };
        match tag {
            Tag::Strong => self.inline(&self.styled(Style::Bold, content)),
            Tag::Emphasis => self.inline(&self.styled(Style::Italic, content)),
            Tag::Strikethrough => self.inline(&self.styled(Style::Struck, content)),
            Tag::Link { dest_url, .. } => self.inline(&dialect.link(&dest_url, &content)),
            Tag::Heading { level, .. } => self.block(&match dialect.heading_mark(level as usize) {
                Some(mark) => format!("{mark} {}", content.replace('\n', " ")),
                None => self.styled(Style::Bold, content),
            }),
            Tag::BlockQuote(_)
                if dialect.nests_blocks() || !self.is_in(|tag| matches!(tag, Tag::BlockQuote(_))) =>
            {
                self.block(&dialect.quote(&content));
            }
            Tag::CodeBlock(CodeBlockKind::Indented) => self.code_block("", &content),
            Tag::CodeBlock(CodeBlockKind::Fenced(info)) => {
                self.code_block(info.split([' ', ',']).next().unwrap_or_default(), &content);
            }
            Tag::Item => self.item(&content),
            Tag::TableCell => self.current.rows.push(vec![content]),
            Tag::TableHead | Tag::TableRow => self.current.rows.push(rows.concat()),
            Tag::Table(columns) if dialect == Dialect::GitHub => {
                rows.insert(rows.len().min(1), vec!["---".to_owned(); columns.len()]);
                let lines: Vec<_> = rows.iter().map(|row| format!("| {} |", row.join(" | "))).collect();
                self.block(&lines.join("\n"));
            }
            Tag::Table(_) => self.code_block("", &aligned(&rows)),
            _ => self.block(&content),
        }
    }

    fn item(&mut self, content: &str) {
        let marker = match self.current.tag {
            Some(Tag::List(Some(first))) => format!("{}. ", first + self.current.items),
            _ => self.dialect.bullet().to_owned(),
        };
        self.current.items += 1;
        let indent = format!("\n{}", " ".repeat(marker.chars().count()));
        self.block(&(marker + &content.replace('\n', &indent)));
    }
}

fn aligned(rows: &[Vec<String>]) -> String {
    /// One long cell must not pad every other row to its length.
    const MAX_WIDTH: usize = 40;
    let width = |column: usize| {
        let cells = rows.iter().filter_map(|row| row.get(column));
        cells.map(|cell| cell.chars().count()).max().unwrap_or(0).min(MAX_WIDTH)
    };
    let widths: Vec<_> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells: Vec<_> = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        cells.join(" | ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}
