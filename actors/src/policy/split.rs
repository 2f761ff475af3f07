//! Cutting a long reply into parts that a platform accepts.

use unicode_segmentation::UnicodeSegmentation;

/// The longest message that a platform takes, in the unit that it counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Limit {
    Bytes(usize),
    Chars(usize),
    Utf16(usize),
}

impl Limit {
    pub fn max(self) -> usize {
        let (Self::Bytes(max) | Self::Chars(max) | Self::Utf16(max)) = self;
        max
    }

    fn with_max(self, max: usize) -> Self {
        match self {
            Self::Bytes(_) => Self::Bytes(max),
            Self::Chars(_) => Self::Chars(max),
            Self::Utf16(_) => Self::Utf16(max),
        }
    }

    pub fn measure(self, text: &str) -> usize {
        match self {
            Self::Bytes(_) => text.len(),
            Self::Chars(_) => text.chars().count(),
            Self::Utf16(_) => text.encode_utf16().count(),
        }
    }
}

/// An open code fence: the line that opened it, and the run of marks that closes it.
#[derive(Clone, Copy)]
struct Fence<'a> {
    line: &'a str,
    marks: &'a str,
}

/// The fence that is open after `line`.
fn after_line<'a>(open: Option<Fence<'a>>, line: &'a str) -> Option<Fence<'a>> {
    let line = line.trim();
    let info = line.trim_start_matches(if line.starts_with('~') { '~' } else { '`' });
    let marks = line.strip_suffix(info).filter(|marks| marks.len() >= 3);
    match (open, marks) {
        (Some(fence), Some(marks)) if info.is_empty() && marks.starts_with(fence.marks) => None,
        // A longer opening line would leave a part no room for code.
        (None, Some(marks)) if !info.contains('`') && marks.len() <= 32 => {
            Some(Fence { line: if line.len() <= 32 { line } else { marks }, marks })
        }
        _ => open,
    }
}

/// Cuts after a paragraph, else a line, else a word, else a grapheme. A code block that is cut is
/// closed and opened again; apart from those fences the parts rejoin to the text. There is always a part.
pub fn split(text: &str, limit: Limit) -> Vec<String> {
    parts(text, limit, |_| 0).collect()
}

/// Like [`split`], with each part short enough that `rendered`, its size as sent, fits the limit too.
pub fn parts<'a>(
    text: &'a str,
    limit: Limit,
    rendered: impl Fn(&str) -> usize + 'a,
) -> impl Iterator<Item = String> + 'a {
    /// Room for both fences and some code. No dialect makes a platform's limit of so little.
    const LEAST_ROOM: usize = 80;
    let has_fences = text.contains("```") || text.contains("~~~");
    let mut next = Some(Rest { text, open: None });
    std::iter::from_fn(move || {
        let (rest, mut room) = (next?, limit.max());
        loop {
            let (part, after) = rest.cut(limit.with_max(room), has_fences);
            let size = rendered(&part);
            if size <= limit.max() || room <= LEAST_ROOM {
                next = after;
                return Some(part);
            }
            let taken = limit.measure(&part);
            room = (taken * limit.max() / size * 19 / 20).max(taken / 4).max(LEAST_ROOM);
        }
    })
}

/// The text that is still to be cut.
#[derive(Clone, Copy)]
struct Rest<'a> {
    text: &'a str,
    open: Option<Fence<'a>>,
}

impl Rest<'_> {
    fn cut(self, limit: Limit, has_fences: bool) -> (String, Option<Self>) {
        const CLOSING_ROOM: usize = 33;
        let Self { text: rest, open } = self;
        let opening = open.map_or(String::new(), |fence| format!("{}\n", fence.line));
        let room = limit.max().saturating_sub(limit.measure(&opening));
        if fitting(rest, room, limit).1.is_empty() {
            return (opening + rest, None);
        }
        let (window, _) =
            fitting(rest, room.saturating_sub(if has_fences { CLOSING_ROOM } else { 0 }), limit);
        let (body, after) = rest.split_at(natural_end(window));
        let whole_lines = body.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        let open = whole_lines.fold(open, after_line);
        let newline = if body.ends_with('\n') { "" } else { "\n" };
        let closing = open.map_or(String::new(), |fence| format!("{newline}{}", fence.marks));
        (opening + body + &closing, Some(Self { text: after, open }))
    }
}

/// The whole graphemes that fit, and the rest. A first grapheme that is too long by itself is cut
/// between characters, and at least one character is taken.
fn fitting(text: &str, room: usize, limit: Limit) -> (&str, &str) {
    fn overflow<'a>(mut pieces: impl Iterator<Item = &'a str>, room: usize, limit: Limit) -> Option<usize> {
        let (mut used, mut bytes) = (0, 0);
        pieces.find_map(|piece| {
            used += limit.measure(piece);
            bytes += piece.len();
            (used > room).then_some(bytes - piece.len())
        })
    }
    let Some(by_char) = overflow(text.split_inclusive(|_| true), room, limit) else { return (text, "") };
    let first_unfit = text.split_at(by_char).1.chars().next().map_or(0, char::len_utf8);
    let (window, _) = text.split_at(by_char + first_unfit);
    let by_grapheme = overflow(window.graphemes(true), room, limit).filter(|end| *end > 0);
    text.split_at(by_grapheme.unwrap_or(if by_char > 0 { by_char } else { first_unfit }))
}

/// The best boundary in the window's second half.
fn natural_end(window: &str) -> usize {
    let ends_grapheme = |end: usize| window.grapheme_indices(true).rev().any(|(start, _)| start == end);
    let after_last = |boundary: &str| window.rfind(boundary).map(|at| at + boundary.len());
    let mut ends = ["\n\n", "\n", ". ", "。", " "].into_iter().filter_map(after_last);
    ends.find(|&end| end > window.len() / 2 && (end == window.len() || ends_grapheme(end)))
        .unwrap_or(window.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_cuts_at_the_most_natural_boundary() {
        assert_eq!(split("", Limit::Chars(10)), [""]);
        assert_eq!(split("one two\n\nsix\nten more", Limit::Chars(14)), ["one two\n\n", "six\nten more"]);
        assert_eq!(split("one two three", Limit::Chars(10)), ["one two ", "three"]);
        assert_eq!(split("🙂🙂🙂", Limit::Utf16(5)), ["🙂🙂", "🙂"]);
    }

    #[test]
    fn a_cut_code_block_is_closed_and_reopened() {
        let code = "let x = 1;\n".repeat(820);
        let parts = split(&format!("```rust\n{code}```"), Limit::Utf16(4096));
        assert!(parts.len() == 3 && parts.iter().all(|part| part.len() <= 4096));
        let inner =
            |part: &String| part.strip_prefix("```rust\n").unwrap().strip_suffix("```").unwrap().to_owned();
        assert_eq!(parts.iter().map(inner).collect::<String>(), code);
    }

    #[test]
    fn a_long_opening_line_is_not_repeated() {
        let parts =
            split(&format!("```rust {}\n{}```\nend", "x".repeat(40), "code\n".repeat(30)), Limit::Bytes(150));
        assert!(
            parts.len() == 2 && parts[0].ends_with("code\n```") && parts[1].starts_with("```\ncode"),
            "{parts:?}"
        );
    }

    #[test]
    fn a_part_that_grows_when_rendered_is_cut_shorter() {
        let (text, escaped) = ("a & b ".repeat(500), |part: &str| part.replace('&', "&amp;").len());
        let parts: Vec<_> = parts(&text, Limit::Bytes(1000), escaped).collect();
        assert!(parts.len() <= 6 && parts.iter().all(|part| escaped(part) <= 1000));
        assert_eq!(parts.concat(), text);
    }

    #[test]
    fn parts_fit_rejoin_and_cut_no_grapheme() {
        let pieces =
            ["a", "word ", " \u{301}", "\n", "\r\n", "\n\n", "界", "。", "🙂", "👩‍👩‍👧", "🇩🇪", "e\u{301}"];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let text: String =
                (0..random.usize(..200)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            let max = random.usize(40..120);
            let limit = [Limit::Bytes(max), Limit::Chars(max), Limit::Utf16(max)][random.usize(..3)];
            let parts = split(&text, limit);
            assert!(parts.iter().all(|part| limit.measure(part) <= max), "{limit:?} {parts:?}");
            let graphemes: Vec<_> = parts.iter().flat_map(|part| part.graphemes(true)).collect();
            assert_eq!(graphemes, text.graphemes(true).collect::<Vec<_>>());
        }
    }
}
