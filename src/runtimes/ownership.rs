//! Who a sandbox runs as, and the folders that are theirs.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt, lchown},
    path::Path,
};

use nacelle_actors::{home::Home, runtime::Mount};
use nacelle_schema::{Code, Result};
use rustix::process::{getegid, geteuid};

/// Neither distributions nor systemd give out this id, so no service shares it, as many do `nobody`.
const UNPRIVILEGED: u32 = 65529;

#[derive(Debug, Clone, Copy)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
}

impl User {
    /// The broker's own user, unless that is root. It is the same in every runtime.
    pub fn of_sandboxes() -> Self {
        match geteuid().as_raw() {
            0 => Self { uid: UNPRIVILEGED, gid: UNPRIVILEGED },
            uid => Self { uid, gid: getegid().as_raw() },
        }
    }
}

/// Creates the home's folders among `mounts`, and gives the writable ones to the sandbox's user.
/// A folder outside the home is the operator's, and stays as it is.
pub fn prepare(home: &Home, mounts: &[Mount]) -> Result<()> {
    let user = User::of_sandboxes();
    for Mount { source, writable, .. } in mounts.iter().filter(|mount| mount.source.starts_with(home.root()))
    {
        let prepare = || {
            create_durably(source)?;
            let found = fs::metadata(source)?;
            if *writable && found.uid() != user.uid {
                hand_over(&source.canonicalize()?, user)?;
            } else if !*writable && found.is_dir() && found.mode() & 0o005 != 0o005 {
                // The broker's umask may have closed it to the sandbox's user.
                fs::set_permissions(source, Permissions::from_mode(0o755))?;
            }
            Ok(())
        };
        prepare().map_err(|error: io::Error| {
            Code::Unavailable.because(format!(
                "cannot prepare {} for the sandbox: {error}; the broker's user must own the Nacelle home \
                 and all in it",
                source.display()
            ))
        })?;
    }
    Ok(())
}

/// A journal that is synced is still lost if the entry of its folder is not.
fn create_durably(folder: &Path) -> io::Result<()> {
    let Some(parent) = folder.parent().filter(|_| !folder.exists()) else { return Ok(()) };
    create_durably(parent)?;
    fs::create_dir_all(folder)?;
    File::open(parent)?.sync_all()
}

/// Follows no link. The top changes hands last: until then no sandbox can write below it, and an
/// interrupted walk is repeated.
fn hand_over(path: &Path, user: User) -> io::Result<()> {
    if path.symlink_metadata()?.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| hand_over(&entry?.path(), user))?;
    }
    lchown(path, Some(user.uid), Some(user.gid))
}
