//! The webhook listener, and plain webhooks as triggers.

use std::sync::Mutex;

use ring::hmac;
use serde_json::json;

use crate::harness::{Broker, eventually, texts, until};

pub const SECRET: &str = "the-webhook-secret";

pub fn sign(secret: &str, body: &str) -> String {
    hex::encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), body.as_bytes()))
}

/// A platform's end of a webhook.
#[derive(Default)]
pub struct Caller(Mutex<Option<(reqwest::Client, String)>>);

impl Caller {
    pub async fn meet(&self, broker: &Broker, instance: &str) {
        let address = eventually("the listener", async || {
            broker.status().await["webhooks"].as_str().map(str::to_owned)
        });
        let url = format!("http://{}/{instance}", address.await);
        *self.0.lock().unwrap() = Some((broker.http.clone(), url));
    }

    pub fn request(&self, method: reqwest::Method) -> reqwest::RequestBuilder {
        let (client, url) = self.0.lock().unwrap().clone().unwrap();
        client.request(method, url)
    }

    /// The status; 0 if there was no answer.
    pub async fn post(&self, headers: &[(&str, &str)], body: &str) -> u16 {
        let request = self.request(reqwest::Method::POST).body(body.to_owned());
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        request.send().await.map_or(0, |response| response.status().as_u16())
    }

    pub async fn post_signed(&self, headers: &[(&str, &str)], body: &str) -> u16 {
        let signature = format!("sha256={}", sign(SECRET, body));
        self.post(&[headers, &[("x-hub-signature-256", &signature)]].concat(), body).await
    }
}

/// The owner reads the HTTP chat `desk`.
async fn alerts(keys: &str) -> (Broker, Caller) {
    let mut broker =
        Broker::new(&format!("[channels.alerts]\ntype = 'webhook'\nsecret_env = 'S'\n{keys}")).await;
    broker.secret("S", SECRET);
    broker.serve().await;
    broker.ncl("roles grant --user http:olga --role owner").await;
    broker.post(json!({ "chat": "desk", "sender": "olga", "text": "hi", "direct": true })).await;
    let chat = "--channel-type webhook --instance alerts --platform-id alerts";
    broker.ncl(&format!("messaging-groups create {chat} --is-group --unknown-sender-policy public")).await;
    broker.ncl(&format!("wirings create {chat} --agent-group main")).await;
    let caller = Caller::default();
    caller.meet(&broker, "alerts").await;
    (broker, caller)
}

async fn told(broker: &Broker, part: &str) -> usize {
    texts(&broker.messages("desk").await).iter().filter(|text| text.contains(part)).count()
}

#[tokio::test]
async fn a_signed_body_triggers_the_agent_and_its_answer_reaches_the_owner() {
    let (broker, caller) = alerts("prompt = 'Judge this alert:'").await;
    for (key, body) in [("1", "/clear"), ("1", "/clear"), ("", "disk full"), ("", "disk full"), ("2", "last")]
    {
        assert_eq!(caller.post_signed(&[("idempotency-key", key)], body).await, 200);
    }
    let last = broker.heard("desk", "last").await;
    assert!(last["text"].as_str().unwrap().starts_with("About the webhook alerts:\n\nJudge this alert:"));
    assert_eq!((told(&broker, "/clear").await, told(&broker, "disk full").await), (1, 2));
}

#[tokio::test]
async fn an_accepted_webhook_outlives_a_kill() {
    let (mut broker, caller) = alerts("").await;
    assert_eq!(caller.post_signed(&[], "disk full").await, 200);
    broker.kill().await;
    broker.serve().await;
    broker.heard("desk", "disk full").await;
}

#[tokio::test]
async fn a_bad_signature_is_refused_and_shows_in_status() {
    let (broker, caller) = alerts("signature_header = 'X-Signature'").await;
    assert_eq!(caller.post(&[], "forged").await, 401);
    assert_eq!(caller.post_signed(&[], "forged").await, 401);
    for signature in [sign("another secret", "forged"), sign(SECRET, "another body"), "zz".into()] {
        assert_eq!(caller.post(&[("x-signature", &signature)], "forged").await, 401);
    }
    let listed = async || broker.status().await["problems"].to_string().contains("not signed with S");
    until("the problem", listed).await;
    assert_eq!(broker.log().matches("not signed with").count(), 1);

    assert_eq!(caller.post(&[("x-signature", &sign(SECRET, "real"))], "real").await, 200);
    broker.heard("desk", "real").await;
    assert!(told(&broker, "forged").await == 0 && !listed().await);
}

#[tokio::test]
async fn a_body_past_the_limits_is_refused() {
    let (_broker, caller) = alerts("").await;
    assert_eq!(caller.post_signed(&[], &"a".repeat(600 << 10)).await, 400);
    assert_eq!(caller.post(&[], &"a".repeat((4 << 20) + 1)).await, 413);
}

#[tokio::test]
async fn the_two_listeners_share_no_route() {
    let (broker, _) = alerts("").await;
    let address = broker.status().await["webhooks"].take();
    for path in ["metrics", "healthz", "v1/chats/main/messages"] {
        let request = broker.http.get(format!("http://{}/{path}", address.as_str().unwrap()));
        assert_eq!(request.bearer_auth(crate::harness::TOKEN).send().await.unwrap().status(), 404);
    }
    assert_eq!(broker.request(reqwest::Method::POST, "/alerts").send().await.unwrap().status(), 404);
}

#[tokio::test]
async fn it_listens_only_for_a_channel_and_names_a_taken_port() {
    assert!(Broker::start("").await.status().await["webhooks"].is_null());
    let (_taken, address) = super::fake::listen().await;
    let settings =
        format!("webhooks.listen = '{address}'\n[channels.webhook]\nsecret_env = 'NCL_HTTP_TOKEN'");
    let cause = Broker::start(&settings).await.channel("webhook", "down").await["cause"].to_string();
    assert!(cause.contains(&address) && cause.contains("webhooks.listen"), "{cause}");
}
