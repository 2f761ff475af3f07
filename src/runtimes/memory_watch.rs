//! The memory limit on a host that gives the broker no control group: the sandbox's first process
//! adds up what the others hold, and ends the largest.

use std::{fs, io, time::Duration};

use rustix::process::{Pid, Signal, kill_process};

/// Ends at most one process. Returns how long to wait before looking again.
pub fn enforce(limit_bytes: u64) -> io::Result<Duration> {
    let pids = fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    // A process that has just ended has no status, and holds nothing.
    let held: Vec<_> =
        pids.filter(|&pid| pid != 1).filter_map(|pid| Some((private_bytes(pid)?, pid))).collect();
    let tmp = rustix::fs::statvfs("/tmp")?;
    let total =
        held.iter().map(|(bytes, _)| bytes).sum::<u64>() + (tmp.f_blocks - tmp.f_bfree) * tmp.f_frsize;
    if total > limit_bytes
        && let Some(largest) = held.iter().max().and_then(|&(_, pid)| Pid::from_raw(pid))
    {
        // It fails only if the process has ended by itself.
        let _ = kill_process(largest, Signal::KILL);
        return Ok(Duration::from_millis(10));
    }
    let runner_is_alone = held.len() <= 1;
    Ok(Duration::from_millis(if runner_is_alone { 1000 } else { 100 }))
}

/// Memory that the kernel cannot take back by dropping a file's pages.
fn private_bytes(pid: i32) -> Option<u64> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let kibibytes = |line: &str| {
        let (field, value) = line.split_once(':')?;
        let value = value.trim().strip_suffix(" kB")?.parse::<u64>().ok();
        value.filter(|_| matches!(field, "RssAnon" | "RssShmem" | "VmSwap"))
    };
    Some(String::from_utf8_lossy(&status).lines().filter_map(kibibytes).sum::<u64>() << 10)
}
