//! Reading and changing files. The sandbox is what confines them.

use std::{
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use nacelle_schema::{Code, Error, Result, refuse};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};

use super::{
    MAX_OUTPUT, Output,
    definition::{Invocation, Tool},
};
use crate::prompt::media;

const MAX_EDITED: u64 = 16 << 20;

/// A regular file, with its size. Opening a pipe or reading a device would never end.
pub fn existing(call: &Invocation<'_>, path: &str) -> Result<(PathBuf, u64)> {
    let path = call.turn.runner.places.workspace.join(path);
    let file = fs::metadata(&path).map_err(about(&path))?;
    if !file.is_file() {
        refuse!(Invalid, "{} is not a file: look at it with the shell", path.display());
    }
    Ok((path, file.len()))
}

pub fn about(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Code::Invalid.because(format!("{}: {error}", path.display()))
}

/// Read a text file, or look at an image.
#[derive(Deserialize, JsonSchema)]
pub struct ReadFile {
    path: String,
    /// The line to start at, from 1
    offset: Option<usize>,
    /// How many lines
    limit: Option<usize>,
}

impl Tool for ReadFile {
    const NAME: &'static str = "read_file";

    fn summary(&self) -> String {
        self.path.clone()
    }

    async fn run(self, call: &Invocation<'_>) -> Result<Output> {
        let (path, size) = existing(call, &self.path)?;
        if media::is_image(&path) {
            return Ok(Output { images: vec![path], ..Output::text(format!("An image of {size} bytes.")) });
        }
        let (first, count) = (self.offset.unwrap_or(1).max(1), self.limit.filter(|count| *count > 0));
        let text = read_lines(&path, first, count.unwrap_or(usize::MAX)).await.map_err(about(&path))?;
        if text.contains('\0') {
            refuse!(
                Invalid,
                "{} holds {size} bytes that are not text: convert it with the shell",
                path.display()
            );
        }
        Ok(Output::text(text))
    }
}

async fn read_lines(path: &Path, first: usize, count: usize) -> io::Result<String> {
    const ROOM: usize = MAX_OUTPUT - 200;
    let mut file = BufReader::with_capacity(64 << 10, tokio::fs::File::open(path).await?);
    let (mut kept, mut line, mut number) = (Vec::new(), Vec::new(), 1);
    let note = loop {
        line.clear();
        if (&mut file).take(ROOM as u64 + 1).read_until(b'\n', &mut line).await? == 0 {
            break (kept.is_empty() && first > 1).then(|| format!("[The file ends before line {first}.]"));
        }
        if number >= first {
            if kept.is_empty() && line.len() > ROOM {
                kept = line;
                break Some(format!("\n[Line {number} goes on: read it with the shell.]"));
            }
            if number - first == count || kept.len() + line.len() > ROOM {
                break Some(format!("[There is more: continue with offset {number}.]"));
            }
            kept.extend(&line);
        }
        number += usize::from(line.ends_with(b"\n"));
    };
    Ok(format!("{}{}", String::from_utf8_lossy(&kept), note.unwrap_or_default()))
}

/// Create or replace a file, and any folders above it.
#[derive(Deserialize, JsonSchema)]
pub struct WriteFile {
    path: String,
    content: String,
}

impl Tool for WriteFile {
    const NAME: &'static str = "write_file";

    fn summary(&self) -> String {
        self.path.clone()
    }

    async fn run(self, call: &Invocation<'_>) -> Result<Output> {
        let path = call.turn.runner.places.workspace.join(&self.path);
        replace(&path, &self.content).map_err(about(&path))?;
        Ok(Output::text(format!("Wrote {} bytes to {}", self.content.len(), path.display())))
    }
}

/// Replace exact text in a file.
#[derive(Deserialize, JsonSchema)]
pub struct EditFile {
    path: String,
    /// Must occur once, unless `all` is set
    old: String,
    new: String,
    all: Option<bool>,
}

impl Tool for EditFile {
    const NAME: &'static str = "edit_file";

    fn summary(&self) -> String {
        self.path.clone()
    }

    async fn run(self, call: &Invocation<'_>) -> Result<Output> {
        let (path, size) = existing(call, &self.path)?;
        if size > MAX_EDITED {
            refuse!(Invalid, "{} is over {} MiB: edit it with the shell", path.display(), MAX_EDITED >> 20);
        }
        let text = fs::read_to_string(&path).map_err(about(&path))?;
        replace(&path, &self.apply(&text)?).map_err(about(&path))?;
        Ok(Output::text(format!("Edited {}", path.display())))
    }
}

impl EditFile {
    fn apply(&self, text: &str) -> Result<String> {
        // A model writes bare line feeds whatever the file has.
        let crlf = text.contains("\r\n") && !(self.old.contains('\n') && text.contains(&self.old));
        let in_style =
            |part: &str| if crlf { part.replace("\r\n", "\n").replace('\n', "\r\n") } else { part.into() };
        let (old, new) = (in_style(&self.old), in_style(&self.new));
        match text.matches(&old).count() {
            _ if old.is_empty() => {
                refuse!(Invalid, "`old` is empty: give the text to replace, or use write_file")
            }
            0 => refuse!(Invalid, "`old` is not in the file: read the file and copy the text exactly"),
            count @ 2.. if self.all != Some(true) => {
                refuse!(Invalid, "`old` occurs {count} times: give more of the text around it, or set `all`")
            }
            _ => Ok(text.replace(&old, &new)),
        }
    }
}

/// All or nothing, so that a crash, a full disk or another session never meets half a file.
fn replace(path: &Path, text: &str) -> io::Result<()> {
    // A link keeps pointing at its file. A path that does not resolve is a new file.
    let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let folder = path.parent().ok_or(io::ErrorKind::IsADirectory)?;
    fs::create_dir_all(folder)?;
    let permissions = fs::metadata(&path).map_or(Permissions::from_mode(0o644), |old| old.permissions());
    let mut file = tempfile::Builder::new().permissions(permissions).tempfile_in(folder)?;
    file.write_all(text.as_bytes())?;
    file.as_file().sync_data()?;
    file.persist(&path).map(drop).map_err(|failure| failure.error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_must_be_unambiguous_and_keeps_the_line_endings() {
        let check = |text, old: &str, new: &str, all| {
            EditFile { path: String::new(), old: old.into(), new: new.into(), all }.apply(text).ok()
        };
        assert_eq!(check("a\r\nb\r\n", "a\nb", "c\nd", None).as_deref(), Some("c\r\nd\r\n"));
        assert_eq!(check("a\r\nb\r\n", "b", "c\nd", None).as_deref(), Some("a\r\nc\r\nd\r\n"));
        assert_eq!(check("a a", "a", "b", None), None);
        assert_eq!(check("a a", "a", "b", Some(true)).as_deref(), Some("b b"));
        assert_eq!(check("a", "", "b", Some(true)), None);
    }

    #[tokio::test]
    async fn a_long_file_is_read_in_pages_that_rejoin() {
        let dir = tempfile::tempdir().unwrap();
        let (path, text) =
            (dir.path().join("a"), (1..9000).map(|n| format!("第{n}行\n")).collect::<String>());
        fs::write(&path, &text).unwrap();
        let (mut joined, mut offset) = (String::new(), Some(1));
        while let Some(first) = offset {
            let page = read_lines(&path, first, usize::MAX).await.unwrap();
            assert!(page.len() <= MAX_OUTPUT);
            let (lines, next) =
                page.split_once("[There is more: continue with offset ").unwrap_or((&page, ""));
            offset = next.trim_end_matches(".]").parse().ok();
            joined += lines;
        }
        assert_eq!(joined, text);
        assert!(read_lines(&path, 2, 1).await.unwrap().starts_with("第2行\n[There is more"));
    }

    #[test]
    fn replacing_keeps_a_link_and_the_mode() {
        let dir = tempfile::tempdir().unwrap();
        let (file, link) = (dir.path().join("new/run.sh"), dir.path().join("link"));
        replace(&file, "a").unwrap();
        fs::set_permissions(&file, Permissions::from_mode(0o700)).unwrap();
        std::os::unix::fs::symlink(&file, &link).unwrap();
        replace(&link, "b").unwrap();
        assert_eq!(fs::read_to_string(&file).unwrap(), "b");
        assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o700);
    }
}
