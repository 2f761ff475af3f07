//! Searching the memory files and this session's past conversation.

use std::{os::unix::fs::MetadataExt, path::Path};

use nacelle_schema::{Result, db::Durability};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::task::yield_now;
use walkdir::WalkDir;

use super::{
    Output,
    definition::{Invocation, Tool},
};
use crate::{journal::Journal, prompt::system::read_start};

const HITS: usize = 8;
/// Of each file, in bytes.
const MAX_INDEXED: u64 = 2 << 20;

/// Search memory/ and the earlier turns of this conversation, by keywords.
#[derive(Deserialize, JsonSchema)]
pub struct SearchMemory {
    query: String,
}

impl Tool for SearchMemory {
    const NAME: &'static str = "search_memory";

    fn summary(&self) -> String {
        String::new()
    }

    async fn run(self, call: &Invocation<'_>) -> Result<Output> {
        let runner = &call.turn.runner;
        index_files(&runner.journal, &runner.places.workspace).await?;
        while runner.journal.write(Durability::Crash, |store| store.index_conversation())? {
            yield_now().await;
        }
        let hits = runner.journal.read(|store| store.search(&self.query, HITS))?;
        let source = |file: String| if file.is_empty() { "this conversation".into() } else { file };
        let found: String =
            hits.into_iter().map(|hit| format!("## {}\n{}\n", source(hit.file), hit.text)).collect();
        Ok(Output::text(if found.is_empty() { "Nothing matches. Try other words.".into() } else { found }))
    }
}

/// Any session or script may have changed the files, so they are compared before each search.
async fn index_files(journal: &Journal, workspace: &Path) -> Result<()> {
    let mut stale = journal.read(|store| store.indexed_files())?;
    // What cannot be read cannot be found either.
    for entry in WalkDir::new(workspace.join("memory")).follow_links(true).into_iter().flatten() {
        let path = entry.path();
        let is_note = |extension: &std::ffi::OsStr| {
            ["md", "txt"].iter().any(|known| extension.eq_ignore_ascii_case(known))
        };
        let Some(file) = entry.metadata().ok().filter(|_| path.extension().is_some_and(is_note)) else {
            continue;
        };
        let name = path.strip_prefix(workspace).unwrap_or(path).to_string_lossy();
        let stamp = format!("{} {} {}.{}", file.ino(), file.len(), file.ctime(), file.ctime_nsec());
        let indexed = stale.remove(&*name);
        if indexed.as_ref() != Some(&stamp) {
            let text = read_start(path, MAX_INDEXED).unwrap_or_default();
            journal.write(Durability::Crash, |store| {
                indexed.map_or(Ok(()), |_| store.unindex_file(&name))?;
                store.index(&name, &stamp, &text)
            })?;
            yield_now().await;
        }
    }
    journal.write(Durability::Crash, |store| stale.keys().try_for_each(|name| store.unindex_file(name)))
}
