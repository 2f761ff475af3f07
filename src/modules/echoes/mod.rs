//! Context shared between a chat's sessions: one short log per agent and chat, which a session reads
//! at the start of a turn.
//!
//! An entry goes only into the log of the chat where the message appeared, and a session reads only
//! the log of the chat that it answers. Nothing here waits for the disk.

mod on_the_way;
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
    message::{Amendment, Content, Echo, Kind, Row, RowKey},
    text::preview,
};

use self::{
    on_the_way::OnTheWay,
    readers::Readers,
    store::{Entry, Log},
};
use crate::app::Module;

type News = BoxFuture<'static, Result<Vec<Echo>>>;

const MAX_CHARS: usize = 500;
/// A briefing is worth more room: the chat's session has seen nothing else of it.
const MAX_TASK_CHARS: usize = 4000;

pub const MODULE: Module = Module {
    commands: |_| {},
    install: |app, registry, _| {
        let echoes = Echoes { hub: app.hub.clone(), readers: Arc::default(), on_the_way: Arc::default() };
        let (writer, reader) = (echoes.clone(), echoes.clone());
        registry.after_store = Some(Box::new(move |wiring, row| writer.arrived(wiring, row)));
        registry.before_turn = Some(Box::new(move |session, origin, row| reader.news(session, origin, row)));
        registry.before_delivery.push(hook(&echoes, Echoes::sending));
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
    on_the_way: Arc<OnTheWay>,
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

    /// `None` if no session but the sender's serves the chat.
    fn log_for(&self, posting: &Posting) -> Option<Log> {
        let entry = self.hub.directory.chat(&posting.place.chat)?;
        let mut wirings = entry.rules.iter().map(|rule| &rule.wiring);
        let wiring = wirings.find(|wiring| Some(&wiring.agent_id) == posting.session.agent_id.as_ref())?;
        let has_others = wiring.session_mode == SessionMode::PerThread
            || posting.session.key() != session_key(wiring, None);
        has_others.then(|| Log::of(wiring))
    }

    async fn sending(self, posting: Arc<Posting>) -> Result<()> {
        if let Some(log) = series_of(&posting).and_then(|_| self.log_for(&posting)) {
            self.on_the_way.begin(log, &posting);
        }
        Ok(())
    }

    async fn delivered(self, posting: Arc<Posting>) -> Result<()> {
        let Some(log) = self.log_for(&posting) else { return Ok(()) };
        let Some(text) = shown(&posting.content) else { return Ok(()) };
        let (sender, limit) = match series_of(&posting) {
            Some(series) => (format!("you, in task {series}"), MAX_TASK_CHARS),
            None => ("you".to_owned(), MAX_CHARS),
        };
        let text = summary(&text, posting.content.files.iter().map(|file| file.name.as_str()), limit);
        let (id, echo) = (
            format!("{}:{}", posting.session.id, posting.id),
            Echo { at: self.hub.clock.now(), sender, text },
        );
        let added = self.clone().add(log, id, posting.session.key(), echo).await;
        self.on_the_way.echoed(&posting);
        added
    }

    async fn add(self, log: Log, id: String, from: SessionKey, echo: Echo) -> Result<()> {
        let entry = Entry { log: log.clone(), id, from: from.clone(), echo };
        let written = self.hub.central.write_lazily(move |db| store::append(db, &entry));
        self.readers.outdate(&log, &from);
        written.await
    }

    fn news(&self, session: &Session, origin: &Origin, first: &Row) -> Option<News> {
        let outside_any_chat = session.chat_id.is_none() && session.thread.is_some();
        // A command's turn shows the model nothing, so it would use the entries up.
        if outside_any_chat || matches!(first.message.kind, Kind::Command(_)) {
            return None;
        }
        let chat = self.hub.directory.chat_served(session, Some(origin))?.chat;
        let (log, turn) = (Log { agent: session.agent_id.clone()?, chat }, first.key);
        let Some(arrival) = self.on_the_way.wait(&log) else { return self.read(log, session, turn) };
        let (echoes, session) = (self.clone(), session.clone());
        Some(Box::pin(async move {
            arrival.await;
            let Some(news) = echoes.read(log, &session, turn) else { return Ok(Vec::new()) };
            news.await
        }))
    }

    fn read(&self, log: Log, session: &Session, turn: RowKey) -> Option<News> {
        if !self.readers.must_read(&log, session, turn) {
            return None;
        }
        let (readers, now) = (self.readers.clone(), self.hub.clock.now());
        let (from, reader) = (log.clone(), session.clone());
        // Through the writer's queue, and so behind every entry that is on its way.
        let read = self.hub.central.write_lazily(move |db| store::take(db, &from, &reader, turn, now));
        Some(read.inspect_err(move |_| readers.forget(&log)).boxed())
    }
}

fn series_of(posting: &Posting) -> Option<&str> {
    match &posting.origin.as_ref()?.asker {
        Asker::Task { series } => Some(series),
        Asker::Chat(_) | Asker::Agent(_) => None,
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
