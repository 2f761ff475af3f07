//! One event's way from a channel to its sessions: the I/O around [`engage::decide`].

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
};

use futures_util::{FutureExt, future::BoxFuture};
use nacelle_schema::{
    AgentId, Code, Result, UserId,
    entities::{Chat, EngageMode, SessionKey, Wiring},
    message::{AdminCommand, Content, Kind, Message, Quote, Sender},
    text::preview,
};

use super::{
    Arrival, Disposition, Inbound, Receipt,
    attachments::{self, Downloads},
    receipt::{ACCUMULATED, NOT_ENGAGED},
};
use crate::{
    Hub,
    adapter::Click,
    channel::ChannelHandle,
    directory::WiredChat,
    envelope::{Asker, Origin, Place, stable_id},
    policy::{
        command::{self, Command},
        engage::{self, Decision, Facts, Rule, Standing},
    },
    session::{Address, Awaited, Stop},
    store::{
        chats,
        incoming::NewRow,
        people::{self, DropReason},
    },
};

/// A message that only a person's approval can let in.
pub struct Request {
    pub inbound: Arc<Inbound>,
    pub chat: Chat,
    /// The agent that it engaged; unset if the chat has no wiring.
    pub agent: Option<AgentId>,
}

/// Writes that are queued, and so keep their order, but may not have committed.
type Queued = BoxFuture<'static, Result<Receipt>>;

fn decided(outcome: Disposition, reason: &'static str) -> Queued {
    std::future::ready(Ok(Receipt::new(outcome, reason))).boxed()
}

/// Routes one chat's events. The next does not wait for the last one's commit, so they share it.
pub(super) async fn in_order(hub: &Hub, arrivals: Vec<Arrival>) {
    let mut known = Known::default();
    for Arrival { inbound, permit, reply } in arrivals {
        let queued = route(hub, &inbound, permit.is_none(), &mut known).await;
        let hub = hub.clone();
        let mut finish = Box::pin(async move {
            let mut receipt = Receipt::new(Disposition::Dropped, NOT_ENGAGED);
            let merged = async {
                for queued in queued? {
                    receipt = receipt.merge(queued.await?);
                }
                hub.metrics.count(receipt.outcome.total());
                Ok(receipt)
            };
            reply.send(merged.await);
            drop(permit);
        });
        if (&mut finish).now_or_never().is_none() {
            actix_rt::spawn(finish);
        }
    }
}

/// Lookups that a backlog of events can share.
type Known = HashMap<(UserId, AgentId), Standing>;

async fn route(hub: &Hub, inbound: &Arc<Inbound>, replay: bool, known: &mut Known) -> Result<Vec<Queued>> {
    let event = &inbound.event;
    if !replay && let Some(receipt) = claim(hub, inbound).await? {
        return Ok(vec![std::future::ready(Ok(receipt)).boxed()]);
    }
    let entry = hub.directory.chat_at(&inbound.instance, &event.chat);
    if !event.is_addressed() && entry.as_ref().is_none_or(|entry| entry.rules.is_empty()) {
        return Ok(vec![decided(Disposition::Dropped, "unwired_chat")]);
    }
    let channel = hub.channels.get(&inbound.instance);
    let channel = channel
        .ok_or_else(|| Code::Unavailable.because(format!("channel {} is not running", inbound.instance)))?;
    let entry = learn_chat(hub, inbound, &channel, entry).await?;
    let mut routing = Routing { hub, inbound, channel: &channel, chat: &entry.chat, downloads: None };
    if entry.rules.is_empty() {
        let reason = if entry.chat.rejected { DropReason::ChatRejected } else { DropReason::NoAgentWired };
        return Ok(vec![routing.refuse(reason, None).await?]);
    }
    let mut queued = Vec::new();
    for rule in &entry.rules {
        queued.push(routing.apply(rule, known).await?);
    }
    Ok(queued)
}

/// Offers the event to the modules that take some before routing.
async fn claim(hub: &Hub, inbound: &Arc<Inbound>) -> Result<Option<Receipt>> {
    let (registry, event) = (hub.registry(), &inbound.event);
    if let Some(click) = event.click.clone().or_else(|| Click::typed(&event.text)) {
        for respond in &registry.responses {
            if let Some(receipt) = respond((inbound.clone(), click.clone())).await? {
                return Ok(Some(receipt));
            }
        }
    }
    if event.click.is_some() {
        tracing::info!(channel = inbound.instance, user = %inbound.user, "nothing claimed a click");
        return Ok(Some(Receipt::new(Disposition::Dropped, "unclaimed_response")));
    }
    for intercept in &registry.interceptors {
        if let Some(receipt) = intercept(inbound.clone()).await? {
            return Ok(Some(receipt));
        }
    }
    Ok(None)
}

/// Creates the chat if it is new, and notes whose direct chat it is.
async fn learn_chat(
    hub: &Hub,
    inbound: &Inbound,
    channel: &ChannelHandle,
    entry: Option<Arc<WiredChat>>,
) -> Result<Arc<WiredChat>> {
    let (event, user) = (&inbound.event, inbound.user.clone());
    let id = match entry {
        Some(entry) if !event.direct || entry.chat.is_group || entry.chat.peer.is_some() => return Ok(entry),
        Some(entry) => {
            let id = entry.chat.id.clone();
            hub.central.write(move |db| chats::adopt_peer(db, &id, &user).map(|()| id)).await?
        }
        None => {
            let chat = inbound.new_chat(&channel.channel_type, hub);
            hub.central.write(move |db| chats::ensure(db, chat)).await?.id
        }
    };
    hub.directory
        .chat(&id)
        .ok_or_else(|| Code::Unavailable.because("the chat was deleted just now: try again"))
}

impl Inbound {
    /// The record for the chat that this came from, if it has none yet.
    pub fn new_chat(&self, channel_type: &str, hub: &Hub) -> Chat {
        let name =
            self.event.chat_name.as_ref().or(self.event.sender_name.as_ref().filter(|_| self.event.direct));
        Chat {
            name: name.map(|name| display_name(name)),
            is_group: !self.event.direct,
            peer: self.event.direct.then(|| self.user.clone()),
            ..chats::new(channel_type, &self.instance, &self.event.chat, hub.clock.now())
        }
    }

    pub fn sender(&self, admin: bool) -> Sender {
        Sender { id: self.user.to_string(), name: self.event.sender_name.as_deref().map(display_name), admin }
    }
}

/// A name that a stranger chose, made fit for a table or a card.
fn display_name(name: &str) -> String {
    preview(name, 100).replace(char::is_control, " ")
}

/// One event in a chat that has a record.
struct Routing<'a> {
    hub: &'a Hub,
    inbound: &'a Arc<Inbound>,
    channel: &'a ChannelHandle,
    chat: &'a Chat,
    /// Fetched for the first session that takes the message, and shared with the others.
    downloads: Option<Downloads>,
}

impl Routing<'_> {
    /// Namespaced by chat. Each agent has sessions of its own.
    fn row_id(&self) -> String {
        format!("{}:{}", self.chat.id, self.inbound.event.id)
    }

    async fn apply(&mut self, rule: &Rule, known: &mut Known) -> Result<Queued> {
        let (wiring, event) = (&rule.wiring, &self.inbound.event);
        let thread = engage::thread(event, wiring, self.channel.capabilities.threads);
        let facts = self.facts(wiring, thread, known).await?;
        let place = Place { chat: self.chat.id.clone(), thread: thread.map(str::to_owned) };
        let command = command::parse(&event.text);
        match engage::decide(event, self.chat, rule, facts, &self.hub.registry().gates) {
            Decision::Accumulate if command.is_none() => self.store(wiring, place, facts, None).await,
            Decision::Accumulate | Decision::Ignore => Ok(decided(Disposition::Dropped, NOT_ENGAGED)),
            Decision::Refuse(reason) => self.refuse(reason, Some(wiring.agent_id.clone())).await,
            Decision::Engage { pattern_failed } => {
                if pattern_failed {
                    self.report_pattern(wiring).await?;
                }
                match command {
                    Some(command) => self.obey(command, wiring, place, facts).await,
                    None => self.store(wiring, place, facts, Some(Kind::Chat)).await,
                }
            }
        }
    }

    /// Reads only what can change the decision.
    async fn facts(&self, wiring: &Wiring, thread: Option<&str>, known: &mut Known) -> Result<Facts> {
        let (hub, user, agent) = (self.hub, &self.inbound.user, &wiring.agent_id);
        let mut facts = Facts { standing: Standing::Stranger, thread_engaged: false };
        if hub.directory.is_admin(user, Some(agent)) {
            facts.standing = Standing::Admin;
        } else if hub.registry().gates.refusal(self.chat, wiring, Standing::Stranger).is_some() {
            facts.standing = match known.entry((user.clone(), agent.clone())) {
                Entry::Occupied(standing) => *standing.get(),
                Entry::Vacant(unknown) => *unknown.insert(hub.standing(user, agent).await?),
            };
        }
        if wiring.engage_mode == EngageMode::MentionSticky {
            let (id, thread) = (wiring.id.clone(), thread.unwrap_or_default().to_owned());
            facts.thread_engaged = hub.central.read(move |db| chats::is_engaged(db, &id, &thread)).await?;
        }
        Ok(facts)
    }

    async fn refuse(&self, reason: DropReason, agent: Option<AgentId>) -> Result<Queued> {
        let (chat, user, now) = (self.chat.id.clone(), self.inbound.user.clone(), self.hub.clock.now());
        self.hub
            .central
            .write_lazily(move |db| people::record_dropped(db, &chat, &user, reason, now))
            .await?;
        let may_ask = matches!(reason, DropReason::NoAgentWired | DropReason::UnknownSender);
        let asked = match self.hub.registry().access_request.as_ref().filter(|_| may_ask) {
            Some(ask) => {
                ask(Request { inbound: self.inbound.clone(), chat: self.chat.clone(), agent }).await?
            }
            None => false,
        };
        Ok(decided(if asked { Disposition::AwaitingApproval } else { Disposition::Dropped }, reason.as_str()))
    }

    async fn report_pattern(&self, wiring: &Wiring) -> Result<()> {
        let (id, pattern) = (&wiring.id, wiring.engage_pattern.as_deref().unwrap_or_default());
        let text = format!(
            "The engage pattern of wiring {id} failed on a message, so the agent was engaged anyway. \
             Simplify it with `ncl wirings update {id} --engage-pattern …`."
        );
        self.hub.tell_owners(&format!("pattern {id} {pattern}"), &text).await
    }

    async fn obey(
        &mut self,
        command: Command,
        wiring: &Wiring,
        place: Place,
        facts: Facts,
    ) -> Result<Queued> {
        const DENIED: (&str, &str) = ("permission_denied", "Permission denied: that command needs an admin.");
        let (admin, user) = (facts.standing == Standing::Admin, &self.inbound.user);
        let (reason, text) = match command {
            Command::Filtered => return Ok(decided(Disposition::Handled, "filtered_command")),
            Command::Help => ("help", command::HELP),
            Command::Admin(_) if !admin => DENIED,
            Command::Admin(AdminCommand::UploadTrace) if self.hub.direct_chat(user).await?.is_none() => {
                ("no_direct_chat", "The transcript goes to your direct chat: send me a direct message first.")
            }
            Command::Admin(command) => {
                return self.store(wiring, place, facts, Some(Kind::Command(command))).await;
            }
            Command::Stop => {
                let session = self.hub.session(engage::session_key(wiring, place.thread.as_deref()));
                let row = NewRow {
                    id: self.row_id(),
                    trigger: false,
                    origin: Asker::Chat(place.clone()).into(),
                    message: Message {
                        sender: self.inbound.sender(admin),
                        text: "/stop".into(),
                        ..Message::default()
                    },
                };
                match session.stop(row).await? {
                    Stop::Repeated => return Ok(decided(Disposition::Duplicate, "stopped")),
                    Stop::Stopped => ("stopped", "Stopped."),
                    Stop::NothingRunning => ("nothing_running", "Nothing is running."),
                    Stop::Denied => {
                        (DENIED.0, "Permission denied: only an admin or whoever asked can stop this.")
                    }
                }
            }
        };
        Ok(std::future::ready(self.hub.answer(self.inbound, place, reason, text).await).boxed())
    }

    /// `trigger` is the row's kind if it engaged the agent.
    async fn store(
        &mut self,
        wiring: &Wiring,
        place: Place,
        facts: Facts,
        trigger: Option<Kind>,
    ) -> Result<Queued> {
        let (hub, event) = (self.hub, &self.inbound.event);
        if trigger.is_some() && wiring.engage_mode == EngageMode::MentionSticky && !facts.thread_engaged {
            let (id, thread) = (wiring.id.clone(), place.thread.clone().unwrap_or_default());
            hub.central.write(move |db| chats::engage(db, &id, &thread)).await?;
        }
        if hub.directory.is_new_sender(&self.inbound.user) {
            let (user, name, now) =
                (self.inbound.user.clone(), self.inbound.sender(false).name, hub.clock.now());
            hub.central.write_unwatched(move |db| people::ensure_user(db, &user, name.as_deref(), now));
        }
        let mut address = Address::Key(engage::session_key(wiring, place.thread.as_deref()));
        let origin = match trigger {
            Some(Kind::Command(AdminCommand::UploadTrace)) => {
                let direct = hub.direct_chat(&self.inbound.user).await?;
                Asker::Chat(direct.ok_or_else(|| Code::Unavailable.because("the direct chat is gone"))?)
                    .into()
            }
            _ => Origin { message_id: Some(event.id.clone()), ..Asker::Chat(place.clone()).into() },
        };
        let quote = |quote: &Quote| Quote {
            sender: quote.sender.as_deref().map(display_name),
            text: preview(&quote.text, 4000).into_owned(),
        };
        let mut row = NewRow {
            id: self.row_id(),
            trigger: trigger.is_some(),
            origin,
            message: Message {
                kind: trigger.unwrap_or_default(),
                sender: self.inbound.sender(facts.standing == Standing::Admin),
                source: self.chat.title(),
                text: event.text.clone(),
                quote: event.quote.as_ref().map(quote),
                attachments: Vec::new(),
            },
        };
        if !event.attachments.is_empty() {
            address =
                attachments::attach(hub, self.inbound, self.channel, &mut self.downloads, address, &mut row)
                    .await?;
        }
        let (reason, awaited) = match row.trigger {
            true => (None, vec![(address.clone(), Awaited::Row(row.id.clone()))]),
            false => (Some(ACCUMULATED), Vec::new()),
        };
        let receipt = move |new| match new {
            true => Receipt { outcome: Disposition::Stored, reason, awaited },
            false => Receipt { outcome: Disposition::Duplicate, reason: None, awaited },
        };
        let follow_up = hub.registry().after_store.as_ref().and_then(|look| look(wiring, &row));
        let stored = hub.session(address).store(row);
        Ok(Box::pin(async move {
            let new = stored.await?;
            if let Some(follow_up) = follow_up.filter(|_| new) {
                follow_up.await.unwrap_or_else(|error| tracing::warn!("after storing a message: {error}"));
            }
            Ok(receipt(new))
        }))
    }
}

impl Hub {
    pub async fn standing(&self, user: &UserId, agent: &AgentId) -> Result<Standing> {
        if self.directory.is_admin(user, Some(agent)) {
            return Ok(Standing::Admin);
        }
        let (user, agent) = (user.clone(), agent.clone());
        let is_member = self.central.read(move |db| people::is_member(db, &user, &agent)).await?;
        Ok(if is_member { Standing::Member } else { Standing::Stranger })
    }

    /// The broker's own answer to an event, once per event and reason.
    pub async fn answer(
        &self,
        inbound: &Inbound,
        place: Place,
        reason: &'static str,
        text: &str,
    ) -> Result<Receipt> {
        let id = stable_id(&["answer", place.chat.as_str(), &inbound.event.id, reason]);
        self.say(id, place, Some(inbound.event.id.clone()), Content::text(text)).await?;
        let awaited = vec![(SessionKey::OUTBOX.into(), Awaited::Outgoing(id))];
        Ok(Receipt { awaited, ..Receipt::new(Disposition::Handled, reason) })
    }
}
