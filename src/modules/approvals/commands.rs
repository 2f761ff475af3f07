//! `ncl approvals`.

use std::time::Duration;

use nacelle_actors::store::agents;
use nacelle_schema::{Code, Result, refuse};
use serde::Serialize;

use super::store::{self, Approval, DENY, Decision, NEW, Status};
use crate::{
    arguments,
    channels::terminal,
    command::{ById, Call, Commands, no_such},
};

pub(super) fn declare(commands: &mut Commands) {
    const ID: &str = "ap-93b0e5c1d7";
    commands.resource("approvals", "Requests that wait for a person's consent");
    commands.verb("approvals list", "List pending requests", list).example("--all").columns(&[
        "id",
        "status",
        "action",
        "title",
        "options",
        "created_at",
    ]);
    commands.verb("approvals get", "Show all that a request would do", get).example(ID);
    commands
        .verb("approvals approve", "Approve a request, and apply it", approve)
        .example("ap-93b0e5c1d7 --group main")
        .offline_note("A held message is answered once `ncl serve` runs.");
    commands.verb("approvals deny", "Deny a request", deny).example(ID);
}

arguments! {
    struct List {
        /// [default: pending]
        #[arg(long)]
        status: Option<Status>,
        /// Of any status
        #[arg(long, conflicts_with = "status")]
        #[serde(default)]
        all: bool,
    }

    struct Approve {
        id: String,
        /// For a new chat: connect it to this agent
        #[arg(long)]
        group: Option<String>,
        /// For a new chat: connect it to a new agent of this name
        #[arg(long, conflicts_with = "group")]
        new_agent: Option<String>,
    }
}

#[derive(Serialize)]
struct Shown {
    title: String,
    options: String,
    #[serde(flatten)]
    approval: Approval,
}

fn shown(approval: Approval) -> Shown {
    Shown { title: approval.card.title.clone(), options: approval.choices(), approval }
}

async fn list(call: Call, args: List) -> Result<Vec<Shown>> {
    let status = args.status.or((!args.all).then_some(Status::Pending));
    Ok(call.read(move |db| store::list(db, status)).await?.into_iter().map(shown).collect())
}

async fn get(call: Call, args: ById) -> Result<Shown> {
    call.read(move |db| store::get(db, &args.id)?.ok_or_else(|| no_such("request", &args.id, "approvals")))
        .await
        .map(shown)
}

async fn approve(call: Call, args: Approve) -> Result<Shown> {
    let approval = get(call.clone(), ById { id: args.id }).await?.approval;
    let is_chat = approval.card.option(NEW).is_some();
    let choice = match (&args.group, &args.new_agent, approval.plain_yes()) {
        (Some(group), ..) if is_chat => format!("connect:{}", call.any_agent(group)?.folder),
        (_, Some(name), _) if is_chat => agents::check(name, "").map(|()| NEW.to_owned())?,
        (None, None, Some(yes)) => yes.value.clone(),
        (None, None, None) => {
            refuse!(Usage, "say which agent gets this chat: add --group AGENT, or --new-agent NAME")
        }
        _ => refuse!(Usage, "--group and --new-agent are for a new chat's request, and this is not one"),
    };
    decide(&call, approval.id, choice, args.new_agent).await
}

async fn deny(call: Call, args: ById) -> Result<Shown> {
    decide(&call, args.id, DENY.to_owned(), None).await
}

async fn decide(call: &Call, id: String, choice: String, name: Option<String>) -> Result<Shown> {
    // It is applied here, so the timer is only for a crash in between.
    let (at, by) = (call.now(), terminal::operator()?);
    let decision = Decision { choice, name, by, at, apply_at: at + Duration::from_secs(2) };
    let decided = call.write(move |db| store::decide(db, &id, decision)).await?;
    match super::advance(&call.app, decided.id.clone()).await {
        Ok(Some(Approval { status: Status::Failed, result, .. })) => {
            refuse!(Invalid, "it was approved, but failed: {}", result.unwrap_or_default())
        }
        Ok(concluded) => Ok(shown(concluded.unwrap_or(decided))),
        Err(error) if error.code == Code::Unavailable => Ok(shown(decided)),
        Err(error) => Err(error),
    }
}
