//! `ncl policies`: pairs of agents whose messages need approval.

use nacelle_schema::{Code, Result, UserId, db::Record};
use serde::Serialize;
use serde_json::{Value, json};

use super::store::{self, Policy};
use crate::{
    arguments,
    command::{Call, Commands, Nothing, Reach},
};

pub(super) fn declare(commands: &mut Commands) {
    commands.resource("policies", "Pairs of agents whose every message needs approval");
    commands
        .verb("policies list", "List policies", list)
        .columns(&["from", "to", "approver"])
        .reach(Reach::Global);
    commands
        .verb("policies set", "Hold each message from one agent to another for a person's approval", set)
        .example("--from research --to main --approver http:ann")
        .reach(Reach::Global);
    commands
        .verb("policies remove", "Let the messages pass again", remove)
        .example("--from research --to main")
        .reach(Reach::Global);
}

arguments! {
    struct Set {
        /// The sending agent's id or folder
        #[arg(long)]
        from: String,
        /// The receiving agent's id or folder
        #[arg(long)]
        to: String,
        /// The one user who may approve, besides the operator
        #[arg(long)]
        approver: UserId,
    }

    struct Remove {
        #[arg(long)]
        from: String,
        #[arg(long)]
        to: String,
    }
}

#[derive(Serialize)]
struct Named {
    from: Option<String>,
    to: Option<String>,
    #[serde(flatten)]
    policy: Policy,
}

fn named(call: &Call, policy: Policy) -> Named {
    let directory = &call.hub().directory;
    Named { from: directory.folder(&policy.from_agent_id), to: directory.folder(&policy.to_agent_id), policy }
}

async fn list(call: Call, _: Nothing) -> Result<Vec<Named>> {
    Ok(call.read(store::policies).await?.into_iter().map(|policy| named(&call, policy)).collect())
}

async fn set(call: Call, args: Set) -> Result<Named> {
    let (from_agent_id, to_agent_id) =
        (call.any_agent(&args.from)?.id.clone(), call.any_agent(&args.to)?.id.clone());
    let policy = Policy { from_agent_id, to_agent_id, approver: args.approver };
    let replace = move |db: &rusqlite::Connection| {
        store::remove_policy(db, &policy.from_agent_id, &policy.to_agent_id)?;
        policy.insert(db).map(|_| policy)
    };
    Ok(named(&call, call.write(replace).await?))
}

async fn remove(call: Call, args: Remove) -> Result<Value> {
    let (from, to) = (call.any_agent(&args.from)?, call.any_agent(&args.to)?);
    call.write(move |db| match store::remove_policy(db, &from.id, &to.id)? {
        true => Ok(json!({ "removed": { "from": from.folder, "to": to.folder } })),
        false => Err(Code::NotFound.because("that pair has no policy: `ncl policies list` shows them")),
    })
    .await
}
