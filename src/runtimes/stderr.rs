//! The end of a sandbox's standard error, which says why it ended.

use std::{collections::VecDeque, fmt::Display};

const KEPT: usize = 2000;

#[derive(Default)]
pub struct Tail(VecDeque<u8>);

impl Tail {
    pub fn push(&mut self, bytes: &[u8]) {
        self.0.extend(bytes);
        self.0.drain(..self.0.len().saturating_sub(KEPT));
    }

    /// One line without control characters, since the sandbox chose the text and a terminal may show it.
    pub fn after(mut self, status: impl Display) -> String {
        let text = String::from_utf8_lossy(self.0.make_contiguous()).replace(char::is_control, " ");
        match text.trim() {
            "" => status.to_string(),
            text => format!("{text} ({status})"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endless_output_leaves_one_short_line() {
        let mut tail = Tail::default();
        tail.push("界".repeat(2000).as_bytes());
        tail.push(b"\x1b[2J\nlast words\n");
        let line = tail.after("exit status 1");
        assert!(line.ends_with("界 [2J last words (exit status 1)") && line.len() < KEPT + 30, "{line}");
    }
}
