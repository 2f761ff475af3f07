//! How far the events have been stored.
//!
//! Discord has no acknowledgement. It replays what follows a sequence number while the session lasts;
//! once that has expired, what was missed is read from the channels in which the bot has been addressed.

use std::collections::BTreeMap;

use nacelle_actors::{
    adapter::{Class, Failure},
    channel::Intake,
};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Discord, event::Message};

const MAX_CHANNELS: usize = 100;
const PAGE: usize = 100;
const MAX_PAGES: usize = 10;

#[derive(Default, Serialize, Deserialize)]
pub struct Progress {
    pub session: Option<Session>,
    /// The last message stored from each channel.
    channels: BTreeMap<String, u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Session {
    pub id: String,
    pub address: String,
    pub sequence: u64,
}

impl Progress {
    fn note(&mut self, channel: &str, message: u64, addressed: bool) {
        if addressed || self.channels.contains_key(channel) {
            let last = self.channels.entry(channel.to_owned()).or_default();
            *last = message.max(*last);
        }
        // Ids grow with time.
        if self.channels.len() > MAX_CHANNELS {
            let oldest = self.channels.values().min().copied();
            self.channels.retain(|_, last| Some(*last) != oldest);
        }
    }
}

impl Discord {
    /// Returns whether any was addressed to the bot.
    pub(super) async fn store_messages(
        &self,
        intake: &Intake,
        bot: &str,
        messages: Vec<Value>,
        progress: &mut Progress,
    ) -> Result<bool, Failure> {
        let (mut events, mut marks) = (Vec::new(), Vec::new());
        for raw in messages {
            let Ok(message) = Message::deserialize(raw).inspect_err(|error| intake.skipped(error)) else {
                continue;
            };
            let (channel, number) = (message.channel_id.clone(), message.id.parse().unwrap_or(0));
            let event = self.said(message, bot).await?;
            marks.push((channel, number, event.as_ref().is_some_and(|event| event.is_addressed())));
            events.extend(event);
        }
        intake.hand_over(events).await?;
        marks.iter().for_each(|(channel, number, addressed)| progress.note(channel, *number, *addressed));
        Ok(marks.iter().any(|(.., addressed)| *addressed))
    }

    pub(super) async fn catch_up(
        &self,
        intake: &Intake,
        bot: &str,
        progress: &mut Progress,
    ) -> Result<(), Failure> {
        for channel in Vec::from_iter(progress.channels.keys().cloned()) {
            for _ in 0..MAX_PAGES {
                let Some(&after) = progress.channels.get(&channel) else { break };
                let mut page = match self.page(&channel, after).await {
                    Err(failure) if failure.class == Class::Permanent => {
                        intake.skipped(format!("the history of channel {channel}: {failure}"));
                        progress.channels.remove(&channel);
                        break;
                    }
                    page => page?,
                };
                let is_last = page.len() < PAGE;
                page.sort_by_key(|message| message["id"].as_str().and_then(|id| id.parse::<u64>().ok()));
                self.store_messages(intake, bot, page, progress).await?;
                if is_last {
                    break;
                }
            }
        }
        Ok(())
    }

    async fn page(&self, channel: &str, after: u64) -> Result<Vec<Value>, Failure> {
        let (path, query) = (["channels", channel, "messages"], [("after", after), ("limit", PAGE as u64)]);
        self.api.call(Method::GET, &path, |request| request.query(&query)).await?.json()
    }
}
