//! What every adapter must do, as far as its platform can.

pub mod drafts;
pub mod faults;
pub mod messages;
pub mod rooms;
pub mod tools;
