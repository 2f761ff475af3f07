//! What a runner is told about its agent.

use nacelle_actors::store::agents;
use nacelle_schema::{
    Result,
    entities::Agent,
    link::{Model, Setup},
};

use crate::{app::App, config::DEFAULT_MODEL};

pub(super) async fn of(app: &App, agent: &Agent) -> Result<Setup> {
    let (settings, config, id) = (&app.settings, &agent.config, agent.id.clone());
    let destinations = app.hub.central.read(move |db| agents::first_destinations(db, &id, 50)).await?;
    // A model that has left the settings is the runner's to report, in the chat that asks.
    let model = |name: &str| {
        settings.models.get(name).map(|model| Model {
            name: name.to_owned(),
            api: model.api,
            model: model.model.clone(),
            context_window: model.context_window,
            max_tokens: model.max_tokens.unwrap_or((model.context_window / 4).min(16_000)),
            vision: model.vision,
        })
    };
    Ok(Setup {
        agent_name: agent.name.clone(),
        instructions: agent.instructions.clone(),
        timezone: config.timezone.unwrap_or(settings.timezone.0),
        provider: settings.provider(config),
        model: model(config.model.as_deref().unwrap_or(DEFAULT_MODEL)),
        fallback_model: config.fallback_model.as_deref().and_then(model),
        transcription_model: settings.transcription_model.as_deref().and_then(model),
        max_steps: config.max_steps,
        command: config.command.clone(),
        mcp_servers: config.mcp_servers.clone(),
        cli_scope: config.cli_scope,
        destinations: destinations.into_iter().map(|it| (it.local_name, it.target_type)).collect(),
        heartbeat_millis: (settings.runtime.heartbeat_timeout / 3).as_millis() as u64,
    })
}
