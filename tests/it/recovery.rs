//! Brokers and runners that die, and files that break.

use std::time::Duration;

use serde_json::json;

use crate::harness::{ADMIN, Broker, Signal, signal, texts, until};

#[tokio::test]
async fn a_thousand_messages_are_answered_once_and_in_order_through_random_kills() {
    let mut broker = Broker::start("runtime.retry_delay = '10ms'").await;
    let (mut random, mut kills) = (fastrand::Rng::with_seed(2), [0, 0]);
    let chats = ["main", "second"];
    broker.chat("second", "public", "main", "--engage-pattern .").await;
    for number in 0..1000 {
        let message = json!({ "chat": chats[number % 2], "sender": "ann", "text": number.to_string(), "id": number.to_string() });
        let (fate, delay) = (random.u32(..100), Duration::from_micros(random.u64(..4000)));
        let victims = match fate {
            0..3 => vec![broker.pid()],
            3..9 => broker.runners(),
            _ => Vec::new(),
        };
        kills[usize::from(fate >= 3)] += victims.len();
        // From a thread, so that the kill lands anywhere between intake and delivery.
        let killer = std::thread::spawn(move || {
            for victim in victims {
                std::thread::sleep(delay);
                signal(victim, Signal::KILL);
            }
        });
        let posted = broker.request(reqwest::Method::POST, "/v1/messages").json(&message).send().await;
        killer.join().unwrap();
        if fate < 3 {
            broker.kill().await;
            broker.serve().await;
        }
        // Only what was not acknowledged is sent again, so an early acknowledgement would lose a message.
        if !posted.is_ok_and(|response| response.status() == 202) {
            broker.post(message).await;
        }
    }
    assert!(kills[0] >= 20 && kills[1] >= 20, "{kills:?}");
    for (first, chat) in chats.into_iter().enumerate() {
        broker.ask_in(chat, "last").await;
        let expected: Vec<_> =
            (first..1000).step_by(2).map(|number| number.to_string()).chain(["last".into()]).collect();
        assert_eq!(texts(&broker.messages(chat).await), expected);
    }
}

#[tokio::test]
async fn a_burst_is_answered_oldest_first() {
    let broker = Broker::start("").await;
    let sent: Vec<_> = (0..50).map(|number| number.to_string()).collect();
    futures_util::future::join_all(sent.iter().map(|text| broker.say("main", "ann", text))).await;
    let answers = broker.wait_for("main", 50).await;
    let history = broker
        .list(&format!("sessions history {} --limit 100", broker.list("sessions list").await[0]["id"]))
        .await;
    let arrived: Vec<_> = history.into_iter().filter(|said| said["direction"] == "in").collect();
    assert_eq!(texts(&answers), texts(&arrived));
    assert_eq!(arrived.len(), 50);
}

#[tokio::test]
async fn a_command_cut_off_by_a_broker_crash_is_reported_and_not_run_again() {
    let mut broker = Broker::start("").await;
    broker.say("main", ADMIN, "!echo ran >> log; sleep 100").await;
    let log = broker.workspace("main").join("log");
    until("the command runs", async || std::fs::read(&log).is_ok_and(|text| !text.is_empty())).await;
    broker.kill().await;
    broker.serve().await;
    broker.heard("main", "unknown").await;
    assert_eq!(std::fs::read_to_string(log).unwrap(), "ran\n");
}

#[tokio::test]
async fn a_second_broker_exits_and_names_the_first() {
    let broker = Broker::start("").await;
    broker
        .refuses("serve", 1, &format!("already running on {} (pid {})", broker.home.display(), broker.pid()))
        .await;
    assert_eq!(broker.ask("hi").await, "hi");
}

#[tokio::test]
async fn restarting_one_home_leaves_a_turn_in_another_alone() {
    let (mut first, second) = (Broker::start("").await, Broker::start("").await);
    first.ask("hi").await;
    second.say("main", ADMIN, "!touch started; until [ -e go ]; do sleep 0.02; done; echo finished").await;
    until("the turn runs", async || second.workspace("main").join("started").exists()).await;
    first.kill().await;
    first.serve().await;
    first.ask("hi").await;
    std::fs::write(second.workspace("main").join("go"), "").unwrap();
    assert_eq!(texts(&second.wait_for("main", 1).await)[0].trim(), "finished");
}

#[tokio::test]
async fn a_crash_loop_delays_the_start_until_a_clean_stop() {
    let mut broker = Broker::new("").await;
    for _ in 0..2 {
        broker.serve_with(broker.command("serve")).await;
        broker.kill().await;
    }
    assert!(!broker.log().contains("waiting"));
    let log = broker.dir.path().join("third");
    let mut third = broker.command("serve").stderr(std::fs::File::create(&log).unwrap()).spawn().unwrap();
    until("it waits", async || std::fs::read_to_string(&log).unwrap().contains("waiting 10s")).await;
    third.kill().await.unwrap();

    broker.serve().await;
    broker.stop().await;
    broker.serve_with(broker.command("serve")).await;
    assert!(!broker.log().contains("waiting"));
}

/// The folder of the one session, after a clean stop.
async fn stopped_session(broker: &mut Broker) -> std::path::PathBuf {
    broker.ask("before").await;
    let id = broker.list("sessions list").await[0]["id"].take();
    broker.stop().await;
    broker.home.join("sessions").join(id.as_str().unwrap())
}

#[tokio::test]
async fn a_corrupt_database_is_set_aside_and_reported() {
    let mut broker = Broker::start("").await;
    broker.ncl("roles grant --user http:boss --role owner").await;
    let session = stopped_session(&mut broker).await;
    std::fs::write(session.join("inbound.db"), "damaged ".repeat(1000)).unwrap();
    broker.serve().await;
    assert_eq!(broker.ask("after").await, "after");
    broker.heard("boss", "corrupt database").await;
    assert!(broker.text("status").await.contains("PROBLEM"));
    assert_eq!(crate::harness::files_with(&session, "damaged damaged").len(), 1);
}

#[tokio::test]
async fn a_missing_session_folder_is_rebuilt() {
    let mut broker = Broker::start("").await;
    std::fs::remove_dir_all(stopped_session(&mut broker).await).unwrap();
    broker.serve().await;
    broker.ask("after").await;
    assert_eq!(texts(&broker.messages("main").await), ["before", "after"]);
}

#[tokio::test]
async fn a_closed_session_finishes_its_work_and_the_next_message_starts_afresh() {
    let broker = Broker::start("").await;
    broker.say("main", ADMIN, "!until [ -e go ]; do sleep 0.02; done; echo finished").await;
    let old = broker.list("sessions list").await[0]["id"].take();
    assert_eq!(broker.ncl(&format!("sessions close {old}")).await["status"], "closed");
    broker.ask("!touch go; echo fresh").await;
    broker.heard("main", "finished").await;
    let sessions = broker.list("sessions list").await;
    assert_eq!(sessions.iter().map(|session| &session["status"]).collect::<Vec<_>>(), ["closed", "active"]);

    broker.ncl(&format!("sessions delete {}", sessions[1]["id"])).await;
    assert!(!broker.home.join("sessions").join(sessions[1]["id"].as_str().unwrap()).exists());
    assert_eq!(broker.ask("third").await, "third");
}

#[tokio::test]
async fn a_session_that_cannot_be_opened_refuses_its_mail_and_is_reported_until_it_can() {
    let mut broker = Broker::start("").await;
    let file = stopped_session(&mut broker).await.join("inbound.db");
    std::fs::remove_file(&file).and_then(|()| std::fs::create_dir(&file)).unwrap();
    broker.serve().await;
    let message = json!({ "chat": "main", "sender": "ann", "text": "hi" });
    let refused = broker.request(reqwest::Method::POST, "/v1/messages").json(&message).send().await.unwrap();
    assert_eq!(refused.status(), 503);
    until("status shows it", async || broker.text("status").await.contains("cannot be opened")).await;
    assert!(broker.text("deliveries list").await.contains("cannot be read"));
    std::fs::remove_dir(file).unwrap();
    until("it recovers unaided", async || broker.status().await["problems"] == json!([])).await;
    assert_eq!(broker.ask("after").await, "after");
}
