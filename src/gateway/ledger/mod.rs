//! Usage, budgets and the audit log.
//!
//! Nothing here makes a call wait for the disk. Records gather in memory and are committed a moment
//! later, without a sync of their own, so a crash loses that moment's records.

pub mod store;

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use chrono_tz::Tz;
use dashmap::DashMap;
use nacelle_actors::{Hub, Peer};
use nacelle_schema::{AgentId, Result, entities::Agent, refuse, text::preview};
use tokio::sync::Notify;

pub use self::store::{Entry, Kind, Tokens, Usage};
use crate::config::Settings;

const LINGER: Duration = Duration::from_millis(200);
/// Entries that one agent can have waiting. Those beyond it are counted.
const MAX_WAITING: usize = 2000;
const MAX_TEXT: usize = 300;

pub struct Ledger {
    hub: Hub,
    zone: Tz,
    audit_entries: u64,
    accounts: DashMap<AgentId, Arc<Account>>,
    waiting: Mutex<HashMap<AgentId, Waiting>>,
    changed: Notify,
    /// Held from taking what waits until it is committed.
    flushing: tokio::sync::Mutex<()>,
}

/// What one agent has spent on one day.
pub struct Account {
    day: String,
    spent: AtomicU64,
}

#[derive(Default, Clone)]
struct Waiting {
    entries: Vec<Entry>,
    dropped: u64,
    /// By day and model.
    usage: HashMap<(String, String), Usage>,
}

impl Ledger {
    pub fn start(hub: &Hub, settings: &Settings) -> Arc<Self> {
        let ledger = Arc::new(Self {
            hub: hub.clone(),
            zone: settings.timezone.0,
            audit_entries: settings.gateway.audit_entries.get().into(),
            accounts: DashMap::new(),
            waiting: Mutex::default(),
            changed: Notify::new(),
            flushing: tokio::sync::Mutex::new(()),
        });
        tokio::spawn(ledger.clone().keep());
        ledger
    }

    async fn keep(self: Arc<Self>) {
        loop {
            self.changed.notified().await;
            self.hub.stopping.run_until_cancelled(tokio::time::sleep(LINGER)).await;
            if let Err(error) = self.flush().await {
                tracing::warn!("usage and audit records wait for the next write: {error}");
            }
        }
    }

    /// Afterwards a read of `central.db` sees all that was recorded before.
    pub async fn flush(&self) -> Result<()> {
        let _flushing = self.flushing.lock().await;
        let batch = Arc::new(std::mem::take(&mut *self.waiting()));
        if batch.is_empty() {
            return Ok(());
        }
        let (written, keep) = (batch.clone(), self.audit_entries);
        let write = self.hub.central.write_lazily(move |db| {
            written.iter().try_for_each(|(agent, Waiting { entries, dropped, usage })| {
                usage.values().try_for_each(|usage| store::add_usage(db, usage))?;
                let gap = entries.last().filter(|_| *dropped > 0).map(|last| Entry {
                    subject: format!("{dropped} further entries"),
                    outcome: "not recorded: they came too fast".into(),
                    ..last.clone()
                });
                store::append(db, agent, entries.iter().chain(&gap), keep)
            })
        });
        write.await.inspect_err(|_| self.put_back(Arc::unwrap_or_clone(batch)))
    }

    fn put_back(&self, batch: HashMap<AgentId, Waiting>) {
        let mut waiting = self.waiting();
        for (agent, older) in batch {
            let newer = waiting.insert(agent.clone(), older).unwrap_or_default();
            let merged = waiting.entry(agent).or_default();
            merged.dropped += newer.dropped;
            newer.entries.into_iter().for_each(|entry| merged.push(entry));
            newer.usage.into_values().for_each(|usage| merged.add(usage));
        }
    }

    fn waiting(&self) -> MutexGuard<'_, HashMap<AgentId, Waiting>> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, agent: &AgentId, edit: impl FnOnce(&mut Waiting)) {
        edit(self.waiting().entry(agent.clone()).or_default());
        self.changed.notify_one();
    }

    /// Adds to the audit log. The texts may be the sandbox's, so each is made one short line.
    pub fn note(&self, peer: &Peer, kind: Kind, subject: &str, outcome: &str) {
        let line = |text| preview(text, MAX_TEXT).replace(char::is_control, " ");
        let entry = Entry {
            at: self.hub.clock.now(),
            agent_id: Some(peer.agent.clone()),
            session_id: Some(peer.session.clone()),
            kind,
            subject: line(subject),
            outcome: line(outcome),
        };
        self.change(&peer.agent, |waiting| waiting.push(entry));
    }

    /// An entry that is added when it is dropped, so also when the sandbox abandons its request.
    pub fn begin(self: &Arc<Self>, peer: &Peer, kind: Kind, subject: &str) -> Open {
        Open {
            ledger: self.clone(),
            peer: peer.clone(),
            kind,
            subject: subject.into(),
            outcome: "abandoned".into(),
        }
    }

    /// The installation's date, `days_ago` days back.
    pub fn day(&self, days_ago: u16) -> String {
        let today = self.hub.clock.now().utc().with_timezone(&self.zone).date_naive();
        (today - chrono::Days::new(days_ago.into())).to_string()
    }

    /// Today's account, unless the budget is spent. Calls in flight are finished, and can pass it.
    pub async fn admit(&self, agent: &Agent) -> Result<Arc<Account>> {
        let (account, limit) = (self.account(&agent.id).await?, agent.config.daily_tokens);
        if account.spent.load(Ordering::Relaxed) < limit {
            return Ok(account);
        }
        let text = format!(
            "{} has used its daily budget of {limit} tokens. Model calls resume at midnight ({}), or when the \
             operator runs `ncl groups config update {} --daily-tokens N`.",
            agent.name, self.zone, agent.folder
        );
        let (hub, subject, notice) =
            (self.hub.clone(), format!("budget:{}:{}:{limit}", agent.id, account.day), text.clone());
        tokio::spawn(async move {
            if let Err(error) = hub.tell_owners(&subject, &notice).await {
                tracing::warn!("the owner was not told of a spent budget: {error}");
            }
        });
        refuse!(Forbidden, "{text}")
    }

    async fn account(&self, agent: &AgentId) -> Result<Arc<Account>> {
        let day = self.day(0);
        if let Some(account) = self.accounts.get(agent).filter(|account| account.day == day) {
            return Ok(account.clone());
        }
        let (id, asked) = (agent.clone(), day.clone());
        let spent = self.hub.central.read(move |db| store::spent(db, &id, &asked)).await?;
        let loaded = Arc::new(Account { day, spent: spent.into() });
        // Another call may have opened the day meanwhile, and its account is the one being charged.
        let mut account = self.accounts.entry(agent.clone()).or_insert(loaded.clone());
        if account.day != loaded.day {
            *account = loaded;
        }
        Ok(account.clone())
    }

    pub fn charge(&self, agent: &AgentId, account: &Account, model: &str, tokens: Tokens) {
        account.spent.fetch_add(tokens.counted(), Ordering::Relaxed);
        self.change(agent, |waiting| waiting.add(Usage::of_call(&account.day, agent, model, tokens)));
    }
}

impl Waiting {
    fn push(&mut self, entry: Entry) {
        if self.entries.len() < MAX_WAITING { self.entries.push(entry) } else { self.dropped += 1 }
    }

    fn add(&mut self, usage: Usage) {
        let key = (usage.day.clone(), usage.model.clone());
        self.usage.entry(key).and_modify(|sum| sum.add(&usage)).or_insert(usage);
    }
}

pub struct Open {
    pub ledger: Arc<Ledger>,
    pub peer: Peer,
    kind: Kind,
    subject: String,
    pub outcome: String,
}

impl Drop for Open {
    fn drop(&mut self) {
        self.ledger.note(&self.peer, self.kind, &self.subject, &self.outcome);
    }
}
