//! Getting replies out through a platform that refuses, fails and crashes.

use std::{
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use async_trait::async_trait;
use nacelle_actors::{
    adapter::{Adapter, Capabilities, Class, Enclosure, Event, Failure, Part},
    channel::Intake,
    policy::split::Limit,
};
use serde_json::json;

use crate::harness::{ADMIN, Broker, eventually, until};

type Script = Box<dyn FnMut(&Part) -> Result<(), Failure> + Send>;

/// A platform of type `radio` with the chats `a` and `b`, whose every answer the test decides.
#[derive(Default)]
struct Platform {
    script: Mutex<Option<Script>>,
    attempts: Mutex<Vec<(Part, bool)>>,
    intake: OnceLock<Intake>,
}

const LIMIT: usize = 100;

#[async_trait]
impl Adapter for Platform {
    fn capabilities(&self) -> Capabilities {
        Capabilities { limit: Some(Limit::Chars(LIMIT)), ..Capabilities::default() }
    }

    async fn run(&self, intake: Intake) -> Failure {
        intake.connected();
        self.intake.get_or_init(|| intake);
        std::future::pending().await
    }

    async fn deliver(&self, part: Part) -> Result<String, Failure> {
        assert!(part.text.chars().count() <= LIMIT, "too long");
        let answer = self.script.lock().unwrap().as_mut().map_or(Ok(()), |script| script(&part));
        self.attempts.lock().unwrap().push((part, answer.is_ok()));
        assert!(answer != Err(Failure::permanent("panic")), "the adapter panics");
        answer.map(|()| "posted".into())
    }
}

impl Platform {
    async fn serve(broker: &mut Broker, instance: &'static str) -> Arc<Self> {
        let platform = Arc::new(Self::default());
        let adapter = platform.clone();
        broker.embed(move |app| drop(app.hub.add_channel(instance, "radio", adapter))).await;
        platform
    }

    async fn start(settings: &str) -> (Broker, Arc<Self>) {
        let mut broker = Broker::new(settings).await;
        let platform = Self::serve(&mut broker, "radio").await;
        broker.ncl("roles grant --user http:boss --role owner").await;
        for chat in ["a", "b"] {
            let address = format!("--channel-type radio --platform-id {chat}");
            broker.ncl(&format!("messaging-groups create {address} --unknown-sender-policy public")).await;
            broker.ncl(&format!("wirings create {address} --agent-group main --engage-pattern . --session-mode agent-shared")).await;
        }
        (broker, platform)
    }

    fn answer(&self, script: impl FnMut(&Part) -> Result<(), Failure> + Send + 'static) {
        *self.script.lock().unwrap() = Some(Box::new(script));
    }

    async fn submit(&self, event: Event) -> String {
        let intake = eventually("the connection", async || self.intake.get()).await;
        let event = Event { id: uuid::Uuid::new_v4().to_string(), sender: "ann".into(), ..event };
        intake.submit(event).await.unwrap().outcome.to_string()
    }

    async fn say(&self, chat: &str, text: &str) -> String {
        self.submit(Event { chat: chat.into(), text: text.into(), ..Event::default() }).await
    }

    fn tried(&self) -> usize {
        self.attempts.lock().unwrap().len()
    }

    async fn posted(&self, count: usize) -> Vec<String> {
        let posted = || {
            self.attempts
                .lock()
                .unwrap()
                .iter()
                .filter(|(_, ok)| *ok)
                .map(|(part, _)| part.text.clone())
                .collect()
        };
        eventually("the posts", async || Some(posted()).filter(|posted: &Vec<_>| posted.len() >= count)).await
    }
}

fn advance(broker: &Broker, seconds: u64) {
    broker.clock.set(broker.clock.now() + Duration::from_secs(seconds));
}

async fn failed(broker: &Broker) -> serde_json::Value {
    eventually("a failed delivery", async || broker.list("deliveries list --status failed").await.pop()).await
}

#[tokio::test]
async fn a_refused_reply_is_listed_told_of_and_can_be_retried() {
    let (broker, platform) = Platform::start("").await;
    platform.answer(|_| Err(Failure::permanent("the bot was blocked")));
    platform.say("a", "hello").await;
    let delivery = failed(&broker).await;
    assert_eq!((&delivery["error"], &delivery["text"]), (&"the bot was blocked".into(), &"hello".into()));
    let notice = broker.heard("boss", "the bot was blocked").await;
    assert!(
        notice["text"]
            .as_str()
            .unwrap()
            .contains(&format!("ncl deliveries retry {}", delivery["id"].as_str().unwrap()))
    );
    assert!(
        broker
            .text(&format!("sessions history {}", delivery["session_id"]))
            .await
            .contains("A message to radio:a failed")
    );
    assert_eq!(platform.tried(), 1);

    platform.answer(|_| Ok(()));
    broker.ncl(&format!("deliveries retry {}", delivery["id"])).await;
    assert_eq!(platform.posted(1).await, ["hello"]);
    until("it is off the list", async || broker.list("deliveries list").await.is_empty()).await;
}

#[tokio::test]
async fn a_failed_notice_causes_no_further_notice() {
    let (broker, platform) = Platform::start("").await;
    broker.ncl("roles grant --user radio:ann --role owner").await;
    platform.answer(|_| Err(Failure::permanent("refused")));
    platform.submit(Event { chat: "a".into(), text: "hello".into(), direct: true, ..Event::default() }).await;
    until("status shows it", async || broker.text("status").await.contains("a notice was not delivered"))
        .await;
    until("all is tried", async || broker.list("deliveries list --status pending").await.is_empty()).await;
    assert_eq!((platform.tried(), broker.messages("boss").await.len()), (2, 1));
}

#[tokio::test]
async fn an_outage_loses_nothing_keeps_the_order_and_holds_up_no_other_chat() {
    let (broker, platform) = Platform::start("").await;
    let (clock, back_at) = (broker.clock.clone(), broker.clock.now() + Duration::from_secs(3600));
    platform.answer(move |part| {
        if part.chat == "a" && clock.now() < back_at { Err(Failure::transient("503")) } else { Ok(()) }
    });
    let sent: Vec<_> = (0..40).map(|number| number.to_string()).collect();
    for text in &sent {
        platform.say("a", text).await;
    }
    platform.say("b", "other chat").await;
    assert_eq!(platform.posted(1).await, ["other chat"]);
    assert_eq!(
        broker
            .list("deliveries list --status pending")
            .await
            .iter()
            .filter(|row| row["what"] == "A message to radio:a")
            .count(),
        40
    );
    advance(&broker, 3600);
    assert_eq!(platform.posted(41).await[1..], sent);
}

#[tokio::test]
async fn retry_after_is_obeyed_and_retries_end_at_the_setting() {
    let (broker, platform) = Platform::start("delivery.retry_for = '10h'").await;
    let retry_after = Some(Duration::from_secs(3600));
    platform.answer(move |_| Err(Failure { class: Class::Transient { retry_after }, cause: "429".into() }));
    platform.say("a", "hello").await;
    for hour in 1..=10 {
        let waiting = async || {
            broker
                .list("deliveries list --status pending")
                .await
                .first()
                .is_some_and(|row| row["attempts"] == hour)
        };
        until("the attempt is recorded", waiting).await;
        assert_eq!(platform.tried(), hour);
        advance(&broker, 3600);
    }
    assert_eq!(failed(&broker).await["attempts"], 11);
}

#[tokio::test]
async fn unclassified_attempts_are_counted_across_a_restart() {
    let (mut broker, before) = Platform::start("").await;
    before.answer(|_| Err(Failure::unclassified("odd")));
    before.say("a", "hello").await;
    until("an attempt", async || before.tried() > 0).await;
    broker.stop().await;
    let after = Arc::new(Platform::default());
    after.answer(|_| Err(Failure::unclassified("odd")));
    let adapter = after.clone();
    broker.embed(move |app| drop(app.hub.add_channel("radio", "radio", adapter))).await;
    failed(&broker).await;
    assert_eq!(before.tried() + after.tried(), 3);
}

#[tokio::test]
async fn a_long_reply_resumes_at_the_part_where_it_stopped_with_the_same_key() {
    let (_broker, platform) = Platform::start("").await;
    let mut calls = 0;
    platform.answer(move |_| {
        calls += 1;
        if calls == 2 { Err(Failure::transient("503")) } else { Ok(()) }
    });
    let text = (0..50).map(|number| format!("w{number:03}")).collect::<Vec<_>>().join(" ");
    platform.say("a", &text).await;
    assert_eq!(platform.posted(3).await.concat(), text);
    let keys: Vec<_> = platform.attempts.lock().unwrap().iter().map(|(part, _)| part.key.clone()).collect();
    assert!(keys.len() == 4 && keys[1] == keys[2] && keys[0] != keys[1] && keys[2] != keys[3], "{keys:?}");
}

#[tokio::test]
async fn an_adapters_panic_costs_a_retry_and_nothing_else() {
    let (broker, platform) = Platform::start("").await;
    let mut first = true;
    platform
        .answer(move |_| if std::mem::take(&mut first) { Err(Failure::permanent("panic")) } else { Ok(()) });
    platform.say("a", "hello").await;
    assert_eq!(platform.posted(1).await, ["hello"]);
    assert_eq!(
        (broker.actors("channel", "panics").await, broker.actors("channel", "restarts").await),
        (1, 1)
    );
}

#[tokio::test]
async fn a_panic_in_a_session_or_the_central_writer_costs_a_retry() {
    let (broker, platform) = Platform::start("").await;
    broker.ask("!touch /tmp/mine; echo ok").await;
    platform.say("a", "before").await;
    platform.posted(1).await;
    let (hub, id) = (&broker.app().hub, broker.list("sessions list").await[1]["id"].take());
    let id: nacelle_schema::SessionId = serde_json::from_value(id).unwrap();
    until("it is recorded", async || broker.list("deliveries list").await.is_empty()).await;
    assert!(hub.session(id).write::<()>(|_| panic!("in a session")).await.is_err());
    assert!(hub.central.write::<()>(|_| panic!("in the writer")).await.is_err());
    until("both are back", async || {
        broker.actors("session", "restarts").await > 0 && broker.actors("database", "restarts").await > 0
    })
    .await;
    platform.say("a", "after").await;
    assert_eq!(platform.posted(2).await, ["before", "after"]);
    assert_eq!(broker.ask("!ls /tmp/mine").await.trim(), "/tmp/mine", "the other session's sandbox lives on");
}

#[tokio::test]
async fn another_chat_needs_a_destination_at_the_time_of_sending() {
    let (broker, platform) = Platform::start("").await;
    let send = async |text: &str| {
        broker
            .say("main", ADMIN, &format!("!ncl tool send_message '{}'", json!({ "to": "b", "text": text })))
            .await
    };
    send("allowed").await;
    assert_eq!(platform.posted(1).await, ["allowed"]);
    platform.answer(|_| Err(Failure::transient("503")));
    send("revoked meanwhile").await;
    until("an attempt", async || platform.tried() > 1).await;
    broker.ncl("destinations remove --group main --local-name b").await;
    assert!(failed(&broker).await["error"].as_str().unwrap().contains("no destination"));
    broker.heard("main", "A message to b failed").await;
}

#[tokio::test]
async fn two_bots_on_one_platform_have_separate_chats() {
    let (mut broker, _) = Platform::start("").await;
    broker.stop().await;
    let second = Platform::serve(&mut broker, "radio2").await;
    assert_eq!(second.say("a", "for the other bot").await, "dropped");
    let address = "--channel-type radio --instance radio2 --platform-id a";
    broker.ncl(&format!("messaging-groups create {address} --unknown-sender-policy public")).await;
    broker.ncl(&format!("wirings create {address} --agent-group main --engage-pattern .")).await;
    second.say("a", "for this one").await;
    assert_eq!(second.posted(1).await, ["for this one"]);
}

#[tokio::test]
async fn an_attachment_that_cannot_be_fetched_costs_a_notice_and_not_the_message() {
    let (_broker, platform) = Platform::start("").await;
    let attachments = vec![Enclosure { name: "x.pdf".into(), media_type: None, reference: "gone".into() }];
    platform.submit(Event { chat: "a".into(), text: "see".into(), attachments, ..Event::default() }).await;
    let posted = platform.posted(2).await;
    assert!(
        posted.iter().all(|text| text.contains("\"x.pdf\" did not arrive"))
            && posted.iter().any(|text| text.starts_with("see"))
    );
}
