//! The admin commands that are the same whoever the agent is.

use std::{fmt::Write, path::Path};

use nacelle_schema::{
    Result,
    entities::CliScope,
    message::{Body, Content, To},
    socket::Request,
};
use serde_json::{Value, json};
use uuid::Uuid;
use walkdir::WalkDir;

use crate::{
    journal::{Fact, Store},
    model::Usage,
    tools,
    turn::{Ending, Turn},
};

const MAX_LISTED: usize = 200;

/// Adds to what `/cost` shows.
pub fn count(store: &Store<'_>, spent: Usage) -> Result<()> {
    let mut total: Usage = store.fact(Fact::Usage)?;
    total += spent;
    store.set_fact(Fact::Usage, &total)
}

pub async fn cost(turn: &Turn) -> Result<Ending> {
    let Usage { input, cached, output } = turn.runner.journal.read(|store| store.fact(Fact::Usage))?;
    let mut text =
        format!("This conversation has used {input} input, {cached} cached and {output} output tokens.");
    let request = Request {
        id: Uuid::new_v4().to_string().into(),
        command: "usage".into(),
        args: json!({"days": 1}),
        answers: None,
    };
    // The agent's scope may not allow the call, and the conversation's own counts still stand.
    if let Ok(Value::Array(rows)) = turn.runner.link.call(&request).await {
        let sum = |name: &str| rows.iter().filter_map(|row| row[name].as_u64()).sum::<u64>();
        let (input, cached) = (sum("input_tokens") + sum("cache_write_tokens"), sum("cache_read_tokens"));
        let whose = if turn.setup.cli_scope == CliScope::Global {
            "All agents have"
        } else {
            "In all its chats, this agent has"
        };
        text += &format!(
            "\n{whose} used {input} input, {cached} cached and {} output tokens today.",
            sum("output_tokens")
        );
    }
    Ok(Ending::reply(text))
}

pub fn files(workspace: &Path) -> Ending {
    let tree = WalkDir::new(workspace).min_depth(1).max_depth(3).sort_by_file_name().into_iter();
    // An entry that cannot be read is left out, as are hidden ones.
    let mut entries =
        tree.filter_entry(|entry| !entry.file_name().as_encoded_bytes().starts_with(b".")).flatten();
    let mut listing = String::new();
    for entry in entries.by_ref().take(MAX_LISTED) {
        let (indent, name) = ("  ".repeat(entry.depth() - 1), entry.file_name().to_string_lossy());
        let name = name.replace(|c: char| c.is_control() || c == '`', "?");
        // Writing to a string cannot fail.
        let _ = match entry.metadata() {
            Ok(file) if file.is_file() => writeln!(listing, "{indent}{name} ({} bytes)", file.len()),
            Ok(file) if file.is_dir() => writeln!(listing, "{indent}{name}/"),
            _ => writeln!(listing, "{indent}{name}"),
        };
    }
    let more = if entries.next().is_some() { "…\n" } else { "" };
    Ending::reply(if listing.is_empty() {
        "The workspace is empty.".into()
    } else {
        format!("```\n{listing}{more}```")
    })
}

/// The broker routes it to the admin's direct chat.
pub async fn upload_trace(turn: &Turn) -> Result<Ending> {
    let history = turn.runner.journal.read(|store| store.history())?;
    if history.is_empty() {
        return Ok(Ending::reply("The conversation is empty."));
    }
    let text: String = history.iter().map(|entry| entry.item.transcript(tools::MAX_OUTPUT)).collect();
    let copy = tempfile::NamedTempFile::new_in(&turn.runner.places.session)?;
    std::fs::write(&copy, text)?;
    let file = match tools::upload(&turn.runner, copy.path(), "transcript.txt".into()).await {
        Ok(file) => file,
        Err(error) => return Ok(Ending::failed(format!("The transcript could not be sent: {error}"))),
    };
    let content = Content { files: vec![file], ..Content::text("The transcript of this conversation.") };
    turn.send(turn.outgoing(Uuid::new_v4(), Body::Message { to: To::Asker, content }))?;
    Ok(Ending::reply(""))
}
