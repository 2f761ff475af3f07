//! Finding and signalling the processes that a test's broker has started.

use std::fs;

pub use rustix::process::Signal;

/// The process may have ended already.
pub fn signal(pid: u32, signal: Signal) {
    let _ = rustix::process::kill_process(rustix::process::Pid::from_raw(pid as i32).unwrap(), signal);
}

pub fn descendants(pid: u32) -> Vec<u32> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists: Vec<_> =
        tasks.filter_map(|task| fs::read_to_string(task.path().join("children")).ok()).collect();
    let children = lists.iter().flat_map(|list| list.split_whitespace()).map(|child| child.parse().unwrap());
    children.flat_map(|child| [vec![child], descendants(child)].concat()).collect()
}

impl super::Broker {
    /// The runners in its builtin sandboxes.
    pub fn runners(&self) -> Vec<u32> {
        let is_runner = |pid: &u32| {
            fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.ends_with(b"ncl\0runner\0"))
        };
        descendants(self.pid()).into_iter().filter(is_runner).collect()
    }
}
