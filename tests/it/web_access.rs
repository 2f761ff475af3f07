//! The proxy: the egress policy, secrets and the audit log. Every server is the test's own, on loopback.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Output, Stdio},
};

use axum::response::IntoResponse;
use http::StatusCode;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use crate::{
    harness::{Broker, files_with},
    site::{AUTHORITY_NAME, Authority, Site, TRUSTED},
};

const SECRET: &str = "marker-secret-9d41c07e";

async fn trusting(authority: &Authority) -> Broker {
    let mut broker = Broker::new(TRUSTED).await;
    authority.install(&broker);
    broker.env.push(("NCL_LOG".into(), "trace".into()));
    broker.serve().await;
    broker
}

async fn allow(broker: &Broker, agent: &str, egress: impl std::fmt::Display) {
    broker.ncl(&format!("groups config update {agent} --egress '{egress}'")).await;
}

async fn fetch_in(broker: &Broker, chat: &str, url: &str) -> String {
    broker.ask_in(chat, &format!("!ncl tool web_fetch '{}'", json!({ "url": url }))).await.trim().to_owned()
}

async fn fetch(broker: &Broker, url: &str) -> String {
    fetch_in(broker, "main", url).await
}

async fn try_set(broker: &Broker, flags: &str, value: &str) -> Output {
    let mut command = broker.command(&format!("secrets set {flags}"));
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(value.as_bytes()).await.unwrap();
    child.wait_with_output().await.unwrap()
}

async fn set_secret(broker: &Broker, site: &Site, flags: &str, value: &str) {
    let output =
        try_set(broker, &format!("{flags} --host {} --header 'Authorization: Bearer {{}}'", site.url), value)
            .await;
    assert!(
        output.status.success() && !String::from_utf8_lossy(&output.stdout).contains(value.trim()),
        "{output:?}"
    );
}

async fn audited(broker: &Broker, kind: &str) -> Vec<String> {
    let line = |entry: &Value| {
        format!("{} -> {}", entry["subject"].as_str().unwrap(), entry["outcome"].as_str().unwrap())
    };
    broker.list(&format!("audit list --kind {kind}")).await.iter().map(line).collect()
}

#[tokio::test]
async fn only_what_the_policy_allows_is_reached() {
    let (broker, site, other) = (Broker::start("").await, Site::echo(None).await, Site::echo(None).await);
    let by_name = format!("http://localhost:{}", site.address.port());
    for url in [&site.url, &by_name] {
        assert!(fetch(&broker, url).await.contains("is not a public address"));
    }
    allow(&broker, "main", "none").await;
    assert!(fetch(&broker, &site.url).await.contains("egress policy does not allow"));
    assert!(site.requests().is_empty());

    allow(&broker, "main", format!("public, {}", site.address)).await;
    for url in [&site.url, &by_name] {
        assert_eq!(fetch(&broker, url).await, "echo: none");
    }
    assert!(
        fetch(&broker, &format!("{}/go?{}", site.url, other.url)).await.contains("is not a public address")
    );
    assert!(other.requests().is_empty());
    broker.refuses("groups config update main --egress https://example.org/a", 1, "is not a host").await;
}

#[tokio::test]
async fn a_secret_goes_to_its_host_alone_and_is_stored_once() {
    let authority = Authority::generate();
    let (site, other) = (Site::echo(Some(&authority)).await, Site::echo(Some(&authority)).await);
    let mut broker = trusting(&authority).await;
    allow(&broker, "main", "127.0.0.1,localhost").await;
    set_secret(&broker, &site, "token", &format!("\u{feff}{SECRET}\r\n")).await;

    assert_eq!(fetch(&broker, &site.url).await, format!("echo: Bearer {}", "*".repeat(SECRET.len())));
    assert_eq!(fetch(&broker, &format!("{}/go?{}", site.url, other.url)).await, "echo: none");
    assert_eq!(fetch(&broker, &format!("https://localhost:{}", site.address.port())).await, "echo: none");
    let sent = format!("Bearer {SECRET}");
    assert_eq!(site.headers("authorization"), [&sent, &sent, ""]);
    assert_eq!(audited(&broker, "web").await[1], format!("GET {}/go -> 307, with secret token", site.url));
    assert!(!broker.text("secrets list").await.contains(SECRET));
    assert!(broker.ask("!ncl secrets list").await.contains("operator's alone"));

    broker.stop().await;
    let vault = broker.home.join("gateway/secrets.json");
    assert_eq!(fs::metadata(&vault).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(files_with(broker.dir.path(), SECRET), [vault]);

    broker.serve().await;
    assert!(fetch(&broker, &site.url).await.contains("Bearer"));
    broker.ncl("secrets remove token").await;
    assert_eq!(fetch(&broker, &site.url).await, "echo: none");
}

#[tokio::test]
async fn a_secret_is_not_sent_in_the_clear_or_to_an_untrusted_server() {
    let (broker, plain) = (Broker::start("").await, Site::echo(None).await);
    let untrusted = Site::echo(Some(&Authority::generate())).await;
    allow(&broker, "main", "127.0.0.1").await;
    broker
        .call(
            "secrets set",
            json!({ "name": "a", "host": plain.address, "header": "Authorization: {}", "value": SECRET }),
        )
        .await;
    set_secret(&broker, &untrusted, "b", SECRET).await;
    assert_eq!(fetch(&broker, &plain.url).await, "echo: none");
    assert!(fetch(&broker, &untrusted.url).await.contains("invalid peer certificate"));
    assert!(untrusted.requests().is_empty());
}

#[tokio::test]
async fn an_agents_secret_is_not_anothers() {
    let (broker, site) = (Broker::start("").await, Site::echo(None).await);
    broker.agent("other").await;
    broker.chat("other", "public", "other", "--engage-mode pattern --engage-pattern .").await;
    for agent in ["main", "other"] {
        allow(&broker, agent, site.address).await;
    }
    set_secret(&broker, &site, "own --group main", "value-of-main").await;
    fetch_in(&broker, "other", &site.url).await;
    set_secret(&broker, &site, "shared", "value-of-all").await;
    fetch_in(&broker, "other", &site.url).await;
    fetch_in(&broker, "main", &site.url).await;
    assert_eq!(site.headers("authorization"), ["", "Bearer value-of-all", "Bearer value-of-main"]);
}

#[tokio::test]
async fn a_bad_secret_is_refused_without_being_shown() {
    let broker = Broker::new("").await;
    assert!(try_set(&broker, "a --host a.org --header 'X-Key: {}'", SECRET).await.status.success());
    for (flags, value, cause) in [
        ("b --host a.org --header 'x-key: {}'", SECRET, "secret a already sets x-key"),
        ("b --host a.org/path --header 'X: {}'", SECRET, "is not a host"),
        ("b --host '*.a.org' --header 'X: {}'", SECRET, "is not a host"),
        ("b --host a.org --header 'X: marker-secret'", SECRET, "with {} where the value goes"),
        ("b --host a.org --header 'Host: {}'", SECRET, "cannot go in the header"),
        ("b --host a.org --header 'X: {}'", "marker-secret\r\nX-More: 1", "must be one line"),
        ("b --host a.org --header 'X: {}'", "", "standard input"),
        ("b --host a.org --header 'X: {}' --group nobody", SECRET, "not found"),
        ("../b --host a.org --header 'X: {}'", SECRET, "not a valid name"),
    ] {
        let output = try_set(&broker, flags, value).await;
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(1) && error.contains(cause) && !error.contains("marker"),
            "{flags}: {error}"
        );
    }
    assert_eq!(broker.list("secrets list").await.len(), 1);
    broker.refuses("secrets remove b", 1, "no secret of that name").await;
}

#[tokio::test]
async fn the_audit_log_keeps_the_newest_of_each_kind() {
    let (broker, site) = (Broker::start("gateway.audit_entries = 2").await, Site::echo(None).await);
    assert!(broker.ask("!ncl groups config update --timezone Asia/Tokyo").await.contains("has been asked"));
    let approval = broker.list("approvals list").await.remove(0)["id"].as_str().unwrap().to_owned();
    broker.ncl(&format!("approvals deny {approval}")).await;
    allow(&broker, "main", site.address).await;
    for page in ["one", "two", "three"] {
        fetch(&broker, &format!("{}/{page}?token=in-the-query", site.url)).await;
    }
    let url = &site.url;
    assert_eq!(
        audited(&broker, "web").await,
        [format!("GET {url}/two -> 200"), format!("GET {url}/three -> 200")]
    );
    let approvals = audited(&broker, "approval").await;
    assert!(approvals[0].ends_with(&format!("{approval} -> pending")), "{approvals:?}");
    assert!(approvals[1].contains(&format!("{approval} -> denied")), "{approvals:?}");
    assert!(broker.ask("!ncl audit list").await.contains("operator's alone"));
}

#[tokio::test]
#[ignore = "needs curl"]
async fn curl_sees_the_servers_own_certificate_unless_the_host_has_a_secret() {
    let authority = Authority::generate();
    let (broker, site) = (trusting(&authority).await, Site::echo(Some(&authority)).await);
    let curl = async |flags: &str| broker.ask(&format!("!curl -sv {flags} {0}/a {0}/b", site.url)).await;
    assert!(curl("").await.contains("403"));
    allow(&broker, "main", site.address).await;
    let direct = curl("").await;
    assert!(
        direct.contains(&format!("issuer: CN={AUTHORITY_NAME}")) && direct.contains("echo: none"),
        "{direct}"
    );

    set_secret(&broker, &site, "token", SECRET).await;
    let read = curl("-H 'Host: elsewhere.test' -H 'Authorization: own'").await;
    assert!(read.contains("issuer: CN=Nacelle gateway authority") && read.contains("Re-using"), "{read}");
    assert!(read.contains("x-echo: Bearer ****") && !read.contains(SECRET), "{read}");
    assert_eq!(site.headers("authorization")[2..], [format!("Bearer {SECRET}"), format!("Bearer {SECRET}")]);
    assert!(site.headers("host").iter().all(|host| *host == site.address.to_string()));
    assert!(curl("-X TRACE").await.contains("TRACE requests are not passed on"));
    assert!(
        audited(&broker, "web").await[0]
            .starts_with(&format!("CONNECT {0} -> {0} is not a public", site.address))
    );
}

#[tokio::test]
#[ignore = "needs curl"]
async fn large_bodies_cross_intact_in_both_directions() {
    let authority = Authority::generate();
    let broker = trusting(&authority).await;
    allow(&broker, "main", "127.0.0.1").await;
    broker.ask("!head -c 8M /dev/urandom >/tmp/sent; echo made").await;
    for (tls, has_secret) in [(false, false), (true, false), (true, true)] {
        let site = Site::start(tls.then_some(&authority), |_, body| body).await;
        if has_secret {
            set_secret(&broker, &site, "token", SECRET).await;
        }
        for framing in ["", "-H 'Transfer-Encoding: chunked'"] {
            let command = format!(
                "!curl -sS {framing} --data-binary @/tmp/sent {} | cmp - /tmp/sent && echo same",
                site.url
            );
            assert_eq!(broker.ask(&command).await.trim(), "same", "{tls} {has_secret} {framing}");
        }
    }
}

/// A package index and a git repository, as plain files.
const PUBLISH: &str = r#"
git init -q work; echo committed >work/file; git -C work add file
git -C work -c user.name=a -c user.email=a@a commit -qm one
git clone -q --bare work repo.git; git -C repo.git update-server-info
mkdir -p wheel/tiny-1.dist-info simple/tiny; cd wheel; echo 'print("installed")' >tiny.py
printf 'Metadata-Version: 2.1\nName: tiny\nVersion: 1\n' >tiny-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >tiny-1.dist-info/WHEEL
touch tiny-1.dist-info/RECORD; python3 -m zipfile -c ../tiny-1-py3-none-any.whl tiny.py tiny-1.dist-info
echo '<!DOCTYPE html><a href="/tiny-1-py3-none-any.whl">tiny</a>' >../simple/tiny/index.html
"#;

async fn files(authority: &Authority, root: &Path, needs_secret: bool) -> Site {
    let root = root.to_owned();
    Site::start(Some(authority), move |head, _| {
        let path = root.join(head.uri.path().trim_start_matches('/'));
        if needs_secret
            && head.headers.get("authorization").is_none_or(|given| *given != format!("Bearer {SECRET}"))
        {
            return StatusCode::UNAUTHORIZED.into_response();
        }
        match fs::read_to_string(path.join("index.html")) {
            Ok(page) => axum::response::Html(page).into_response(),
            Err(_) => fs::read(path).map_err(|_| StatusCode::NOT_FOUND).into_response(),
        }
    })
    .await
}

#[tokio::test]
#[ignore = "needs git, and python3 with pip, under /usr"]
async fn git_and_pip_work_with_and_without_a_secret() {
    let (authority, root) = (Authority::generate(), tempfile::tempdir().unwrap());
    assert!(
        std::process::Command::new("sh")
            .args(["-ec", PUBLISH])
            .current_dir(&root)
            .status()
            .unwrap()
            .success()
    );
    let broker = trusting(&authority).await;
    for needs_secret in [false, true] {
        let site = files(&authority, root.path(), needs_secret).await;
        allow(&broker, "main", site.address).await;
        if needs_secret {
            set_secret(&broker, &site, "token", SECRET).await;
        }
        let url = &site.url;
        let reply = broker
            .ask(&format!(
                "!cd $(mktemp -d) && git clone -q {url}/repo.git && cat repo/file && python3 -m pip install -q \
                 --disable-pip-version-check --index-url {url}/simple --target . tiny && python3 -m tiny"
            ))
            .await;
        assert_eq!(reply.trim(), "committed\ninstalled");
    }
}
