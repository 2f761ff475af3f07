//! Agents that are programs of their own, run in this sandbox with the runner's tools.
//!
//! The program keeps its own conversation. The runner keeps the messages and replies beside it, for
//! search, and to brief a program that has lost its conversation.

mod acp;
mod claude;
mod pipe;
pub mod tool_server;

use std::sync::Arc;

use async_trait::async_trait;
use nacelle_schema::{
    Code, Result,
    db::Durability,
    entities::Provider,
    link::{MODELS, Model, Setup},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::{acp::Acp, claude::Claude};
use super::{Converser, SUMMARY_REQUEST, failure};
use crate::{
    clip::clip,
    commands,
    conversation::{Conversation, Item, Part},
    journal::Fact,
    model::Usage,
    prompt::{
        media::{self, Image},
        system,
    },
    tools,
    turn::{Ending, Turn},
};

/// Of one message, and of the briefing, in bytes.
const MAX_INPUT: usize = 100_000;
/// Entries that a briefing can draw on. Older ones stay searchable.
const RECENT: usize = 60;
const INTERRUPT_TIME: std::time::Duration = std::time::Duration::from_secs(3);
const AGAIN: &str = "You were restarted while answering what follows, so you may have seen it. A command that \
                     was cut off has an unknown outcome: check before you repeat anything.";
/// Stands in for the key, which the gateway adds.
const PLACEHOLDER_KEY: &str = "added-by-the-gateway";

/// A running program, with one conversation open. Its errors are for the sender to read, and those
/// of a prompt are `Unavailable` only if another model might do better.
#[async_trait]
pub trait Agent: Send + Sized {
    /// Fails if it cannot resume the conversation that is named.
    async fn start(turn: &Turn, launch: &Launch, system: &str, resume: Option<&str>) -> Result<Self>;

    fn conversation_id(&self) -> &str;

    /// Whether it can be given this system prompt without a restart.
    fn accepts(&mut self, system: &str) -> bool;

    /// The final text.
    async fn prompt(&mut self, turn: &Turn, prompt: &Prompt) -> Result<(String, Usage)>;

    /// Ends a prompt whose future was dropped, if there is one.
    async fn cancel(&mut self) -> Result<()>;
}

/// What a program is started with. It is started again when this changes.
#[derive(PartialEq)]
pub struct Launch {
    setup: Arc<Setup>,
    model: Option<Model>,
}

#[derive(Serialize, Deserialize)]
struct Saved {
    provider: Provider,
    id: String,
}

#[derive(Clone)]
pub struct Prompt {
    text: String,
    images: Arc<[Image]>,
    /// Whether people may watch the answer arrive.
    public: bool,
}

pub struct Outside<A> {
    conversation: Conversation,
    running: Option<(A, Launch)>,
}

impl<A: Agent> Outside<A> {
    pub fn new(conversation: Conversation) -> Self {
        Self { conversation, running: None }
    }

    /// The outer error is the journal's, and the inner one the agent's.
    async fn ask(&mut self, turn: &Turn, mut prompt: Prompt) -> Result<Result<String>> {
        let launch = |model: &Option<Model>| Launch { setup: turn.setup.clone(), model: model.clone() };
        match self.ask_once(turn, launch(&turn.setup.model), &prompt).await? {
            Err(error) if error.code == Code::Unavailable && turn.setup.fallback_model.is_some() => {
                prompt.text.insert_str(0, &Item::note(AGAIN).text());
                self.ask_once(turn, launch(&turn.setup.fallback_model), &prompt).await
            }
            answer => Ok(answer),
        }
    }

    async fn ask_once(&mut self, turn: &Turn, launch: Launch, prompt: &Prompt) -> Result<Result<String>> {
        let journal = &turn.runner.journal;
        let saved: Option<Saved> = journal.read(|store| store.fact(Fact::Outside))?;
        let known = saved.filter(|saved| saved.provider == turn.setup.provider).map(|saved| saved.id);
        let agent = match start(&mut self.running, turn, launch, known.as_deref()).await {
            Ok(agent) => agent,
            Err(error) => return Ok(Err(error)),
        };
        let is_fresh = known.as_deref() != Some(agent.conversation_id());
        let past = if is_fresh { briefing(&self.conversation) } else { String::new() };
        // Synced, since the agent's tools run without the runner's knowledge.
        let saved = Saved { provider: turn.setup.provider, id: agent.conversation_id().into() };
        journal.write(Durability::PowerLoss, |store| store.set_fact(Fact::Outside, &saved))?;
        match agent.prompt(turn, &Prompt { text: past + &prompt.text, ..prompt.clone() }).await {
            Ok((reply, spent)) => {
                journal.write(Durability::Crash, |store| commands::count(store, spent)).map(|()| Ok(reply))
            }
            Err(error) => {
                self.running = None;
                Ok(Err(error))
            }
        }
    }
}

/// The running agent if it still fits, else one that has resumed `known`, else a fresh one.
async fn start<'a, A: Agent>(
    running: &'a mut Option<(A, Launch)>,
    turn: &Turn,
    launch: Launch,
    known: Option<&str>,
) -> Result<&'a mut A> {
    let window = launch.model.as_ref().map_or(usize::MAX, |model| model.context_window as usize);
    let system = system::build(turn, window, &tools::catalogue(turn).await.troubles);
    running.take_if(|(agent, launched)| {
        *launched != launch || Some(agent.conversation_id()) != known || !agent.accepts(&system)
    });
    let (agent, _) = match running {
        Some(running) => running,
        None => {
            let agent = match A::start(turn, &launch, &system, known).await {
                Err(error) if known.is_some() => {
                    eprintln!(
                        "runner: cannot resume the agent's conversation, so a fresh one starts: {error}"
                    );
                    A::start(turn, &launch, &system, None).await
                }
                started => started,
            };
            running.insert((agent?, launch))
        }
    };
    Ok(agent)
}

/// What the runner knows of the turns before this one.
fn briefing(conversation: &Conversation) -> String {
    let closed = conversation.items().count() - conversation.open_items().count();
    let past: String = conversation.items().take(closed).map(|item| item.transcript(MAX_INPUT / 8)).collect();
    if past.is_empty() { past } else { format!("<context>\n{}</context>\n", clip(&past, MAX_INPUT)) }
}

/// The loopback address at which the gateway serves this model.
fn endpoint(turn: &Turn, model: &Model) -> String {
    format!("http://{}{MODELS}{}", turn.runner.places.proxy, model.name)
}

#[async_trait]
impl<A: Agent> Converser for Outside<A> {
    fn conversation(&mut self) -> &mut Conversation {
        &mut self.conversation
    }

    async fn converse(&mut self, turn: &Turn, data: Value) -> Result<()> {
        let resumed = self.conversation.begin(turn, &data, MAX_INPUT).await?;
        let note = resumed.then(|| Item::note(AGAIN));
        let text = note.iter().chain(self.conversation.open_items()).map(Item::text).collect();
        let sees = turn.setup.model.as_ref().is_none_or(|model| model.vision);
        let paths = self.conversation.open_items().flat_map(Item::images).filter(|_| sees);
        let images = paths.filter_map(|path| media::load_image(path)).collect();
        let (last, ending) = match self.ask(turn, Prompt { text, images, public: true }).await? {
            Ok(reply) => (
                Item::Step { model: String::new(), parts: vec![Part::Text(reply.clone())] },
                Ending::reply(reply),
            ),
            Err(error) => failure(&error.message),
        };
        self.conversation.finish(turn, last, ending, |_| Ok(()))?;
        let old: Vec<_> =
            self.conversation.entries().iter().rev().skip(RECENT).map(|entry| entry.id).collect();
        self.conversation.archive(&turn.runner.journal, &old, None)
    }

    /// No command for this is common to all agents, so the summary opens a fresh conversation.
    async fn compact(&mut self, turn: &Turn) -> Result<Ending> {
        let summary = match self
            .ask(turn, Prompt { text: SUMMARY_REQUEST.into(), images: Arc::default(), public: false })
            .await?
        {
            Ok(summary) if !summary.trim().is_empty() => summary,
            Ok(_) => return Ok(Ending::failed("Nothing was compacted: the agent wrote no summary.")),
            Err(error) => return Ok(Ending::failed(format!("Nothing was compacted: {error}"))),
        };
        let all: Vec<_> = self.conversation.entries().iter().map(|entry| entry.id).collect();
        self.conversation.archive(&turn.runner.journal, &all, Some(&summary))?;
        turn.runner
            .journal
            .write(Durability::Crash, |store| store.set_fact(Fact::Outside, &None::<Saved>))?;
        Ok(Ending::reply("Compacted: the conversation goes on from a summary."))
    }

    async fn size(&mut self, turn: &Turn) -> String {
        format!(
            "Provider {} keeps and compacts its own context. The recent messages and replies are about {} tokens.",
            turn.setup.provider,
            self.conversation.tokens()
        )
    }

    async fn interrupt(&mut self) {
        let Some((agent, _)) = &mut self.running else { return };
        if !matches!(tokio::time::timeout(INTERRUPT_TIME, agent.cancel()).await, Ok(Ok(()))) {
            self.running = None;
        }
    }
}
