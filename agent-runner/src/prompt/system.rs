//! The system prompt. It holds no time and no counter, so it stays cached until a part of it changes.

use std::{fs::File, io::Read, path::Path};

use nacelle_schema::entities::{CliScope, TargetType};

use super::skills;
use crate::{clip::clip, turn::Turn};

/// The memory index and the list of skills each take at most this many bytes.
const MAX_LISTING: usize = 16 << 10;

/// `window` is the model's, in tokens. `troubles` are the tools that could not be had.
pub fn build(turn: &Turn, window: usize, troubles: &[String]) -> String {
    let (setup, workspace) = (&turn.setup, &turn.runner.places.workspace);
    let limit = (window / 4).min(MAX_LISTING);
    let destinations = setup.destinations.iter().map(|(name, target)| match target {
        TargetType::Channel => format!("- {name} (chat)\n"),
        TargetType::Agent => format!("- {name} (agent)\n"),
    });
    let index = read_start(&workspace.join("memory/index.md"), 4 * MAX_LISTING as u64).unwrap_or_default();
    let sections = [
        ("Instructions from your operator", setup.instructions.clone()),
        ("Destinations that the send tools take", destinations.collect()),
        (
            "Skills: read the file before doing what it describes",
            clip(&skills::list(workspace), limit).into(),
        ),
        ("Unavailable for now", troubles.join("\n")),
        ("memory/index.md", clip(&index, limit).into()),
    ];
    let mut prompt = format!(
        "You are {}, an assistant that people reach by chat. Times are in {}.\n\n{}",
        setup.agent_name,
        setup.timezone,
        include_str!("guide.md")
    );
    if setup.cli_scope != CliScope::Disabled {
        prompt += concat!("\n", include_str!("ncl.md"));
    }
    for (title, body) in sections.iter().filter(|(_, body)| !body.trim().is_empty()) {
        prompt += &format!("\n# {title}\n{}\n", body.trim());
    }
    prompt
}

/// `None` unless it is a readable, regular file: opening a pipe would block.
pub fn read_start(path: &Path, bytes: u64) -> Option<String> {
    let mut start = Vec::new();
    path.is_file().then(|| File::open(path)?.take(bytes).read_to_end(&mut start))?.ok()?;
    Some(String::from_utf8_lossy(&start).trim_start_matches('\u{feff}').to_owned())
}
