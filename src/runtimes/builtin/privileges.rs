//! Gaining the right to build a sandbox, and giving it up before anything runs inside.

use std::fs;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use rustix::{
    process::{self, DumpableBehavior, Gid, Signal, Uid},
    thread::{self, CapabilitySet, CapabilitySets},
};

use crate::runtimes::ownership::User;

/// Gives this process mounts of its own. Anyone but root needs a user namespace for that.
pub fn gain() -> Result<()> {
    let gain = || {
        if !process::geteuid().is_root() {
            enter_user_namespace(User::of_sandboxes())?;
        }
        anyhow::Ok(unshare(CloneFlags::CLONE_NEWNS)?)
    };
    gain().with_context(refusal)
}

/// Afterwards this process is `user`, in a user namespace that holds nobody else, and neither it
/// nor its children can have a capability. The kernel counts processes per user namespace.
pub fn give_up(user: User) -> Result<()> {
    if process::geteuid().is_root() {
        let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
        // Hosts that keep user namespaces from ordinary users still allow them with a capability.
        thread::set_keep_capabilities(true)?;
        thread::set_thread_groups(&[])?;
        thread::set_thread_res_gid(gid, gid, gid)?;
        thread::set_thread_res_uid(uid, uid, uid)?;
        hold(CapabilitySet::SYS_ADMIN)?;
        // A change of user hands /proc/self, and so the maps, to root.
        process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
        enter_user_namespace(user).with_context(refusal)?;
        // It also cancels the request to die with the parent.
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
    }
    for bit in 0..u64::BITS {
        match thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
            // Past the last capability that this kernel has.
            Err(rustix::io::Errno::INVAL) => break,
            removed => removed?,
        }
    }
    hold(CapabilitySet::empty())
}

fn hold(set: CapabilitySet) -> Result<()> {
    let sets = CapabilitySets { effective: set, permitted: set, inheritable: CapabilitySet::empty() };
    Ok(thread::set_capabilities(None, sets)?)
}

fn enter_user_namespace(User { uid, gid }: User) -> Result<()> {
    unshare(CloneFlags::CLONE_NEWUSER)?;
    fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
    fs::write("/proc/self/setgroups", "deny")?;
    Ok(fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))?)
}

fn refusal() -> String {
    let remedy = remedy(|setting| fs::read_to_string(format!("/proc/sys/{setting}")).ok());
    format!("this host refuses to make namespaces: {remedy}, or set kind = \"docker\" under [runtime]")
}

fn remedy(sysctl: impl Fn(&str) -> Option<String>) -> &'static str {
    let is = |setting, value| sysctl(setting).is_some_and(|found| found.trim() == value);
    if is("kernel/apparmor_restrict_unprivileged_userns", "1") {
        "AppArmor restricts them, as on Ubuntu 24.04; add the profile in docs/sandboxes.md, or run \
         `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`"
    } else if is("kernel/unprivileged_userns_clone", "0") {
        "run `sudo sysctl kernel.unprivileged_userns_clone=1`"
    } else if is("user/max_user_namespaces", "0") {
        "run `sudo sysctl user.max_user_namespaces=15000`"
    } else {
        "run Nacelle outside any container or service setting that forbids them"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_names_the_setting_behind_it() {
        for (setting, value, expected) in [
            ("kernel/apparmor_restrict_unprivileged_userns", "1\n", "Ubuntu 24.04"),
            ("kernel/apparmor_restrict_unprivileged_userns", "0\n", "outside any container"),
            ("kernel/unprivileged_userns_clone", "0\n", "unprivileged_userns_clone=1"),
            ("user/max_user_namespaces", "0\n", "max_user_namespaces=15000"),
        ] {
            let remedy = remedy(|asked| (asked == setting).then(|| value.to_owned()));
            assert!(remedy.contains(expected), "{setting}: {remedy}");
        }
    }
}
