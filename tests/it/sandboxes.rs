//! Sandboxes, seen from the inside. Loads are small, so a limit that fails harms nothing.

mod docker;
mod users;

use std::{
    fs,
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::PathBuf,
};

use nacelle_schema::link::Api;
use serde_json::json;

use crate::{
    harness::{ADMIN, Broker, NCL, Signal, descendants, eventually, files_with, signal, until},
    model::{Answer, Model},
    model_calls::{KEY, keyed},
};

macro_rules! in_both_runtimes {
    ($($test:ident),+ $(,)?) => {
        mod builtin {$(
            #[tokio::test]
            async fn $test() {
                super::$test("runtime.kind = 'builtin'").await;
            }
        )+}
        mod in_docker {$(
            #[tokio::test]
            #[ignore = "needs Docker"]
            async fn $test() {
                super::$test("runtime.kind = 'docker'").await;
            }
        )+}
    };
}

in_both_runtimes!(
    an_agent_has_no_privilege_network_or_view_of_the_host,
    the_memory_limit_holds_for_all_processes_together,
    the_process_limit_holds,
    a_killed_broker_leaves_nothing_running,
    a_key_reaches_the_model_and_no_sandbox,
    a_strict_umask_hides_nothing_from_the_agent,
    killing_one_home_leaves_another_running,
    a_broker_outlives_an_upgrade_of_its_binary_in_a_private_folder,
);

async fn an_agent_has_no_privilege_network_or_view_of_the_host(runtime: &str) {
    let mut broker = Broker::new(runtime).await;
    broker.env.push(("INHERITED".into(), "from-the-broker".into()));
    broker.serve().await;
    let sh = async |command: &str| broker.ask(&format!("!{command}")).await.trim().to_owned();

    let status = sh("cat /proc/self/status").await;
    for set in ["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"] {
        assert!(status.contains(&format!("{set}:\t0000000000000000")), "{status}");
    }
    assert!(status.contains("NoNewPrivs:\t1") && status.contains("Seccomp:\t2"), "{status}");
    assert_eq!(sh("id -un; touch mine").await, "agent");
    assert_ne!(users::owner(&broker.workspace("main").join("mine")), 0);

    assert_eq!(sh("tail -n +2 /proc/net/route | wc -l; grep -c ' lo:' /proc/net/dev").await, "0\n1");
    assert!(!sh("env").await.contains("from-the-broker"));
    let writable = "for d in / /usr /etc /dev /opt/nacelle/bin /opt/nacelle/trust /workspace /workspace/inbox \
                    /workspace/agent /workspace/session /tmp; do touch $d/probe 2>/dev/null && echo $d; done; true";
    assert_eq!(sh(writable).await, "/workspace/agent\n/workspace/session\n/tmp");
    let mounted_writable = "grep -E '^[^ ]+ /(usr|etc|opt|workspace/inbox)?[^ ]* [^ ]+ rw' /proc/mounts | cut -d' ' -f2 \
                            | grep -v -E '^/(dev|proc|sys)' | sort";
    assert_eq!(sh(mounted_writable).await, "/tmp\n/workspace/agent\n/workspace/session");
    let visible = format!(
        "for p in {} /home /root /run /var /etc/shadow /etc/ssh /etc/ssl/private /etc/gitconfig /etc/machine-id; \
         do test -e $p && echo $p; done; echo end",
        broker.home.display()
    );
    assert_eq!(sh(&visible).await, "end");
    assert!(!sh("cat /proc/[0-9]*/cmdline | tr '\\0' ' '").await.contains("--no-backoff"));
    assert_eq!(sh("readlink /proc/1/fd/0 /proc/$PPID/fd/* 2>/dev/null; echo end").await, "end");
}

/// How many of three processes, holding 40 MiB each, are killed.
async fn killed_for_memory(broker: &Broker) -> usize {
    let hold = "{ dd if=/dev/zero bs=40M count=1 2>/dev/null; echo status $? >&2; } | sleep 4";
    let reply = broker.ask(&format!("!for i in 1 2 3; do {hold} & done; wait")).await;
    assert_eq!(reply.matches("status").count(), 3, "{reply}");
    reply.matches("status 137").count()
}

async fn the_memory_limit_holds_for_all_processes_together(runtime: &str) {
    let start = async |limit| Broker::start(&format!("{runtime}\nruntime.memory_mb = {limit}")).await;
    let (small, large) = tokio::join!(start(100), start(400));
    let (in_small, in_large) = tokio::join!(killed_for_memory(&small), killed_for_memory(&large));
    assert!(in_small >= 1 && in_large == 0, "{in_small} and {in_large} were killed");
    assert!(small.ask("!head -c 60M /dev/zero >/tmp/large").await.contains("No space left"));
}

async fn the_process_limit_holds(runtime: &str) {
    for (limit, fits) in [(32, false), (128, true)] {
        let broker = Broker::start(&format!("{runtime}\nruntime.max_processes = {limit}")).await;
        let reply = broker
            .ask("!timeout 5 sh -c 'for i in $(seq 48); do sleep 600 >&- 2>&- & done; echo all started'")
            .await;
        assert_eq!(reply.contains("all started"), fits, "{reply}");
    }
}

/// The host's ids of the processes in the sandbox of a background process that this starts.
async fn processes_of_sandbox(broker: &Broker) -> Vec<u32> {
    let seconds = format!("600.{}", fastrand::u64(..));
    broker.ask(&format!("!setsid sleep {seconds} >/dev/null 2>&1 & echo started")).await;
    let read = |pid: u32, file: &str| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let find = async || {
        let mut pids =
            fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let sleeper = pids.find(|&pid| read(pid, "cmdline") == format!("sleep\0{seconds}\0"))?;
        let parent: u32 = read(sleeper, "stat").split(' ').nth(3)?.parse().ok()?;
        // Once its shell has gone, the sandbox's first process adopts it.
        read(parent, "cmdline").contains("\0sandbox\0").then(|| [vec![parent], descendants(parent)].concat())
    };
    eventually("the background process", find).await
}

fn is_running(pid: &u32) -> bool {
    fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| !line.is_empty())
}

/// The folder of its control group, if it has one apart from this test's.
fn own_cgroup(pid: u32) -> Option<PathBuf> {
    let groups = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
    let line = groups.lines().find(|line| line.contains("/nacelle-") && !line.contains(".service"))?;
    let (controller, path) = line.split_once(':')?.1.split_once(":/")?;
    Some(["/sys/fs/cgroup", controller, path].iter().collect())
}

async fn a_killed_broker_leaves_nothing_running(runtime: &str) {
    let mut broker = Broker::start(runtime).await;
    let inside = processes_of_sandbox(&broker).await;
    let (around, cgroup) = (descendants(broker.pid()), own_cgroup(inside[0]));
    assert!(inside.len() >= 3, "{inside:?}");
    // A stopped runner cannot notice that its link has closed.
    inside[1..].iter().for_each(|&pid| signal(pid, Signal::STOP));
    broker.kill().await;
    until("the sandbox to end", async || !inside.iter().chain(&around).any(is_running)).await;
    assert!(!cgroup.is_some_and(|folder| folder.exists()));
    if runtime.contains("docker") {
        let session = broker.list("sessions list").await.remove(0);
        until("the container to go", async || docker::containers_of(&session).await.is_empty()).await;
    }
}

async fn a_key_reaches_the_model_and_no_sandbox(runtime: &str) {
    let model = Model::start();
    let mut broker = keyed(&model, Api::Anthropic, runtime).await;
    broker.env.extend([("MODEL_KEY".into(), KEY.into()), ("NCL_LOG".into(), "trace".into())]);
    broker.serve().await;
    let search = "echo marker-key-0 >/tmp/planted; { env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; \
                  find /workspace /tmp /etc /opt/nacelle/trust -type f -exec cat {} +; } 2>/dev/null \
                  | grep -a -o 'marker-key-[0-9a-f][0-9a-f]*' | sort -u";
    model.script([Answer::shell(search)]);
    assert_eq!(broker.ask("look around").await, "ok");
    assert_eq!(model.last().headers["x-api-key"], KEY);
    assert_eq!(model.last().last_result().trim(), "marker-key-0");
    broker.stop().await;
    assert_eq!(files_with(broker.dir.path(), KEY), [broker.home.join(".env")]);
}

async fn a_strict_umask_hides_nothing_from_the_agent(runtime: &str) {
    let mut broker = Broker::new(runtime).await;
    let mut serve = tokio::process::Command::new("sh");
    serve.args(["-c", "umask 077; exec \"$0\" serve", NCL]).env("NCL_HOME", &broker.home).kill_on_drop(true);
    broker.serve_with(serve).await;
    let text = "!id -un; grep -m1 -o BEGIN $SSL_CERT_FILE; cat /workspace/inbox/*/note";
    let attachments = [json!({ "name": "note", "data": "aGk=" })];
    let reply = broker
        .exchange(json!({ "chat": "main", "sender": ADMIN, "text": text, "attachments": attachments }))
        .await;
    assert_eq!(reply["text"].as_str().unwrap().trim(), "agent\nBEGIN\nhi");
}

#[tokio::test]
async fn a_killed_launcher_takes_its_sandbox_along() {
    let broker = Broker::start("").await;
    let inside = processes_of_sandbox(&broker).await;
    let cgroup = own_cgroup(inside[0]);
    signal(descendants(broker.pid())[0], Signal::KILL);
    let is_gone =
        async || !inside.iter().any(is_running) && !cgroup.as_ref().is_some_and(|folder| folder.exists());
    until("the sandbox to end", is_gone).await;
    assert_eq!(broker.ask("again").await, "again");
}

async fn killing_one_home_leaves_another_running(runtime: &str) {
    let (mut first, second) = tokio::join!(Broker::start(runtime), Broker::start(runtime));
    let (doomed, spared) = tokio::join!(processes_of_sandbox(&first), processes_of_sandbox(&second));
    first.kill().await;
    first.serve().await;
    assert_eq!(first.ask("back").await, "back");
    until("the first home's old sandbox to end", async || !doomed.iter().any(is_running)).await;
    assert!(spared.iter().all(is_running));
}

async fn a_broker_outlives_an_upgrade_of_its_binary_in_a_private_folder(runtime: &str) {
    for mode in [0o755, 0o700] {
        let mut broker = Broker::new(runtime).await;
        let folder = broker.dir.path().join("private");
        let ncl = folder.join("ncl");
        fs::DirBuilder::new().mode(0o700).create(&folder).unwrap();
        // Another program writes it: a descriptor open for writing here could leak into any test's child.
        users::run("cp", &[NCL], &ncl).await;
        fs::set_permissions(&ncl, fs::Permissions::from_mode(mode)).unwrap();
        broker.serve_with(users::serve_from(&broker, &ncl)).await;
        let version = broker.ask("!ncl --version").await;
        assert!(version.starts_with("ncl "), "{version}");

        fs::remove_file(&ncl).unwrap();
        fs::write(&ncl, "not a program").unwrap();
        assert_eq!(broker.ask("!touch /tmp/old; ncl --version").await, version);
        broker.ncl("groups restart main").await;
        assert_eq!(broker.ask("!test ! -e /tmp/old && ncl --version").await, version);
        let kits = fs::read_dir(broker.home.join("runtime")).unwrap().flatten();
        assert_eq!(kits.filter(|entry| entry.file_name().to_string_lossy().starts_with("kit-")).count(), 1);
    }
}

#[tokio::test]
#[ignore = "needs Docker, and python3, git and curl under /usr"]
async fn the_hosts_tools_work() {
    for runtime in ["builtin", "docker"] {
        let broker = Broker::start(&format!("runtime.kind = '{runtime}'")).await;
        let serve = "python3 -m http.server 8123 --bind 127.0.0.1 >/dev/null 2>&1 & echo own >page; \
                     curl -sf --retry 20 --retry-all-errors --retry-delay 1 http://localhost:8123/page";
        for (command, expected) in [
            ("whoami", "agent"),
            ("awk 'BEGIN { print 6 * 7 }'", "42"),
            ("TZ=Asia/Tokyo date -d @0 +%H", "09"),
            ("python3 -c 'import ssl; print(len(ssl.create_default_context().get_ca_certs()) > 20)'", "True"),
            ("python3 -c 'import multiprocessing as m; print(m.Pool(2).map(abs, [-1]))'", "[1]"),
            (
                "git init -q r && git -C r -c user.name=a -c user.email=a@a commit -q --allow-empty -m one && git -C r log --format=%s",
                "one",
            ),
            (
                "python3 -c 'import socket; socket.socket(socket.AF_VSOCK)' 2>&1 | grep -o 'not permitted'",
                "not permitted",
            ),
            ("unshare --user true 2>&1 | grep -o 'not permitted'", "not permitted"),
            (serve, "own"),
        ] {
            assert_eq!(broker.ask(&format!("!{command}")).await.trim(), expected, "{runtime}: {command}");
        }
    }
}

#[tokio::test]
async fn the_builtin_runtime_refuses_an_image_and_names_the_remedy() {
    let broker = Broker::start("").await;
    broker.ncl("groups config update main --image alpine").await;
    broker.say("main", "ann", "hi").await;
    until("the cause", async || broker.status().await["problems"].to_string().contains("set kind = ")).await;
}
