//! Talking through the HTTP channel.

use serde_json::{Value, json};

use super::{Broker, TOKEN, eventually};

/// The sender `http:admin`, a global admin, whose `!command` provider `basic` runs.
pub const ADMIN: &str = "admin";

pub fn texts(messages: &[Value]) -> Vec<&str> {
    messages.iter().map(|message| message["text"].as_str().unwrap()).collect()
}

impl Broker {
    pub fn request(&self, method: reqwest::Method, path: &str) -> reqwest::RequestBuilder {
        self.http.request(method, format!("{}{path}", self.url)).bearer_auth(TOKEN)
    }

    async fn accepted(&self, path: &str, body: Value) -> Value {
        let response = self.request(reqwest::Method::POST, path).json(&body).send().await.unwrap();
        let (status, receipt) = (response.status(), response.json::<Value>().await.unwrap());
        assert_eq!(status, 202, "{receipt}");
        receipt
    }

    /// Returns the receipt.
    pub async fn post(&self, message: Value) -> Value {
        self.accepted("/v1/messages", message).await
    }

    pub async fn say(&self, chat: &str, sender: &str, text: &str) -> Value {
        self.post(json!({ "chat": chat, "sender": sender, "text": text })).await
    }

    pub async fn click(&self, chat: &str, sender: &str, card: &Value, option: &str) -> Value {
        self.accepted(
            "/v1/responses",
            json!({ "chat": chat, "sender": sender, "card": card["id"], "option": option }),
        )
        .await
    }

    /// One page, after waiting up to `wait` seconds for it.
    pub async fn page(&self, chat: &str, after: u64, wait: u64) -> Vec<Value> {
        let path = format!("/v1/chats/{chat}/messages?after={after}&wait={wait}");
        let response =
            self.request(reqwest::Method::GET, &path).send().await.unwrap().error_for_status().unwrap();
        serde_json::from_value(response.json::<Value>().await.unwrap()["messages"].take()).unwrap()
    }

    /// All that has been delivered to the chat so far.
    pub async fn messages(&self, chat: &str) -> Vec<Value> {
        let mut all: Vec<Value> = Vec::new();
        loop {
            let page =
                self.page(chat, all.last().map_or(0, |last| last["cursor"].as_u64().unwrap()), 0).await;
            if page.is_empty() {
                return all;
            }
            all.extend(page);
        }
    }

    /// All, once there are at least `count`.
    pub async fn wait_for(&self, chat: &str, count: usize) -> Vec<Value> {
        let enough = async || Some(self.messages(chat).await).filter(|all| all.len() >= count);
        eventually(&format!("{count} messages in {chat}"), enough).await
    }

    /// The first message in the chat that contains `part`.
    pub async fn heard(&self, chat: &str, part: &str) -> Value {
        let has = |message: &Value| message["text"].as_str().unwrap().contains(part);
        eventually(&format!("{part:?} in {chat}"), async || self.messages(chat).await.into_iter().find(has))
            .await
    }

    /// Posts a message, and returns the first that answers it.
    pub async fn exchange(&self, message: Value) -> Value {
        let (chat, receipt) = (message["chat"].as_str().unwrap().to_owned(), self.post(message).await);
        assert!(receipt["outcome"] == "stored" || receipt["outcome"] == "handled", "{receipt}");
        let answers = |message: &Value| message["in_reply_to"] == receipt["id"];
        eventually("a reply", async || self.messages(&chat).await.into_iter().find(answers)).await
    }

    /// The admin says this in the chat `main`. Returns the reply's text.
    pub async fn ask(&self, text: &str) -> String {
        self.ask_in("main", text).await
    }

    pub async fn ask_in(&self, chat: &str, text: &str) -> String {
        self.exchange(json!({ "chat": chat, "sender": ADMIN, "text": text })).await["text"]
            .as_str()
            .unwrap()
            .to_owned()
    }

    /// Registers an HTTP group chat with this policy, and wires an agent with these flags.
    /// Returns the wiring.
    pub async fn chat(&self, chat: &str, policy: &str, agent: &str, flags: &str) -> Value {
        let args = json!({ "channel_type": "http", "platform_id": chat, "is_group": true, "unknown_sender_policy": policy });
        self.call("messaging-groups create", args).await;
        self.wire(chat, agent, flags).await
    }

    pub async fn wire(&self, chat: &str, agent: &str, flags: &str) -> Value {
        self.ncl(&format!(
            "wirings create --channel-type http --platform-id {chat} --agent-group {agent} {flags}"
        ))
        .await
    }

    pub async fn agent(&self, folder: &str) -> Value {
        self.call("groups create", json!({ "name": folder, "folder": folder })).await
    }
}
