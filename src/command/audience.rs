//! For whom an agent is working when it runs a command, and so who will learn what it reads.

use nacelle_actors::{
    envelope::Place,
    store::{incoming, sessions},
};
use nacelle_schema::{AgentId, Code, Result, entities::Session, message::Kind};

use super::Call;

#[derive(Clone)]
pub struct Audience {
    pub session: Session,
    /// The chat being answered, or the one that the running task was made from.
    pub place: Option<Place>,
    /// It is running a task that the operator made.
    pub by_operator: bool,
}

impl Audience {
    /// Whether its chat is the direct chat of someone who administers `agent`.
    pub fn administers(&self, call: &Call, agent: Option<&AgentId>) -> bool {
        let directory = &call.hub().directory;
        let entry = self.place.as_ref().and_then(|place| directory.chat(&place.chat));
        let peer = entry.as_ref().filter(|entry| !entry.chat.is_group).and_then(|it| it.chat.peer.as_ref());
        peer.is_some_and(|peer| directory.is_admin(peer, agent))
    }
}

impl Call {
    /// `None` for the operator. The sandbox names the row that it answers, but only among those it was given.
    pub async fn audience(&self) -> Result<Option<Audience>> {
        let Some(id) = self.peer().map(|peer| peer.session.clone()) else { return Ok(None) };
        let session = self.read(move |db| sessions::get(db, id.as_str())).await?;
        let session = session.ok_or_else(|| Code::NotFound.because("this session has been deleted"))?;
        let row = match self.answers() {
            Some(key) => {
                self.hub().session(session.id.clone()).read(move |db| incoming::by_key(db, key)).await?
            }
            None => None,
        };
        let place = self.hub().directory.chat_served(&session, row.as_ref().map(|stored| &stored.origin));
        let message = row.map(|stored| stored.row.message);
        let by_operator = message.is_some_and(|it| matches!(it.kind, Kind::Task { .. }) && it.sender.admin);
        Ok(Some(Audience { session, place, by_operator }))
    }
}
