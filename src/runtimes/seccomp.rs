//! System calls that no agent needs, and that reach past namespaces or deep into the kernel.

use std::collections::BTreeMap;

use anyhow::Result;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen::Dword, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

const FORBIDDEN: &[libc::c_long] = &[
    libc::SYS_acct,
    libc::SYS_add_key,
    libc::SYS_bpf,
    libc::SYS_chroot,
    libc::SYS_delete_module,
    libc::SYS_finit_module,
    libc::SYS_fsconfig,
    libc::SYS_fsmount,
    libc::SYS_fsopen,
    libc::SYS_fspick,
    libc::SYS_init_module,
    libc::SYS_kexec_load,
    libc::SYS_keyctl,
    libc::SYS_mount,
    libc::SYS_mount_setattr,
    libc::SYS_move_mount,
    libc::SYS_open_by_handle_at,
    libc::SYS_open_tree,
    libc::SYS_perf_event_open,
    libc::SYS_pivot_root,
    libc::SYS_quotactl,
    libc::SYS_reboot,
    libc::SYS_request_key,
    libc::SYS_setns,
    libc::SYS_swapoff,
    libc::SYS_swapon,
    libc::SYS_syslog,
    libc::SYS_umount2,
    libc::SYS_userfaultfd,
];

/// A filter cannot see what these are asked to do. Programs use older calls when they are missing.
const MISSING: &[libc::c_long] = &[libc::SYS_clone3, libc::SYS_io_uring_setup];

/// Some other families, such as a virtual machine's `AF_VSOCK`, ignore network namespaces.
const SOCKET_FAMILIES: [libc::c_int; 4] = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];

type Rules = BTreeMap<i64, Vec<SeccompRule>>;

/// Holds for this process and all that it starts. Also sets `no_new_privs`.
pub fn apply() -> Result<()> {
    let always = |calls: &[libc::c_long]| calls.iter().map(|&call| (call, Vec::new())).collect::<Rules>();
    let first_argument = |test, value: libc::c_int| SeccompCondition::new(0, Dword, test, value as u64);

    let mut forbidden = always(FORBIDDEN);
    // A new user namespace would hand out capabilities again.
    let new_user = first_argument(SeccompCmpOp::MaskedEq(libc::CLONE_NEWUSER as u64), libc::CLONE_NEWUSER)?;
    for call in [libc::SYS_clone, libc::SYS_unshare] {
        forbidden.insert(call, vec![SeccompRule::new(vec![new_user.clone()])?]);
    }
    let other_family = SOCKET_FAMILIES.iter().map(|&family| first_argument(SeccompCmpOp::Ne, family));
    forbidden.insert(libc::SYS_socket, vec![SeccompRule::new(other_family.collect::<Result<_, _>>()?)?]);

    refuse(forbidden, libc::EPERM)?;
    refuse(always(MISSING), libc::ENOSYS)
}

fn refuse(mut rules: Rules, errno: libc::c_int) -> Result<()> {
    if cfg!(target_arch = "x86_64") {
        // The x32 interface offers the same calls with this bit set.
        rules.extend(rules.clone().into_iter().map(|(call, rules)| (call | 0x4000_0000, rules)));
    }
    let refusal = SeccompAction::Errno(errno as u32);
    let filter =
        SeccompFilter::new(rules, SeccompAction::Allow, refusal, std::env::consts::ARCH.try_into()?)?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}
