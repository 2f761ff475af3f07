//! The HTTP channel's contract.

use base64::{Engine, prelude::BASE64_STANDARD};
use eventsource_stream::Eventsource;
use futures_util::StreamExt;
use reqwest::Method;
use serde_json::{Value, json};

use crate::harness::{ADMIN, Broker, texts, until};

#[tokio::test]
async fn all_but_health_needs_the_token_and_the_environment_wins() {
    let mut broker = Broker::new("").await;
    broker.env.push(("NCL_HTTP_TOKEN".into(), "from-env".into()));
    broker.serve().await;
    let get = async |path: &str, token: &str| {
        broker.http.get(format!("{}{path}", broker.url)).bearer_auth(token).send().await.unwrap()
    };
    assert_eq!(get("/healthz", "").await.status(), 200);
    for path in ["/metrics", "/v1/chats/main/messages", "/v1/messages", "/other"] {
        assert_eq!(get(path, crate::harness::TOKEN).await.status(), 401, "{path}");
    }
    assert!(
        get("/metrics", "from-env")
            .await
            .text()
            .await
            .unwrap()
            .contains("ncl_actors_live{kind=\"router\"} 1\n")
    );
}

#[tokio::test]
async fn a_bad_request_says_why_and_stores_nothing() {
    let broker = Broker::start("").await;
    let message = |more: Value| {
        let mut message = json!({ "chat": "main", "sender": "ann", "text": "hi" });
        message.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        message.to_string()
    };
    for (body, status, cause) in [
        ("{".to_owned(), 400, "EOF"),
        (r#"{"chat":"main","text":"hi"}"#.into(), 400, "missing field `sender`"),
        (r#"{"chat":"main","sender":"ann"}"#.into(), 400, "`text` or `attachments`"),
        (message(json!({ "text": 5 })), 400, "text: invalid type"),
        (message(json!({ "thred": "a" })), 400, "nearest known key is `thread`"),
        (message(json!({ "sender": "" })), 400, "sender must not be empty"),
        (message(json!({ "chat": "a\nb" })), 400, "no control characters"),
        (message(json!({ "attachments": [{ "name": "a", "data": "%%" }] })), 400, "not base64"),
        (message(json!({ "text": "x".repeat(600_000) })), 413, "send it as an attachment"),
    ] {
        let response = broker.request(Method::POST, "/v1/messages").body(body).send().await.unwrap();
        let (code, error) = (response.status(), response.text().await.unwrap());
        assert!(code == status && error.contains(cause), "{code} {error}");
    }
    for query in ["after=x", "wait=-1", "cursor=1"] {
        assert_eq!(
            broker
                .request(Method::GET, &format!("/v1/chats/main/messages?{query}"))
                .send()
                .await
                .unwrap()
                .status(),
            400
        );
    }
    assert!(broker.list("sessions list").await.is_empty());
    assert_eq!(broker.ask("still up").await, "still up");
}

#[tokio::test]
async fn an_id_is_answered_once_and_replies_outlast_a_restart() {
    let mut broker = Broker::start("").await;
    let message = json!({ "chat": "main", "sender": "ann", "text": "hi", "id": "m1", "thread": "t" });
    assert_eq!(
        broker.post(message.clone()).await,
        json!({ "id": "m1", "outcome": "stored", "reason": null })
    );
    let reply = broker.page("main", 0, 100).await.remove(0);
    for (field, value) in [
        ("cursor", json!(1)),
        ("text", "hi".into()),
        ("thread", "t".into()),
        ("in_reply_to", "m1".into()),
        ("agent", "main".into()),
    ] {
        assert_eq!(reply[field], value);
    }
    broker.kill().await;
    broker.serve().await;
    assert_eq!(broker.post(message).await["outcome"], "duplicate");
    broker.ask("next").await;
    assert_eq!(texts(&broker.messages("main").await), ["hi", "next"]);
    assert_eq!(texts(&broker.page("main", 1, 0).await), ["next"]);
}

#[tokio::test]
async fn an_event_stream_resumes_and_shows_when_the_agent_works() {
    let broker = Broker::start("").await;
    broker.ask("old").await;
    broker.ask("missed").await;
    let request = broker.request(Method::GET, "/v1/chats/main/messages?activity=true");
    let response =
        request.header("accept", "text/event-stream").header("last-event-id", "1").send().await.unwrap();
    let mut events = response.bytes_stream().eventsource();
    let mut next =
        async || serde_json::from_str::<Value>(&events.next().await.unwrap().unwrap().data).unwrap();
    assert_eq!(next().await["text"], "missed");
    broker.say("main", "ann", "live").await;
    while next().await["activity"] != "working" {}
    let rest = [next().await, next().await];
    assert!(
        rest.iter().any(|event| event["text"] == "live")
            && rest.iter().any(|event| event["activity"] == "done"),
        "{rest:?}"
    );
}

#[tokio::test]
async fn files_travel_both_ways_and_stay_inside_the_inbox() {
    let broker = Broker::start("").await;
    let files = ["报告.txt", "a b.pdf", "../x", "x"]
        .map(|name| json!({ "name": name, "data": BASE64_STANDARD.encode(name) }));
    let list = "!cd /workspace/inbox/*; for f in *; do echo \"$f=$(cat \"$f\")\"; done; touch new 2>/dev/null || echo read-only";
    let reply =
        broker.exchange(json!({ "chat": "main", "sender": ADMIN, "text": list, "attachments": files })).await;
    let mut lines: Vec<_> = reply["text"].as_str().unwrap().lines().collect();
    lines.sort_unstable();
    assert_eq!(lines, ["2-x=x", "a b.pdf=a b.pdf", "read-only", "x=../x", "报告.txt=报告.txt"]);

    let sent = broker.exchange(json!({ "chat": "main", "sender": ADMIN, "text": r#"!printf abc > out.txt; ncl tool send_file '{"path":"out.txt"}'"# }));
    assert_eq!(sent.await["files"], json!([{ "name": "out.txt", "data": "YWJj" }]));
}

#[tokio::test]
async fn delivered_messages_are_kept_for_thirty_days() {
    let mut broker = Broker::new("").await;
    broker.embed(|_| {}).await;
    let days =
        |days: u64| broker.clock.set(broker.clock.now() + std::time::Duration::from_secs(days * 24 * 3600));
    broker.ask("old").await;
    days(20);
    broker.ask("new").await;
    days(11);
    until("the old one is pruned", async || texts(&broker.messages("main").await) == ["new"]).await;
    broker.stop().await;
}

#[tokio::test]
async fn wide_characters_at_any_offset_panic_nothing() {
    let mut broker = Broker::new("").await;
    broker.env.push(("NCL_LOG".into(), "trace".into()));
    broker.serve().await;
    for ascii in ["", "a", "ab", "abc"] {
        let text = format!("{ascii}{}", "界".repeat(2000));
        assert_eq!(broker.ask(&text).await, text);
        let stranger = json!({ "chat": format!("new{ascii}"), "sender": "eve", "sender_name": text, "text": text, "mention": true });
        assert_eq!(broker.post(stranger).await["outcome"], "awaiting_approval");
        broker.refuses(&format!("groups get {text}"), 1, "not found").await;
    }
    broker.wait_for(ADMIN, 4).await;
    let session = broker.list("sessions list").await[0]["id"].take();
    assert!(broker.text(&format!("sessions history {session}")).await.contains("ab界界"));
    assert!(
        !broker.log().contains("panicked") && !broker.log().contains("界界"),
        "the log has no message text"
    );
}
