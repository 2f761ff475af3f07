//! `ncl audit`: what agents have done.

use nacelle_actors::registry::hook;
use nacelle_schema::{Result, refuse};

use crate::{
    app::{App, Module},
    arguments,
    command::{Call, Commands, Named},
    gateway::ledger::{Entry, Kind, store},
};

const MAX_LISTED: u32 = 100_000;

pub const MODULE: Module = Module {
    commands: declare,
    install: |app, registry, _| {
        registry.housekeeping.push(hook(app, |app: App, ()| {
            let keep = app.settings.gateway.audit_entries.get().into();
            app.hub.central.write_lazily(move |db| store::trim_approvals(db, keep))
        }));
    },
};

fn declare(commands: &mut Commands) {
    commands.resource("audit", "The log of model calls, outside connections, tool calls and approvals");
    commands
        .verb("audit list", "List the newest entries, oldest first", list)
        .example("--group main --kind web")
        .columns(&["at", "group", "kind", "subject", "outcome"]);
}

arguments! {
    struct Filter {
        /// Only this agent's, by id or folder
        #[arg(long)]
        group: Option<String>,
        #[arg(long)]
        kind: Option<Kind>,
        /// How many entries [default: 100]
        #[arg(long)]
        limit: Option<u32>,
    }
}

async fn list(call: Call, args: Filter) -> Result<Vec<Named<Entry>>> {
    let (agent, limit) = (call.filter(args.group.as_deref())?, args.limit.unwrap_or(100));
    if limit > MAX_LISTED {
        refuse!(Invalid, "--limit is {MAX_LISTED} at most: narrow the list with --group or --kind");
    }
    call.app.gateway.ledger.flush().await?;
    let entries = call.read(move |db| store::entries(db, agent.as_ref(), args.kind, limit)).await?;
    Ok(entries.into_iter().map(|entry| call.named(entry.agent_id.clone(), entry)).collect())
}
