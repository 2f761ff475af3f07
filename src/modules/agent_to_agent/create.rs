//! The `create_agent` action.

use nacelle_actors::{
    registry::Action,
    store::{agents, effects},
};
use nacelle_schema::{
    Code, Result,
    entities::{Agent, AgentConfig, CliScope, TargetType},
    text::{fenced, slug},
};
use rusqlite::Connection;
use serde::{Deserialize, Serialize};

use crate::{
    app::App,
    modules::approvals::{Applied, Approval, Status},
};

pub(super) const ACTION: &str = "create_agent";

#[derive(Serialize, Deserialize)]
struct Wanted {
    name: String,
    instructions: Option<String>,
}

pub(super) async fn ask(app: App, Action { id, session, origin, args }: Action) -> Result<()> {
    let wanted: Wanted = serde_json::from_value(args)?;
    let instructions = wanted.instructions.as_deref().unwrap_or_default();
    agents::check(&wanted.name, instructions)?;
    let parent = session.agent_id.as_ref().and_then(|id| app.hub.directory.folder(id)).unwrap_or_default();
    let text = format!(
        "{}\nIt gets {parent}'s model, egress and budget, and the two can write to each other.",
        fenced(&format!("name: {}\n\n{instructions}", wanted.name))
    );
    let title = format!("Agent {parent} wants to create an agent");
    let approval = Approval::new(&app, ACTION, id.to_string(), title, text, &wanted)?;
    let approval = Approval {
        agent_id: session.agent_id.clone(),
        ..approval.asked_by(&app, session.id.clone(), origin)
    };
    app.hub
        .central
        .write(move |db| effects::once(db, &id.to_string(), approval.created_at, |db| approval.open(db)))
        .await
        .map(drop)
}

pub(super) async fn apply(app: App, approval: Approval) -> Result<Applied> {
    if approval.status != Status::Approved {
        return Ok(Applied::default());
    }
    let parent =
        approval.agent_id.as_ref().ok_or_else(|| Code::Internal.because("the request names no parent"))?;
    let (parent, wanted, now) =
        (app.hub.directory.agent(parent)?, approval.payload::<Wanted>()?, app.hub.clock.now());
    let create = move |db: &Connection| {
        // The child can do no more than its parent.
        let config =
            AgentConfig { cli_scope: parent.config.cli_scope.min(CliScope::Group), ..parent.config.clone() };
        let instructions = wanted.instructions.unwrap_or_default();
        let child = Agent { instructions, config, ..agents::create_named(db, &wanted.name, now)? };
        agents::save(db, &child)?;
        agents::ensure_destination(db, &child.id, "parent", (TargetType::Agent, parent.id.as_str()), now)?;
        let to_child = (TargetType::Agent, child.id.as_str());
        let name = agents::ensure_destination(db, &parent.id, &slug(&child.name, "agent"), to_child, now)?
            .local_name;
        Ok(format!("Agent {} exists. Write to it with send_message, to \"{name}\".", child.folder))
    };
    let result = app.hub.central.write(move |db| effects::once(db, &approval.id, now, create)).await?;
    Ok(Applied { result, quiet: false })
}
