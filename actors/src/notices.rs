//! The broker's own messages: cards, notices and answers to commands.
//!
//! They go through one session with no agent, the outbox, so they are stored, ordered and retried
//! like any reply. Each has a stable id, so saying a thing again sends nothing.

use nacelle_schema::{Result, UserId, entities::SessionKey, message::Content};
use uuid::Uuid;

use crate::{
    Hub,
    envelope::{Place, Target, stable_id},
    store::chats,
};

impl Hub {
    /// `about` is the platform's id of the message that this answers.
    pub async fn say(&self, id: Uuid, place: Place, about: Option<String>, content: Content) -> Result<()> {
        self.session(SessionKey::OUTBOX).send(id, Target::Chat { place, about }, content).await
    }

    /// Tells each owner, once per `subject`, in their direct chat.
    pub async fn tell_owners(&self, subject: &str, text: &str) -> Result<()> {
        for owner in self.directory.owners() {
            if let Some(place) = self.direct_chat(&owner).await? {
                self.say(stable_id(&["owner", owner.as_str(), subject]), place, None, Content::text(text))
                    .await?;
            }
        }
        Ok(())
    }

    /// The chat in which they wrote to the bot, else one that an adapter opens; `None` if neither.
    pub async fn direct_chat(&self, user: &UserId) -> Result<Option<Place>> {
        let peer = user.clone();
        let mut known = self.central.read(move |db| chats::direct_with(db, &peer)).await?;
        known.sort_by_key(|chat| self.channels.get(&chat.instance).is_none_or(|channel| channel.is_down()));
        if let Some(chat) = known.into_iter().next() {
            return Ok(Some(chat.id.into()));
        }
        for channel in
            self.channels.all().into_iter().filter(|channel| channel.channel_type == user.channel_type())
        {
            let platform_id = match channel.open_direct(user.handle().to_owned()).await {
                Ok(platform_id) => platform_id,
                Err(failure) => {
                    tracing::warn!(channel = channel.instance, %user, "no direct chat: {failure}");
                    continue;
                }
            };
            let new = chats::new(&channel.channel_type, &channel.instance, &platform_id, self.clock.now());
            let peer = Some(user.clone());
            let chat = self
                .central
                .write(move |db| chats::ensure(db, nacelle_schema::entities::Chat { peer, ..new }));
            let chat = chat.await?;
            // The id may be that of a chat which others read.
            if chat.peer.as_ref() == Some(user) {
                return Ok(Some(chat.id.into()));
            }
        }
        Ok(None)
    }
}
