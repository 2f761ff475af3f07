//! What Nacelle itself brings into a sandbox: `ncl`, and the files that name the sandbox's user.
//!
//! They are kept in the home, one folder per build of `ncl`. So an upgrade that replaces the
//! installed file never pairs a running broker with another version's runner.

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

const PREFIX: &str = "kit-";

pub struct Kit {
    home: Home,
    path: PathBuf,
    /// Held open from the broker's start. The lock also lets one thread stage at a time.
    binary: Mutex<io::Result<File>>,
    replaces_older: bool,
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

    /// The folder that holds `ncl` and [`ETC_FILES`].
    pub fn stage(&self) -> Result<PathBuf> {
        let staged = match &*self.binary.lock().unwrap_or_else(PoisonError::into_inner) {
            Ok(binary) => self.stage_from(binary).map_err(|error| error.to_string()),
            Err(error) => Err(error.to_string()),
        };
        staged.map_err(|error| {
            let (from, to) = (self.path.display(), self.home.runtime());
            Code::Unavailable.because(format!("cannot copy {from} to {}: {error}", to.display()))
        })
    }

    fn stage_from(&self, binary: &File) -> io::Result<PathBuf> {
        let (build, User { uid, gid }) = (binary.metadata()?, User::of_sandboxes());
        let name = format!("{PREFIX}{:x}-{:x}-{:x}-{uid}-{gid}", build.ino(), build.mtime(), build.len());
        let folder = self.home.runtime().join(name);
        if folder.exists() {
            return Ok(folder);
        }
        if self.replaces_older {
            self.remove_older()?;
        }
        let draft = self.home.runtime().join(random_id("draft", 12));
        fs::create_dir_all(&draft)?;
        let staged = self.fill(&draft, binary).and_then(|()| fs::rename(&draft, &folder));
        if staged.is_err() {
            fs::remove_dir_all(&draft)?;
        }
        // `ncl init` may have staged the same build meanwhile.
        if folder.exists() { Ok(folder) } else { staged.map(|()| folder) }
    }

    fn fill(&self, draft: &Path, mut binary: &File) -> io::Result<()> {
        let User { uid, gid } = User::of_sandboxes();
        let contents = [
            format!(
                "root:x:0:0::/:/bin/sh\nagent:x:{uid}:{gid}::{WORKSPACE}:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n"
            ),
            format!("root:x:0:\nagent:x:{gid}:\nnogroup:x:65534:\n"),
            format!("127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n"),
            "passwd: files\ngroup: files\nhosts: files\n".to_owned(),
        ];
        for (name, text) in ETC_FILES.iter().zip(contents) {
            write(&draft.join(name), text.as_bytes(), 0o644)?;
        }
        let wrapper = format!("#!/bin/sh\nexec {} \"$@\"\n", through_loader().join(" "));
        write(&draft.join("ncl.sh"), wrapper.as_bytes(), 0o755)?;

        // A link shares its memory with the broker's own program, where a copy is loaded again.
        let (ncl, build) = (draft.join("ncl"), binary.metadata()?);
        if build.mode() & 0o005 == 0o005 && fs::hard_link(&self.path, &ncl).is_ok() {
            if ncl.symlink_metadata()?.ino() == build.ino() {
                return Ok(());
            }
            fs::remove_file(&ncl)?;
        }
        binary.rewind()?;
        write(&ncl, binary, 0o755)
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

fn write(path: &Path, mut contents: impl Read, mode: u32) -> io::Result<()> {
    let mut file = File::create_new(path)?;
    io::copy(&mut contents, &mut file)?;
    file.set_permissions(Permissions::from_mode(mode))?;
    file.sync_all()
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
