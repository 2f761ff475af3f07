//! `ncl sandbox launch`: builds one sandbox and waits until no process of it is left.

use std::{
    fs, io,
    os::{fd::AsRawFd, unix::net::UnixDatagram},
    path::Path,
};

use anyhow::{Context, Result, bail};
use hakoniwa::{Container, MountOptions, Namespace};
use nacelle_schema::link::WORKSPACE;
use nix::sys::signal::{SigSet, Signal};
use rustix::{
    fs::{Mode, StatVfsMountFlags},
    mount::{self, MountFlags, MountPropagationFlags},
    process::{self, Resource, Rlimit},
};

use super::{PLAN_ENV, Plan, cgroup::Cgroup, privileges};
use crate::runtimes::{HOSTNAME, exit_code, init, ownership::User, tmp_bytes};

const NAMESPACES: [Namespace; 6] =
    [Namespace::Mount, Namespace::Pid, Namespace::Ipc, Namespace::Network, Namespace::Uts, Namespace::Cgroup];
/// As much as Docker gives.
const SHM_BYTES: u64 = 64 << 20;

#[expect(unsafe_code, reason = "running a closure after a fork")]
pub fn run() -> Result<u8> {
    let plan = std::env::var(PLAN_ENV).context("only the broker runs `ncl sandbox launch`")?;
    let plan: Plan = serde_json::from_str(&plan)?;
    SigSet::from(Signal::SIGTERM).thread_block()?;
    process::umask(Mode::from_raw_mode(0o022));
    // Without one, the sandbox's first process keeps the limit.
    let cgroup = Cgroup::enter(&plan.cgroup, plan.memory_bytes).ok();
    // When the host itself runs out of memory, a sandbox goes before the broker.
    fs::write("/proc/self/oom_score_adj", "1000")?;

    fs::create_dir_all(&plan.scaffold)?;
    privileges::gain()?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    mount::mount("tmpfs", &plan.scaffold, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=755")?;

    let container = describe(&plan)?;
    let (user, watched_memory) = (User::of_sandboxes(), cgroup.is_none().then_some(plan.memory_bytes));
    let (ncl, max_processes) = (plan.root.ncl, Some(plan.max_processes));
    let inside = move || {
        raise_loopback().context("cannot bring up the loopback interface")?;
        mount::mount_remount("/dev", MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID, "")?;
        privileges::give_up(user)?;
        process::setrlimit(Resource::Nproc, Rlimit { current: max_processes, maximum: max_processes })?;
        init::run(&ncl, watched_memory)
    };
    // SAFETY: this process has one thread, so its fork may do anything.
    let mut command = unsafe { container.command_from_closure(move || exit_code(inside()).into()) };
    let status = command.envs(plan.env).current_dir(WORKSPACE).status()?;
    match status.exit_code {
        Some(code) => Ok(code as u8),
        None => bail!("{}", status.reason),
    }
}

fn describe(plan: &Plan) -> Result<Container> {
    let mut container = Container::empty();
    for namespace in NAMESPACES {
        container.unshare(namespace);
    }
    container.rootdir(&plan.scaffold).hostname(HOSTNAME).procfsmount("/proc").devfsmount("/dev");
    let plain = MountOptions::NOSUID | MountOptions::NODEV;
    for (target, bytes) in [("/tmp", tmp_bytes(plan.memory_bytes)), ("/dev/shm", SHM_BYTES)] {
        container.mount("tmpfs", target, "tmpfs", plain, Some(format!("mode=1777,size={bytes}")));
    }
    for mount in &plan.root.mounts {
        // The kernel refuses to lift a restriction that the source has. The library's own way
        // around that would also drop read-only.
        let source =
            rustix::fs::statvfs(&mount.source).with_context(|| mount.source.display().to_string())?;
        let mut options = plain | MountOptions::BIND | MountOptions::REC;
        options.set(MountOptions::NOEXEC, source.f_flag.contains(StatVfsMountFlags::NOEXEC));
        options
            .set(MountOptions::RDONLY, !mount.writable || source.f_flag.contains(StatVfsMountFlags::RDONLY));
        container.mount(text(&mount.source)?, text(&mount.target)?, "", options, None);
    }
    for target in &plan.root.hidden {
        container.mount("tmpfs", text(target)?, "tmpfs", plain | MountOptions::RDONLY, None);
    }
    for (link, original) in &plan.root.links {
        container.symlink(text(original)?, text(link)?);
    }
    Ok(container)
}

fn text(path: &Path) -> Result<&str> {
    path.to_str().with_context(|| format!("{} is not UTF-8", path.display()))
}

#[expect(unsafe_code, reason = "an ioctl")]
fn raise_loopback() -> io::Result<()> {
    let socket = UnixDatagram::unbound()?;
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as libc::c_short },
    };
    request.ifr_name[..2].copy_from_slice(&b"lo".map(|letter| letter as libc::c_char));
    // SAFETY: the request reads one `ifreq`, which outlives the call.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
