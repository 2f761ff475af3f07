//! Which session asked which question, and where.

use std::time::Duration;

use nacelle_actors::envelope::Place;
use nacelle_schema::{
    AgentId, Result, SessionId, Timestamp,
    db::{Record, Sql},
    message::Card,
    record,
};
use rusqlite::Connection;
use uuid::Uuid;

const ANSWERABLE_FOR: Duration = Duration::from_secs(30 * 24 * 3600);

record! {
    pub(super) struct Question in "questions" {
        pub id: String,
        pub outgoing_id: Uuid,
        pub session_id: SessionId,
        pub agent_id: AgentId,
        pub place: Place,
        pub card: Card,
        pub created_at: Timestamp,
    }
}

pub(super) fn get(db: &Connection, id: &str) -> Result<Option<Question>> {
    Question::find(db, "WHERE id = ?", [id])
}

pub(super) fn prune(db: &Connection, now: Timestamp) -> Result<()> {
    db.run("DELETE FROM questions WHERE created_at < ?", [now - ANSWERABLE_FOR]).map(drop)
}
