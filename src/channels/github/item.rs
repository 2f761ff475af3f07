//! Ids of threads and messages. A message's id starts with its thread's, so a reply finds its place
//! also where a wiring has turned threads off.

use std::{fmt, str::FromStr};

use nacelle_actors::adapter::Failure;
use nacelle_schema::keyword;

keyword! {
    pub enum Kind {
        /// The text with which an issue or pull request was opened
        Opening = "opening",
        Comment = "comment",
        Review = "review",
        /// On a line of a diff
        ReviewComment = "review_comment",
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Item {
    /// Of the issue or pull request.
    pub number: u64,
    /// The first comment of a discussion on a line.
    pub review_thread: Option<u64>,
    pub kind: Kind,
    pub id: u64,
}

impl Item {
    pub fn thread(self) -> String {
        self.review_thread.map_or_else(|| self.number.to_string(), |root| format!("{}.{root}", self.number))
    }

    /// Under its repository. A review has no reactions, so its pull request stands in.
    pub fn path(self) -> String {
        match self.kind {
            Kind::Opening | Kind::Review => format!("issues/{}", self.number),
            Kind::Comment => format!("issues/comments/{}", self.id),
            Kind::ReviewComment => format!("pulls/comments/{}", self.id),
        }
    }
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.thread(), self.kind, self.id)
    }
}

/// A thread's id reads as the opening of that thread.
impl FromStr for Item {
    type Err = Failure;

    fn from_str(text: &str) -> Result<Self, Failure> {
        let read = || {
            let mut pieces = text.split('/');
            let mut thread = pieces.next()?.split('.').map(str::parse::<u64>);
            Some(Self {
                number: thread.next()?.ok()?,
                review_thread: thread.next().transpose().ok()?,
                kind: pieces.next().map_or(Some(Kind::Opening), Kind::from_word)?,
                id: pieces.next().map_or(Some(0), |id| id.parse().ok())?,
            })
        };
        read().ok_or_else(|| Failure::permanent("that is not an issue, a pull request or a comment"))
    }
}
