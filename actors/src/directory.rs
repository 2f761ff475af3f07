//! The in-memory copy of agents, chats, wirings and roles.
//!
//! Only `central.db`'s writer changes it: after each commit, and before it answers anyone, it
//! reloads just the entries whose rows changed. So a change applies at once, whoever made it.

use std::{collections::HashMap, sync::Arc};

use dashmap::{DashMap, DashSet};
use nacelle_schema::{
    AgentId, ChatId, Code, Result, UserId,
    entities::{Agent, Chat, Grant, Role, Session, SessionMode, Wiring},
};
use rusqlite::Connection;
use tokio::sync::Notify;

use crate::{
    envelope::{Asker, Origin, Place},
    policy::engage::Rule,
    store::{
        Observer, agents,
        changes::{self, Change},
        chats, people,
    },
};

pub struct WiredChat {
    pub chat: Chat,
    /// Highest priority first.
    pub rules: Vec<Rule>,
}

#[derive(Default)]
pub struct Directory {
    /// An entry is also replaced when the agent's destinations change.
    agents: DashMap<AgentId, Arc<Agent>>,
    chats: DashMap<ChatId, Arc<WiredChat>>,
    by_address: DashMap<String, Arc<WiredChat>>,
    roles: DashMap<UserId, Vec<Grant>>,
    /// Senders who are known to have a user record.
    recorded: DashSet<UserId>,
    pub(crate) timers_changed: Notify,
}

fn address(instance: &str, platform_id: &str) -> String {
    [instance, platform_id].join("\0")
}

impl Directory {
    pub fn agent(&self, id: &AgentId) -> Result<Arc<Agent>> {
        let agent = self.agents.get(id).map(|agent| agent.clone());
        agent.ok_or_else(|| Code::NotFound.because(format!("agent {id} has been deleted")))
    }

    /// By id, or by folder in any letter case.
    pub fn agent_named(&self, name: &str) -> Option<Arc<Agent>> {
        let by_folder = || {
            self.agents
                .iter()
                .find(|agent| agent.folder.as_str().eq_ignore_ascii_case(name))
                .map(|agent| agent.clone())
        };
        name.parse().ok().and_then(|id| self.agent(&id).ok()).or_else(by_folder)
    }

    pub fn folder(&self, id: &AgentId) -> Option<String> {
        self.agents.get(id).map(|agent| agent.folder.to_string())
    }

    pub fn title(&self, id: &ChatId) -> Option<String> {
        self.chats.get(id).map(|entry| entry.chat.title())
    }

    /// Oldest first.
    pub fn agents(&self) -> Vec<Arc<Agent>> {
        let mut agents: Vec<_> = self.agents.iter().map(|agent| agent.clone()).collect();
        agents.sort_by(|a, b| (a.created_at, &a.folder).cmp(&(b.created_at, &b.folder)));
        agents
    }

    pub fn chat(&self, id: &ChatId) -> Option<Arc<WiredChat>> {
        self.chats.get(id).map(|entry| entry.clone())
    }

    pub fn chat_at(&self, instance: &str, platform_id: &str) -> Option<Arc<WiredChat>> {
        self.by_address.get(&address(instance, platform_id)).map(|entry| entry.clone())
    }

    /// The chat whose conversation a session is having while it answers a row. That is not always the
    /// row's chat: a click on a card comes from wherever the card was sent.
    pub fn chat_served(&self, session: &Session, origin: Option<&Origin>) -> Option<Place> {
        let answered = origin.and_then(Origin::own_chat).cloned();
        let shares = |rule: &Rule| {
            Some(&rule.wiring.agent_id) == session.agent_id.as_ref()
                && rule.wiring.session_mode == SessionMode::AgentShared
        };
        match (&session.chat_id, &session.thread) {
            (Some(own), thread) => answered
                .filter(|place| place.chat == *own)
                .or_else(|| Some(Place { chat: own.clone(), thread: thread.clone() })),
            (None, None) => {
                answered.filter(|place| self.chat(&place.chat).is_some_and(|it| it.rules.iter().any(shares)))
            }
            (None, Some(_)) => {
                answered.filter(|_| origin.is_some_and(|it| matches!(it.asker, Asker::Task { .. })))
            }
        }
    }

    /// An owner, a global admin, or an admin of `agent`.
    pub fn is_admin(&self, user: &UserId, agent: Option<&AgentId>) -> bool {
        let covers = |grant: &Grant| grant.agent_id.is_none() || grant.agent_id.as_ref() == agent;
        self.roles.get(user).is_some_and(|grants| grants.iter().any(covers))
    }

    pub fn has_role(&self, user: &UserId) -> bool {
        self.roles.contains_key(user)
    }

    /// Oldest first.
    pub fn grants(&self) -> Vec<Grant> {
        let mut grants: Vec<_> = self.roles.iter().flat_map(|grants| grants.clone()).collect();
        grants.sort_by(|a, b| (a.created_at, &a.user_id).cmp(&(b.created_at, &b.user_id)));
        grants
    }

    pub fn owners(&self) -> Vec<UserId> {
        self.grants()
            .into_iter()
            .filter(|grant| grant.role == Role::Owner)
            .map(|grant| grant.user_id)
            .collect()
    }

    /// Whether this sender has not been seen lately. It forgets all at 10,000, to stay small.
    pub(crate) fn is_new_sender(&self, user: &UserId) -> bool {
        if self.recorded.contains(user) {
            return false;
        }
        if self.recorded.len() >= 10_000 {
            self.recorded.clear();
        }
        self.recorded.insert(user.clone())
    }

    fn put_chat(&self, chat: Chat, mut wirings: Vec<Wiring>) {
        wirings.sort_by_key(|wiring| (std::cmp::Reverse(wiring.priority), wiring.created_at));
        let entry = Arc::new(WiredChat { chat, rules: wirings.into_iter().map(Rule::new).collect() });
        let at = address(&entry.chat.instance, &entry.chat.platform_id);
        self.by_address.insert(at.clone(), entry.clone());
        if let Some(old) = self.chats.insert(entry.chat.id.clone(), entry)
            && address(&old.chat.instance, &old.chat.platform_id) != at
        {
            self.forget_address(&old.chat);
        }
    }

    fn forget_address(&self, chat: &Chat) {
        self.by_address
            .remove_if(&address(&chat.instance, &chat.platform_id), |_, entry| entry.chat.id == chat.id);
    }

    fn reload(&self, db: &Connection, change: Change) -> Result<()> {
        match change {
            Change::Agent(id) => match agents::get(db, &id)? {
                Some(agent) => drop(self.agents.insert(id, Arc::new(agent))),
                None => drop(self.agents.remove(&id)),
            },
            Change::Chat(id) => match chats::get(db, &id)? {
                Some(chat) => self.put_chat(chat, chats::wirings_of(db, &id)?),
                None => self.chats.remove(&id).iter().for_each(|(_, old)| self.forget_address(&old.chat)),
            },
            Change::Roles(user) => match people::grants_of(db, &user)? {
                grants if grants.is_empty() => drop(self.roles.remove(&user)),
                grants => drop(self.roles.insert(user, grants)),
            },
            Change::Timers => self.timers_changed.notify_one(),
        }
        Ok(())
    }
}

impl Observer for Directory {
    fn opened(&self, db: &Connection) -> Result<()> {
        changes::track(db)?;
        for agent in agents::all(db)? {
            self.agents.insert(agent.id.clone(), Arc::new(agent));
        }
        let mut wirings = HashMap::<_, Vec<_>>::new();
        for wiring in chats::wirings(db, None)? {
            wirings.entry(wiring.chat_id.clone()).or_default().push(wiring);
        }
        for chat in chats::all(db)? {
            let wirings = wirings.remove(&chat.id).unwrap_or_default();
            self.put_chat(chat, wirings);
        }
        let users: std::collections::HashSet<_> =
            people::grants(db)?.into_iter().map(|grant| grant.user_id).collect();
        users.into_iter().try_for_each(|user| self.reload(db, Change::Roles(user)))
    }

    fn committed(&self, db: &Connection) -> Result<()> {
        changes::take(db, |change| self.reload(db, change))
    }
}
