//! An agent's `ncl` command that changes something, held until an admin agrees.

use nacelle_actors::store::{effects, incoming};
use nacelle_schema::{
    Result,
    text::{fenced, preview},
};
use serde_json::Value;

use super::{Applied, Approval, Status};
use crate::{
    app::App,
    command::{self, Caller, Held},
};

pub(super) const ACTION: &str = "command";

pub(super) async fn ask(app: App, held: Held) -> Result<String> {
    let Held { peer, request, .. } = &held;
    let mut origin = None;
    if let Some(key) = request.answers {
        origin = app
            .hub
            .session(peer.session.clone())
            .read(move |db| incoming::by_key(db, key))
            .await?
            .map(|row| row.origin);
    }
    let title = format!(
        "Agent {} wants to run `ncl {}`",
        app.hub.directory.agent(&peer.agent)?.folder,
        request.command
    );
    let subject = format!("request {} {}", peer.session, request.id);
    let text = fenced(&command_line(&request.command, &request.args));
    let approval = Approval {
        agent_id: (!held.needs_global_admin).then(|| peer.agent.clone()),
        ..Approval::new(&app, ACTION, subject.clone(), title, text, &held)?.asked_by(
            &app,
            peer.session.clone(),
            origin,
        )
    };
    app.hub
        .central
        .write(move |db| effects::once(db, &subject, approval.created_at, |db| approval.open(db)))
        .await
}

pub(super) async fn apply(app: App, approval: Approval) -> Result<Applied> {
    if approval.status != Status::Approved {
        return Ok(Applied::default());
    }
    let Held { peer, request, .. } = approval.payload()?;
    let data = command::run(&app, Caller::Agent { peer, approved: true }, request, None).await?;
    Ok(Applied { result: format!("Result: {}", preview(&mask(&data).to_string(), 2000)), quiet: false })
}

/// Every argument, one to a line, as JSON so that none can pass for another.
fn command_line(command: &str, args: &Value) -> String {
    let args = mask(args);
    let given = args
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(_, value)| !value.is_null() && **value != Value::Array(vec![]));
    given.fold(format!("ncl {command}"), |line, (name, value)| {
        format!("{line}\n  --{} {value}", name.replace('_', "-"))
    })
}

/// Hides the values of variables whose names say that they are secrets.
fn mask(value: &Value) -> Value {
    const MASK: &str = "***";
    let is_secret = |name: &str| {
        let words = name.split(['_', '-']).map(str::to_ascii_uppercase);
        words
            .into_iter()
            .any(|word| ["KEY", "APIKEY", "TOKEN", "SECRET", "PASSWORD", "AUTH"].contains(&word.as_str()))
    };
    let variable = |pair: &Value| match pair.as_str().and_then(|pair| pair.split_once('=')) {
        Some((name, _)) if is_secret(name) => format!("{name}={MASK}").into(),
        _ => pair.clone(),
    };
    let field = |(name, value): (&String, &Value)| match value {
        Value::String(_) if is_secret(name) => (name.clone(), MASK.into()),
        Value::Array(pairs) if name == "env" => (name.clone(), pairs.iter().map(variable).collect()),
        _ => (name.clone(), mask(value)),
    };
    value
        .as_object()
        .map_or_else(|| value.clone(), |fields| Value::Object(fields.iter().map(field).collect()))
}
