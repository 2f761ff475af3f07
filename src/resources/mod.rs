//! The core's `ncl` commands, one file per resource.

mod chats;
mod config;
mod deliveries;
mod destinations;
mod groups;
mod people;
pub mod seed;
mod sessions;
pub mod status;
mod wirings;

use nacelle_schema::AgentId;
use serde::Serialize;

use crate::{
    channels::terminal,
    command::{Call, Commands},
};

pub fn declare(commands: &mut Commands) {
    status::declare(commands);
    seed::declare(commands);
    terminal::declare(commands);
    groups::declare(commands);
    config::declare(commands);
    chats::declare(commands);
    wirings::declare(commands);
    people::declare(commands);
    destinations::declare(commands);
    sessions::declare(commands);
    deliveries::declare(commands);
}

/// For an `update` flag: replaces the value if the flag was given.
fn set<T>(value: &mut T, flag: Option<impl Into<T>>) {
    if let Some(new) = flag {
        *value = new.into();
    }
}

/// The same for a value that can be unset, which an empty flag does.
fn set_or_clear(value: &mut Option<String>, flag: Option<String>) {
    set(value, flag.map(|text| Some(text).filter(|text| !text.is_empty())));
}

/// A listed record, with its agent's folder for people to read.
#[derive(Serialize)]
pub struct WithAgent<T> {
    #[serde(flatten)]
    record: T,
    agent: Option<String>,
}

impl<T> WithAgent<T> {
    pub fn new(call: &Call, agent: Option<AgentId>, record: T) -> Self {
        Self { record, agent: agent.and_then(|id| call.hub().directory.folder(&id)) }
    }
}
