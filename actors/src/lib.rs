//! The broker's core: its actors, their stores and their policy. It knows no platform, container
//! engine or HTTP server.

pub mod adapter;
pub mod channel;
pub mod container;
pub mod directory;
pub mod drainer;
pub mod envelope;
pub mod home;
mod hub;
mod notices;
pub mod policy;
pub mod registry;
pub mod router;
pub mod runtime;
pub mod session;
pub mod status;
pub mod store;
mod supervise;
pub mod sweeper;

pub use hub::{Duty, Hub, Peer, Tuning};
pub use supervise::blocking;
