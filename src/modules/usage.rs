//! `ncl usage`: what the gateway has counted.

use std::num::NonZero;

use nacelle_schema::Result;

use crate::{
    app::Module,
    arguments,
    command::{Call, Commands, Named, Reach},
    gateway::ledger::{Usage, store},
};

pub const MODULE: Module = Module { commands: declare, install: |_, _, _| {} };

fn declare(commands: &mut Commands) {
    commands
        .verb("usage", "Show model calls and tokens by day, agent and model", usage)
        .example("--group main --days 30")
        .columns(&[
            "day",
            "group",
            "model",
            "calls",
            "input_tokens",
            "output_tokens",
            "cache_write_tokens",
            "cache_read_tokens",
        ])
        .reach(Reach::Own);
}

arguments! {
    struct Filter {
        /// Only this agent's, by id or folder
        #[arg(long)]
        group: Option<String>,
        /// How many days, with today [default: 7]
        #[arg(long)]
        days: Option<NonZero<u16>>,
    }
}

async fn usage(call: Call, args: Filter) -> Result<Vec<Named<Usage>>> {
    let ledger = &call.app.gateway.ledger;
    let (agent, since) =
        (call.filter(args.group.as_deref())?, ledger.day(args.days.map_or(7, NonZero::get) - 1));
    ledger.flush().await?;
    let rows = call.read(move |db| store::usage_since(db, &since, agent.as_ref())).await?;
    Ok(rows.into_iter().map(|row| call.named(Some(row.agent_id.clone()), row)).collect())
}
