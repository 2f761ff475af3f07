//! The terminal channel: the broker's side of `ncl chat`. Each agent has one chat, named by its folder.

use std::{fs::File, sync::Arc};

use async_trait::async_trait;
use nacelle_actors::{
    Hub,
    adapter::{Adapter, Capabilities, Event, Failure, Part, Presence},
    blocking,
    channel::Intake,
    home::Home,
    registry::Registry,
    router::{Disposition, Receipt},
    session::Ending,
    store::{chats, files},
};
use nacelle_schema::{
    Result, Timestamp, UserId,
    entities::{Agent, Chat, UnknownSenderPolicy, Wiring},
    keyword,
    message::Outcome,
};
use rusqlite::Connection;
use serde::{Deserialize, Serialize};

use super::transcript::{Entry, EntryFile, Signal, Transcript, Which};
use crate::{
    arguments,
    command::{Call, Commands},
    resources::seed::FIRST_AGENT,
};

pub const CHANNEL: &str = "cli";
const OPERATOR: &str = "operator";

pub fn operator() -> Result<UserId> {
    UserId::new(CHANNEL, OPERATOR)
}

/// Gives the agent its terminal chat, unless it has one.
pub fn wire(db: &Connection, agent: &Agent, now: Timestamp) -> Result<()> {
    let chat = Chat {
        name: Some(if agent.folder.as_str() == FIRST_AGENT {
            "terminal".into()
        } else {
            format!("terminal-{}", agent.folder)
        }),
        peer: Some(operator()?),
        // Whoever can open the socket is the operator, whatever their roles.
        unknown_sender_policy: UnknownSenderPolicy::Public,
        ..chats::new(CHANNEL, CHANNEL, agent.folder.as_str(), now)
    };
    let chat = chats::ensure(db, chat)?;
    chats::ensure_wired(db, &chat, &Wiring::new(chat.id.clone(), agent.id.clone(), now).always())
}

pub struct Terminal {
    transcript: Transcript,
    intake: Intake,
}

impl Terminal {
    pub fn start(hub: &Hub) -> Result<Self> {
        let transcript = Transcript::open(hub, CHANNEL)?;
        let adapter = TerminalAdapter { transcript: transcript.clone(), home: hub.home.clone() };
        Ok(Self { transcript, intake: hub.add_channel(CHANNEL, CHANNEL, Arc::new(adapter)) })
    }

    pub fn install(&self, registry: &mut Registry) {
        self.transcript.install(registry);
    }
}

struct TerminalAdapter {
    transcript: Transcript,
    home: Home,
}

#[async_trait]
impl Adapter for TerminalAdapter {
    fn capabilities(&self) -> Capabilities {
        Transcript::capabilities()
    }

    async fn run(&self, intake: Intake) -> Failure {
        intake.connected();
        std::future::pending().await
    }

    async fn deliver(&self, part: Part) -> Result<String, Failure> {
        let mut saved = Vec::new();
        for (number, file) in part.files.iter().cloned().enumerate() {
            let dir = self.home.root().join("received").join(format!("{:.8}-{number}", part.key));
            let path = dir.join(&file.name);
            saved.push(EntryFile::Saved { name: file.name, path: path.clone() });
            let copy = move || {
                files::create_dir(&dir)?;
                std::fs::copy(file.path, &path)?;
                File::open(path)?.sync_all().and_then(|()| files::sync_dir(&dir))
            };
            blocking(copy).await.map_err(Failure::unclassified)?;
        }
        Ok(self.transcript.append(part, saved).await?)
    }

    fn show(&self, chat: &str, thread: Option<&str>, presence: Presence) {
        self.transcript.show(chat, thread, presence);
    }
}

pub fn declare(commands: &mut Commands) {
    commands.verb("chat", "", chat).hidden();
    commands.verb("chat follow", "", follow).hidden();
}

arguments! {
    struct Say {
        text: String,
        group: Option<String>,
    }

    struct Follow {
        group: Option<String>,
    }
}

/// An event line of `chat` and `chat follow`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChatEvent {
    Message(Box<Entry>),
    Presence(Presence),
}

keyword! {
    pub enum TurnOutcome {
        Silent = "silent",
        Answered = "answered",
        Failed = "failed",
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TurnEnd {
    pub outcome: TurnOutcome,
    /// Why it failed, where no message has said so.
    pub reason: Option<String>,
}

/// Returns the chat's platform id. The first message to an agent wires its chat.
async fn open_chat(call: &Call, group: Option<&str>) -> Result<String> {
    let (agent, now) = (call.agent(Some(group.unwrap_or(FIRST_AGENT)))?, call.now());
    let chat = agent.folder.to_string();
    if call.hub().directory.chat_at(CHANNEL, &chat).is_none_or(|entry| entry.rules.is_empty()) {
        call.write(move |db| wire(db, &agent, now)).await?;
    }
    Ok(chat)
}

/// Sends the entries after `cursor` that `wanted` accepts, and marks them as shown.
async fn relay(
    call: &Call,
    chat: &str,
    cursor: &mut i64,
    which: Which,
    wanted: impl Fn(&Entry) -> bool,
) -> Result<()> {
    let transcript = &call.app.terminal.transcript;
    loop {
        let page = transcript.page(chat, *cursor, which).await?;
        let Some(last) = page.last() else { return Ok(()) };
        *cursor = last.cursor;
        for entry in page.into_iter().filter(&wanted) {
            let shown = entry.cursor;
            call.emit(&ChatEvent::Message(Box::new(entry))).await?;
            transcript.mark_shown(shown).await?;
        }
    }
}

/// One turn. It shows only its own replies, so that a script's output is clean.
async fn chat(call: Call, args: Say) -> Result<TurnEnd> {
    let (terminal, chat) = (&call.app.terminal, open_chat(&call, args.group.as_deref()).await?);
    let (mut listener, mut cursor) =
        (terminal.transcript.listen(&chat), terminal.transcript.last_cursor().await?);
    let id = uuid::Uuid::now_v7().to_string();
    let event = Event {
        id: id.clone(),
        chat: chat.clone(),
        sender: OPERATOR.into(),
        text: args.text,
        direct: true,
        ..Event::default()
    };
    let mut end = std::pin::pin!(turn_end(call.hub(), terminal.intake.submit(event).await?));
    let own =
        |entry: &Entry| entry.in_reply_to.as_ref().map_or(entry.agent.is_some(), |answered| *answered == id);
    loop {
        tokio::select! {
            biased;
            signal = listener.next() => match signal {
                Signal::Delivered => relay(&call, &chat, &mut cursor, Which::All, own).await?,
                Signal::Presence { presence, .. } => call.emit(&ChatEvent::Presence(presence)).await?,
            },
            end = &mut end => return relay(&call, &chat, &mut cursor, Which::All, own).await.and(end),
            () = call.abandoned() => return Ok(TurnEnd { outcome: TurnOutcome::Silent, reason: None }),
        }
    }
}

async fn turn_end(hub: &Hub, receipt: Receipt) -> Result<TurnEnd> {
    if matches!(receipt.outcome, Disposition::Dropped | Disposition::AwaitingApproval) {
        let reason = format!(
            "no agent took the message ({}): see `ncl wirings list`",
            receipt.reason.unwrap_or_default()
        );
        return Ok(TurnEnd { outcome: TurnOutcome::Failed, reason: Some(reason) });
    }
    let mut end = TurnEnd { outcome: TurnOutcome::Silent, reason: None };
    for (address, awaited) in receipt.awaited {
        end.outcome = end.outcome.max(match hub.session(address).watch(awaited).await? {
            Ending::Settled(Outcome::Answered) => TurnOutcome::Answered,
            Ending::Settled(Outcome::Silent | Outcome::Stopped | Outcome::Gated) => TurnOutcome::Silent,
            Ending::Settled(Outcome::Failed | Outcome::ScriptFailed) => TurnOutcome::Failed,
            Ending::Delayed => {
                let problems = hub.snapshot().await?.problems.into_iter();
                let causes: Vec<_> =
                    problems.map(|problem| format!("{}: {}", problem.subject, problem.cause)).collect();
                end.reason = Some(causes.join("\n"));
                TurnOutcome::Failed
            }
        });
    }
    Ok(end)
}

/// All that no terminal has shown, and then whatever arrives, until the client leaves.
async fn follow(call: Call, args: Follow) -> Result<()> {
    let chat = open_chat(&call, args.group.as_deref()).await?;
    let (mut listener, mut cursor) = (call.app.terminal.transcript.listen(&chat), 0);
    loop {
        relay(&call, &chat, &mut cursor, Which::Unread, |_| true).await?;
        tokio::select! {
            () = async { while !matches!(listener.next().await, Signal::Delivered) {} } => {}
            () = call.abandoned() => return Ok(()),
        }
    }
}
