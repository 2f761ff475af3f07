//! The records of a new home, which `ncl init` asks for.

use nacelle_actors::store::{agents, chats, people};
use nacelle_schema::{
    Result,
    entities::{Chat, Grant, Role, UnknownSenderPolicy, Wiring},
};

use crate::{
    channels::{http, terminal},
    command::{Call, Commands, Nothing},
};

pub const FIRST_AGENT: &str = "main";

pub fn declare(commands: &mut Commands) {
    commands.verb("seed", "", seed).hidden();
}

/// Only in a home with no agent, so that repeating it undoes nothing that the operator has changed.
async fn seed(call: Call, _: Nothing) -> Result<()> {
    let now = call.now();
    call.write(move |db| {
        if !agents::all(db)?.is_empty() {
            return Ok(());
        }
        let agent = agents::create(db, "Assistant".into(), FIRST_AGENT.parse()?, now)?;
        people::grant(
            db,
            &Grant { user_id: terminal::operator()?, role: Role::Owner, agent_id: None, created_at: now },
        )?;
        let public = Chat {
            is_group: true,
            unknown_sender_policy: UnknownSenderPolicy::Public,
            ..chats::new(http::CHANNEL, http::CHANNEL, FIRST_AGENT, now)
        };
        let chat = chats::ensure(db, public)?;
        chats::wire(db, &chat, &Wiring::new(chat.id.clone(), agent.id.clone(), now).always())?;
        terminal::wire(db, &agent, now)
    })
    .await
}
