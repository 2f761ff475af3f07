//! Printing data: JSON for scripts, tables for people.

use std::io::Write;

use comfy_table::{Table, presets::NOTHING};
use nacelle_actors::channel::Health;
use nacelle_schema::{Result, text::preview};
use serde_json::Value;

use crate::resources::status::Status;

/// Others' text must not move the cursor or retitle the window.
pub fn printable(text: &str) -> String {
    text.replace("\r\n", "\n").replace(|c: char| c.is_control() && c != '\n' && c != '\t', "\u{fffd}")
}

/// A reader that has seen enough, such as `head`, is no failure.
pub fn line(text: &str) -> Result<()> {
    match writeln!(std::io::stdout().lock(), "{text}") {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

pub fn print(data: &Value, columns: &[&str], json: bool) -> Result<()> {
    line(&if json { serde_json::to_string_pretty(data)? } else { render(data, columns) })
}

fn render(data: &Value, columns: &[&str]) -> String {
    match data {
        Value::Array(rows) => {
            match rows.first() {
                None => "(none)".to_owned(),
                Some(Value::Object(first)) => {
                    let all = || first.keys().map(String::as_str).collect();
                    let columns: Vec<&str> = if columns.is_empty() { all() } else { columns.to_vec() };
                    let cell = |value: &Value| preview(&text(value), 100).replace(['\n', '\t'], " ");
                    let header = columns.iter().map(|column| column.to_uppercase()).collect();
                    table(std::iter::once(header).chain(
                        rows.iter().map(|row| columns.iter().map(|column| cell(&row[column])).collect()),
                    ))
                }
                Some(_) => rows.iter().map(text).collect::<Vec<_>>().join("\n"),
            }
        }
        Value::Object(fields) => {
            table(fields.iter().map(|(name, value)| vec![name.clone(), render_field(value)]))
        }
        scalar => text(scalar),
    }
}

fn render_field(value: &Value) -> String {
    match value {
        Value::Object(fields) if !fields.is_empty() => render(value, &[]),
        Value::Array(items) if !items.is_empty() => render(value, &[]),
        _ => text(value),
    }
}

fn text(value: &Value) -> String {
    match value {
        Value::Null => "-".to_owned(),
        Value::String(text) => printable(text),
        other => printable(&other.to_string()),
    }
}

fn table(rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(NOTHING).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

pub fn status(Status { version, pid, runtime, http, webhooks, snapshot }: &Status) -> Result<()> {
    let (sandboxes, http) =
        (&snapshot.sandboxes, http.map_or("off".to_owned(), |address| address.to_string()));
    let webhooks = webhooks.map(|address| format!(", webhooks {address}")).unwrap_or_default();
    let mut sections = vec![format!(
        "ncl {version}, pid {pid}, up since {}\nHTTP {http}{webhooks}\nSandboxes ({runtime}): {} of {} running, {} queued",
        snapshot.started_at, sandboxes.running, sandboxes.max, sandboxes.queued
    )];
    let columns = ["kind", "live", "queue_depth", "handled", "handler_p99_micros", "panics", "restarts"];
    sections.push(render(&serde_json::to_value(&snapshot.actors)?, &columns));
    let channels = snapshot.channels.iter().map(|channel| {
        let health = match &channel.health {
            Health::Connecting => "connecting".to_owned(),
            Health::Connected => "connected".to_owned(),
            Health::Down { cause } => format!("down: {}", printable(cause)),
        };
        vec![channel.instance.clone(), channel.channel_type.clone(), health]
    });
    sections.push(table(
        std::iter::once(["CHANNEL", "TYPE", "STATE"].map(String::from).to_vec()).chain(channels),
    ));
    sections.push(render(&serde_json::to_value(&snapshot.totals)?, &[]));
    let problems = snapshot.problems.iter();
    sections.extend(
        problems.map(|it| printable(&format!("PROBLEM since {}: {}: {}", it.since, it.subject, it.cause))),
    );
    sections.retain(|section| !section.is_empty());
    line(&sections.join("\n\n"))
}
