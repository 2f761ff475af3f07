//! Nacelle: a broker between chat platforms and AI agents in sandboxes.

pub mod app;
pub mod broker;
pub mod channels;
pub mod cli;
pub mod command;
pub mod config;
pub mod gateway;
mod http;
mod link;
pub mod modules;
mod resources;
pub mod runtimes;
mod socket;
