//! Adapters: one file or folder per kind of channel.

pub mod http;
pub mod terminal;
pub mod transcript;
