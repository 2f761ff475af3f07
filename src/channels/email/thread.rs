//! A thread's id: its first mail's `Message-ID` and its subject, which is all that a reply needs.

use std::fmt;

/// What the broker's limit on ids leaves beside the longest `Message-ID`.
const SUBJECT_BYTES: usize = 300;

#[derive(Debug, PartialEq)]
pub struct Thread {
    pub root: String,
    /// Without any `Re:`.
    pub subject: String,
}

impl Thread {
    pub fn new(root: &str, mut subject: &str) -> Self {
        while let Some((prefix, rest)) = subject.split_once(':')
            && ["re", "aw", "sv", "antw"].contains(&prefix.trim().to_lowercase().as_str())
        {
            subject = rest;
        }
        let line = one_line(subject);
        let fitting = line.char_indices().take_while(|(at, c)| at + c.len_utf8() <= SUBJECT_BYTES);
        Self { root: root.to_owned(), subject: fitting.map(|(_, c)| c).collect() }
    }

    pub fn from_id(id: &str) -> Self {
        let (root, subject) = id.split_once(' ').unwrap_or((id, ""));
        Self::new(root, subject)
    }
}

impl fmt::Display for Thread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.root, self.subject)
    }
}

/// Fit for a header: it cannot start another.
pub fn one_line(text: &str) -> String {
    text.replace(char::is_control, " ").split_whitespace().collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replies_share_their_thread_whatever_their_prefixes() {
        let thread = Thread::new("1@a", "Plan: [Q1] 界");
        assert_eq!(Thread::new("1@a", "RE: aw:Re : Plan:\r\n [Q1] 界"), thread);
        assert_eq!(Thread::from_id(&thread.to_string()), thread);
        assert_eq!(Thread::new("1@a", &format!("a{}", "界".repeat(2000))).subject.len(), 298);
    }
}
