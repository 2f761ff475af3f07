//! Decisions as pure functions: no I/O, no clock and no actor.

pub mod command;
pub mod engage;
pub(crate) mod fairness;
pub mod pace;
pub mod pieces;
pub mod retry;
pub mod split;
pub(crate) mod turn;
