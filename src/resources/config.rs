//! `ncl groups config`: how an agent runs.

use nacelle_schema::{
    Code, Result,
    entities::{AgentConfig, CliScope, McpServer, Provider},
    ids::check_name,
    refuse,
};
use serde_json::Value;

use super::{
    groups::{Which, change, restart_sandboxes},
    set, set_or_clear,
};
use crate::{
    arguments,
    command::{Call, Commands, Reach},
    config::Zone,
    gateway::egress,
};

pub fn declare(commands: &mut Commands) {
    commands.resource("groups config", "An agent's provider, model, limits and tools");
    commands.verb("groups config get", "Show an agent's config", get).example("main").reach(Reach::Own);
    commands
        .verb("groups config update", "Change an agent's config. An empty value unsets a name", update)
        .example("main --model fast --egress github.com,pypi.org")
        .reach(Reach::Own);
    commands
        .verb(
            "groups config add-mcp-server",
            "Give an agent the tools of an MCP server, run in its sandbox",
            add_server,
        )
        .example("main --name time --command 'mcp-server-time --local-timezone UTC'")
        .reach(Reach::Own);
    commands
        .verb("groups config remove-mcp-server", "Take an MCP server from an agent", remove_server)
        .example("main --name time")
        .reach(Reach::Own);
}

arguments! {
    struct Update {
        /// The agent's id or folder. In a sandbox: that agent by default
        id: Option<String>,
        #[arg(long)]
        provider: Option<Provider>,
        /// The name of a [models.*] table in nacelle.toml
        #[arg(long)]
        model: Option<String>,
        /// The model to use when the first keeps failing
        #[arg(long)]
        fallback_model: Option<String>,
        /// An IANA time zone, in place of the installation's
        #[arg(long)]
        timezone: Option<String>,
        /// none, public, or hosts separated by commas
        #[arg(long)]
        egress: Option<String>,
        /// The daily budget, not counting cache reads
        #[arg(long)]
        daily_tokens: Option<u64>,
        /// What `ncl` may do inside the sandbox
        #[arg(long)]
        cli_scope: Option<CliScope>,
        /// A Docker image, in place of the host's tools
        #[arg(long)]
        image: Option<String>,
        /// The command line that provider claude or acp runs
        #[arg(long)]
        command: Option<String>,
        /// The most model calls in one turn
        #[arg(long)]
        max_steps: Option<std::num::NonZero<u32>>,
    }

    struct AddServer {
        /// The agent's id or folder. In a sandbox: that agent by default
        id: Option<String>,
        #[arg(long)]
        name: String,
        /// The command line of a server that speaks on standard I/O
        #[arg(long, required_unless_present = "url", conflicts_with = "url")]
        command: Option<String>,
        /// A variable for that command. The agent can read it: put secrets in `ncl secrets`
        #[arg(long, value_name = "NAME=VALUE", conflicts_with = "url")]
        #[serde(default)]
        env: Vec<String>,
        /// The address of a server that speaks HTTP
        #[arg(long)]
        url: Option<url::Url>,
    }

    struct RemoveServer {
        /// The agent's id or folder. In a sandbox: that agent by default
        id: Option<String>,
        #[arg(long)]
        name: String,
    }
}

/// With the provider that applies, where none is set.
fn effective(call: &Call, config: &AgentConfig) -> Result<Value> {
    Ok(serde_json::to_value(AgentConfig {
        provider: Some(call.app.settings.provider(config)),
        ..config.clone()
    })?)
}

async fn get(call: Call, args: Which) -> Result<Value> {
    effective(&call, &call.agent(args.id.as_deref())?.config)
}

async fn edit(
    call: &Call,
    id: Option<&str>,
    edit: impl FnOnce(&mut AgentConfig) -> Result<()> + Send + 'static,
) -> Result<Value> {
    let before = call.agent(id)?;
    let id = before.id.clone();
    let after = call.write(move |db| change(db, &id, |agent| edit(&mut agent.config))).await?;
    // All else reaches a running sandbox with its next turn.
    if after.config.image != before.config.image {
        restart_sandboxes(call.hub(), &after.id).await?;
    }
    effective(call, &after.config)
}

async fn update(call: Call, args: Update) -> Result<Value> {
    if call.peer().is_some()
        && (args.egress.is_some() || args.daily_tokens.is_some() || args.cli_scope.is_some())
    {
        refuse!(Forbidden, "egress, budget and scope are the operator's alone: ask them to change it");
    }
    for name in [&args.model, &args.fallback_model].into_iter().flatten().filter(|name| !name.is_empty()) {
        call.app.settings.model(name)?;
    }
    let zone =
        |name: &str| if name.is_empty() { Ok(None) } else { name.parse().map(|Zone(zone)| Some(zone)) };
    let timezone = args.timezone.as_deref().map(zone).transpose()?;
    let egress = args.egress.as_deref().map(egress::parse).transpose()?;
    let command = args.command.as_deref().map(words).transpose()?;
    let apply = move |config: &mut AgentConfig| {
        set(&mut config.provider, args.provider);
        set_or_clear(&mut config.model, args.model);
        set_or_clear(&mut config.fallback_model, args.fallback_model);
        set_or_clear(&mut config.image, args.image);
        set(&mut config.timezone, timezone);
        set(&mut config.egress, egress);
        set(&mut config.daily_tokens, args.daily_tokens);
        set(&mut config.cli_scope, args.cli_scope);
        set(&mut config.command, command);
        set(&mut config.max_steps, args.max_steps);
        if config.provider == Some(Provider::Acp) && config.command.is_empty() {
            refuse!(Invalid, "provider acp needs the agent's command line: add --command");
        }
        Ok(())
    };
    edit(&call, args.id.as_deref(), apply).await
}

fn words(command: &str) -> Result<Vec<String>> {
    shlex::split(command).ok_or_else(|| Code::Invalid.because("the command has an unclosed quote"))
}

async fn add_server(call: Call, args: AddServer) -> Result<Value> {
    check_name(&args.name)?;
    let variable = |pair: &String| match pair.split_once('=') {
        Some((name, value)) => Ok((name.to_owned(), value.to_owned())),
        None => Err(Code::Invalid.because("write --env as NAME=VALUE")),
    };
    let mut command = words(args.command.as_deref().unwrap_or_default())?.into_iter();
    let server = match (command.next(), args.url) {
        (Some(program), None) => {
            let env = args.env.iter().map(variable).collect::<Result<_>>()?;
            McpServer::Stdio { command: program, args: command.collect(), env }
        }
        (None, Some(url)) if ["http", "https"].contains(&url.scheme()) => McpServer::Http { url: url.into() },
        _ => refuse!(Usage, "give either --command, or --url with an http or https address"),
    };
    let add = move |config: &mut AgentConfig| match config.mcp_servers.insert(args.name.clone(), server) {
        Some(_) => refuse!(Conflict, "it has an MCP server {} already: remove that first", args.name),
        None => Ok(()),
    };
    edit(&call, args.id.as_deref(), add).await
}

async fn remove_server(call: Call, args: RemoveServer) -> Result<Value> {
    let remove = move |config: &mut AgentConfig| match config.mcp_servers.remove(&args.name) {
        Some(_) => Ok(()),
        None => refuse!(
            NotFound,
            "it has no MCP server {:?}: `ncl groups config get` shows those it has",
            args.name
        ),
    };
    edit(&call, args.id.as_deref(), remove).await
}
