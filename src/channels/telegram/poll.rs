//! Fetching updates, and confirming them once they are on disk.

use std::{collections::HashMap, convert::Infallible, time::Duration};

use nacelle_actors::{
    adapter::{Event, Failure},
    channel::Intake,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Telegram,
    update::{Bot, Update, User},
};

const PAGE: usize = 100;
const LONG_POLL_SECONDS: u32 = 50;
/// An album's messages come one by one, and nothing marks the last.
const ALBUM_GAP: Duration = Duration::from_secs(1);
const MAX_ALBUM: usize = 10;
const CONFLICT_WAIT: Duration = Duration::from_secs(30);

fn album(update: &Value) -> Option<&str> {
    update["message"]["media_group_id"].as_str()
}

impl Telegram {
    pub(super) async fn poll(&self, intake: &Intake) -> Result<Infallible, Failure> {
        let me: User = self.api.call("getMe", json!({})).await?;
        let bot = Bot { ids: self.ids, username: me.username.unwrap_or_default() };
        let mut updates = self.updates(None, 0).await?;
        intake.connected();
        loop {
            self.complete_albums(&mut updates).await?;
            // An offset is named once. After a quiet week the ids start anywhere, and one that was kept
            // could confirm updates that never arrived.
            let offset = updates.iter().filter_map(|update| update["update_id"].as_i64()).max();
            self.hand_over(intake, &bot, updates).await?;
            updates = self.updates(offset.map(|last| last.saturating_add(1)), LONG_POLL_SECONDS).await?;
        }
    }

    async fn updates(&self, offset: Option<i64>, timeout: u32) -> Result<Vec<Value>, Failure> {
        let kinds = ["message", "callback_query"];
        let poll = json!({ "offset": offset, "limit": PAGE, "timeout": timeout, "allowed_updates": kinds });
        match self.api.call("getUpdates", poll).await {
            Err(refusal) if refusal.code == Some(409) && refusal.says("webhook is active") => {
                self.api.call::<Value>("deleteWebhook", json!({})).await?;
                Err(Failure::transient("the bot had a webhook, which has been removed so that it can poll"))
            }
            Err(refusal) if refusal.code == Some(409) => Err(Failure::throttled(
                CONFLICT_WAIT,
                "another program is using this bot's token: stop it, or give this broker a bot of its own",
            )),
            // The next attempt starts with getMe, which says whether the token is to blame.
            Err(refusal) => Err(match refusal.code {
                Some(400..429) | None => Failure::transient(refusal.failure),
                Some(_) => refusal.failure,
            }),
            Ok(updates) => Ok(updates),
        }
    }

    /// Asks again, confirming nothing, until no album has grown.
    async fn complete_albums(&self, updates: &mut Vec<Value>) -> Result<(), Failure> {
        let pieces = |updates: &[Value]| updates.iter().filter_map(album).count();
        let mut known = 0;
        for _ in 0..MAX_ALBUM {
            if pieces(updates) == known || updates.len() >= PAGE {
                break;
            }
            known = pieces(updates);
            tokio::time::sleep(ALBUM_GAP).await;
            *updates = self.updates(None, 0).await?;
        }
        // A full page may end in the middle of an album, which then starts the next one.
        if let Some(cut) = updates.last().and_then(album).filter(|_| updates.len() >= PAGE) {
            let start = updates.iter().position(|update| album(update) == Some(cut));
            updates.truncate(start.filter(|start| *start > 0).unwrap_or(PAGE));
        }
        Ok(())
    }

    async fn hand_over(&self, intake: &Intake, bot: &Bot, updates: Vec<Value>) -> Result<(), Failure> {
        let (mut events, mut albums, mut clicks) = (Vec::<Event>::new(), HashMap::new(), Vec::new());
        for raw in &updates {
            let Ok(update) = Update::deserialize(raw).inspect_err(|error| intake.skipped(error)) else {
                continue;
            };
            if let Some((old, new)) = update.migration() {
                albums.clear();
                intake.hand_over(std::mem::take(&mut events)).await?;
                intake.moved(old.to_string(), new.to_string()).await?;
            }
            clicks.extend(update.callback_query.as_ref().map(|query| query.id.clone()));
            let Some(event) = update.into_event(bot) else { continue };
            let first = album(raw).map(|id| *albums.entry((id, event.chat.clone())).or_insert(events.len()));
            match first.and_then(|first| events.get_mut(first)) {
                Some(first) => join(first, event),
                None => events.push(event),
            }
        }
        intake.hand_over(events).await?;
        for id in clicks {
            // It only stops the button's spinner, and is refused for a click that has waited long.
            let _ = self.api.call::<Value>("answerCallbackQuery", json!({ "callback_query_id": id })).await;
        }
        Ok(())
    }
}

fn join(album: &mut Event, piece: Event) {
    let gap = if album.text.is_empty() || piece.text.is_empty() { "" } else { "\n" };
    album.text.extend([gap, &piece.text]);
    album.mention |= piece.mention;
    album.attachments.extend(piece.attachments);
}
