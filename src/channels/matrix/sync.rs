//! Following the homeserver's stream of events. The cursor moves only past what is on disk.

use std::{collections::HashSet, convert::Infallible};

use nacelle_actors::{
    adapter::{Class, Failure},
    channel::Intake,
    envelope::stable_id,
};
use nacelle_schema::message::Quote;
use reqwest::Method;
use serde_json::{Value, json};

use super::{
    api::{each, required, unless_refused},
    encryption,
    events::{self, Decryption},
    send,
    session::{Session, Undecrypted},
};

const POLL_MS: &str = "30000";
/// The poll while a key or a second try at joining is awaited.
const SHORT_POLL_MS: &str = "3000";
const PAGE: usize = 50;
const MAX_JOIN_TRIES: u32 = 5;
const MAX_KEY_TRIES: u32 = 20;
const MAX_UNDECRYPTED: usize = 100;

struct Follower<'a> {
    session: &'a Session,
    intake: &'a Intake,
    undecrypted: Vec<Undecrypted>,
    /// Groups that have been told that the bot cannot read a message.
    warned: HashSet<String>,
}

pub async fn follow(session: &Session, intake: &Intake) -> Result<Infallible, Failure> {
    let mut follower = Follower { session, intake, undecrypted: Vec::new(), warned: HashSet::new() };
    session.encryption.publish(intake).await?;
    if session.recall(|memory| memory.since.is_none()).await {
        follower.step("0").await?;
    }
    // Attachments can be fetched only while the channel counts as connected.
    intake.connected();
    loop {
        let waits = session.recall(|memory| memory.undecrypted.len() + memory.invitations.len() > 0).await;
        follower.step(if waits { SHORT_POLL_MS } else { POLL_MS }).await?;
    }
}

/// The first sync is only for its cursor and invitations: what was said before it is history.
fn filter(is_first: bool) -> String {
    let none = json!({ "not_types": ["*"] });
    let (timeline, state) = if is_first {
        (none.clone(), none.clone())
    } else {
        (json!({ "limit": PAGE }), json!({ "lazy_load_members": true }))
    };
    let room = json!({ "timeline": timeline, "state": state, "ephemeral": none, "account_data": none });
    json!({ "presence": none, "account_data": none, "room": room }).to_string()
}

fn rooms<'a>(sync: &'a Value, section: &str) -> impl Iterator<Item = (&'a String, &'a Value)> {
    sync["rooms"][section].as_object().into_iter().flatten()
}

impl Follower<'_> {
    async fn step(&mut self, timeout: &str) -> Result<(), Failure> {
        let session = self.session;
        let (since, waiting) =
            session.recall(|memory| (memory.since.clone(), memory.undecrypted.clone())).await;
        let filter = filter(since.is_none());
        let mut query = vec![("timeout", timeout), ("filter", &filter)];
        query.extend(since.as_deref().map(|since| ("since", since)));
        let sync = session.api.get(&["sync"], &query).await?;
        let next = required(&sync, "next_batch")?;

        session.encryption.receive(&sync).await?;
        for (id, _) in rooms(&sync, "leave") {
            session.forget(id).await;
        }
        for (id, room) in rooms(&sync, "join") {
            // A large room's members would not fit into a sync, so it omits who came or went in a gap.
            if room["timeline"]["limited"] == true {
                session.forget(id).await;
            }
            session.observe(id, each(&room["state"]["events"])).await;
            session.observe(id, each(&room["timeline"]["events"])).await;
        }
        for Undecrypted { room, event, tries } in waiting {
            self.take(&room, &[event], tries + 1).await?;
        }
        if let Some(since) = &since {
            for (id, room) in rooms(&sync, "join") {
                self.catch_up(id, &room["timeline"], since).await?;
            }
        }
        let undecrypted = std::mem::take(&mut self.undecrypted);
        let advance = session.remember(|memory| {
            (memory.since, memory.undecrypted) = (Some(next), undecrypted);
            memory.invitations.extend(rooms(&sync, "invite").map(|(id, _)| (id.clone(), 0)));
        });
        advance.await?;
        self.accept_invitations().await
    }

    /// Joining admits nobody: the router decides about each chat and sender.
    async fn accept_invitations(&self) -> Result<(), Failure> {
        for (room, failures) in self.session.recall(|memory| memory.invitations.clone()).await {
            let again = match self.session.api.send(Method::POST, &["join", &room], &json!({})).await {
                Ok(_) => None,
                Err(Failure { class: Class::Transient { retry_after: Some(_) }, .. }) => return Ok(()),
                Err(Failure { class: Class::Transient { .. }, .. }) if failures < MAX_JOIN_TRIES => {
                    Some(failures + 1)
                }
                Err(failure) => {
                    self.intake.skipped(format!("cannot join {room}: {failure}"));
                    None
                }
            };
            let note = self.session.remember(|memory| match again {
                Some(failures) => _ = memory.invitations.insert(room, failures),
                None => _ = memory.invitations.remove(&room),
            });
            note.await?;
        }
        Ok(())
    }

    /// A limited timeline has a gap before it, which is read first.
    async fn catch_up(&mut self, room: &str, timeline: &Value, since: &str) -> Result<(), Failure> {
        let (session, latest) = (self.session, each(&timeline["events"]));
        if let Some(new) = events::since_arrival(latest, &session.user) {
            return self.take(room, new, 0).await;
        }
        let (mut from, limit) = (since.to_owned(), PAGE.to_string());
        while let Some(to) = timeline["prev_batch"].as_str().filter(|_| timeline["limited"] == true) {
            let query = [("dir", "f"), ("from", from.as_str()), ("to", to), ("limit", &limit)];
            let page = session.api.get(&["rooms", room, "messages"], &query).await;
            let Some(page) = unless_refused(page)? else { break };
            let chunk = each(&page["chunk"]);
            self.take(room, events::since_arrival(chunk, &session.user).unwrap_or(chunk), 0).await?;
            match page["end"].as_str().filter(|end| *end != from) {
                Some(end) => from = end.to_owned(),
                None => break,
            }
        }
        self.take(room, latest, 0).await
    }

    async fn take(&mut self, id: &str, timeline: &[Value], tries: u32) -> Result<(), Failure> {
        let (session, mut found) = (self.session, Vec::new());
        let is_news = |event: &&Value| {
            matches!(event["type"].as_str(), Some("m.room.message" | "m.room.encrypted"))
                && event["sender"] != session.user
                && event["unsigned"].get("redacted_because").is_none()
                && !events::is_amendment(event)
        };
        for event in timeline.iter().filter(is_news).collect::<Vec<_>>() {
            let Some(room) = unless_refused(session.room(id).await)? else {
                self.intake.skipped(format!("the bot has left {id}, or the room is too large"));
                break;
            };
            let clear = match self.readable(id, event).await? {
                Decryption::Clear(clear) => clear,
                Decryption::Failed { key_may_come: true }
                    if tries < MAX_KEY_TRIES && self.undecrypted.len() < MAX_UNDECRYPTED =>
                {
                    self.undecrypted.push(Undecrypted { room: id.to_owned(), event: event.clone(), tries });
                    continue;
                }
                Decryption::Failed { .. } => {
                    self.warn(id, event, room.members.len() == 2).await;
                    continue;
                }
            };
            let Some(mut event) = events::read(&clear, id, &room, &session.user) else { continue };
            if event.direct {
                session
                    .remember(|memory| _ = memory.direct.insert(event.sender.clone(), id.to_owned()))
                    .await?;
            }
            if let Some(quoted) = events::quoted(&clear) {
                event.quote = self
                    .quote(id, quoted)
                    .await?
                    .map(|(sender, text)| Quote { sender: room.name_of(&sender).or(Some(sender)), text });
            }
            found.push(event);
        }
        self.intake.hand_over(found).await
    }

    async fn readable(&self, room: &str, event: &Value) -> Result<Decryption, Failure> {
        match event["type"] == "m.room.encrypted" {
            true => self.session.encryption.decrypt(room, event).await,
            false => Ok(Decryption::Clear(event.clone())),
        }
    }

    /// Its sender and text. A quote that cannot be had does not hold up the message.
    async fn quote(&self, room: &str, id: &str) -> Result<Option<(String, String)>, Failure> {
        let Ok(event) = self.session.api.get(&["rooms", room, "event", id], &[]).await else {
            return Ok(None);
        };
        let edit = &event["unsigned"]["m.relations"]["m.replace"];
        let newest = if edit.get("content").is_some() { edit } else { &event };
        let Decryption::Clear(clear) = self.readable(room, newest).await? else { return Ok(None) };
        let text = clear["content"]["m.new_content"]["body"].as_str().map(str::to_owned);
        Ok(clear["sender"].as_str().map(str::to_owned).zip(text.or_else(|| events::body(&clear))))
    }

    /// The notice is not encrypted, since encryption is what has failed.
    async fn warn(&mut self, room: &str, event: &Value, is_direct: bool) {
        if !is_direct && !self.warned.insert(room.to_owned()) {
            return;
        }
        self.intake.report("encryption", Some(encryption::UNREADABLE));
        let key = stable_id(&["unreadable", event["event_id"].as_str().unwrap_or_default()]).to_string();
        let sent =
            self.session.put(room, "m.room.message", &key, &send::text(encryption::UNREADABLE, true)).await;
        if let Err(failure) = sent {
            self.intake.skipped(format!("an unreadable message in {room}, and no notice of it: {failure}"));
        }
    }
}
