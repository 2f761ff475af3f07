//! Memory, and CPU at rest.

use std::{fs, time::Duration};

use crate::{
    client::{Client, answering, wired},
    floors::Floors,
    harness::{Broker, descendants},
    report::{Target::*, row},
};

/// `field` is `Rss` or `Pss`.
pub fn mebibytes(pid: u32, field: &str) -> f64 {
    let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
    let line = rollup.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap();
    line.trim().trim_end_matches(" kB").parse::<f64>().unwrap() / 1024.0
}

fn sandboxes_pss(broker: &Broker) -> f64 {
    descendants(broker.pid()).into_iter().map(|pid| mebibytes(pid, "Pss")).sum()
}

/// The seconds that the broker and its sandboxes spend on a core in 30 s, once they have settled.
pub async fn idle_cpu(broker: &Broker) -> f64 {
    let threads = |pid| fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let nanos = |thread: fs::DirEntry| {
        let stat = fs::read_to_string(thread.path().join("schedstat")).ok()?;
        Some((thread.path(), stat.split(' ').next()?.parse::<u64>().ok()?))
    };
    let sample = || -> std::collections::HashMap<_, _> {
        descendants(broker.pid())
            .into_iter()
            .chain([broker.pid()])
            .flat_map(threads)
            .filter_map(nanos)
            .collect()
    };
    tokio::time::sleep(Duration::from_secs(1)).await;
    let before = sample();
    tokio::time::sleep(Duration::from_secs(30)).await;
    sample().iter().map(|(thread, nanos)| nanos - before.get(thread).unwrap_or(&0)).sum::<u64>() as f64 / 1e9
}

/// Ten sessions with a sandbox each, and 500 turns among them.
pub async fn ten_sandboxes(broker: &Broker) {
    wired(broker, "ten", answering()).await;
    let mut client = Client::to(broker).await;
    for turn in 0..500 {
        client.round_trip("ten", "ann", turn % 10).await;
    }
}

pub async fn idle(_: Floors) {
    let mut broker = Broker::start("").await;
    row("Broker memory, idle (RSS)", mebibytes(broker.pid(), "Rss"), "MiB", AtMost(20.0, ""));
    ten_sandboxes(&broker).await;
    row(
        "The same with 10 sandboxes, after 500 turns",
        mebibytes(broker.pid(), "Rss"),
        "MiB",
        AtMost(25.0, ""),
    );
    row("Each idle sandbox with its runner (PSS)", sandboxes_pss(&broker) / 10.0, "MiB", AtMost(4.0, ""));
    row("Idle CPU, 10 sandboxes, 30 s", idle_cpu(&broker).await * 1e3, "ms", AtMost(30.0, ""));
    broker.stop().await;
}

pub async fn crowd(_: Floors) {
    let mut broker = Broker::start("runtime.max_sandboxes = 300").await;
    wired(&broker, "crowd", answering()).await;
    let mut client = Client::to(&broker).await;
    for turn in 0..600 {
        client.round_trip("crowd", "ann", turn % 300).await;
    }
    assert_eq!(broker.runners().len(), 300);
    let total = sandboxes_pss(&broker) + mebibytes(broker.pid(), "Pss");
    row(
        "300 live `builtin` sandboxes, all answering, with the broker (PSS)",
        total,
        "MiB",
        AtMost(1536.0, ""),
    );
    broker.stop().await;
}
