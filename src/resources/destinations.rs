//! `ncl destinations`: where an agent may send, and under which names.

use nacelle_actors::store::agents;
use nacelle_schema::{
    Result,
    db::Record,
    entities::{Destination, TargetType},
    ids::check_name,
    refuse,
};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    arguments,
    command::{ByGroup, Call, Commands, Consent, Reach, no_such},
};

pub fn declare(commands: &mut Commands) {
    commands.resource("destinations", "The chats and agents that an agent may send to");
    commands
        .verb("destinations list", "List destinations", list)
        .columns(&["agent", "local_name", "target_type", "target", "target_id"])
        .reach(Reach::Own);
    commands
        .verb("destinations add", "Let an agent send to a chat or another agent, one way", add)
        .example("--agent-group-id main --local-name research --target-type agent --target-id research")
        .reach(Reach::Own)
        .consent(Consent::GlobalAdmin);
    commands
        .verb("destinations remove", "Take a destination away", remove)
        .example("--agent-group-id main --local-name research")
        .reach(Reach::Own);
}

arguments! {
    struct Add {
        /// The sending agent's id or folder. In a sandbox: that agent by default
        #[arg(long, alias = "group")]
        agent_group_id: Option<String>,
        /// The name by which the agent addresses it
        #[arg(long)]
        local_name: String,
        #[arg(long)]
        target_type: TargetType,
        /// A chat's id from `ncl messaging-groups list`, or an agent's id or folder
        #[arg(long)]
        target_id: String,
    }

    struct Remove {
        /// The sending agent's id or folder. In a sandbox: that agent by default
        #[arg(long, alias = "group")]
        agent_group_id: Option<String>,
        #[arg(long)]
        local_name: String,
    }
}

#[derive(Serialize)]
struct Named {
    #[serde(flatten)]
    destination: Destination,
    agent: Option<String>,
    target: Option<String>,
}

async fn list(call: Call, args: ByGroup) -> Result<Vec<Named>> {
    let (agent, directory) = (call.filter(args.group.as_deref())?, &call.hub().directory);
    let named = |destination: Destination| {
        let target = match destination.target_type {
            TargetType::Channel => directory.title(&destination.target_id.parse()?),
            TargetType::Agent => directory.folder(&destination.target_id.parse()?),
        };
        Ok(Named { agent: directory.folder(&destination.agent_id), target, destination })
    };
    call.read(move |db| agents::destinations(db, agent.as_ref())).await?.into_iter().map(named).collect()
}

async fn add(call: Call, args: Add) -> Result<Destination> {
    check_name(&args.local_name)?;
    let agent_id = call.agent(args.agent_group_id.as_deref())?.id.clone();
    let target_id = match args.target_type {
        TargetType::Agent => call.any_agent(&args.target_id)?.id.to_string(),
        TargetType::Channel => args.target_id,
    };
    let Add { local_name, target_type, .. } = args;
    let destination = Destination { agent_id, local_name, target_type, target_id, created_at: call.now() };
    call.write(move |db| {
        if target_type == TargetType::Channel {
            super::chats::find(db, &destination.target_id)?;
        }
        if !destination.insert(db)? {
            refuse!(
                Conflict,
                "the agent has a destination {} already: remove it or choose another name",
                destination.local_name
            );
        }
        Ok(destination)
    })
    .await
}

async fn remove(call: Call, args: Remove) -> Result<Value> {
    let agent = call.agent(args.agent_group_id.as_deref())?.id.clone();
    call.write(move |db| match agents::remove_destination(db, &agent, &args.local_name)? {
        true => Ok(json!({ "removed": args.local_name })),
        false => Err(no_such("destination", &args.local_name, "destinations")),
    })
    .await
}
