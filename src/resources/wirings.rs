//! `ncl wirings`: which agent answers in which chat, and when.

use nacelle_actors::{Hub, policy::engage, store::chats};
use nacelle_schema::{
    Code, Result,
    db::Record,
    entities::{EngageMode, IgnoredMessagePolicy, SenderScope, SessionMode, Wiring},
    keyword, refuse,
};
use rusqlite::Connection;
use serde::Serialize;
use serde_json::{Value, json};

use super::set;
use crate::{
    arguments,
    command::{ByGroup, ById, Call, Commands, Reach, no_such},
};

pub fn declare(commands: &mut Commands) {
    commands.resource("wirings", "Which agent answers in which chat, and when");
    commands
        .verb("wirings list", "List wirings", list)
        .columns(&[
            "id",
            "chat",
            "agent",
            "engage_mode",
            "engage_pattern",
            "sender_scope",
            "session_mode",
            "priority",
        ])
        .reach(Reach::Global);
    commands.verb("wirings get", "Show a wiring", get).example("w-0c4e71d2a9b8").reach(Reach::Global);
    commands
        .verb("wirings create", "Put an agent in a chat, and give it a destination there", create)
        .example("--channel-type http --platform-id team --agent-group main --engage-pattern '(?i)^bot\\b'")
        .reach(Reach::Global);
    commands
        .verb("wirings update", "Change a wiring", update)
        .example("w-0c4e71d2a9b8 --ignored-message-policy accumulate")
        .reach(Reach::Global);
    commands
        .verb("wirings delete", "Take an agent out of a chat, with its destination there", delete)
        .example("w-0c4e71d2a9b8")
        .reach(Reach::Global);
}

keyword! {
    enum ThreadPolicy {
        #[value(aliases = ["on", "yes", "1"])]
        On = "true",
        #[value(aliases = ["off", "no", "0"])]
        Off = "false",
        Inherit = "inherit",
    }
}

/// The arguments of `create` and `update`: their own, then the behaviour that both set.
macro_rules! with_behaviour {
    (struct $name:ident { $($own:tt)* }) => {
        arguments! {
            struct $name {
                $($own)*
                /// [default: mention, or pattern if one is given]
                #[arg(long)]
                engage_mode: Option<EngageMode>,
                /// A regular expression on the text; . engages always
                #[arg(long, allow_hyphen_values = true)]
                engage_pattern: Option<String>,
                /// [default: all]
                #[arg(long)]
                sender_scope: Option<SenderScope>,
                /// For messages that do not engage [default: drop]
                #[arg(long)]
                ignored_message_policy: Option<IgnoredMessagePolicy>,
                /// [default: shared]
                #[arg(long)]
                session_mode: Option<SessionMode>,
                /// Whether threads count [default: inherit from the channel]
                #[arg(long, num_args = 0..=1, default_missing_value = "true")]
                threads: Option<ThreadPolicy>,
                /// Higher goes first [default: 0]
                #[arg(long, allow_negative_numbers = true)]
                priority: Option<i64>,
            }
        }

        impl $name {
            fn apply(self, mut wiring: Wiring) -> Result<Wiring> {
                let implied = self.engage_pattern.as_ref().map(|_| EngageMode::Pattern);
                set(&mut wiring.engage_mode, self.engage_mode.or(implied));
                set(&mut wiring.engage_pattern, self.engage_pattern);
                set(&mut wiring.sender_scope, self.sender_scope);
                set(&mut wiring.ignored_message_policy, self.ignored_message_policy);
                set(&mut wiring.session_mode, self.session_mode);
                set(&mut wiring.priority, self.priority);
                let threads = |policy| (policy != ThreadPolicy::Inherit).then_some(policy == ThreadPolicy::On);
                set(&mut wiring.threads, self.threads.map(threads));
                check(&wiring).map(|()| wiring)
            }
        }
    };
}

with_behaviour! {
    struct Create {
        /// Such as http or telegram
        #[arg(long)]
        channel_type: String,
        /// The platform's own id of the chat
        #[arg(long, allow_hyphen_values = true)]
        platform_id: String,
        /// The agent's id or folder
        #[arg(long, alias = "group", alias = "agent-group-id")]
        agent_group: String,
        /// The bot's [channels.*] table [default: the channel type]
        #[arg(long)]
        instance: Option<String>,
    }
}

with_behaviour! {
    struct Update {
        id: String,
    }
}

fn check(wiring: &Wiring) -> Result<()> {
    match &wiring.engage_pattern {
        Some(pattern) => engage::compile(pattern).map(drop),
        None if wiring.engage_mode == EngageMode::Pattern => {
            refuse!(
                Invalid,
                "engage mode pattern needs --engage-pattern: a regular expression, or . to engage always"
            )
        }
        None => Ok(()),
    }
}

/// With the names that a person knows its two ends by.
#[derive(Serialize)]
struct Named {
    #[serde(flatten)]
    wiring: Wiring,
    chat: Option<String>,
    agent: Option<String>,
}

fn named(hub: &Hub, wiring: Wiring) -> Named {
    Named {
        chat: hub.directory.title(&wiring.chat_id),
        agent: hub.directory.folder(&wiring.agent_id),
        wiring,
    }
}

fn find(db: &Connection, id: &str) -> Result<Wiring> {
    chats::wiring(db, id)?.ok_or_else(|| no_such("wiring", id, "wirings"))
}

async fn list(call: Call, args: ByGroup) -> Result<Vec<Named>> {
    let agent = call.filter(args.group.as_deref())?;
    let wirings = call.read(move |db| chats::wirings(db, agent.as_ref())).await?;
    Ok(wirings.into_iter().map(|wiring| named(call.hub(), wiring)).collect())
}

async fn get(call: Call, args: ById) -> Result<Named> {
    Ok(named(call.hub(), call.read(move |db| find(db, &args.id)).await?))
}

async fn create(call: Call, args: Create) -> Result<Named> {
    let (agent, now) = (call.agent(Some(&args.agent_group))?.id.clone(), call.now());
    let wire = move |db: &Connection| {
        let Create { channel_type, platform_id, instance, .. } = &args;
        let chat = chats::at(db, instance.as_ref().unwrap_or(channel_type), platform_id)?;
        let chat = chat.filter(|chat| chat.channel_type == *channel_type).ok_or_else(|| {
            let instance = instance.as_ref().map_or(String::new(), |instance| format!(" --instance {instance}"));
            Code::NotFound.because(format!(
                "chat not found: register it first with `ncl messaging-groups create --channel-type {channel_type} \
                 --platform-id {platform_id}{instance}`"
            ))
        })?;
        let wiring = args.apply(Wiring::new(chat.id.clone(), agent, now))?;
        chats::wire(db, &chat, &wiring).map(|()| wiring)
    };
    Ok(named(call.hub(), call.write(wire).await?))
}

async fn update(call: Call, args: Update) -> Result<Named> {
    let change = move |db: &Connection| {
        let wiring = find(db, &args.id).and_then(|wiring| args.apply(wiring))?;
        wiring.update(db).map(|()| wiring)
    };
    Ok(named(call.hub(), call.write(change).await?))
}

async fn delete(call: Call, args: ById) -> Result<Value> {
    call.write(move |db| chats::unwire(db, &find(db, &args.id)?).map(|()| json!({ "deleted": args.id })))
        .await
}
