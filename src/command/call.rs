//! One run of a verb: who is asking, what they may see, and how they may change things.

use std::sync::Arc;

use nacelle_actors::{Hub, Peer, store::effects};
use nacelle_schema::{
    AgentId, Code, Result, Timestamp,
    entities::{Agent, CliScope},
    message::RowKey,
    refuse,
    socket::Request,
    text::preview,
};
use rusqlite::Connection;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::sync::mpsc;

use crate::app::App;

pub enum Caller {
    Operator,
    Agent { peer: Peer, approved: bool },
}

impl Caller {
    pub fn agent(peer: Peer) -> Self {
        Self::Agent { peer, approved: false }
    }
}

#[derive(Clone)]
pub struct Call {
    pub app: App,
    agent: Option<AgentCall>,
    events: Option<mpsc::Sender<Value>>,
}

#[derive(Clone)]
struct AgentCall {
    peer: Peer,
    scope: CliScope,
    may_change: bool,
    /// Under this id the change takes effect once.
    effect: String,
    answers: Option<RowKey>,
}

/// A row with the folder of the agent that it belongs to.
#[derive(Serialize)]
pub struct Named<T> {
    group: Option<String>,
    #[serde(flatten)]
    row: T,
}

fn needs_approval<T>() -> Result<T> {
    refuse!(ApprovalPending, "this needs a person's approval")
}

impl Call {
    pub(super) fn by_operator(app: &App, events: Option<mpsc::Sender<Value>>) -> Self {
        Self { app: app.clone(), agent: None, events }
    }

    pub(super) fn by_agent(
        app: &App,
        peer: Peer,
        scope: CliScope,
        may_change: bool,
        request: &Request,
    ) -> Result<Self> {
        let Some(id) = request.id.as_str().filter(|id| (1..=64).contains(&id.len())) else {
            refuse!(Usage, "a call from a sandbox needs an id of at most 64 characters")
        };
        let effect = format!("call {} {id}", peer.session);
        Ok(Self {
            app: app.clone(),
            agent: Some(AgentCall { peer, scope, may_change, effect, answers: request.answers }),
            events: None,
        })
    }

    pub fn hub(&self) -> &Hub {
        &self.app.hub
    }

    pub fn now(&self) -> Timestamp {
        self.hub().clock.now()
    }

    /// Unset for the operator.
    pub fn peer(&self) -> Option<&Peer> {
        self.agent.as_ref().map(|agent| &agent.peer)
    }

    /// The row that the calling agent is answering.
    pub(super) fn answers(&self) -> Option<RowKey> {
        self.agent.as_ref()?.answers
    }

    /// The one agent that this caller can see, if it cannot see all.
    pub fn confined_to(&self) -> Option<&AgentId> {
        self.agent.as_ref().filter(|agent| agent.scope != CliScope::Global).map(|agent| &agent.peer.agent)
    }

    pub fn sees(&self, agent: &AgentId) -> bool {
        self.confined_to().is_none_or(|own| own == agent)
    }

    /// By id or folder. An agent that names none means itself.
    pub fn agent(&self, name: Option<&str>) -> Result<Arc<Agent>> {
        let name = match (name, self.peer()) {
            (Some(name), _) => name,
            (None, Some(peer)) => peer.agent.as_str(),
            (None, None) => refuse!(Usage, "say which agent, by id or folder: `ncl groups list` shows them"),
        };
        self.any_agent(name)
            .ok()
            .filter(|agent| self.sees(&agent.id))
            .ok_or_else(|| no_such("agent", name, "groups"))
    }

    /// The same, whatever the caller's scope.
    pub fn any_agent(&self, name: &str) -> Result<Arc<Agent>> {
        self.hub().directory.agent_named(name).ok_or_else(|| no_such("agent", name, "groups"))
    }

    /// Whose rows a list shows: the named agent's, else all that the caller sees.
    pub fn filter(&self, name: Option<&str>) -> Result<Option<AgentId>> {
        match name {
            Some(_) => Ok(Some(self.agent(name)?.id.clone())),
            None => Ok(self.confined_to().cloned()),
        }
    }

    /// A deleted agent is shown by its id.
    pub fn named<T>(&self, agent: Option<AgentId>, row: T) -> Named<T> {
        Named { group: agent.map(|id| self.hub().directory.folder(&id).unwrap_or(id.to_string())), row }
    }

    pub async fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.hub().central.read(query).await
    }

    /// The verb's one transaction on `central.db`. An agent's takes effect once. If it needs approval
    /// it is only rehearsed, so that nobody is asked about a command that would fail.
    pub async fn write<T>(&self, change: impl FnOnce(&Connection) -> Result<T> + Send + 'static) -> Result<T>
    where
        T: Serialize + DeserializeOwned + Send + 'static,
    {
        let (agent, now) =
            (self.agent.as_ref().map(|agent| (agent.may_change, agent.effect.clone())), self.now());
        let work = move |db: &Connection| match agent {
            None => change(db),
            Some((true, effect)) => effects::once(db, &effect, now, change),
            Some((false, _)) => change(db).and_then(|_| needs_approval()),
        };
        self.hub().central.write(work).await
    }

    /// Call before a change that is not a [`Call::write`].
    pub fn permit(&self) -> Result<()> {
        if self.agent.as_ref().is_none_or(|agent| agent.may_change) { Ok(()) } else { needs_approval() }
    }

    /// Sends an event line. An error means that the client has gone.
    pub async fn emit(&self, event: &impl Serialize) -> Result<()> {
        let (events, event) = (self.events.as_ref(), serde_json::to_value(event)?);
        let events = events.ok_or_else(|| Code::Usage.because("this command needs the operator's socket"))?;
        events.send(event).await.map_err(|_| Code::Unavailable.because("the client has gone"))
    }

    pub async fn abandoned(&self) {
        if let Some(events) = &self.events {
            events.closed().await;
        }
    }
}

/// `resource` is the one whose `list` shows what there is.
pub fn no_such(what: &str, name: &str, resource: &str) -> nacelle_schema::Error {
    Code::NotFound
        .because(format!("{what} {:?} not found: `ncl {resource} list` shows them", preview(name, 80)))
}
