//! Context shared between a chat's sessions: one short log per agent and chat, which a session reads
//! at the start of a turn.
//!
//! An entry goes only into the log of the chat where the message appeared, and a session reads only
//! the log of the chat that it answers. Nothing here waits for the disk.

mod readers;
mod store;

use std::sync::Arc;

use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use nacelle_actors::{
    Hub,
    drainer::Posting,
    envelope::{Asker, Origin},
    policy::engage::session_key,
    registry::hook,
    store::incoming::NewRow,
};
use nacelle_schema::{
    Result,
    entities::{Session, SessionKey, SessionMode, Wiring},
    message::{Amendment, Content, Echo, Kind, Row},
    text::preview,
};

use self::{
    readers::Readers,
    store::{Entry, Log},
};
use crate::app::Module;

const MAX_CHARS: usize = 500;
/// A briefing is worth more room: the chat's session has seen nothing else of it.
const MAX_TASK_CHARS: usize = 4000;

pub const MODULE: Module = Module {
    commands: |_| {},
    install: |app, registry, _| {
        let echoes = Echoes { hub: app.hub.clone(), readers: Arc::default() };
        let (writer, reader) = (echoes.clone(), echoes.clone());
        registry.after_store = Some(Box::new(move |wiring, row| writer.arrived(wiring, row)));
        registry.before_turn = Some(Box::new(move |session, origin, row| reader.news(session, origin, row)));
        registry.after_delivery.push(hook(&echoes, Echoes::delivered));
        registry.housekeeping.push(hook(&app.hub, |hub: Hub, ()| {
            let now = hub.clock.now();
            hub.central.write_lazily(move |db| store::prune(db, now))
        }));
    },
};

#[derive(Clone)]
struct Echoes {
    hub: Hub,
    readers: Arc<Readers>,
}

impl Echoes {
    /// In any mode but `per-thread`, the session that got the message is the chat's only one.
    fn arrived(&self, wiring: &Wiring, row: &NewRow) -> Option<BoxFuture<'static, Result<()>>> {
        let message = &row.message;
        if wiring.session_mode != SessionMode::PerThread || !row.trigger || message.kind != Kind::Chat {
            return None;
        }
        let from = session_key(wiring, row.origin.audience()?.thread.as_deref());
        let sender = match &message.sender.name {
            Some(name) => format!("{} ({name})", message.sender.id),
            None => message.sender.id.clone(),
        };
        let files = message.attachments.iter().filter_map(|file| file.path.rsplit('/').next());
        let echo = Echo { at: self.hub.clock.now(), sender, text: summary(&message.text, files, MAX_CHARS) };
        Some(self.clone().add(Log::of(wiring), row.id.clone(), from, echo).boxed())
    }

    async fn delivered(self, posting: Arc<Posting>) -> Result<()> {
        let Some(entry) = self.hub.directory.chat(&posting.place.chat) else { return Ok(()) };
        let mut wirings = entry.rules.iter().map(|rule| &rule.wiring);
        let wiring = wirings.find(|wiring| Some(&wiring.agent_id) == posting.session.agent_id.as_ref());
        let (Some(wiring), from) = (wiring, posting.session.key()) else { return Ok(()) };
        if wiring.session_mode != SessionMode::PerThread && from == session_key(wiring, None) {
            return Ok(());
        }
        let (sender, limit) = match posting.origin.as_ref().map(|origin| &origin.asker) {
            Some(Asker::Task { series }) => (format!("you, in task {series}"), MAX_TASK_CHARS),
            _ => ("you".to_owned(), MAX_CHARS),
        };
        let Some(text) = shown(&posting.content) else { return Ok(()) };
        let text = summary(&text, posting.content.files.iter().map(|file| file.name.as_str()), limit);
        let echo = Echo { at: self.hub.clock.now(), sender, text };
        self.add(Log::of(wiring), format!("{}:{}", posting.session.id, posting.id), from, echo).await
    }

    async fn add(self, log: Log, id: String, from: SessionKey, echo: Echo) -> Result<()> {
        let entry = Entry { log: log.clone(), id, from: from.clone(), echo };
        let written = self.hub.central.write_lazily(move |db| store::append(db, &entry));
        self.readers.outdate(&log, &from);
        written.await
    }

    fn news(
        &self,
        session: &Session,
        origin: &Origin,
        first: &Row,
    ) -> Option<BoxFuture<'static, Result<Vec<Echo>>>> {
        // A task's session, or one between two agents.
        if session.chat_id.is_none() && session.thread.is_some() {
            return None;
        }
        let chat = self.hub.directory.chat_served(session, Some(origin))?.chat;
        let log = Log { agent: session.agent_id.clone()?, chat };
        // A command's turn shows the model nothing, so it would use the entries up.
        if matches!(first.message.kind, Kind::Command(_)) || !self.readers.must_read(&log, session, first.key)
        {
            return None;
        }
        let (readers, turn, now) = (self.readers.clone(), first.key, self.hub.clock.now());
        let (from, reader) = (log.clone(), session.clone());
        // Through the writer's queue, and so behind every entry that is on its way.
        let read = self.hub.central.write_lazily(move |db| store::take(db, &from, &reader, turn, now));
        Some(read.inspect_err(move |_| readers.forget(&log)).boxed())
    }
}

/// What the people in the chat read. `None` for a reaction.
fn shown(content: &Content) -> Option<String> {
    let text = preview(&content.text, MAX_TASK_CHARS);
    Some(match (&content.amends, &content.card) {
        (Some(Amendment::React { .. }), _) => return None,
        (Some(Amendment::Edit { .. }), _) => format!("[edited to] {text}"),
        (None, Some(card)) => format!("{}\n{text}", card.title),
        (None, None) => text.into_owned(),
    })
}

fn summary<'a>(text: &str, files: impl Iterator<Item = &'a str>, limit: usize) -> String {
    let files: String = files.map(|name| format!("\n[file: {name}]")).collect();
    preview((preview(text, limit).into_owned() + &files).trim(), limit).into_owned()
}
