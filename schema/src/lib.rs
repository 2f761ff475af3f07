//! What the broker and the runner both know: stored records, migrations and wire messages.

pub mod db;
pub mod entities;
pub mod error;
pub mod ids;
pub mod link;
mod macros;
pub mod message;
pub mod socket;
pub mod text;
pub mod time;
pub mod when;

pub use error::{Code, Error, Result};
pub use ids::{AgentId, ChatId, Folder, SessionId, UserId, WiringId};
pub use time::{Clock, Timestamp};
