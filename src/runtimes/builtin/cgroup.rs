//! A control group that limits one sandbox's memory, where the host lets the broker make one.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

const MOUNT: &str = "/sys/fs/cgroup";

struct Version {
    /// Writing 0 here moves the writer.
    members: &'static str,
    memory: &'static str,
    /// Absent where the kernel does not count swap.
    swap: &'static str,
    swap_includes_memory: bool,
}

/// `tasks` moves one thread, which spares the wait for a global lock that moving a process takes.
const V1: Version = Version {
    members: "tasks",
    memory: "memory.limit_in_bytes",
    swap: "memory.memsw.limit_in_bytes",
    swap_includes_memory: true,
};
const V2: Version = Version {
    members: "cgroup.procs",
    memory: "memory.max",
    swap: "memory.swap.max",
    swap_includes_memory: false,
};

pub struct Cgroup {
    version: &'static Version,
    origin: PathBuf,
    folder: PathBuf,
}

impl Cgroup {
    /// Moves this single-threaded process into a new group, until the result is dropped.
    pub fn enter(name: &str, memory_bytes: u64) -> io::Result<Self> {
        let (version, origin, folder) = locate(name)?;
        fs::create_dir(&folder)?;
        let group = Self { version, origin, folder };
        fs::write(group.folder.join(version.memory), memory_bytes.to_string())?;
        let swap = group.folder.join(version.swap);
        if swap.exists() {
            fs::write(swap, if version.swap_includes_memory { memory_bytes } else { 0 }.to_string())?;
        }
        fs::write(group.folder.join(version.members), "0")?;
        Ok(group)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let left = fs::write(self.origin.join(self.version.members), "0");
        if let Err(error) = fs::remove_dir(&self.folder).map_err(|error| left.err().unwrap_or(error)) {
            eprintln!("cannot remove {}: {error}", self.folder.display());
        }
    }
}

/// For a launcher that was killed. Its group can go once the kernel has ended the last member.
pub async fn remove_abandoned(name: &str) {
    let Ok((_, _, folder)) = locate(name) else { return };
    for _ in 0..500 {
        match tokio::fs::remove_dir(&folder).await {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            _removed_or_never_made => return,
        }
    }
    tracing::warn!("{} still has processes, and is left in place", folder.display());
}

/// This process's group, and the place for a new one.
fn locate(name: &str) -> io::Result<(&'static Version, PathBuf, PathBuf)> {
    place(&fs::read_to_string("/proc/self/cgroup")?, name).ok_or(io::ErrorKind::Unsupported.into())
}

fn place(membership: &str, name: &str) -> Option<(&'static Version, PathBuf, PathBuf)> {
    let group_of = |wanted: &str| {
        membership.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            (controllers == wanted).then(|| Path::new(path))
        })
    };
    if let Some(own) = group_of("memory") {
        let own = Path::new(MOUNT).join("memory").join(own);
        return Some((&V1, own.clone(), own.join(name)));
    }
    // In version 2 a group that has processes cannot limit children, so the new one goes beside it.
    let own = group_of("")?;
    Some((&V2, Path::new(MOUNT).join(own), Path::new(MOUNT).join(own.parent().unwrap_or(own)).join(name)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_goes_where_each_version_allows_limits() {
        for (membership, expected) in [
            ("8:pids:/\n4:memory:/a/b\n0::/\n", "/sys/fs/cgroup/memory/a/b/new"),
            ("0::/user.slice/nacelle.service/broker\n", "/sys/fs/cgroup/user.slice/nacelle.service/new"),
            ("0::/\n", "/sys/fs/cgroup/new"),
        ] {
            assert_eq!(place(membership, "new").unwrap().2, Path::new(expected));
        }
    }
}
