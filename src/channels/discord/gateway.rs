//! One connection to the gateway: its greeting and heartbeats, and its events on their way to the disk.

use std::{
    convert::Infallible,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use nacelle_actors::{adapter::Failure, channel::Intake};
use secrecy::ExposeSecret;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};

use super::{
    Discord,
    api::Identified,
    progress::{Progress, Session},
};
use crate::channels::wire::{BACKLOG, Wire};

const DISPATCH: u64 = 0;
const HEARTBEAT: u64 = 1;
const IDENTIFY: u64 = 2;
const RESUME: u64 = 6;
const RECONNECT: u64 = 7;
const INVALID_SESSION: u64 = 9;
const HELLO: u64 = 10;
const HEARTBEAT_ACK: u64 = 11;

const GUILDS: u32 = 1;
const GUILD_MESSAGES: u32 = 1 << 9;
const DIRECT_MESSAGES: u32 = 1 << 12;
const MESSAGE_CONTENT: u32 = 1 << 15;

/// Discord resets the token of a bot that uses up its day's new sessions.
const SPARE_SESSIONS: u32 = 50;
const HELLO_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Deserialize)]
struct Entrance {
    url: String,
    session_start_limit: StartLimit,
}

#[derive(Deserialize)]
struct StartLimit {
    remaining: u32,
    /// In milliseconds.
    reset_after: u64,
}

struct Dispatch {
    sequence: u64,
    name: String,
    data: Value,
}

/// Why a connection ended.
enum End {
    Resumable(Failure),
    SessionLost(Failure),
}

impl From<Failure> for End {
    fn from(failure: Failure) -> Self {
        Self::Resumable(failure)
    }
}

impl Discord {
    pub(super) async fn listen(&self, intake: &Intake) -> Result<Infallible, Failure> {
        let Identified { id: bot } = self.api.get(&["users", "@me"]).await?;
        let mut progress = self.state.load(&bot).await?.unwrap_or_default();
        let ended = self.connection(intake, &bot, &mut progress).await;
        let failure = match ended {
            Err(End::Resumable(failure)) => failure,
            Err(End::SessionLost(failure)) => {
                progress.session = None;
                failure
            }
        };
        self.state.save(&bot, &progress).await?;
        Err(failure)
    }

    async fn connection(
        &self,
        intake: &Intake,
        bot: &str,
        progress: &mut Progress,
    ) -> Result<Infallible, End> {
        let (address, greeting) = self.greeting(progress.session.as_ref()).await?;
        let address = format!("{}/?v=10&encoding=json", address.trim_end_matches('/'));
        // A session's own address may be gone for good.
        let mut wire = self.api.web.socket(&address).await.map_err(End::SessionLost)?;
        let stored = AtomicU64::new(progress.session.as_ref().map_or(0, |session| session.sequence));
        let (queue, backlog) = mpsc::channel(BACKLOG);
        // What has arrived is stored even if the connection ends.
        let read = async { Ok(read(&mut wire, intake, greeting, &stored, queue).await) };
        let (Err(end), ()) = tokio::try_join!(read, self.store(intake, bot, backlog, &stored, progress))?;
        Err(wire.closed_with.and_then(|code| self.meaning_of(code)).unwrap_or(end))
    }

    /// Where to connect, and what to say there.
    async fn greeting(&self, session: Option<&Session>) -> Result<(String, Value), Failure> {
        let token = self.api.token.expose_secret();
        if let Some(Session { id, address, sequence }) = session {
            let resume = json!({ "token": token, "session_id": id, "seq": sequence });
            return Ok((address.clone(), json!({ "op": RESUME, "d": resume })));
        }
        let Entrance { url, session_start_limit: limit } = self.api.get(&["gateway", "bot"]).await?;
        if limit.remaining <= SPARE_SESSIONS {
            let wait = Duration::from_millis(limit.reset_after).min(Duration::from_secs(24 * 3600));
            return Err(Failure::throttled(
                wait,
                "the bot has nearly used up the sessions that Discord allows a day",
            ));
        }
        let content = if self.message_content { MESSAGE_CONTENT } else { 0 };
        let identify = json!({
            "token": token,
            "intents": GUILDS | GUILD_MESSAGES | DIRECT_MESSAGES | content,
            "properties": { "os": std::env::consts::OS, "browser": "nacelle", "device": "nacelle" },
        });
        Ok((url, json!({ "op": IDENTIFY, "d": identify })))
    }

    fn meaning_of(&self, close_code: u16) -> Option<End> {
        Some(End::SessionLost(match close_code {
            4004 => Failure::permanent(format!("Discord refused the token: {}", self.api.token_remedy())),
            4014 => Failure::permanent(
                "the bot may not read messages: switch on Message Content Intent on the Bot page of the \
                 Developer Portal, or set message_content = false",
            ),
            4010..=4013 => {
                Failure::permanent(format!("Discord refuses this kind of connection (code {close_code})"))
            }
            4003 | 4007 | 4009 => Failure::transient("the session has expired"),
            _ => return None,
        }))
    }

    async fn store(
        &self,
        intake: &Intake,
        bot: &str,
        mut backlog: mpsc::Receiver<Dispatch>,
        stored: &AtomicU64,
        progress: &mut Progress,
    ) -> Result<(), Failure> {
        while let Some(Dispatch { sequence, name, data }) = backlog.recv().await {
            // Chatter is not worth a sync: if it comes again, it is dropped again or recognised.
            let matters = match name.as_str() {
                "READY" => {
                    self.catch_up(intake, bot, progress).await?;
                    let field = |name: &str| data[name].as_str().map(str::to_owned);
                    let session = field("session_id").zip(field("resume_gateway_url"));
                    progress.session = session.map(|(id, address)| Session { id, address, sequence });
                    true
                }
                "MESSAGE_CREATE" => self.store_messages(intake, bot, vec![data], progress).await?,
                "INTERACTION_CREATE" => self.store_click(intake, data).await.map(|()| true)?,
                _ => false,
            };
            progress.session.iter_mut().for_each(|session| session.sequence = sequence);
            if matters {
                self.state.save(bot, progress).await?;
            }
            stored.store(sequence, Relaxed);
        }
        Ok(())
    }
}

/// Heartbeats name the last event that is stored, not the last that has arrived.
async fn read(
    wire: &mut Wire,
    intake: &Intake,
    greeting: Value,
    stored: &AtomicU64,
    queue: mpsc::Sender<Dispatch>,
) -> Result<Infallible, End> {
    let hello =
        tokio::time::timeout(HELLO_TIMEOUT, wire.receive(intake)).await.map_err(Failure::transient)??;
    let interval = hello["d"]["heartbeat_interval"].as_u64().filter(|_| hello["op"] == HELLO);
    let interval = interval.ok_or_else(|| Failure::transient("the gateway did not say hello"))?;
    let interval = Duration::from_millis(interval.clamp(100, 600_000));
    wire.send(greeting).await?;

    let heartbeat = || json!({ "op": HEARTBEAT, "d": Some(stored.load(Relaxed)).filter(|last| *last > 0) });
    let (mut next_beat, mut answered) = (Instant::now() + interval.mul_f64(fastrand::f64()), true);
    loop {
        let mut frame = tokio::select! {
            frame = wire.receive(intake) => frame?,
            () = sleep_until(next_beat) => {
                if !std::mem::take(&mut answered) {
                    return Err(Failure::transient("the gateway has stopped answering heartbeats").into());
                }
                next_beat = Instant::now() + interval;
                wire.send(heartbeat()).await?;
                continue;
            }
        };
        match (frame["op"].as_u64(), frame["s"].as_u64(), frame["t"].as_str().map(str::to_owned)) {
            (Some(DISPATCH), Some(sequence), Some(name)) => {
                if name == "READY" || name == "RESUMED" {
                    intake.connected();
                }
                // A server's description is large, and only its number is needed.
                let data = if name == "GUILD_CREATE" { Value::Null } else { frame["d"].take() };
                queue.send(Dispatch { sequence, name, data }).await.map_err(Failure::transient)?;
            }
            (Some(HEARTBEAT), ..) => wire.send(heartbeat()).await?,
            (Some(HEARTBEAT_ACK), ..) => answered = true,
            (Some(INVALID_SESSION), ..) if frame["d"] != true => {
                let wait = Duration::from_millis(fastrand::u64(1000..5000));
                return Err(End::SessionLost(Failure::throttled(wait, "the session has expired")));
            }
            (Some(RECONNECT | INVALID_SESSION), ..) => {
                return Err(Failure::transient("Discord has asked for a new connection").into());
            }
            _ => intake.skipped("a frame of an unknown kind"),
        }
    }
}
