//! The conformance suite, and the platforms that it runs against.
//!
//! A platform implements [`peer::Peer`] and names, in one `conformance!` line, the sets of cases that
//! apply to it. Every case goes through the real broker.

#[macro_use]
mod suite;

mod cases;
mod daemon;
mod discord;
mod email;
mod external;
mod fake;
mod github;
mod irc;
mod markdown;
mod matrix;
mod peer;
mod readers;
mod rig;
mod slack;
mod sockets;
mod telegram;
mod tour;
mod webhook;
mod whatsapp;
