//! Bounding text by leaving out its middle, since the start and the end say the most.

use std::{borrow::Cow, collections::VecDeque};

/// Room for the line that says what was left out.
const GAP_NOTE: usize = 48;

/// At most `limit` bytes, unless the limit has no room for the note.
pub fn clip(text: &str, limit: usize) -> Cow<'_, str> {
    if text.len() <= limit {
        return text.into();
    }
    let half = limit.saturating_sub(GAP_NOTE) / 2;
    let head = (0..=half).rev().find_map(|end| text.get(..end)).unwrap_or_default();
    let tail = (text.len() - half..).find_map(|start| text.get(start..)).unwrap_or_default();
    with_gap(head, text.len() - head.len() - tail.len(), tail).into()
}

fn with_gap(head: &str, left_out: usize, tail: &str) -> String {
    format!("{head}\n[… {left_out} bytes left out …]\n{tail}")
}

/// Keeps both ends of a stream, in bounded memory.
pub struct Ends {
    half: usize,
    head: Vec<u8>,
    tail: VecDeque<u8>,
    total: usize,
}

impl Ends {
    pub fn up_to(limit: usize) -> Self {
        Self { half: limit.saturating_sub(GAP_NOTE) / 2, head: Vec::new(), tail: VecDeque::new(), total: 0 }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.total += bytes.len();
        let (head, tail) = bytes.split_at(bytes.len().min(self.half - self.head.len()));
        self.head.extend(head);
        self.tail.extend(tail);
        self.tail.drain(..self.tail.len().saturating_sub(self.half + GAP_NOTE));
    }

    pub fn total(&self) -> usize {
        self.total
    }

    pub fn text(&self) -> String {
        let mut tail = Vec::from(self.tail.clone());
        if self.total == self.head.len() + tail.len() {
            return String::from_utf8_lossy(&[self.head.as_slice(), &tail].concat()).into_owned();
        }
        tail.drain(..GAP_NOTE);
        let left_out = self.total - self.head.len() - tail.len();
        with_gap(&String::from_utf8_lossy(&self.head), left_out, &String::from_utf8_lossy(&tail))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clipping_keeps_both_ends_and_whole_characters() {
        for ascii in ["", "a", "ab", "abc"] {
            let text = format!("{ascii}{}!", "界".repeat(2000));
            let clipped = clip(&text, 200);
            assert!(clipped.len() <= 200 && clipped.contains("bytes left out"), "{clipped}");
            assert!(clipped.starts_with(&format!("{ascii}界")) && clipped.ends_with("界!"), "{clipped}");
        }
        assert_eq!(clip("界界", 6), "界界");
    }

    #[test]
    fn a_stream_is_whole_up_to_the_limit_and_counted_past_it() {
        let text_of = |bytes: usize| {
            let mut ends = Ends::up_to(100);
            (0..bytes).for_each(|index| ends.push(&[b'a' + (index % 26) as u8]));
            ends.text()
        };
        assert_eq!(text_of(100).len(), 100);
        assert!(!text_of(100).contains("left out"));
        let alphabet = "abcdefghijklmnopqrstuvwxyz";
        assert_eq!(text_of(2600), with_gap(alphabet, 2548, alphabet));
    }
}
