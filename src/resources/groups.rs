//! `ncl groups`: agents.

use std::sync::Arc;

use nacelle_actors::{
    Hub,
    store::{agents, chats, sessions},
};
use nacelle_schema::{AgentId, Folder, Result, entities::Agent, refuse, text::slug};
use rusqlite::Connection;
use serde_json::{Value, json};

use super::set;
use crate::{
    arguments,
    command::{Call, Commands, Nothing, Reach, no_such},
};

pub fn declare(commands: &mut Commands) {
    commands.resource("groups", "Agents: each has a workspace, instructions and a config");
    commands
        .verb("groups list", "List agents", list)
        .columns(&["id", "folder", "name", "created_at"])
        .reach(Reach::Own);
    commands.verb("groups get", "Show an agent", get).example("main").reach(Reach::Own);
    commands
        .verb("groups create", "Create an agent", create)
        .example("--name Research --folder research")
        .reach(Reach::Global);
    commands
        .verb("groups update", "Change an agent's name or instructions", update)
        .example("main --instructions \"$(cat instructions.md)\"")
        .reach(Reach::Own);
    commands
        .verb("groups delete", "Delete an agent. Its workspace stays on disk", delete)
        .example("research")
        .reach(Reach::Global);
    commands
        .verb("groups restart", "Stop an agent's sandboxes. Unfinished turns resume in new ones", restart)
        .example("main")
        .reach(Reach::Own);
}

arguments! {
    pub struct Which {
        /// The agent's id or folder. In a sandbox: that agent by default
        pub id: Option<String>,
    }

    struct Create {
        #[arg(long)]
        name: String,
        /// Its folder under groups/, and its short name [default: from the name]
        #[arg(long)]
        folder: Option<Folder>,
        /// What the agent is told in every conversation
        #[arg(long)]
        instructions: Option<String>,
    }

    struct Update {
        /// The agent's id or folder. In a sandbox: that agent by default
        id: Option<String>,
        #[arg(long)]
        name: Option<String>,
        /// What the agent is told in every conversation
        #[arg(long, allow_hyphen_values = true)]
        instructions: Option<String>,
    }

    struct Delete {
        /// The agent's id or folder
        id: String,
        /// Also delete its wirings, and its sessions with their conversations
        #[arg(long)]
        #[serde(default)]
        force: bool,
    }
}

async fn list(call: Call, _: Nothing) -> Result<Vec<Arc<Agent>>> {
    Ok(call.hub().directory.agents().into_iter().filter(|agent| call.sees(&agent.id)).collect())
}

async fn get(call: Call, args: Which) -> Result<Arc<Agent>> {
    call.agent(args.id.as_deref())
}

async fn create(call: Call, args: Create) -> Result<Agent> {
    let folder = args.folder.clone().map_or_else(|| slug(&args.name, "agent").parse(), Ok)?;
    let is_left_over =
        call.any_agent(folder.as_str()).is_err() && call.hub().home.workspace(&folder).exists();
    if is_left_over && args.folder.is_none() {
        refuse!(
            Conflict,
            "groups/{folder} still has a deleted agent's files: add `--folder {folder}` to take them over, or name another folder"
        );
    }
    let now = call.now();
    call.write(move |db| {
        let id = agents::create(db, args.name, folder, now)?.id;
        change(db, &id, |agent| {
            set(&mut agent.instructions, args.instructions);
            Ok(())
        })
    })
    .await
}

async fn update(call: Call, args: Update) -> Result<Agent> {
    let id = call.agent(args.id.as_deref())?.id.clone();
    let edit = |agent: &mut Agent| {
        set(&mut agent.name, args.name);
        set(&mut agent.instructions, args.instructions);
        Ok(())
    };
    call.write(move |db| change(db, &id, edit)).await
}

/// Reads the agent inside the transaction, so that two changes at once both stand.
pub(super) fn change(
    db: &Connection,
    id: &AgentId,
    edit: impl FnOnce(&mut Agent) -> Result<()>,
) -> Result<Agent> {
    let mut agent = agents::get(db, id)?.ok_or_else(|| no_such("agent", id.as_str(), "groups"))?;
    edit(&mut agent)?;
    agents::save(db, &agent)?;
    Ok(agent)
}

async fn delete(call: Call, args: Delete) -> Result<Value> {
    let (agent, now) = (call.agent(Some(&args.id))?, call.now());
    let (id, folder) = (agent.id.clone(), agent.folder.clone());
    let remove = move |db: &Connection| {
        let (wirings, doomed) = (chats::wirings(db, Some(&id))?, sessions::list(db, Some(&id), None)?);
        if !args.force && wirings.len() + doomed.len() > 0 {
            refuse!(
                Conflict,
                "agent {folder} still has {} wiring(s) and {} session(s): delete them first (`ncl wirings list --group {folder}`, \
                 `ncl sessions list --group {folder}`), or add --force to delete them with it",
                wirings.len(),
                doomed.len()
            );
        }
        let erased = super::sessions::remove_dependants(db, &wirings, doomed, now)?;
        agents::delete(db, &id).map(|()| erased)
    };
    for session in call.write(remove).await? {
        call.hub().erase_session(session).await?;
    }
    Ok(json!({ "deleted": agent.id, "workspace": call.hub().home.workspace(&agent.folder) }))
}

async fn restart(call: Call, args: Which) -> Result<Value> {
    let agent = call.agent(args.id.as_deref())?;
    call.permit()?;
    Ok(json!({ "restarted": restart_sandboxes(call.hub(), &agent.id).await? }))
}

/// Returns how many of the agent's sessions were live.
pub(super) async fn restart_sandboxes(hub: &Hub, agent: &AgentId) -> Result<usize> {
    let mut live = hub.central.read(sessions::live).await?;
    live.retain(|session| session.agent_id.as_ref() == Some(agent));
    for session in &live {
        hub.session(session.id.clone()).restart().await?;
    }
    Ok(live.len())
}
