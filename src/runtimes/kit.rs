//! What Nacelle itself brings into a sandbox: `ncl`, and the files that name the sandbox's user.
//!
//! The broker holds its own binary open, and copies it into the home once the installed file has
//! been replaced. So an upgrade never pairs a running broker with another version's runner.

use std::{
    fs::{self, File, Permissions},
    io::{self, Read, Seek},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    process::Command,
    sync::{Mutex, PoisonError},
};

use nacelle_actors::home::Home;
use nacelle_schema::{Code, Result, ids::random_id, link::WORKSPACE};

use super::{HOSTNAME, ownership::User};

/// First on a sandbox's `PATH`.
pub const BIN: &str = "/opt/nacelle/bin";
pub const NCL: &str = "/opt/nacelle/bin/ncl";
/// In an agent's own image: the binary, its loader and its libraries.
pub const LIB: &str = "/opt/nacelle/lib";
pub const ETC_FILES: [&str; 4] = ["passwd", "group", "hosts", "nsswitch.conf"];

/// Stands in for `ncl` in an agent's own image.
pub const WRAPPER: &str = "ncl.sh";

const PREFIX: &str = "kit-";

pub struct Kit {
    home: Home,
    path: PathBuf,
    /// Held open from the broker's start. The lock also lets one thread stage at a time.
    binary: Mutex<io::Result<File>>,
    replaces_older: bool,
}

pub struct Staged {
    /// Holds [`ETC_FILES`] and [`WRAPPER`].
    pub folder: PathBuf,
    pub ncl: PathBuf,
}

impl Kit {
    pub fn new(home: &Home, ncl: &Path) -> Self {
        Self {
            home: home.clone(),
            path: ncl.into(),
            binary: Mutex::new(File::open(ncl)),
            replaces_older: false,
        }
    }

    /// Only the home's one broker knows that no sandbox still uses another build.
    pub fn replacing_older(self) -> Self {
        Self { replaces_older: true, ..self }
    }

    pub fn home(&self) -> &Home {
        &self.home
    }

    pub fn stage(&self) -> Result<Staged> {
        let staged = match &*self.binary.lock().unwrap_or_else(PoisonError::into_inner) {
            Ok(binary) => self.stage_from(binary).map_err(|error| error.to_string()),
            Err(error) => Err(error.to_string()),
        };
        staged.map_err(|error| {
            let (from, to) = (self.path.display(), self.home.runtime());
            Code::Unavailable.because(format!("cannot copy {from} to {}: {error}", to.display()))
        })
    }

    fn stage_from(&self, mut binary: &File) -> io::Result<Staged> {
        let (build, User { uid, gid }) = (binary.metadata()?, User::of_sandboxes());
        let name = format!("{PREFIX}{:x}-{:x}-{:x}-{uid}-{gid}", build.ino(), build.mtime(), build.len());
        let folder = self.home.runtime().join(name);
        if !folder.exists() && self.replaces_older {
            self.remove_older()?;
        }
        fs::create_dir_all(&folder)?;
        let users = format!("root:x:0:0::/:/bin/sh\nagent:x:{uid}:{gid}::{WORKSPACE}:/bin/sh\n");
        let contents = [
            users + "nobody:x:65534:65534::/:/bin/false\n",
            format!("root:x:0:\nagent:x:{gid}:\nnogroup:x:65534:\n"),
            format!("127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n"),
            "passwd: files\ngroup: files\nhosts: files\n".to_owned(),
        ];
        for (name, text) in ETC_FILES.iter().zip(contents) {
            ensure(&folder.join(name), text.as_bytes(), 0o644)?;
        }
        let wrapper = format!("#!/bin/sh\nexec {} \"$@\"\n", through_loader().join(" "));
        ensure(&folder.join(WRAPPER), wrapper.as_bytes(), 0o755)?;

        let is_same = |found: fs::Metadata| (found.dev(), found.ino()) == (build.dev(), build.ino());
        let anyone_may_run = build.mode() & 0o005 == 0o005;
        if anyone_may_run
            && let Ok(ncl) = self.path.canonicalize()
            && ncl.metadata().is_ok_and(is_same)
        {
            return Ok(Staged { folder, ncl });
        }
        let ncl = folder.join("ncl");
        binary.rewind()?;
        ensure(&ncl, binary, 0o755)?;
        Ok(Staged { folder, ncl })
    }

    fn remove_older(&self) -> io::Result<()> {
        fs::create_dir_all(self.home.runtime())?;
        for entry in fs::read_dir(self.home.runtime())? {
            let entry = entry?;
            if entry.file_name().to_string_lossy().starts_with(PREFIX) {
                fs::remove_dir_all(entry.path())?;
            }
        }
        Ok(())
    }
}

/// Writes a file that is missing. It appears whole, also after a crash or to another process.
fn ensure(path: &Path, mut contents: impl Read, mode: u32) -> io::Result<()> {
    if path.exists() {
        return Ok(());
    }
    let draft = path.with_file_name(random_id("draft", 12));
    let mut file = File::create_new(&draft)?;
    let written = io::copy(&mut contents, &mut file)
        .and_then(|_| file.set_permissions(Permissions::from_mode(mode)))
        .and_then(|()| file.sync_all());
    drop(file);
    match written {
        Ok(()) => fs::rename(draft, path),
        Err(error) => fs::remove_file(draft).and(Err(error)),
    }
}

/// The command that runs `ncl` whatever C library the image has.
pub fn through_loader() -> Vec<String> {
    vec![format!("{LIB}/ld.so"), "--library-path".into(), LIB.into(), format!("{LIB}/ncl")]
}

/// The loader and libraries of `ncl`, each with its name under [`LIB`]. None if it is static.
pub fn libraries(ncl: &Path) -> Result<Vec<(PathBuf, String)>> {
    // With this variable the loader lists what it would load, in place of running the program.
    let listing = Command::new(ncl).arg("--version").env("LD_TRACE_LOADED_OBJECTS", "1").output()?;
    let library = |line: &str| {
        let (line, _address) = line.trim().rsplit_once(" (0x")?;
        let (name, path) = line.split_once(" => ").unwrap_or((line, line));
        let name = if name.starts_with('/') { "ld.so" } else { name };
        path.starts_with('/').then(|| (path.into(), name.to_owned()))
    };
    Ok(String::from_utf8_lossy(&listing.stdout).lines().filter_map(library).collect())
}
