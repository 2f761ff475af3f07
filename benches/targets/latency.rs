//! Round trips.

use std::process::Command;

use nacelle_schema::link::Api;

use crate::{
    client::{Client, answering, rate, wired},
    floors::Floors,
    harness::Broker,
    model::Model,
    report::{
        Target::{self, *},
        Times, note, row,
    },
};

/// In a session whose sandbox runs.
pub async fn warm(broker: &Broker, chat: &str, sender: &str) -> Times {
    let mut client = Client::to(broker).await;
    client.catch_up(broker, chat).await;
    Times::of(20, async |_| client.round_trip(chat, sender, 0).await).await;
    Times::of(1000, async |_| client.round_trip(chat, sender, 0).await).await
}

pub fn warm_target(floors: Floors) -> Target<'static> {
    AtMost(2.0 + 4.0 * floors.sync, "2 ms + 4 S")
}

/// Reports the warm rows, and returns the cold median.
async fn runtime(kind: &str, floors: Floors) -> f64 {
    let mut broker = Broker::start(&format!("runtime.kind = '{kind}'")).await;
    wired(&broker, "chat", answering()).await;
    let times = warm(&broker, "chat", "ann").await;
    row(&format!("Warm round trip, `{kind}`, p50"), times.p50(), "ms", warm_target(floors));
    row(
        &format!("Warm round trip, `{kind}`, p99"),
        times.p99(),
        "ms",
        AtMost(8.0 + 8.0 * floors.sync, "8 ms + 8 S"),
    );
    let mut client = Client::to(&broker).await;
    client.catch_up(&broker, "chat").await;
    let cold = Times::of(25, async |thread| client.round_trip("chat", "ann", thread + 1).await).await;
    broker.stop().await;
    cold.p50()
}

pub async fn builtin(floors: Floors) {
    let cold = runtime("builtin", floors).await;
    row("Cold round trip, `builtin`", cold, "ms", AtMost(35.0 + 20.0 * floors.sync, "35 ms + 20 S"));
}

pub async fn docker(floors: Floors) {
    let docker = |args: &str| {
        Command::new("docker").args(args.split(' ')).output().ok().filter(|it| it.status.success())
    };
    if docker("info").is_none() {
        return note("`docker`", "not measured: no daemon");
    }
    let cold = runtime("docker", floors).await;
    let images = String::from_utf8(docker("images --quiet localhost/nacelle-host").unwrap().stdout).unwrap();
    let bare = format!(
        "run --rm --network none -v /usr:/usr:ro --entrypoint /usr/bin/true {}",
        images.lines().next().unwrap()
    );
    let bare = Times::of(15, async |_| assert!(docker(&bare).is_some(), "docker {bare}")).await;
    row("Cold round trip, `docker`", cold, "ms", AtMost(bare.p50(), "a bare `docker run`"));
}

pub async fn model(floors: Floors) {
    let model = Model::start();
    let mut broker = Broker::start(&model.settings("default", Api::OpenAi)).await;
    for chat in 0..=16 {
        wired(&broker, &format!("chat{chat}"), answering()).await;
    }
    let mut client = Client::to(&broker).await;
    client.round_trip("chat16", "ann", 0).await;
    let times = Times::of(100, async |_| client.round_trip("chat16", "ann", 0).await).await;
    let target = AtMost(4.0 + 4.0 * floors.sync, "4 ms + 4 S");
    row("Warm round trip with a model call, over 100 turns, p50", times.p50(), "ms", target);
    let turns = rate(&broker, 16, 1600, async |client, chat, _| {
        client.round_trip(&format!("chat{chat}"), "ann", 0).await
    })
    .await;
    row("Model turns, 16 new conversations of 100 turns", turns, "/s", AtLeast(600.0, ""));
    broker.stop().await;
}

/// From starting `ncl serve` to its first answer on the socket, the median.
pub async fn start_to_ready(broker: &mut Broker) -> f64 {
    let mut times = Vec::new();
    for _ in 0..15 {
        broker.stop().await;
        let started = std::time::Instant::now();
        broker.serve().await;
        times.push(started.elapsed());
    }
    Times::from_iter(times).p50()
}

pub async fn commands(_: Floors) {
    let mut broker = Broker::start("").await;
    row("Start to ready", start_to_ready(&mut broker).await, "ms", AtMost(25.0, ""));
    let list = Times::of(100, async |_| assert_eq!(broker.list("groups list").await.len(), 1)).await;
    row("`ncl groups list`", list.p50(), "ms", AtMost(10.0, ""));
    let change = Times::of(100, async |n| {
        drop(broker.ncl(&format!("members add --user http:u{n} --group main")).await)
    })
    .await;
    row("`ncl members add`", change.p50(), "ms", AtMost(10.0, ""));
    let chat = Times::of(100, async |_| assert_eq!(broker.text("chat hello").await, "hello\n")).await;
    row("`ncl chat hello`, warm", chat.p50(), "ms", AtMost(10.0, ""));
    broker.stop().await;
}
