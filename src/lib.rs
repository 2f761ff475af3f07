//! Nacelle: a broker between chat platforms and AI agents in sandboxes.

pub mod config;
pub mod runtimes;
