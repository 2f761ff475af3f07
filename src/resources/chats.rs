//! `ncl messaging-groups`: chats.

use clap::builder::BoolishValueParser;
use nacelle_actors::store::{chats, sessions};
use nacelle_schema::{
    Result,
    db::Record,
    entities::{Chat, UnknownSenderPolicy},
    ids::check_name,
    refuse,
};
use rusqlite::Connection;
use serde_json::{Value, json};

use super::{set, set_or_clear};
use crate::{
    arguments,
    command::{ById, Call, Commands, Nothing, Reach, no_such},
};

pub fn declare(commands: &mut Commands) {
    commands.resource("messaging-groups", "Chats on a platform, and whom they admit");
    commands
        .verb("messaging-groups list", "List chats", |call: Call, _: Nothing| async move {
            call.read(chats::all).await
        })
        .columns(&["id", "instance", "platform_id", "name", "is_group", "unknown_sender_policy"])
        .reach(Reach::Global);
    commands.verb("messaging-groups get", "Show a chat", get).example("mg-5f1c0a9e7b32").reach(Reach::Global);
    commands
        .verb("messaging-groups create", "Register a chat", create)
        .example("--channel-type http --platform-id team --is-group --unknown-sender-policy public")
        .reach(Reach::Global);
    commands
        .verb("messaging-groups update", "Change a chat", update)
        .example("mg-5f1c0a9e7b32 --unknown-sender-policy strict")
        .reach(Reach::Global);
    commands
        .verb("messaging-groups delete", "Delete a chat", delete)
        .example("mg-5f1c0a9e7b32")
        .reach(Reach::Global);
}

arguments! {
    struct Create {
        /// Such as http or telegram
        #[arg(long)]
        channel_type: String,
        /// The platform's own id of the chat
        #[arg(long, allow_hyphen_values = true)]
        platform_id: String,
        /// The bot's [channels.*] table [default: the channel type]
        #[arg(long)]
        instance: Option<String>,
        #[arg(long)]
        name: Option<String>,
        /// Several people share it
        #[arg(long, num_args = 0..=1, default_missing_value = "true", value_parser = BoolishValueParser::new())]
        is_group: Option<bool>,
        /// [default: strict]
        #[arg(long)]
        unknown_sender_policy: Option<UnknownSenderPolicy>,
    }

    struct Update {
        id: String,
        #[arg(long)]
        name: Option<String>,
        /// Several people share it
        #[arg(long, num_args = 0..=1, default_missing_value = "true", value_parser = BoolishValueParser::new())]
        is_group: Option<bool>,
        #[arg(long)]
        unknown_sender_policy: Option<UnknownSenderPolicy>,
        /// false lets a rejected chat ask again
        #[arg(long, value_parser = BoolishValueParser::new())]
        rejected: Option<bool>,
    }

    struct Delete {
        id: String,
        /// Also delete its wirings, and its sessions with their conversations
        #[arg(long)]
        #[serde(default)]
        force: bool,
    }
}

pub(super) fn find(db: &Connection, id: &str) -> Result<Chat> {
    let chat = id.parse().ok().map(|id| chats::get(db, &id)).transpose()?;
    chat.flatten().ok_or_else(|| no_such("chat", id, "messaging-groups"))
}

async fn get(call: Call, args: ById) -> Result<Chat> {
    call.read(move |db| find(db, &args.id)).await
}

async fn create(call: Call, args: Create) -> Result<Chat> {
    let instance = args.instance.as_ref().unwrap_or(&args.channel_type);
    check_name(&args.channel_type).and(check_name(instance))?;
    if args.platform_id.is_empty() {
        refuse!(Invalid, "--platform-id must not be empty");
    }
    if let Some(channel) =
        call.hub().channels.get(instance).filter(|channel| channel.channel_type != args.channel_type)
    {
        refuse!(Invalid, "instance {instance} is of type {}: correct --channel-type", channel.channel_type);
    }
    let chat = Chat {
        name: args.name.clone(),
        is_group: args.is_group.unwrap_or(false),
        unknown_sender_policy: args.unknown_sender_policy.unwrap_or(UnknownSenderPolicy::Strict),
        ..chats::new(&args.channel_type, instance, &args.platform_id, call.now())
    };
    call.write(move |db| match chats::ensure(db, chat.clone())? {
        Chat { id, .. } if id != chat.id => {
            refuse!(
                Conflict,
                "this chat is registered already: change it with `ncl messaging-groups update {id}`"
            )
        }
        chat => Ok(chat),
    })
    .await
}

async fn update(call: Call, args: Update) -> Result<Chat> {
    call.write(move |db| {
        let mut chat = find(db, &args.id)?;
        set_or_clear(&mut chat.name, args.name);
        set(&mut chat.is_group, args.is_group);
        set(&mut chat.unknown_sender_policy, args.unknown_sender_policy);
        set(&mut chat.rejected, args.rejected);
        chat.peer.take_if(|_| chat.is_group);
        chat.update(db).map(|()| chat)
    })
    .await
}

async fn delete(call: Call, args: Delete) -> Result<Value> {
    let (deleted, now) = (json!({ "deleted": args.id }), call.now());
    let remove = move |db: &Connection| {
        let id = find(db, &args.id)?.id;
        let (wirings, doomed) = (chats::wirings_of(db, &id)?, sessions::list(db, None, Some(&id))?);
        if !args.force && wirings.len() + doomed.len() > 0 {
            refuse!(
                Conflict,
                "this chat still has {} wiring(s) and {} session(s): delete them first (`ncl wirings list`, \
                 `ncl sessions list`), or add --force to delete them with it",
                wirings.len(),
                doomed.len()
            );
        }
        let erased = super::sessions::remove_dependants(db, &wirings, doomed, now)?;
        chats::delete(db, &id).map(|()| erased)
    };
    for session in call.write(remove).await? {
        call.hub().erase_session(session).await?;
    }
    Ok(deleted)
}
