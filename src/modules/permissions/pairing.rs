//! `ncl pair`: a one-time code that makes whoever sends it an owner.

use std::{sync::Arc, time::Duration};

use dashmap::DashMap;
use nacelle_actors::{
    router::{Disposition, Inbound, Receipt},
    store::{chats, effects, people},
};
use nacelle_schema::{
    ChatId, Code, Result, Timestamp, UserId,
    entities::{Grant, Role, Wiring},
    ids::random_id,
};
use rusqlite::Connection;
use serde_json::{Value, json};

use super::store;
use crate::{
    app::App,
    arguments,
    command::{Call, Commands},
    resources::seed::FIRST_AGENT,
};

const PREFIX: &str = "pair";
const DIGITS: usize = 12;
const VALID_FOR: Duration = Duration::from_secs(15 * 60);
/// Per sender, in that time. Nobody's guesses count against another's, or void a code.
const MAX_GUESSES: u32 = 5;

pub(super) fn declare(commands: &mut Commands) {
    commands
        .verb("pair", "Print a one-time code: whoever sends it to a bot becomes an owner", pair)
        .example("--group main")
        .offline_note("No bot receives the code until `ncl serve` runs.");
}

arguments! {
    struct Pair {
        /// The agent that answers in their direct chat [default: main]
        #[arg(long)]
        group: Option<String>,
    }
}

async fn pair(call: Call, args: Pair) -> Result<Value> {
    let agent = call.agent(Some(args.group.as_deref().unwrap_or(FIRST_AGENT)))?;
    let (code, now) = (random_id(PREFIX, DIGITS), call.now());
    let shown = json!({ "code": code, "expires_at": now + VALID_FOR, "next": "Send the code to your bot as a direct message." });
    call.write(move |db| store::add_code(db, &code, &agent.id, now, now + VALID_FOR).map(|()| shown)).await
}

/// A message that is a code and nothing else, or follows `/start`, as a Telegram link sends it.
fn code_in(text: &str) -> Option<String> {
    let text = text.trim();
    let code = text.strip_prefix("/start").unwrap_or(text).trim_matches([' ', '`']);
    let (prefix, digits) = code.split_at_checked(PREFIX.len() + 1)?;
    let is_code = digits.len() == DIGITS && prefix.strip_suffix('-')?.eq_ignore_ascii_case(PREFIX);
    (is_code && digits.chars().all(|c| c.is_ascii_hexdigit())).then(|| code.to_ascii_lowercase())
}

#[derive(Clone)]
pub(super) struct Pairing {
    app: App,
    /// Each sender's count, and when it began.
    guesses: Arc<DashMap<UserId, (u32, Timestamp)>>,
}

impl Pairing {
    pub fn new(app: &App) -> Self {
        Self { app: app.clone(), guesses: Arc::default() }
    }

    fn may_guess(&self, user: &UserId, now: Timestamp) -> bool {
        self.guesses.retain(|_, (_, since)| now.since(*since) < VALID_FOR);
        if self.guesses.len() >= 10_000 {
            // Turning newcomers away would let a crowd lock the owner out. The code's 48 bits still hold.
            self.guesses.clear();
        }
        let mut guesses = self.guesses.entry(user.clone()).or_insert((0, now));
        guesses.0 += 1;
        guesses.0 <= MAX_GUESSES
    }

    pub async fn intercept(self, inbound: Arc<Inbound>) -> Result<Option<Receipt>> {
        let Some(code) = code_in(&inbound.event.text) else { return Ok(None) };
        let (hub, now) = (&self.app.hub, self.app.hub.clock.now());
        if !self.may_guess(&inbound.user, now) {
            return Ok(Some(Receipt::new(Disposition::Dropped, "too_many_pairing_attempts")));
        }
        let (sent, chat) = (inbound.clone(), inbound.new_chat(inbound.user.channel_type(), hub));
        let redeem = move |db: &Connection| -> Result<(ChatId, bool)> {
            let chat = chats::ensure(db, chat)?;
            let paired =
                effects::once(db, &format!("pair {} {} {}", chat.id, sent.user, sent.event.id), now, |db| {
                    let agent = store::redeem(db, &code, now)?
                        .ok_or_else(|| Code::NotFound.because("no such code"))?;
                    people::ensure_user(db, &sent.user, sent.sender(true).name.as_deref(), now)?;
                    people::grant(
                        db,
                        &Grant {
                            user_id: sent.user.clone(),
                            role: Role::Owner,
                            agent_id: None,
                            created_at: now,
                        },
                    )?;
                    if !sent.event.direct || chat.is_group {
                        return Ok(());
                    }
                    chats::adopt_peer(db, &chat.id, &sent.user)?;
                    chats::ensure_wired(db, &chat, &Wiring::new(chat.id.clone(), agent, now).always())
                });
            match paired {
                Err(error) if error.code != Code::NotFound => Err(error),
                paired => Ok((chat.id, paired.is_ok())),
            }
        };
        let (chat, paired) = hub.central.write(redeem).await?;
        let (reason, text) = match (paired, inbound.event.direct) {
            (true, true) => ("paired", "Paired: you are now an owner, and your agent answers in this chat."),
            (true, false) => (
                "paired",
                "Paired: you are now an owner. This is not a direct chat, so no agent was put in it.",
            ),
            (false, true) => {
                ("wrong_pairing_code", "That code is wrong, used or expired. `ncl pair` makes a new one.")
            }
            (false, false) => return Ok(Some(Receipt::new(Disposition::Dropped, "wrong_pairing_code"))),
        };
        hub.answer(&inbound, chat.into(), reason, text).await.map(Some)
    }
}
