//! What a channel with no platform behind it has delivered, kept until its clients fetch it.

use std::{sync::Arc, time::Duration};

use dashmap::DashMap;
use nacelle_actors::{
    Hub,
    adapter::{Capabilities, Operation, Part, Presence},
    registry::{Registry, hook},
    store::{Database, files},
};
use nacelle_schema::{
    Result, Timestamp,
    db::{Sql, TRANSCRIPT},
    json_column,
    message::Card,
};
use rusqlite::params;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokio::sync::broadcast::{self, error::RecvError};

const KEPT_FOR: Duration = Duration::from_secs(30 * 24 * 3600);
const PAGE_ROWS: usize = 200;
const PAGE_BYTES: usize = 4 << 20;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Entry {
    #[serde(default)]
    pub cursor: i64,
    pub id: String,
    pub at: Timestamp,
    pub text: String,
    pub thread: Option<String>,
    pub in_reply_to: Option<String>,
    /// The folder of the agent that spoke; unset for the broker.
    pub agent: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<EntryFile>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub card: Option<Card>,
    /// The id of the earlier entry whose text this replaces.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub edits: Option<String>,
    /// An emoji on the message `in_reply_to`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reaction: Option<String>,
    /// Apart from the other fields, so that an agent cannot overwrite those.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub extra: Map<String, Value>,
}

json_column!(Entry);

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub enum EntryFile {
    Base64 { name: String, data: String },
    Saved { name: String, path: std::path::PathBuf },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Which {
    All,
    /// Those that no terminal has shown.
    Unread,
}

#[derive(Debug, Clone)]
pub enum Signal {
    /// There may be new entries.
    Delivered,
    Presence {
        thread: Option<String>,
        presence: Presence,
    },
}

#[derive(Clone)]
pub struct Transcript {
    hub: Hub,
    db: Database,
    listeners: Arc<DashMap<String, broadcast::Sender<Signal>>>,
}

impl Transcript {
    pub fn capabilities() -> Capabilities {
        Capabilities { edits: true, reactions: true, idempotent: true, ..Capabilities::default() }
    }

    pub fn open(hub: &Hub, instance: &str) -> Result<Self> {
        files::create_dir(&hub.home.channels())?;
        let path = hub.home.channels().join(format!("{instance}.db"));
        let db = Database::start(&TRANSCRIPT, path, &hub.metrics, Arc::new(()))?;
        Ok(Self { hub: hub.clone(), db, listeners: Arc::default() })
    }

    pub fn install(&self, registry: &mut Registry) {
        registry.housekeeping.push(hook(self, |this: Self, ()| {
            let before = this.hub.clock.now() - KEPT_FOR;
            let sql = "DELETE FROM delivered WHERE cursor < ifnull((SELECT cursor FROM delivered WHERE at >= ? LIMIT 1), 1 << 62)";
            this.db.write_lazily(move |db| db.run(sql, [before]).map(drop))
        }));
    }

    /// Returns the entry's id, which is the part's key. A key that is known adds nothing.
    pub async fn append(&self, part: Part, files: Vec<EntryFile>) -> Result<String> {
        let Part { key, chat, thread, agent, operation, text, card, extra, .. } = part;
        let (in_reply_to, edits, reaction) = match operation {
            Operation::Post { in_reply_to } => (in_reply_to, None, None),
            Operation::Edit { message } => (None, Some(message), None),
            Operation::React { message, emoji } => (Some(message), None, Some(emoji)),
        };
        let at = self.hub.clock.now();
        let entry = Entry {
            cursor: 0,
            id: key,
            at,
            text,
            thread,
            in_reply_to,
            agent,
            files,
            card,
            edits,
            reaction,
            extra,
        };
        let sql = "INSERT INTO delivered (id, chat, at, entry) VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING";
        let (chat, id) = self
            .db
            .write(move |db| db.run(sql, params![entry.id, chat, at, entry]).map(|_| (chat, entry.id)))
            .await?;
        self.signal(&chat, Signal::Delivered);
        Ok(id)
    }

    pub fn show(&self, chat: &str, thread: Option<&str>, presence: Presence) {
        self.signal(chat, Signal::Presence { thread: thread.map(str::to_owned), presence });
    }

    fn signal(&self, chat: &str, signal: Signal) {
        if let Some(listeners) = self.listeners.get(chat) {
            // The last listener may be leaving.
            let _ = listeners.send(signal);
        }
    }

    /// The next entries, oldest first.
    pub async fn page(&self, chat: &str, after: i64, which: Which) -> Result<Vec<Entry>> {
        let chat = chat.to_owned();
        let page = move |db: &rusqlite::Connection| {
            let sql = "SELECT cursor, entry FROM delivered WHERE chat = ? AND cursor > ? AND (? OR NOT shown) ORDER BY cursor";
            let mut statement = db.prepare_cached(sql)?;
            let (mut rows, mut page, mut bytes) =
                (statement.query(params![chat, after, which == Which::All])?, Vec::new(), 0);
            while page.len() < PAGE_ROWS
                && bytes < PAGE_BYTES
                && let Some(row) = rows.next()?
            {
                bytes += row.get_ref(1)?.as_bytes().map_or(0, <[u8]>::len);
                page.push(Entry { cursor: row.get(0)?, ..row.get(1)? });
            }
            Ok(page)
        };
        self.db.read(page).await
    }

    pub async fn last_cursor(&self) -> Result<i64> {
        Ok(self.db.read(|db| db.value("SELECT max(cursor) FROM delivered", [])).await?.unwrap_or(0))
    }

    pub async fn mark_shown(&self, cursor: i64) -> Result<()> {
        self.db
            .write_lazily(move |db| {
                db.run("UPDATE delivered SET shown = 1 WHERE cursor = ?", [cursor]).map(drop)
            })
            .await
    }

    /// Listen before reading a page, so that nothing falls between the two.
    pub fn listen(&self, chat: &str) -> Listener {
        let signals =
            self.listeners.entry(chat.to_owned()).or_insert_with(|| broadcast::Sender::new(128)).subscribe();
        Listener { signals, chat: chat.to_owned(), listeners: self.listeners.clone() }
    }
}

pub struct Listener {
    signals: broadcast::Receiver<Signal>,
    chat: String,
    listeners: Arc<DashMap<String, broadcast::Sender<Signal>>>,
}

impl Listener {
    pub async fn next(&mut self) -> Signal {
        match self.signals.recv().await {
            Ok(signal) => signal,
            Err(RecvError::Lagged(_)) => Signal::Delivered,
            Err(RecvError::Closed) => std::future::pending().await,
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.listeners.remove_if(&self.chat, |_, sender| sender.receiver_count() == 1);
    }
}
