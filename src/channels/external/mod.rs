//! Any other platform, as a program that speaks JSON lines on its standard input and output.

mod program;
mod protocol;

use std::{
    collections::BTreeMap,
    num::NonZero,
    sync::{Arc, Weak},
    time::Duration,
};

use async_trait::async_trait;
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use nacelle_actors::{
    adapter::{Adapter, Capabilities, Failure, Operation, Part, Threads},
    channel::Intake,
    policy::split::Limit,
};
use nacelle_schema::{Result, ids::check_name, refuse};
use serde::Deserialize;
use tokio::sync::watch;

use self::{
    program::{Line, Program, Secret, ended},
    protocol::{Content, File, Notification, Request},
};
use super::{
    Platform, Site,
    markdown::{Dialect, render},
};

const TYPING_EVERY: Duration = Duration::from_secs(4);
/// Below this, a split code block has no room between its fences.
const MIN_CHARS: usize = 100;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The program and its arguments. No shell reads them.
    command: Vec<String>,
    /// What its users' ids start with. Unset: the instance.
    platform: Option<String>,
    /// Each variable that it gets, and the one in `.env` that has the value.
    #[serde(default)]
    secrets: BTreeMap<String, String>,
    #[serde(default)]
    format: Format,
    max_chars: Option<NonZero<usize>>,
    #[serde(default)]
    can: Vec<Ability>,
}

#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Format {
    #[default]
    Plain,
    Html,
    /// As the agent wrote it, so the program must make it safe.
    Markdown,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Ability {
    Threads,
    Edits,
    Reactions,
    Buttons,
    Typing,
    Direct,
}

impl Platform for Settings {
    fn open(&self, site: &mut Site<'_>) -> Result<Arc<dyn Adapter>> {
        let Some((executable, arguments)) = self.command.split_first() else {
            refuse!(Invalid, "`command` is empty: list the program, then its arguments");
        };
        self.platform.iter().try_for_each(|platform| check_name(platform))?;
        if self.max_chars.is_some_and(|max| max.get() < MIN_CHARS) {
            refuse!(Invalid, "`max_chars` must be at least {MIN_CHARS}");
        }
        let secrets = self.secrets.iter().map(|(name, source)| {
            Ok(Secret { name: name.clone(), source: source.clone(), value: site.secret(source)? })
        });
        let program = Program {
            secrets: secrets.collect::<Result<_>>()?,
            instance: site.instance.to_owned(),
            executable: executable.clone(),
            arguments: arguments.to_vec(),
            folder: site.folder(),
        };
        let can = |ability| self.can.contains(&ability);
        let capabilities = Capabilities {
            threads: if can(Ability::Threads) { Threads::OnByDefault } else { Threads::Unsupported },
            edits: can(Ability::Edits),
            reactions: can(Ability::Reactions),
            buttons: can(Ability::Buttons),
            typing: can(Ability::Typing).then_some(TYPING_EVERY),
            limit: self.max_chars.map(|max| Limit::Chars(max.get())),
            measure: match self.format {
                Format::Plain => Some(|text| render(text, Dialect::Plain).chars().count()),
                Format::Html => Some(|text| render(text, Dialect::MatrixHtml).chars().count()),
                Format::Markdown => None,
            },
            ..Capabilities::default()
        };
        let (format, opens_direct, line) = (self.format, can(Ability::Direct), watch::Sender::default());
        Ok(Arc::new(External { program, capabilities, format, opens_direct, line }))
    }

    fn channel_type<'a>(&'a self, instance: &'a str) -> Option<&'a str> {
        Some(self.platform.as_deref().unwrap_or(instance))
    }
}

struct External {
    program: Program,
    capabilities: Capabilities,
    format: Format,
    opens_direct: bool,
    line: watch::Sender<Weak<Line>>,
}

impl External {
    fn line(&self) -> Result<Arc<Line>, Failure> {
        self.line.borrow().upgrade().ok_or_else(ended)
    }

    async fn value(&self, request: Request) -> Result<String, Failure> {
        let value = self.line()?.ask(request).await?;
        value.ok_or_else(|| Failure::permanent("the channel's program gave a result without `value`"))
    }

    fn content(&self, part: Part) -> Content {
        let text = match self.format {
            Format::Plain => render(&part.text, Dialect::Plain),
            Format::Html => render(&part.text, Dialect::MatrixHtml),
            Format::Markdown => part.text,
        };
        let files = part.files.into_iter().map(|file| File { name: file.name, path: file.path }).collect();
        let Part { key, chat, thread, agent, card, extra, .. } = part;
        Content { key, chat, thread, agent, text, files, card, extra }
    }
}

#[async_trait]
impl Adapter for External {
    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    async fn run(&self, intake: Intake) -> Failure {
        let (line, outgoing) = Line::new();
        let line = Arc::new(line);
        self.line.send_replace(Arc::downgrade(&line));
        self.program.run(&intake, &line, outgoing).await
    }

    async fn deliver(&self, part: Part) -> Result<String, Failure> {
        let key = part.key.clone();
        let request = match part.operation.clone() {
            Operation::Post { in_reply_to } => Request::Post { in_reply_to, content: self.content(part) },
            Operation::Edit { message } => Request::Edit { message, content: self.content(part) },
            Operation::React { message, emoji } => Request::React { chat: part.chat, message, emoji },
        };
        Ok(self.line()?.ask(request).await?.unwrap_or(key))
    }

    async fn fetch(&self, reference: &str) -> Result<Bytes, Failure> {
        let data = self.value(Request::Fetch { reference: reference.to_owned() }).await?;
        let bytes = BASE64_STANDARD.decode(data);
        bytes.map(Bytes::from).map_err(|_| Failure::permanent("the channel's program did not send base64"))
    }

    async fn open_direct(&self, handle: &str) -> Result<String, Failure> {
        if !self.opens_direct {
            return Err(Failure::permanent("this channel's `can` does not list \"direct\""));
        }
        self.value(Request::OpenDirect { user: handle.to_owned() }).await
    }

    async fn typing(&self, chat: &str, thread: Option<&str>) -> Result<(), Failure> {
        self.line()?
            .send(Notification::Typing { chat: chat.to_owned(), thread: thread.map(str::to_owned) })
            .await
    }
}
