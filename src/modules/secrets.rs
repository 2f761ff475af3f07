//! `ncl secrets`: headers that the gateway adds for one host.

use nacelle_schema::Result;

use crate::{
    app::Module,
    arguments,
    command::{Call, Commands, Named, Nothing},
    gateway::vault::{Label, Secret},
};

pub const MODULE: Module = Module { commands: declare, install: |_, _, _| {} };

fn declare(commands: &mut Commands) {
    commands.resource("secrets", "Headers that agents can use at one host, and never hold");
    commands
        .verb("secrets list", "List secrets, without their values", list)
        .columns(&["name", "host", "header", "group"]);
    commands
        .verb("secrets set", "Add or replace a secret. Its value comes from standard input", set)
        .example("github --host api.github.com --header 'Authorization: Bearer {}' < token.txt")
        .piped("value");
    commands.verb("secrets remove", "Remove a secret", remove).example("github");
}

arguments! {
    struct Set {
        name: String,
        /// HTTPS on port 443, unless written as host:8443 or http://host
        #[arg(long)]
        host: String,
        /// Such as 'Authorization: Bearer {}', with {} where the value goes
        #[arg(long)]
        header: String,
        /// Only for this agent, by id or folder
        #[arg(long)]
        group: Option<String>,
        #[arg(skip)]
        value: String,
    }

    struct Remove {
        name: String,
    }
}

fn shown(call: &Call, label: Label) -> Named<Label> {
    call.named(label.agent_group_id.clone(), label)
}

async fn list(call: Call, _: Nothing) -> Result<Vec<Named<Label>>> {
    Ok(call.app.gateway.vault.labels().await?.into_iter().map(|label| shown(&call, label)).collect())
}

async fn set(call: Call, Set { name, host, header, group, value }: Set) -> Result<Named<Label>> {
    let agent_group_id = call.filter(group.as_deref())?;
    let label = Label { name, host: host.parse()?, header, agent_group_id, created_at: call.now() };
    let value = value.trim_start_matches('\u{feff}').trim().into();
    call.app.gateway.vault.set(Secret { label: label.clone(), value }).await?;
    Ok(shown(&call, label))
}

async fn remove(call: Call, args: Remove) -> Result<Named<Label>> {
    Ok(shown(&call, call.app.gateway.vault.remove(&args.name).await?))
}
