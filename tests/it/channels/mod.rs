//! The conformance suite, and the platforms that it runs against.
//!
//! A platform implements [`peer::Peer`] and names, in one `conformance!` line, the sets of cases that
//! apply to it. Every case goes through the real broker.

#[macro_use]
mod suite;

mod cases;
mod fake;
mod peer;
mod rig;
