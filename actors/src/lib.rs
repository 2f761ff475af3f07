//! The broker's core: its actors, their stores and their policy. It knows no platform, container
//! engine or HTTP server.

pub mod home;
pub mod runtime;
