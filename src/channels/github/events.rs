//! From GitHub's webhooks to events.

use async_trait::async_trait;
use http::HeaderMap;
use nacelle_actors::{adapter::Event, channel::Intake};
use nacelle_schema::message::Quote;
use pulldown_cmark::{Event as Markdown, Parser, Tag, TagEnd, TextMergeStream};
use serde::Deserialize;

use super::item::{Item, Kind};
use crate::channels::webhook::Receiver;

pub struct Events {
    pub login: String,
}

#[derive(Deserialize)]
struct Payload {
    action: String,
    repository: Repository,
    #[serde(alias = "pull_request")]
    issue: Issue,
    #[serde(alias = "review")]
    comment: Option<Writing>,
}

#[derive(Deserialize)]
struct Repository {
    full_name: String,
}

#[derive(Deserialize)]
struct Issue {
    number: u64,
    title: String,
    html_url: String,
    #[serde(flatten)]
    opening: Writing,
}

#[derive(Deserialize)]
struct Writing {
    id: u64,
    user: Option<User>,
    body: Option<String>,
    in_reply_to_id: Option<u64>,
    path: Option<String>,
    diff_hunk: Option<String>,
}

#[derive(Deserialize)]
struct User {
    id: u64,
    login: String,
    #[serde(rename = "type")]
    kind: String,
}

#[async_trait]
impl Receiver for Events {
    async fn events(&self, headers: &HeaderMap, body: &[u8], _: &Intake) -> Result<Vec<Event>, String> {
        if body.starts_with(b"payload=") {
            return Err("set the webhook's content type to application/json".into());
        }
        let (kind, action) = match headers.get("x-github-event").map_or(&b""[..], |name| name.as_bytes()) {
            b"issues" | b"pull_request" => (Kind::Opening, "opened"),
            b"issue_comment" => (Kind::Comment, "created"),
            b"pull_request_review" => (Kind::Review, "submitted"),
            b"pull_request_review_comment" => (Kind::ReviewComment, "created"),
            _ => return Ok(Vec::new()),
        };
        let payload: Payload = serde_json::from_slice(body).map_err(|error| error.to_string())?;
        Ok(self.event(kind, &payload).filter(|_| payload.action == action).into_iter().collect())
    }
}

impl Events {
    fn event(&self, kind: Kind, Payload { repository, issue, comment, .. }: &Payload) -> Option<Event> {
        let writing = if kind == Kind::Opening { &issue.opening } else { comment.as_ref()? };
        let is_person = |user: &&User| user.kind != "Bot" && !user.login.eq_ignore_ascii_case(&self.login);
        let user = writing.user.as_ref().filter(is_person)?;
        let body = writing.body.as_deref().filter(|body| !body.trim().is_empty());
        let body = body.or((kind == Kind::Opening).then_some(&issue.title))?.trim();
        let review_thread =
            (kind == Kind::ReviewComment).then(|| writing.in_reply_to_id.unwrap_or(writing.id));
        let item = Item { number: issue.number, review_thread, kind, id: writing.id };
        let context = match (&writing.path, &writing.diff_hunk) {
            (Some(path), Some(hunk)) => format!("{path}\n{hunk}"),
            _ => issue.opening.body.clone().filter(|_| kind != Kind::Opening).unwrap_or_default(),
        };
        let addressed = body.strip_prefix('@').and_then(|rest| self.after_login(rest));
        let addressed = addressed.map(|rest| rest.trim_start_matches([':', ',']).trim_start());
        Some(Event {
            id: item.to_string(),
            chat: repository.full_name.to_lowercase(),
            chat_name: Some(repository.full_name.clone()),
            thread: Some(item.thread()),
            // A login can be given up and then taken by someone else.
            sender: user.id.to_string(),
            sender_name: Some(user.login.clone()),
            text: addressed.filter(|rest| !rest.is_empty()).unwrap_or(body).to_owned(),
            mention: self.is_mentioned(body),
            quote: Some(Quote {
                sender: issue.opening.user.as_ref().map(|author| author.login.clone()),
                text: format!("#{} {}\n{}\n\n{context}", issue.number, issue.title, issue.html_url),
            }),
            ..Event::default()
        })
    }

    /// The rest of a text that starts with the bot's whole login.
    fn after_login<'a>(&self, text: &'a str) -> Option<&'a str> {
        let (name, rest) = text.split_at_checked(self.login.len())?;
        let goes_on = rest.starts_with(|c: char| c.is_ascii_alphanumeric() || "-_/".contains(c));
        (name.eq_ignore_ascii_case(&self.login) && !goes_on).then_some(rest)
    }

    /// The payload does not say, so this follows GitHub: code mentions nobody. A quotation does not
    /// count either, or quoting a request would repeat it.
    fn is_mentioned(&self, markdown: &str) -> bool {
        let mentions = |text: &str| {
            text.match_indices('@').map(|(at, _)| text.split_at(at)).any(|(before, rest)| {
                !before.ends_with(|c: char| c.is_ascii_alphanumeric() || c == '/')
                    && rest.strip_prefix('@').and_then(|rest| self.after_login(rest)).is_some()
            })
        };
        let mut depth = 0;
        TextMergeStream::new(Parser::new(markdown)).any(|event| {
            match event {
                Markdown::Start(Tag::CodeBlock(_) | Tag::BlockQuote(_)) => depth += 1,
                Markdown::End(TagEnd::CodeBlock | TagEnd::BlockQuote(_)) => depth -= 1,
                Markdown::Text(text) => return depth == 0 && mentions(&text),
                _ => {}
            }
            false
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mention_is_the_whole_login_in_prose() {
        let events = Events { login: "my-bot".into() };
        for text in ["@my-bot hi", "so, @My-Bot?", "> old\n\n**@my-bot**", "界@my-bot界"] {
            assert!(events.is_mentioned(text), "{text}");
        }
        for text in [
            "my-bot",
            "@my-bots",
            "@my-bot/team",
            "a@my-bot",
            "`@my-bot`",
            "    @my-bot",
            "> @my-bot",
            "@界界界",
        ] {
            assert!(!events.is_mentioned(text), "{text}");
        }
    }
}
