//! From nothing to an answer.

use std::{os::unix::fs::PermissionsExt, process::Stdio};

use tokio::io::AsyncWriteExt;

use crate::harness::{Broker, texts};

fn mode(path: std::path::PathBuf) -> u32 {
    std::fs::metadata(path).unwrap().permissions().mode() & 0o777
}

/// So that `init` falls back to the builtin runtime, whatever this machine has.
fn without_docker() -> Broker {
    let mut broker = Broker::blank();
    broker.env.push(("DOCKER_HOST".into(), format!("unix://{}/none.sock", broker.dir.path().display())));
    broker
}

#[tokio::test]
async fn chat_makes_a_home_answers_and_says_how_to_connect_a_model() {
    let broker = without_docker();
    let output = broker.output("chat hello there").await;
    let advice = String::from_utf8(output.stderr).unwrap();
    assert_eq!(String::from_utf8(output.stdout).unwrap(), "hello there\n", "{advice}");
    assert!(advice.contains("builtin") && advice.contains("ANTHROPIC_API_KEY"), "{advice}");
    assert_eq!((mode(broker.home.clone()), mode(broker.home.join(".env"))), (0o700, 0o600));
    assert_eq!(broker.text("chat '!pwd'").await, "/workspace/agent\n");
    assert!(!broker.home.join("ncl.sock").exists(), "its broker has ended");
}

#[tokio::test]
async fn piped_input_is_one_message_and_the_output_is_just_the_reply() {
    let broker = Broker::start("").await;
    let mut chat = broker
        .command("chat")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    chat.stdin.take().unwrap().write_all("\u{feff}**one**\r\ntwo\r\n".as_bytes()).await.unwrap();
    let output = chat.wait_with_output().await.unwrap();
    assert_eq!(
        (output.stdout.as_slice(), output.stderr.as_slice()),
        (b"**one**\ntwo\n".as_slice(), b"".as_slice())
    );
    broker.refuses("chat", 2, "nothing to send").await;
    assert_eq!(broker.ncl("chat '!true'").await["outcome"], "silent");
    assert_eq!(broker.ncl("chat hi").await["messages"][0]["text"], "hi");
}

#[tokio::test]
async fn chats_at_the_same_time_share_one_broker_and_get_their_own_replies() {
    let broker = Broker::new("").await;
    let lines: Vec<_> = (0..6).map(|number| format!("chat m{number}")).collect();
    let replies = futures_util::future::join_all(lines.iter().map(|line| broker.text(line))).await;
    assert_eq!(replies, (0..6).map(|number| format!("m{number}\n")).collect::<Vec<_>>());
}

#[tokio::test]
async fn another_agent_gets_its_own_terminal_chat_and_workspace() {
    let broker = Broker::start("").await;
    broker.agent("other").await;
    broker.text("chat --group other '!echo x > mine'").await;
    assert!(
        broker.workspace("other").join("mine").exists() && !broker.workspace("main").join("mine").exists()
    );
    broker.refuses("chat --group nobody hi", 1, "ncl groups list").await;
}

#[tokio::test]
async fn init_again_changes_only_what_its_flags_name() {
    let mut broker = without_docker();
    broker.ncl("init --timezone europe/berlin --listen 127.0.0.1:0").await;
    let (path, secrets) =
        (broker.home.join("nacelle.toml"), std::fs::read(broker.home.join(".env")).unwrap());
    std::fs::write(&path, format!("# mine\n{}", std::fs::read_to_string(&path).unwrap())).unwrap();
    broker.ncl("groups update main --name Kept").await;
    assert_eq!(broker.ncl("init").await["timezone"], "Europe/Berlin");

    broker.env.push(("ANTHROPIC_API_KEY".into(), "sk-marker".into()));
    let again = broker.ncl("init --timezone Asia/Tokyo").await;
    assert_eq!((&again["timezone"], &again["provider"]), (&"Asia/Tokyo".into(), &"native".into()));
    let settings = std::fs::read_to_string(path).unwrap();
    assert!(
        settings.starts_with("# mine\n")
            && settings.contains("key_env = \"ANTHROPIC_API_KEY\"")
            && !settings.contains("sk-marker")
    );
    assert_eq!(std::fs::read(broker.home.join(".env")).unwrap(), secrets);
    assert_eq!(broker.list("groups list").await[0]["name"], "Kept");
    assert_eq!(broker.list("wirings list").await.len(), 2);
}

#[tokio::test]
async fn init_writes_no_settings_if_the_runtime_cannot_start_a_sandbox() {
    let broker = without_docker();
    broker.refuses("init --runtime docker", 1, "no sandbox can start").await;
    broker.refuses("init --timezone Mars/Base", 2, "unknown time zone").await;
    broker.refuses("groups list", 1, "ncl init").await;
}

#[tokio::test]
async fn a_home_with_a_long_path_and_a_space_works() {
    let mut broker = without_docker();
    broker.home = broker.dir.path().join("my bot ".repeat(20).trim());
    assert_eq!(broker.text("chat hi").await, "hi\n");
}

#[tokio::test]
async fn the_http_chat_main_answers_anyone_but_runs_commands_only_for_admins() {
    let broker = Broker::start("").await;
    broker.say("main", "ann", "!pwd").await;
    broker.ask("!pwd").await;
    assert_eq!(
        texts(&broker.messages("main").await).iter().map(|text| text.trim()).collect::<Vec<_>>(),
        ["!pwd", "/workspace/agent"]
    );
    assert_eq!(mode(broker.home.join("ncl.sock")), 0o600);
}

#[tokio::test]
async fn a_turn_prints_its_reply_even_if_another_terminal_has_shown_it() {
    let broker = Broker::start("").await;
    let mut follower = tokio::net::UnixStream::connect(broker.home.join("ncl.sock")).await.unwrap();
    follower.write_all(b"{\"command\":\"chat follow\"}\n").await.unwrap();
    tokio::spawn(async move { tokio::io::copy(&mut follower, &mut tokio::io::sink()).await });
    for number in 0..100 {
        assert_eq!(broker.text(&format!("chat {number}")).await, format!("{number}\n"));
    }
}
