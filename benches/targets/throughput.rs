//! Intake.

use serde_json::json;

use crate::{
    client::{listening, rate, wired},
    floors::Floors,
    harness::Broker,
    report::{
        Target::{self, *},
        row,
    },
};

/// Messages a second into one session, with 64 in flight.
pub async fn one_session(broker: &Broker, chat: &str, sender: &str) -> f64 {
    rate(broker, 64, 50_000, async |client, _, _| client.post(chat, sender, 0, "stored").await).await
}

pub fn one_session_target(floors: Floors) -> Target<'static> {
    AtLeast(3.5 * floors.commits, "3.5 C")
}

pub async fn intake(floors: Floors) {
    let mut broker = Broker::start("").await;
    wired(&broker, "quiet", listening()).await;
    row(
        "Durable intake, one session, 64 in flight",
        one_session(&broker, "quiet", "ann").await,
        "/s",
        one_session_target(floors),
    );
    let spread =
        rate(&broker, 64, 20_000, async |client, _, n| client.post("quiet", "ann", n % 100, "stored").await)
            .await;
    row("Durable intake over 100 sessions", spread, "/s", AtLeast(0.8 * floors.commits, "0.8 C"));
    let new =
        rate(&broker, 64, 3000, async |client, _, n| client.post("quiet", "ann", 100 + n, "stored").await)
            .await;
    row("New sessions, without a sandbox", new, "/s", AtLeast(0.07 * floors.commits, "0.07 C"));
    broker.stop().await;
    // Each in a home of its own, since the agent is still answering when the intake ends.
    for mode in ["shared", "per-thread"] {
        let mut broker = Broker::start("").await;
        wired(&broker, "busy", json!({ "engage_pattern": ".", "session_mode": mode })).await;
        let measure = format!("Durable intake, one `{mode}` session, while its agent answers");
        row(&measure, one_session(&broker, "busy", "ann").await, "/s", one_session_target(floors));
        broker.stop().await;
    }
}

pub async fn unwired(broker: &Broker) -> f64 {
    rate(broker, 64, 100_000, async |client, _, n| {
        client.post(&format!("unknown{}", n % 1000), "ann", 0, "dropped").await
    })
    .await
}

pub async fn chatter(_: Floors) {
    let mut broker = Broker::start("").await;
    let health =
        rate(&broker, 64, 100_000, async |client, _, _| drop(client.send("/healthz", None).await)).await;
    let target = AtLeast((0.6 * health).max(40_000.0), "60% of `/healthz`, and 40,000");
    row("Unwired chatter dropped", unwired(&broker).await, "/s", target);
    broker.stop().await;
}
