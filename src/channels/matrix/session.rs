//! One logged-in device: who it is, which rooms it knows, and what it remembers across restarts.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
    sync::Arc,
};

use nacelle_actors::adapter::Failure;
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::{
    api::{Api, each, required, unless_refused},
    encryption::{self, Encryption},
    room::Room,
};
use crate::channels::state::State;

pub struct Session {
    pub api: Arc<Api>,
    pub user: String,
    pub encryption: Encryption,
    state: State<Memory>,
    memory: Mutex<Memory>,
    /// Held while a room is fetched, so that no change to it passes unnoticed meanwhile.
    rooms: Mutex<HashMap<String, Arc<Room>>>,
    /// Two messages to one person must not make two rooms.
    creating: Mutex<()>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    /// Everything before this is on disk.
    pub since: Option<String>,
    /// The room in which each person last wrote alone.
    pub direct: BTreeMap<String, String>,
    /// Rooms still to join, and how often that has failed.
    pub invitations: BTreeMap<String, u32>,
    pub undecrypted: Vec<Undecrypted>,
}

/// An event whose key may still come.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Undecrypted {
    pub room: String,
    pub event: Value,
    pub tries: u32,
}

impl Session {
    pub async fn open(api: Arc<Api>, folder: &Path) -> Result<Self, Failure> {
        let me = api.get(&["account", "whoami"], &[]).await?;
        let (user, state) = (required(&me, "user_id")?, State::in_folder(folder.to_owned()));
        Ok(Self {
            encryption: Encryption::open(api.clone(), &me, folder).await?,
            memory: Mutex::new(state.load(&user).await?.unwrap_or_default()),
            rooms: Mutex::default(),
            creating: Mutex::default(),
            api,
            user,
            state,
        })
    }

    pub async fn recall<T>(&self, read: impl FnOnce(&Memory) -> T) -> T {
        read(&*self.memory.lock().await)
    }

    /// The change is on disk when this returns, or has not happened.
    pub async fn remember(&self, change: impl FnOnce(&mut Memory)) -> Result<(), Failure> {
        let mut memory = self.memory.lock().await;
        let mut changed = memory.clone();
        change(&mut changed);
        if changed != *memory {
            self.state.save(&self.user, &changed).await?;
            *memory = changed;
        }
        Ok(())
    }

    pub async fn room(&self, id: &str) -> Result<Arc<Room>, Failure> {
        let mut rooms = self.rooms.lock().await;
        if let Some(room) = rooms.get(id) {
            return Ok(room.clone());
        }
        let mut room = Room::default();
        each(&self.api.get(&["rooms", id, "state"], &[]).await?).iter().for_each(|event| room.apply(event));
        Ok(rooms.entry(id.to_owned()).or_insert(Arc::new(room)).clone())
    }

    /// Keeps a known room up to date. One that is not known is fetched when it is needed.
    pub async fn observe(&self, id: &str, events: &[Value]) {
        if let Some(room) = self.rooms.lock().await.get_mut(id) {
            let changes = events.iter().filter(|event| event.get("state_key").is_some());
            changes.for_each(|event| Arc::make_mut(room).apply(event));
        }
    }

    pub async fn forget(&self, id: &str) {
        self.rooms.lock().await.remove(id);
    }

    /// `None` for a person with whom the bot is alone in no room.
    pub async fn existing_room(&self, chat: &str) -> Result<Option<String>, Failure> {
        if !chat.starts_with('@') {
            return Ok(Some(chat.to_owned()));
        }
        let Some(id) = self.recall(|memory| memory.direct.get(chat).cloned()).await else { return Ok(None) };
        let room = unless_refused(self.room(&id).await)?;
        Ok(room
            .is_some_and(|room| room.is_direct_with(chat) && room.is_direct_with(&self.user))
            .then_some(id))
    }

    pub async fn room_for(&self, chat: &str) -> Result<String, Failure> {
        let _creating = self.creating.lock().await;
        if let Some(id) = self.existing_room(chat).await? {
            return Ok(id);
        }
        let state = encryption::initial_state();
        let new =
            json!({ "is_direct": true, "preset": "private_chat", "invite": [chat], "initial_state": state });
        let id = required(&self.api.send(Method::POST, &["createRoom"], &new).await?, "room_id")?;
        self.remember(|memory| _ = memory.direct.insert(chat.to_owned(), id.clone())).await?;
        Ok(id)
    }
}
