//! Agent skills: `skills/<name>/SKILL.md` in the workspace, listed by description and read on demand.

use std::{fs, path::Path};

use nacelle_schema::text::preview;
use serde::Deserialize;

use super::system::read_start;

/// One line each, in a stable order. A workspace without the folder has none.
pub fn list(workspace: &Path) -> String {
    let folders = fs::read_dir(workspace.join("skills")).into_iter().flatten().flatten();
    let mut lines: Vec<_> = folders.filter_map(|folder| line(workspace, &folder.path())).collect();
    lines.sort();
    lines.concat()
}

fn line(workspace: &Path, folder: &Path) -> Option<String> {
    let mut files = fs::read_dir(folder).ok()?.flatten();
    let path = files.find(|file| file.file_name().eq_ignore_ascii_case("SKILL.md"))?.path();
    let description = description(&read_start(&path, 8 << 10)?);
    Some(format!("- {}: {}\n", path.strip_prefix(workspace).ok()?.display(), preview(&description, 1024)))
}

/// From the front matter, or else the document's first line of text.
fn description(document: &str) -> String {
    #[derive(Deserialize)]
    struct FrontMatter {
        description: String,
    }

    let lines = || document.lines().skip_while(|line| line.trim().is_empty());
    let front: Vec<_> = lines().skip(1).take_while(|line| line.trim() != "---").collect();
    let text = match yaml_serde::from_str(&front.join("\n")) {
        Ok(FrontMatter { description }) => description,
        // A colon in an unquoted description is common, and is not YAML.
        Err(_) => (front.iter().find_map(|line| line.strip_prefix("description:")))
            .or_else(|| lines().find(|line| line.trim() != "---"))
            .unwrap_or_default()
            .to_owned(),
    };
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn skills_are_read_as_people_save_them() {
        let dir = tempfile::tempdir().unwrap();
        let documents = [
            ("b/SKILL.md", "---\nname: b\ndescription: >\n  Folded\n  text\n---\nBody"),
            ("a/skill.md", "\u{feff}\r\n---\r\ndescription: \"Quoted\"\r\n---\r\nBody"),
            ("c/SKILL.md", "---\ndescription: Use when: asked\n---\n"),
            ("d/SKILL.md", "# Title\nBody"),
            ("e/notes.md", "not a skill"),
        ];
        for (name, text) in documents {
            let path = dir.path().join("skills").join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        assert_eq!(
            list(dir.path()),
            "- skills/a/skill.md: Quoted\n- skills/b/SKILL.md: Folded text\n\
             - skills/c/SKILL.md: Use when: asked\n- skills/d/SKILL.md: # Title\n"
        );
    }
}
