//! A sandbox's file system: its mounts, Nacelle's kit and, unless it has an image, the host's tools.

use std::{
    fs,
    path::{Path, PathBuf},
};

use nacelle_actors::runtime::{Mount, SandboxSpec};
use nacelle_schema::Result;
use serde::{Deserialize, Serialize};

use super::kit::{self, Kit, Staged};

/// Most hosts have all but the first as links into `/usr`.
const TOOLS: [&str; 7] = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"];

/// What programs need from `/etc`. The rest describes the host or can hold credentials, as
/// `gitconfig`, `pip.conf` and `ssl/private` do.
const ETC: [&str; 15] = [
    "alternatives",
    "ca-certificates/extracted",
    "crypto-policies",
    "fonts",
    "ld.so.cache",
    "localtime",
    "mime.types",
    "os-release",
    "pki/ca-trust",
    "pki/tls/certs",
    "protocols",
    "services",
    "ssl/cert.pem",
    "ssl/certs",
    "ssl/openssl.cnf",
];

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Root {
    pub mounts: Vec<Mount>,
    /// Each link, and what it points to.
    pub links: Vec<(PathBuf, PathBuf)>,
    /// Where the Nacelle home would show through a mount. An empty folder covers each.
    pub hidden: Vec<PathBuf>,
    /// The command that runs `ncl` inside.
    pub ncl: Vec<String>,
    /// The same program, outside.
    pub binary: PathBuf,
}

impl Root {
    pub fn assemble(kit: &Kit, spec: &SandboxSpec) -> Result<Self> {
        let (Staged { folder, ncl }, home) = (kit.stage()?, kit.home().root().canonicalize()?);
        let mut root = Self { binary: ncl.clone(), ..Self::default() };
        if spec.image.is_none() {
            root.add_host_tools(&home)?;
        }
        for name in kit::ETC_FILES {
            root.add(folder.join(name), Path::new("/etc").join(name));
        }
        let libraries = if spec.image.is_some() { kit::libraries(&root.binary)? } else { Vec::new() };
        if libraries.is_empty() {
            root.add(ncl, kit::NCL);
            root.ncl = vec![kit::NCL.into()];
        } else {
            for (path, name) in libraries.into_iter().chain([(ncl, "ncl".into())]) {
                root.add(path, Path::new(kit::LIB).join(name));
            }
            root.add(folder.join(kit::WRAPPER), kit::NCL);
            root.ncl = kit::through_loader();
        }
        root.mounts.extend(spec.mounts.iter().cloned());
        for Mount { source, target, .. } in &root.mounts {
            if let Ok(below) = home.strip_prefix(source.canonicalize()?) {
                root.hidden.push(target.join(below));
            }
        }
        Ok(root)
    }

    fn add(&mut self, source: impl Into<PathBuf>, target: impl Into<PathBuf>) {
        self.mounts.push(Mount { source: source.into(), target: target.into(), writable: false });
    }

    fn add_host_tools(&mut self, home: &Path) -> Result<()> {
        for path in TOOLS.map(Path::new).into_iter().filter(|path| path.exists()) {
            match fs::read_link(path) {
                Ok(original) => self.links.push((path.into(), original)),
                Err(_not_a_link) => self.add(path, path),
            }
        }
        // Read-only does not reach what is mounted further down, such as a separate /usr/local.
        let table = String::from_utf8_lossy(&fs::read("/proc/self/mounts")?).replace("\\040", "\0");
        for point in table.lines().filter_map(|line| line.split(' ').nth(1)) {
            let point = PathBuf::from(point.replace('\0', " "));
            let is_below = self.mounts.iter().any(|mount| point.starts_with(&mount.source));
            let is_listed = self.mounts.iter().any(|mount| point == mount.source);
            if is_below && !is_listed && !point.starts_with(home) && point.exists() {
                self.add(&point, &point);
            }
        }
        for path in ETC.map(|name| Path::new("/etc").join(name)).iter().filter(|path| path.exists()) {
            self.add(path, path);
        }
        Ok(())
    }
}
