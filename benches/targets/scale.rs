//! The same work with much stored. The bulk is written straight into the stopped broker's files.

use crate::{
    client::{listening, wired},
    floors::Floors,
    footprint::{idle_cpu, mebibytes, ten_sandboxes},
    harness::Broker,
    latency::{start_to_ready, warm, warm_target},
    report::{Target::*, Times, note, row, short},
    throughput::{one_session, one_session_target, unwired},
};

/// Runs each statement with a table `n` of the numbers `i` from 1 to `count`.
fn fill(path: std::path::PathBuf, count: usize, statements: &[&str]) {
    let db = rusqlite::Connection::open(path).unwrap();
    for sql in statements {
        db.execute(
            &format!(
                "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count}) {sql}"
            ),
            [],
        )
        .unwrap();
    }
}

pub async fn people(floors: Floors) {
    let mut broker = Broker::new("").await;
    let chats = [
        "INSERT INTO chats SELECT 'mg-' || i, 'http', 'http', 'c' || i, NULL, 1, NULL, 'strict', 0, 0 FROM n",
        "INSERT INTO wirings SELECT 'w-' || i, 'mg-' || i, id, 'pattern', '(?i)calendar', 'all', 'drop', 'shared', NULL, 0, 0 FROM n, agents",
        "INSERT INTO destinations SELECT id, 'c' || i, 'channel', 'mg-' || i, 0 FROM n, agents",
    ];
    fill(broker.home.join("central.db"), 10_000, &chats);
    let users = [
        "INSERT INTO users SELECT 'http:u' || i, NULL, 0 FROM n",
        "INSERT INTO members SELECT 'http:u' || i, id, 0 FROM n, agents",
    ];
    fill(broker.home.join("central.db"), 100_000, &users);
    broker.serve().await;
    let with = "10,000 chats and 100,000 users";
    let (ready, memory) = (start_to_ready(&mut broker).await, mebibytes(broker.pid(), "Rss"));
    note(
        &format!("{with}: start to ready, and memory"),
        &format!("{} ms, {} MiB", short(ready), short(memory)),
    );
    row(
        &format!("{with}: a member's round trip, p50"),
        warm(&broker, "c77", "u77").await.p50(),
        "ms",
        warm_target(floors),
    );
    broker.ncl("wirings update w-78 --engage-mode mention --ignored-message-policy accumulate").await;
    row(
        &format!("{with}: a member's intake"),
        one_session(&broker, "c78", "u78").await,
        "/s",
        one_session_target(floors),
    );
    row(&format!("{with}: unwired chatter"), unwired(&broker).await, "/s", AtLeast(40_000.0, ""));
    let change =
        Times::of(50, async |n| drop(broker.ncl(&format!("wirings update w-{} --priority 1", n + 1)).await))
            .await;
    row(&format!("{with}: `ncl wirings update`"), change.p50(), "ms", AtMost(10.0, ""));
    broker.stop().await;
}

pub async fn sessions(floors: Floors) {
    let mut broker = Broker::start("").await;
    wired(&broker, "old", listening()).await;
    start_to_ready(&mut broker).await;
    let empty = mebibytes(broker.pid(), "Rss");
    broker.stop().await;
    let sql = "INSERT INTO sessions SELECT 's-' || i, agents.id, chats.id, 't' || i, 'active', 0, 0
               FROM n, agents, chats WHERE platform_id = 'old'";
    fill(broker.home.join("central.db"), 100_000, &[sql]);
    broker.serve().await;
    let with = "100,000 stored sessions";
    row(&format!("{with}: start to ready"), start_to_ready(&mut broker).await, "ms", AtMost(100.0, ""));
    row(
        &format!("{with}: idle memory"),
        mebibytes(broker.pid(), "Rss"),
        "MiB",
        AtMost(empty + 10.0, "10 more than with none"),
    );
    ten_sandboxes(&broker).await;
    row(
        &format!("{with}: idle CPU, 10 sandboxes, 30 s"),
        idle_cpu(&broker).await * 1e3,
        "ms",
        AtMost(30.0, ""),
    );
    row(
        &format!("{with}: round trip, p50"),
        warm(&broker, "main", "ann").await.p50(),
        "ms",
        warm_target(floors),
    );
    broker.stop().await;
}

pub async fn history(_: Floors) {
    let mut broker = Broker::start("").await;
    let new = warm(&broker, "main", "ann").await.p50();
    let session = broker.list("sessions list").await[0]["id"].as_str().unwrap().to_owned();
    broker.stop().await;
    let copies = [
        "INSERT INTO incoming (nonce, id, at, trigger, route, alone, outcome, origin, message)
         SELECT i, hex(randomblob(24)), at, trigger, route, alone, outcome, origin, message FROM n, incoming WHERE seq = 1",
        "INSERT INTO outgoing (id, at, lane, status, progress, parcel)
         SELECT randomblob(16), at, lane, status, progress, parcel FROM n, outgoing WHERE seq = 1",
    ];
    fill(broker.home.join("sessions").join(session).join("inbound.db"), 100_000, &copies);
    broker.serve().await;
    let old = warm(&broker, "main", "ann").await.p50();
    row(
        "A session with 100,000 finished messages: round trip, p50",
        old,
        "ms",
        AtMost(1.2 * new, "a new one's + 20%"),
    );
    broker.stop().await;
}
