//! Scheduled tasks: how soon one starts, and what a crowd of them does to chat.

use std::time::{Duration, Instant};

use nacelle_schema::{Clock, Timestamp, db::open_reader};
use serde_json::json;

use crate::{
    client::Client,
    floors::Floors,
    harness::{Broker, eventually},
    report::{Target::*, Times, row},
};

const CROWD: usize = 500;

async fn schedule(broker: &Broker, prompt: &str, due: Timestamp) -> String {
    let task =
        broker.call("tasks create", json!({ "group": "main", "prompt": prompt, "process_after": due })).await;
    task["id"].as_str().unwrap().to_owned()
}

/// Each has a new session and sandbox, in which its command reads the clock.
pub async fn start(_: Floors) {
    let (mut broker, clock, mut times) = (Broker::start("").await, Clock::default(), Vec::new());
    for _ in 0..25 {
        let due = clock.now() + Duration::from_millis(200);
        let id = schedule(&broker, "!date +%s%3N", due).await;
        clock.sleep_until(due + Duration::from_millis(200)).await;
        let logged = async || {
            broker.call("tasks get", json!({ "id": id })).await["log"][0].as_str().map(str::to_owned)
        };
        let line = eventually("its log line", logged).await;
        times.push(Timestamp(line.rsplit(' ').next().unwrap().parse().unwrap()).since(due));
    }
    row(
        "Task due to its command running, `builtin`, p50",
        Times::from_iter(times).p50(),
        "ms",
        AtMost(50.0, ""),
    );
    broker.stop().await;
}

pub async fn crowd(_: Floors) {
    let (mut broker, clock) = (Broker::start("").await, Clock::default());
    let due = clock.now() + Duration::from_secs(8);
    for _ in 0..CROWD {
        schedule(&broker, "Good morning", due).await;
    }
    assert!(clock.now() < due, "the tasks fell due before all were made");
    let mut client = Client::to(&broker).await;
    // Listing 500 tasks again and again would be a load of its own.
    let central = open_reader(&broker.home.join("central.db")).unwrap();
    let sql = "SELECT count(*), ifnull(max(finished_at), 0) FROM task_runs WHERE status = 'completed'";
    let mut trips = Vec::new();
    let finished = loop {
        let (counts, started) = (clock.now() >= due, Instant::now());
        client.round_trip("main", "ann", 0).await;
        trips.extend(counts.then(|| started.elapsed()));
        if let (CROWD, last) = central.query_row(sql, [], |row| Ok((row.get(0)?, row.get(1)?))).unwrap() {
            break Timestamp(last);
        }
        assert!(clock.now().since(due).as_secs() < 300, "the tasks did not all complete");
        tokio::time::sleep(Duration::from_millis(20)).await;
    };
    row("500 tasks due at once: all done", finished.since(due).as_secs_f64(), "s", AtMost(15.0, ""));
    row(
        "Live chat meanwhile, a message every 20 ms, p99",
        Times::from_iter(trips).p99(),
        "ms",
        AtMost(100.0, ""),
    );
    broker.stop().await;
}
