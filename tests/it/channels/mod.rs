//! The conformance suite, and the platforms that it runs against.
//!
//! A platform implements [`peer::Peer`] and names, in one `conformance!` line, the sets of cases that
//! apply to it. Every case goes through the real broker.

#[macro_use]
mod suite;

mod cases;
mod discord;
mod fake;
mod markdown;
mod peer;
mod readers;
mod rig;
mod slack;
mod sockets;
mod telegram;
mod tour;
