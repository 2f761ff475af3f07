//! Adapters: one file or folder per kind of channel, and what they share.

mod discord;
mod email;
mod external;
mod github;
pub mod http;
pub mod markdown;
mod matrix;
mod site;
mod slack;
pub mod state;
mod telegram;
pub mod terminal;
pub mod transcript;
pub mod web;
pub mod webhook;
mod whatsapp;
pub mod wire;

pub use self::site::{Platform, Site, start};
use crate::config::ChannelKind;

/// Every `type` that a `[channels.*]` table can have.
pub const KINDS: &[ChannelKind] = &[
    // >>> channels
    ChannelKind::of::<telegram::Settings>("telegram"),
    ChannelKind::of::<slack::Settings>("slack"),
    ChannelKind::of::<discord::Settings>("discord"),
    ChannelKind::of::<matrix::Settings>("matrix"),
    ChannelKind::of::<email::Settings>("email"),
    ChannelKind::of::<whatsapp::Settings>("whatsapp"),
    ChannelKind::of::<github::Settings>("github"),
    ChannelKind::of::<webhook::plain::Settings>("webhook"),
    ChannelKind::of::<external::Settings>("external"),
    // <<< channels
];
