//! What the model is told, and what of its answer people see.

pub mod frame;
pub mod internal;
pub mod media;
mod skills;
pub mod system;
