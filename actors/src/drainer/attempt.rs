//! One attempt at one outgoing row: checking where it may go, and taking it there.

use std::sync::Arc;

use nacelle_schema::{
    AgentId, Code, Result,
    db::Durability,
    entities::{Session, TargetType},
    message::{Amendment, Content},
    text::preview,
};
use serde_json::Value;
use uuid::Uuid;

use super::Drainer;
use crate::{
    Hub,
    adapter::{Capabilities, Failure, Operation, Part, PartFile},
    envelope::{Asker, Load, Origin, Place, ReturnPath, TO_AGENT, Target, ToAgent, stable_id},
    policy::pieces::{Piece, pieces},
    registry::Action,
    store::{
        agents,
        files::base_name,
        outgoing::{self, Delivery},
        sessions,
    },
};

/// A message on its way to a chat.
pub struct Posting {
    pub id: Uuid,
    pub session: Arc<Session>,
    /// Of the row that it answers.
    pub origin: Option<Origin>,
    pub place: Place,
    pub content: Content,
}

enum Recipient {
    Chat(Place, Option<String>),
    Agent(AgentId, Option<ReturnPath>),
}

impl Hub {
    /// For notices and `ncl deliveries`.
    pub fn describe(&self, load: &Load) -> String {
        let target = match load {
            Load::Action { name, .. } => return format!("The action {}", preview(name, 80)),
            Load::Report { .. } => return "A notice".to_owned(),
            Load::Message { target, .. } => target,
        };
        let name = match target {
            Target::Chat { place, .. } => self.directory.title(&place.chat),
            Target::Named(name) => Some(preview(name, 80).into_owned()),
            Target::Return(path) => self.directory.folder(&path.agent),
            Target::Nowhere(_) => None,
        };
        name.map_or_else(|| "A message".to_owned(), |name| format!("A message to {name}"))
    }
}

impl Drainer {
    /// Returns how durably its success must be recorded: lazily if a repeat would do no harm.
    pub(super) async fn attempt(&self, delivery: &mut Delivery) -> Result<Durability, Failure> {
        let origin = delivery.parcel.origin.clone();
        match delivery.parcel.load.clone() {
            Load::Action { name, args } => self.act(delivery, &name, args).await?,
            Load::Report { failed, summary, subject } => self.report(&subject, failed, &summary).await?,
            Load::Message { target, content } => match self.recipient(target, origin.as_ref()).await? {
                Recipient::Agent(agent, path) => {
                    let args =
                        serde_json::to_value(ToAgent { agent, path, content }).map_err(Failure::permanent)?;
                    self.act(delivery, TO_AGENT, args).await?;
                }
                Recipient::Chat(place, about) => {
                    let posting =
                        Posting { id: delivery.id, session: self.record.clone(), origin, place, content };
                    return self.post(delivery, Arc::new(posting), about).await;
                }
            },
        }
        Ok(Durability::Crash)
    }

    /// The runner chose the row's id, so it is made unique before it meets another session's.
    fn unique(&self, id: Uuid) -> Uuid {
        stable_id(&[self.record.id.as_str(), &id.to_string()])
    }

    async fn act(&self, delivery: &Delivery, name: &str, args: Value) -> Result<()> {
        let action = self.hub.registry().actions.get(name);
        let action = action.ok_or_else(|| Code::NotFound.because("this broker has no such action"))?;
        let (id, session, origin) =
            (self.unique(delivery.id), self.record.clone(), delivery.parcel.origin.clone());
        action(Action { id, session, origin, args }).await
    }

    async fn report(&self, subject: &str, failed: Uuid, summary: &str) -> Result<()> {
        let session = self.record.id.clone();
        self.hub.central.write(move |db| sessions::note_failed_delivery(db, &session)).await?;
        let Some(agent) = &self.record.agent_id else {
            // The outbox carries the notices, so telling of its failures could go on for ever.
            self.hub.problem("a notice was not delivered", format!("{summary} (see `ncl deliveries list`)"));
            return Ok(());
        };
        let folder = &self.hub.directory.agent(agent)?.folder;
        let text = format!(
            "From agent {folder}: {summary}\n\nIt is kept: `ncl deliveries retry {failed}` sends it again."
        );
        self.hub.tell_owners(subject, &text).await
    }

    async fn recipient(&self, target: Target, origin: Option<&Origin>) -> Result<Recipient> {
        let (name, agent) = match (target, self.record.agent_id.clone()) {
            (Target::Chat { place, about }, _) => return Ok(Recipient::Chat(place, about)),
            (Target::Return(path), _) => return Ok(Recipient::Agent(path.agent.clone(), Some(path))),
            (Target::Nowhere(why), _) => return Err(Code::Forbidden.because(why)),
            (Target::Named(_), None) => return Err(Code::Forbidden.because("the outbox has no destinations")),
            (Target::Named(name), Some(agent)) => (name, agent),
        };
        let destination = self.hub.central.read(move |db| agents::destination(db, &agent, &name)).await?;
        let destination = destination.ok_or_else(|| {
            Code::Forbidden.because(
                "the agent has no destination of that name; `ncl destinations list` shows those it has",
            )
        })?;
        Ok(match destination.target_type {
            TargetType::Channel => {
                let own = origin
                    .and_then(Origin::own_chat)
                    .filter(|own| own.chat.as_str() == destination.target_id);
                match own {
                    Some(place) => Recipient::Chat(place.clone(), None),
                    None => {
                        Recipient::Chat(Place { chat: destination.target_id.parse()?, thread: None }, None)
                    }
                }
            }
            TargetType::Agent => {
                let agent: AgentId = destination.target_id.parse()?;
                let path = origin.and_then(|origin| match &origin.asker {
                    Asker::Agent(path) if path.agent == agent => Some(path.clone()),
                    _ => None,
                });
                Recipient::Agent(agent, path)
            }
        })
    }

    async fn post(
        &self,
        delivery: &mut Delivery,
        posting: Arc<Posting>,
        about: Option<String>,
    ) -> Result<Durability, Failure> {
        let entry = self.hub.directory.chat(&posting.place.chat);
        let chat = &entry.as_ref().ok_or_else(|| Failure::permanent("the chat has been deleted"))?.chat;
        let channel = self.hub.channels.get(&chat.instance);
        let channel =
            channel.ok_or_else(|| Failure::transient(format!("channel {} is not running", chat.instance)))?;
        let capabilities = channel.capabilities;
        let durability = if capabilities.idempotent { Durability::Crash } else { Durability::PowerLoss };
        for hook in &self.hub.registry().before_delivery {
            hook(posting.clone()).await?;
        }

        let (content, outbox) = (&posting.content, self.hub.home.session(&self.record.id).outbox());
        let operation = self.operation(content, about, capabilities).await?;
        let pieces = pieces(content, capabilities);
        if pieces.len() > 1 && !matches!(operation, Operation::Post { .. }) {
            return Err(Failure::permanent("the new text is too long for one message: send it as a new one"));
        }
        let agent = self.record.agent_id.as_ref().and_then(|id| self.hub.directory.folder(id));
        let (count, sent) = (pieces.len(), delivery.progress.sent.len());
        for (index, Piece { text, files, card }) in pieces.into_iter().enumerate().skip(sent) {
            let file = |file: &nacelle_schema::message::File| PartFile {
                name: base_name(&file.name),
                path: outbox.join(file.id.to_string()),
            };
            let part = Part {
                key: stable_id(&[&self.unique(delivery.id).to_string(), &index.to_string()]).to_string(),
                chat: chat.platform_id.clone(),
                group: chat.is_group,
                thread: posting.place.thread.clone(),
                agent: agent.clone(),
                operation: operation.clone(),
                text,
                files: files.iter().map(file).collect(),
                card: card.cloned(),
                extra: content.extra.clone(),
            };
            delivery.progress.sent.push(channel.deliver(&self.record.id, part).await?);
            if index + 1 < count {
                self.save(durability, delivery).await;
            }
        }
        for hook in &self.hub.registry().after_delivery {
            hook(posting.clone()).await.unwrap_or_else(|error| tracing::warn!("after a delivery: {error}"));
        }
        Ok(durability)
    }

    async fn operation(
        &self,
        content: &Content,
        about: Option<String>,
        can: Capabilities,
    ) -> Result<Operation, Failure> {
        match content.amends.clone() {
            None => Ok(Operation::Post { in_reply_to: about }),
            Some(Amendment::Edit { .. }) if !can.edits => {
                Err(Failure::permanent("this channel cannot edit a message"))
            }
            Some(Amendment::React { .. }) if !can.reactions => {
                Err(Failure::permanent("this channel has no reactions"))
            }
            Some(Amendment::React { emoji, .. }) => {
                let message = about.ok_or_else(|| Failure::permanent("that message is not from a chat"))?;
                Ok(Operation::React { message, emoji })
            }
            Some(Amendment::Edit { message }) => {
                let original = self.query(Durability::Crash, move |db| outgoing::get(db, message)).await?;
                let message = original.and_then(|original| original.progress.sent.into_iter().next());
                Ok(Operation::Edit {
                    message: message.ok_or_else(|| Failure::permanent("that message was never delivered"))?,
                })
            }
        }
    }
}
