//! All of the core's SQL and files. Each function takes the connection that a job was given.

pub mod agents;
pub(crate) mod batch;
pub(crate) mod changes;
pub mod chats;
mod database;
pub mod effects;
pub mod files;
pub mod incoming;
pub mod outgoing;
pub mod people;
pub mod sessions;
pub mod timers;

pub use database::{Database, Observer};
