//! Adapters: one file or folder per kind of channel, and what they share.

pub mod http;
pub mod markdown;
mod site;
pub mod state;
pub mod terminal;
pub mod transcript;
pub mod web;
pub mod wire;

pub use self::site::{Platform, Site, start};
use crate::config::ChannelKind;

/// Every `type` that a `[channels.*]` table can have.
pub const KINDS: &[ChannelKind] = &[
    // >>> channels
    // <<< channels
];
