//! What only the Docker runtime has: a daemon that can be away, and images.

use std::path::Path;

use serde_json::Value;
use tokio::{
    net::{UnixListener, UnixStream},
    process::Command,
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;

use crate::harness::{Broker, texts, until};

pub const SOCKET: &str = "/var/run/docker.sock";

async fn sh(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().await.unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub async fn containers_of(session: &Value) -> String {
    sh(&format!("docker ps --all --quiet --filter label=nacelle.session={}", session["id"])).await
}

/// The daemon at another path, until this is dropped. That also cuts what is open.
fn relay(path: &Path) -> AbortOnDropHandle<()> {
    // It is there only if an earlier relay left it.
    let _ = std::fs::remove_file(path);
    let listener = UnixListener::bind(path).unwrap();
    AbortOnDropHandle::new(tokio::spawn(async move {
        let mut open = JoinSet::new();
        while let Ok((mut client, _)) = listener.accept().await {
            open.spawn(async move {
                tokio::io::copy_bidirectional(&mut client, &mut UnixStream::connect(SOCKET).await?).await
            });
        }
    }))
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn messages_wait_while_docker_is_down_at_boot_or_later() {
    let mut broker = Broker::new("").await;
    let path = broker.dir.path().join("docker.sock");
    broker.configure(&format!("[runtime]\nkind = 'docker'\ndocker_host = 'unix://{}'", path.display()));
    broker.serve().await;
    let is_down = async || broker.status().await["problems"].to_string().contains("cannot reach Docker");

    for (outage, text) in ["hi", "again"].into_iter().enumerate() {
        broker.say("main", "ann", text).await;
        until("the cause in the status", is_down).await;
        let failures = broker.log().matches("cannot reach Docker").count();
        until("another failed start", async || {
            broker.log().matches("cannot reach Docker").count() > failures
        })
        .await;
        let notices = broker.wait_for("main", outage * 2 + 1).await;
        assert_ne!(texts(&notices).last(), Some(&text));

        let daemon = relay(&path);
        assert_eq!(texts(&broker.wait_for("main", outage * 2 + 2).await)[outage * 2 + 1..], [text]);
        until("the problem to clear", async || !is_down().await).await;
        drop(daemon);
        let session = broker.list("sessions list").await.remove(0);
        until("the cut-off container to go", async || containers_of(&session).await.is_empty()).await;
    }
}

#[tokio::test]
async fn init_names_the_remedy_when_docker_is_missing() {
    let mut broker = Broker::blank();
    broker.env.push(("DOCKER_HOST".into(), format!("unix://{}/none.sock", broker.dir.path().display())));
    broker.refuses("init --runtime docker", 1, "start it and let this user use it").await;
}

#[tokio::test]
#[ignore = "needs Docker and a static busybox"]
async fn an_agents_own_image_needs_no_c_library() {
    let broker = Broker::start("runtime.kind = 'docker'").await;
    let image = format!("localhost/nacelle-test:{}", fastrand::u64(..));
    broker.ncl(&format!("groups config update main --image {image}")).await;
    broker.say("main", "ann", "hi").await;
    until("the remedy", async || broker.status().await["problems"].to_string().contains("docker pull")).await;

    sh(&format!(
        "cd {}; mkdir -p image/bin image/tools; cd image; cp /bin/busybox bin; ln -s busybox bin/sh; \
         ln -s /bin/busybox tools/ls; tar -c . | docker import -c 'ENV PATH=/tools' -c 'ENTRYPOINT [\"/missing\"]' - {image}",
        broker.dir.path().display()
    ))
    .await;
    let reply = broker.ask("!ls /tools /lib; ncl groups config get --json").await;
    drop(broker);
    sh(&format!("docker rmi --force {image}")).await;
    assert!(
        reply.contains("/lib: No such file") && reply.contains("/tools:\nls") && reply.contains(&image),
        "{reply}"
    );
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn a_container_that_a_killed_broker_left_unstarted_is_replaced() {
    let mut broker = Broker::start("runtime.kind = 'docker'").await;
    broker.ask("one").await;
    let session = broker.list("sessions list").await.remove(0);
    let running = sh(&format!(
        "docker inspect --format '{{{{.Name}}}} {{{{.Image}}}}' {}",
        containers_of(&session).await
    ))
    .await;
    broker.stop().await;
    until("the container to go", async || containers_of(&session).await.is_empty()).await;

    let left = sh(&format!("docker create --name {} /missing", running.trim().trim_start_matches('/'))).await;
    broker.serve().await;
    assert_eq!(broker.ask("two").await, "two");
    assert_eq!(sh(&format!("docker ps --all --quiet --filter id={left}")).await, "");
}
