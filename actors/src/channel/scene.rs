//! What a chat sees while an agent works in it: typing, and a draft of the reply.
//!
//! A draft is an ordinary message that is edited as the text grows. The session's next post takes its
//! place, and one that nothing has replaced is deleted. It is known in memory only, so a crash leaves it.

use std::{sync::Arc, time::Duration};

use futures_util::FutureExt;
use nacelle_schema::{SessionId, link::Activity};
use tokio::{
    sync::{Mutex, watch},
    time::{sleep, timeout},
};
use uuid::Uuid;

use super::{Ongoing, courier::Courier};
use crate::{
    adapter::{Class, Failure, Operation, Part, Presence},
    policy::pace::Urgency,
};

/// The end of a turn can be known before its reply is delivered, so a draft waits this long for it.
const LINGER: Duration = Duration::from_secs(5);
/// A message waits for the draft's request that is under way.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// More than any platform shows in one message.
const MAX_DRAFT_BYTES: usize = 64 << 10;
/// A lost `Done` must not leave a bot typing for ever. Any sign of life starts the time anew.
const MAX_SILENCE: Duration = Duration::from_secs(30 * 60);

/// One session in one chat or thread, so that two agents never write into one draft.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Spot {
    pub session: SessionId,
    pub chat: String,
    pub thread: Option<String>,
}

#[derive(Default)]
struct Script {
    working: bool,
    /// Unset from a post until the next model call, since that text has had its message.
    text: Option<String>,
}

struct Draft {
    message: String,
    text: String,
}

pub(super) struct Scene {
    spot: Spot,
    group: bool,
    script: watch::Sender<Script>,
    /// Held over each request about it.
    draft: Mutex<Option<Draft>>,
}

impl Courier {
    /// Returns the work of showing it, if the spot has no scene yet.
    pub fn stage(self: &Arc<Self>, spot: Spot, group: bool, presence: &Presence) -> Ongoing {
        if let Some(scene) = self.scenes.get(&spot) {
            scene.follow(presence);
            return None;
        }
        if *presence != Presence::Working {
            return None;
        }
        let script = watch::Sender::new(Script { working: true, text: None });
        let scene = Arc::new(Scene { spot: spot.clone(), group, script, draft: Mutex::default() });
        self.scenes.insert(spot, scene.clone());
        let courier = self.clone();
        Some(async move { scene.play(&courier).await }.boxed())
    }
}

impl Scene {
    fn follow(&self, presence: &Presence) {
        self.script.send_modify(|script| match presence {
            Presence::Working => script.working = true,
            Presence::Done => *script = Script::default(),
            Presence::Activity(Activity::Thinking) => script.text = Some(String::new()),
            Presence::Activity(Activity::Text(more)) => {
                if let Some(text) = script.text.as_mut().filter(|text| text.len() < MAX_DRAFT_BYTES) {
                    text.push_str(more);
                }
            }
            Presence::Activity(Activity::Tool { .. }) => {}
        });
    }

    fn is_working(&self) -> bool {
        self.script.borrow().working
    }

    async fn play(&self, courier: &Courier) {
        loop {
            // The drafts end by themselves, so that no request is dropped with its message's id unknown.
            let typing = async {
                tokio::select! { () = self.keep_typing(courier) => {}, () = self.finished() => {} }
            };
            tokio::join!(typing, self.keep_drafting(courier));
            let stopped = courier.adapter.stop_typing(&self.spot.chat, self.spot.thread.as_deref());
            // It runs out by itself in the end.
            let _ = timeout(REQUEST_TIMEOUT, stopped).await;
            if timeout(LINGER, self.replaced()).await.is_err() {
                self.withdraw(courier, &mut *self.draft.lock().await).await;
            }
            if !self.is_working() {
                courier.scenes.remove(&self.spot);
                return;
            }
        }
    }

    /// A post changes the script just before it takes the draft.
    async fn replaced(&self) {
        let mut script = self.script.subscribe();
        while self.draft.lock().await.is_some() && script.changed().await.is_ok() {}
    }

    async fn finished(&self) {
        let mut script = self.script.subscribe();
        while script.borrow_and_update().working {
            if timeout(MAX_SILENCE, script.changed()).await.is_err() {
                self.follow(&Presence::Done);
            }
        }
    }

    async fn keep_typing(&self, courier: &Courier) {
        let Some(interval) = courier.can.typing else { return std::future::pending().await };
        loop {
            let wait = match courier.adapter.typing(&self.spot.chat, self.spot.thread.as_deref()).await {
                Ok(()) => interval,
                Err(failure) => {
                    tracing::debug!("cannot show typing: {failure}");
                    match failure.class {
                        Class::Transient { retry_after } => interval.max(retry_after.unwrap_or_default()),
                        Class::Permanent | Class::Unclassified => MAX_SILENCE,
                    }
                }
            };
            sleep(wait).await;
        }
    }

    /// Text must have been under way for a whole interval, so that a quick reply is one plain message.
    async fn keep_drafting(&self, courier: &Courier) {
        let Some(interval) = courier.can.stream else { return };
        let mut script = self.script.subscribe();
        loop {
            let has_text = |script: &Script| script.text.as_ref().is_some_and(|text| !text.trim().is_empty());
            // The sender is this scene's own, so it cannot have closed.
            let _ = script.wait_for(|script| !script.working || has_text(script)).await;
            if timeout(interval, self.finished()).await.is_ok() {
                return;
            }
            let redrawn = timeout(REQUEST_TIMEOUT, self.redraft(courier)).await;
            if let Err(failure) = redrawn.unwrap_or_else(|late| Err(Failure::transient(late))) {
                // It may have been posted all the same, and another try could leave a second one.
                tracing::debug!("cannot show a draft: {failure}");
                self.script.send_modify(|script| script.text = None);
            }
        }
    }

    async fn redraft(&self, courier: &Courier) -> Result<(), Failure> {
        let mut draft = self.draft.lock().await;
        let text = self.script.borrow().text.clone().filter(|text| !text.trim().is_empty());
        let text = text.and_then(|text| courier.can.parts(&format!("{} …", text.trim_end())).next());
        let Some(text) = text.filter(|text| draft.as_ref().is_none_or(|draft| draft.text != *text)) else {
            return Ok(());
        };
        if courier.admit(&self.spot.chat, self.group, Urgency::Draft).is_err() {
            return Ok(());
        }
        let known = draft.as_ref().map(|draft| draft.message.clone());
        let part = Part {
            key: Uuid::new_v4().to_string(),
            chat: self.spot.chat.clone(),
            group: self.group,
            thread: self.spot.thread.clone(),
            agent: None,
            operation: known
                .clone()
                .map_or(Operation::Post { in_reply_to: None }, |message| Operation::Edit { message }),
            text: text.clone(),
            files: Vec::new(),
            card: None,
            extra: serde_json::Map::new(),
        };
        let sent = courier.send(part).await?;
        *draft = Some(Draft { message: known.unwrap_or(sent), text });
        Ok(())
    }

    /// Delivers a post of this scene's session: as the draft's last edit if it is plain text.
    pub async fn conclude(&self, courier: &Courier, part: Part) -> Result<String, Failure> {
        self.script.send_modify(|script| script.text = None);
        let mut draft = self.draft.lock().await;
        let is_plain = part.files.is_empty() && part.card.is_none() && part.extra.is_empty();
        if let Some(message) = draft.as_ref().filter(|_| is_plain).map(|draft| draft.message.clone()) {
            let edit = Part { operation: Operation::Edit { message: message.clone() }, ..part.clone() };
            match courier.send(edit).await {
                Ok(_) => {
                    *draft = None;
                    return Ok(message);
                }
                Err(failure) if matches!(failure.class, Class::Transient { .. }) => return Err(failure),
                // Someone may have deleted the draft.
                Err(failure) => tracing::debug!("cannot finish a draft, so it is posted anew: {failure}"),
            }
        }
        self.withdraw(courier, &mut draft).await;
        courier.send(part).await
    }

    async fn withdraw(&self, courier: &Courier, draft: &mut Option<Draft>) {
        let Some(Draft { message, .. }) = draft.take() else { return };
        let retracted = timeout(REQUEST_TIMEOUT, courier.adapter.retract(&self.spot.chat, &message)).await;
        if let Err(failure) = retracted.unwrap_or_else(|late| Err(Failure::transient(late))) {
            tracing::info!(channel = courier.intake.channel.instance, "cannot delete a draft: {failure}");
        }
    }
}
