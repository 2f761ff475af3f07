//! Files that must be on disk before a row may name them. These calls block.

use std::{
    collections::HashSet,
    fs::{self, File, Permissions},
    io::{self, Read},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use nacelle_schema::message::Attachment;

use crate::home::SessionDir;

/// Creates a folder and its missing parents so that they survive power loss. Whatever the umask, a
/// sandbox's user can read them once they are mounted; the home's own mode keeps others out.
pub fn create_dir(path: &Path) -> io::Result<()> {
    let Some(parent) = path.parent().filter(|_| !path.is_dir()) else { return Ok(()) };
    create_dir(parent)?;
    match fs::create_dir(path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
        _ => fs::set_permissions(path, Permissions::from_mode(0o755))?,
    }
    sync_dir(parent)
}

pub fn sync_dir(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Succeeds if it was not there. Follows no symlink.
pub fn remove_dir(path: &Path) -> io::Result<()> {
    fs::remove_dir_all(path)
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

pub struct NewFile {
    pub name: String,
    pub media_type: Option<String>,
    pub bytes: Box<dyn Read + Send>,
}

/// Writes one message's attachments to `inbox/<folder>/`, replacing what an earlier attempt left.
pub fn write_attachments(
    session: &SessionDir,
    folder: &str,
    files: Vec<NewFile>,
) -> io::Result<Vec<Attachment>> {
    let dir = session.inbox().join(folder);
    remove_dir(&dir)?;
    create_dir(&dir)?;
    let mut taken = HashSet::new();
    let mut attachments = Vec::new();
    for NewFile { name, media_type, mut bytes } in files {
        let name = free_name(&base_name(&name), &mut taken);
        let mut file = File::create_new(dir.join(&name))?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        let size = io::copy(&mut bytes, &mut file)?;
        file.sync_all()?;
        attachments.push(Attachment { path: format!("{folder}/{name}"), size, media_type });
    }
    sync_dir(&dir)?;
    Ok(attachments)
}

/// The last component of a name from outside, short enough for any file system. Its end is kept,
/// since that has the extension.
pub fn base_name(name: &str) -> String {
    let last = name.rsplit(['/', '\\']).next().unwrap_or_default();
    let mut name: String = last.trim().chars().filter(|c| !c.is_control()).collect();
    let excess = (name.len().saturating_sub(200)..).find(|at| name.is_char_boundary(*at)).unwrap_or_default();
    name.drain(..excess);
    if name.chars().all(|c| c == '.') { "file".to_owned() } else { name }
}

fn free_name(name: &str, taken: &mut HashSet<String>) -> String {
    let numbered = (2..).map(|number| format!("{number}-{name}"));
    let mut names = std::iter::once(name.to_owned()).chain(numbered);
    names.find(|name| taken.insert(name.to_lowercase())).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_inside_its_folder() {
        for (name, expected) in [
            ("报告.txt", "报告.txt"),
            ("a b.pdf", "a b.pdf"),
            ("../x", "x"),
            ("C:\\a\\b.txt", "b.txt"),
            ("..", "file"),
            ("a/", "file"),
            ("a\0\nb", "ab"),
        ] {
            assert_eq!(base_name(name), expected);
        }
        let long = base_name(&format!("{}.txt", "界".repeat(2000)));
        assert!(long.len() <= 200 && long.ends_with("界.txt"));
    }
}
