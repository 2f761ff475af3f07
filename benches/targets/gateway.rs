//! The gateway, as curl in a sandbox sees it. The figures include the runner's proxy and the link.

use axum::body::{Body, Bytes};
use futures_util::{StreamExt, stream};
use serde_json::json;

use crate::{
    floors::Floors,
    harness::Broker,
    report::{Target, Times, note, row, short},
    site::{Authority, Site, TRUSTED},
};

const CALLS: usize = 500;
const MEGABYTES: usize = 500;

/// What `command` prints outside any sandbox.
async fn outside(command: &str) -> String {
    let output = tokio::process::Command::new("sh").args(["-c", command]).output().await.unwrap();
    String::from_utf8(output.stdout).unwrap()
}

/// Model calls with a prompt of 8 KB, on one connection.
pub async fn first_byte(_: Floors) {
    let usage = json!({ "usage": { "prompt_tokens": 1, "completion_tokens": 1 } });
    let site = Site::start(None, move |_, _| axum::Json(usage.clone())).await;
    let broker =
        Broker::start(&format!("[models.default]\napi = 'openai'\nmodel = 'm'\nbase_url = '{}'", site.url))
            .await;
    broker.ncl("groups config update main --provider basic").await;
    let body = json!({ "messages": [{ "role": "user", "content": "word ".repeat(1600) }] });
    let curl = |base: &str| {
        let urls = format!("'{base}/v1/chat/completions?[1-{CALLS}]'");
        format!(
            "curl -sf --noproxy '*' -d '{body}' -w '%{{stderr}}%{{time_starttransfer}}\\n' {urls} 2>&1 >/dev/null"
        )
    };
    let median = |lines: String| {
        assert_eq!(lines.lines().count(), CALLS);
        lines
            .lines()
            .map(|line| std::time::Duration::from_secs_f64(line.parse().unwrap()))
            .collect::<Times>()
            .p50()
    };
    let direct = median(outside(&curl(&site.url)).await);
    let through = median(broker.ask(&format!("!{}", curl("http://127.0.0.1:7480/models/default"))).await);
    assert_eq!(broker.list("usage").await[0]["calls"], CALLS);
    note("First byte of a model call with no sandbox or gateway, p50", &format!("{} ms", short(direct)));
    row("Gateway: added to the first byte, p50", through - direct, "ms", Target::AtMost(1.0, ""));
}

pub async fn bulk(_: Floors) {
    let authority = Authority::generate();
    let mut broker = Broker::new(TRUSTED).await;
    authority.install(&broker);
    broker.serve().await;
    broker.ncl("groups config update main --egress 127.0.0.1").await;
    let megabyte = Bytes::from(vec![b'x'; 1_000_000]);
    let download =
        move |_: &_, _| Body::from_stream(stream::repeat(megabyte.clone()).take(MEGABYTES).map(anyhow::Ok));
    for (kind, tls, has_secret) in
        [("HTTP", false, false), ("HTTPS", true, false), ("HTTPS with a secret", true, true)]
    {
        let site = Site::start(tls.then_some(&authority), download.clone()).await;
        if has_secret {
            broker.call("secrets set", json!({ "name": "s", "host": site.url, "header": "X-Key: {}", "value": "a-bench-secret" })).await;
        }
        let reply = broker
            .ask(&format!("!curl -s -o /dev/null -w '%{{size_download}} %{{time_total}}' {}", site.url))
            .await;
        let (bytes, seconds) = reply.trim().split_once(' ').unwrap();
        assert_eq!(bytes.parse(), Ok(MEGABYTES * 1_000_000));
        let rate = MEGABYTES as f64 / seconds.parse::<f64>().unwrap();
        row(&format!("Gateway: download over {kind}"), rate, "MB/s", Target::AtLeast(100.0, ""));
    }
}
