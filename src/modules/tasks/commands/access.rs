//! Which tasks a caller manages: a session only those made from its own chat, unless that is an
//! admin's direct chat.

use nacelle_schema::{AgentId, Result, refuse};
use rusqlite::Connection;

use crate::{
    command::{Audience, Call, no_such},
    modules::tasks::{
        load, reviewed,
        series::{Maker, Series},
        store,
    },
};

#[derive(Clone)]
pub struct Access {
    pub call: Call,
    /// Unset for the operator.
    pub audience: Option<Audience>,
    /// Of the tasks that this caller makes.
    pub maker: Maker,
    /// The series in whose session the caller is.
    pub within: Option<String>,
}

impl Access {
    pub async fn of(call: Call) -> Result<Self> {
        let Some(audience) = call.audience().await? else {
            return Ok(Self { call, audience: None, maker: Maker::Operator, within: None });
        };
        let id = Series::id_of(&audience.session).map(str::to_owned);
        let within = match id {
            Some(id) => call.read(move |db| store::get(db, &id)).await?,
            None => None,
        };
        let maker = match (&within, &audience.place) {
            (Some(series), _) => series.maker.clone(),
            (None, Some(place)) => Maker::Chat(place.clone()),
            (None, None) => Maker::Session(audience.session.id.clone()),
        };
        Ok(Self { call, audience: Some(audience), maker, within: within.map(|series| series.id) })
    }

    /// Whether it manages all of this agent's tasks.
    pub fn administers(&self, agent: &AgentId) -> bool {
        self.audience.as_ref().is_none_or(|audience| audience.administers(&self.call, Some(agent)))
    }

    pub fn is_own(&self, agent: &AgentId) -> bool {
        self.call.peer().is_some_and(|peer| peer.agent == *agent)
    }

    pub fn manages(&self, series: &Series) -> bool {
        let agent = &series.agent_id;
        self.call.sees(agent)
            && (self.administers(agent) || self.is_own(agent) && self.maker.is_like(&series.maker))
    }

    /// By id, or by name among the live ones. One that it does not manage reads as not found.
    pub fn find(&self, db: &Connection, id: Option<&str>) -> Result<Series> {
        let app = &self.call.app;
        let Some(id) = id.map(str::trim).or(self.within.as_deref()) else {
            refuse!(Usage, "say which task, by its id: `ncl tasks list` shows them")
        };
        if let Some(series) = load(app, db, &id.to_ascii_lowercase())?.filter(|series| self.manages(series)) {
            return Ok(series);
        }
        let mut named = store::live_named(db, id)?;
        named.retain(|series| self.manages(series));
        if let [one, another, ..] = &named[..] {
            refuse!(
                Conflict,
                "several tasks have that name: give an id, such as {} or {}",
                one.id,
                another.id
            );
        }
        named.pop().map(|series| reviewed(app, series)).ok_or_else(|| no_such("task", id, "tasks"))
    }

    pub async fn read(&self, id: Option<String>) -> Result<Series> {
        let access = self.clone();
        self.call.read(move |db| access.find(db, id.as_deref())).await
    }

    /// Changes a series in the verb's one transaction, and returns its id.
    pub async fn change(
        &self,
        id: Option<String>,
        change: impl FnOnce(&Call, &Connection, &mut Series) -> Result<()> + Send + 'static,
    ) -> Result<String> {
        let access = self.clone();
        let write = move |db: &Connection| {
            let mut series = access.find(db, id.as_deref())?;
            change(&access.call, db, &mut series)?;
            store::save(db, &series, access.call.now()).map(|()| series.id)
        };
        self.call.write(write).await
    }
}

pub fn require_live(series: &Series) -> Result<()> {
    if !series.is_live() {
        refuse!(Conflict, "task {} is {}: make a new one with `ncl tasks create`", series.id, series.status);
    }
    Ok(())
}
