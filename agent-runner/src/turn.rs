//! One turn's rows, from the offer to the commit that settles them.

use std::{collections::VecDeque, sync::Arc};

use nacelle_schema::{
    Result,
    link::{self, Ack, Activity, Commit, MAX_TEXT, Setup},
    message::{Body, Content, Echo, Kind, Outcome, Outgoing, Row, RowKey, To},
};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::{clip::clip, journal::Store, prompt::internal::Filter, runner::Runner};

pub struct Turn {
    pub runner: Arc<Runner>,
    pub setup: Arc<Setup>,
    /// Of the first row. A task or an admin command is alone in its turn.
    pub kind: Kind,
    /// A task that was made from no chat, so that only a destination reaches anyone.
    pub lacks_chat: bool,
    pub context: Vec<Row>,
    pub echoes: Vec<Echo>,
    pub stop: CancellationToken,
    rows: Mutex<Rows>,
    arrival: Notify,
}

struct Rows {
    /// Offered, and not yet taken.
    waiting: VecDeque<Row>,
    /// Being answered. The next reply settles them.
    taken: Vec<RowKey>,
    /// The row that replies and tools answer.
    newest: RowKey,
    /// Arrived during the turn, or `None` once it has ended. The broker offers again what is left here.
    joined: Option<Vec<Row>>,
}

impl Rows {
    fn take(&mut self, row: Row) -> Row {
        self.taken.push(row.key);
        self.newest = row.key;
        row
    }
}

/// How the taken rows end.
#[derive(Debug, PartialEq)]
pub struct Ending {
    pub text: String,
    pub outcome: Outcome,
}

impl Ending {
    /// Blank text is silence.
    pub fn reply(text: impl Into<String>) -> Self {
        Self { text: text.into(), outcome: Outcome::Answered }
    }

    pub fn failed(notice: impl Into<String>) -> Self {
        Self { text: notice.into(), outcome: Outcome::Failed }
    }

    pub fn quiet(outcome: Outcome) -> Self {
        Self { text: String::new(), outcome }
    }
}

impl Turn {
    /// `None` if the offer has no rows.
    pub fn new(runner: Arc<Runner>, setup: Arc<Setup>, offer: link::Turn) -> Option<Arc<Self>> {
        let first = offer.rows.first()?;
        let (kind, newest) = (first.message.kind.clone(), first.key);
        let lacks_chat = matches!(kind, Kind::Task { .. }) && first.message.source.is_empty();
        let rows = Rows { waiting: offer.rows.into(), taken: Vec::new(), newest, joined: Some(Vec::new()) };
        let (context, echoes, (stop, arrival)) = (offer.context, offer.echoes, Default::default());
        Some(Arc::new(Self {
            runner,
            setup,
            kind,
            lacks_chat,
            context,
            echoes,
            stop,
            rows: rows.into(),
            arrival,
        }))
    }

    pub fn is_task(&self) -> bool {
        matches!(self.kind, Kind::Task { .. })
    }

    pub fn answers(&self) -> RowKey {
        self.rows.lock().newest
    }

    pub fn taken(&self) -> Vec<RowKey> {
        self.rows.lock().taken.clone()
    }

    /// Of all the rows that this turn has seen.
    pub fn newest_seq(&self) -> i64 {
        let rows = self.rows.lock();
        rows.waiting
            .iter()
            .chain(rows.joined.iter().flatten())
            .map(|row| row.key.seq)
            .fold(rows.newest.seq, i64::max)
    }

    pub fn take_next(&self) -> Option<Row> {
        let mut rows = self.rows.lock();
        let row = rows.waiting.pop_front()?;
        Some(rows.take(row))
    }

    pub fn take_waiting(&self) -> Vec<Row> {
        std::iter::from_fn(|| self.take_next()).collect()
    }

    pub fn join(&self, arrived: Vec<Row>) {
        let Rows { waiting, taken, joined: Some(joined), .. } = &mut *self.rows.lock() else { return };
        for row in arrived {
            if !taken.contains(&row.key) && !waiting.iter().chain(&*joined).any(|known| known.key == row.key)
            {
                joined.push(row);
            }
        }
        self.arrival.notify_waiters();
    }

    pub fn take_joined(&self) -> Vec<Row> {
        let mut rows = self.rows.lock();
        let joined = rows.joined.as_mut().map(std::mem::take).unwrap_or_default();
        joined.into_iter().map(|row| rows.take(row)).collect()
    }

    /// Waits for such a row to join. `None` once the turn has ended.
    pub async fn take_first(&self, wanted: impl Fn(&Row) -> bool) -> Option<Row> {
        loop {
            let arrival = self.arrival.notified();
            {
                let mut rows = self.rows.lock();
                let found = rows.joined.as_mut()?.extract_if(.., |row| wanted(row)).next();
                if let Some(row) = found {
                    return Some(rows.take(row));
                }
            }
            arrival.await;
        }
    }

    /// A stop that crossed the turn's end on the link has nothing left to stop.
    pub fn interrupt(&self) {
        if self.rows.lock().joined.is_some() {
            self.stop.cancel();
        }
    }

    pub fn close(&self) {
        self.rows.lock().joined = None;
        self.arrival.notify_waiters();
    }

    /// Voids the text shown so far. `public` is whether people may watch the new text arrive.
    pub fn narrate(&self, public: bool) -> Narration<'_> {
        self.runner.show(Activity::Thinking);
        let for_people = public && !self.is_task() && self.kind != Kind::Agent;
        Narration { runner: &self.runner, filter: for_people.then(Filter::default) }
    }

    /// Ends the taken rows, in one transaction with whatever `also` writes.
    pub fn settle(&self, ending: Ending, also: impl FnOnce(&Store<'_>) -> Result<()>) -> Result<()> {
        self.runner.commit(self.conclude(ending)?, also)
    }

    /// The commit that ends the taken rows. The caller must pass it to [`Runner::commit`].
    pub fn conclude(&self, Ending { text, outcome }: Ending) -> Result<Commit> {
        let taken = std::mem::take(&mut self.rows.lock().taken);
        let sent = self.sent_for(&taken)?;
        let blank = text.trim().is_empty();
        let repeated =
            sent.iter().any(|(to, content)| self.reaches_asker(to) && content.text.trim() == text.trim());
        let outcome = match outcome {
            Outcome::Answered if blank && sent.is_empty() => Outcome::Silent,
            other => other,
        };
        let text = clip(&text, MAX_TEXT).into_owned();
        let body = match () {
            () if blank => None,
            () if self.is_task() => Some(Body::TaskLog { text }),
            () if repeated => None,
            () => Some(Body::Message { to: To::Asker, content: Content::text(text) }),
        };
        Ok(Commit {
            id: Uuid::new_v4(),
            outgoing: body.map(|body| self.outgoing(Uuid::new_v4(), body)).into_iter().collect(),
            acks: taken.into_iter().map(|row| Ack { row, outcome }).collect(),
        })
    }

    /// Sends at once, without settling anything. The commit and its one row share the id.
    pub fn send(&self, outgoing: Outgoing) -> Result<()> {
        self.runner.commit(Commit { id: outgoing.id, outgoing: vec![outgoing], acks: Vec::new() }, |_| Ok(()))
    }

    pub fn outgoing(&self, id: Uuid, body: Body) -> Outgoing {
        Outgoing { id, answers: self.answers(), body, deliver_after: None }
    }

    /// Read from the journal, so that it includes what was sent before a crash.
    fn sent_for(&self, rows: &[RowKey]) -> Result<Vec<(To, Content)>> {
        let mut sent = Vec::new();
        for row in rows {
            for commit in self.runner.journal.read(|store| store.commits_for(*row))? {
                sent.extend(commit.outgoing.into_iter().filter_map(|outgoing| match outgoing.body {
                    Body::Message { to, content } => Some((to, content)),
                    Body::Action { .. } | Body::TaskLog { .. } => None,
                }));
            }
        }
        Ok(sent)
    }

    /// An agent that asks is not in the session's chat, so what was said there is news to it. The
    /// runner cannot tell where a name leads, and takes a repeat of such text for the same message.
    fn reaches_asker(&self, to: &To) -> bool {
        self.kind != Kind::Agent || *to != To::OwnChat
    }
}

/// The text of one model call, on its way to channels that can show it.
pub struct Narration<'a> {
    runner: &'a Runner,
    /// `None` when nobody may watch.
    filter: Option<Filter>,
}

impl Narration<'_> {
    pub fn push(&mut self, text: &str) {
        if let Some(shown) =
            self.filter.as_mut().map(|filter| filter.push(text)).filter(|shown| !shown.is_empty())
        {
            self.runner.show(Activity::Text(clip(&shown, MAX_TEXT).into_owned()));
        }
    }
}
