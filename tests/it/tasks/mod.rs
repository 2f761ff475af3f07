//! Scheduled tasks. With provider `basic`, a prompt that starts with `!` is a shell command.

mod agents;
mod commands;
mod failures;
mod firing;
mod year;

use chrono_tz::Tz;
use nacelle_schema::{Timestamp, when};
use serde_json::{Value, json};

use crate::harness::{Broker, eventually};

/// The direct chat of the owner `http:boss`, which [`broker_at`] makes.
const OWNER: &str = "boss";
const SLEEP: &str = r#"echo '{"wakeAgent": false}'"#;

/// In UTC, unless it has an offset.
pub fn at(time: &str) -> Timestamp {
    when::time(time, Tz::UTC, Timestamp(0)).unwrap()
}

fn time(value: &Value) -> Timestamp {
    at(value.as_str().unwrap_or_else(|| panic!("{value} is not a time")))
}

fn id(task: &Value) -> String {
    task["id"].as_str().unwrap().to_owned()
}

/// A prompt that sends this text to a destination, or to the task's own chat.
pub fn sending(to: Option<&str>, text: &str) -> String {
    format!("!ncl tool send_message '{}' >/dev/null", json!({ "to": to, "text": text }))
}

/// 7 January 2027 is a Thursday.
async fn broker_at(now: &str) -> Broker {
    let mut broker = Broker::new("runtime.retry_delay = '1ms'").await;
    broker.clock.set(at(now));
    broker.embed(|_| {}).await;
    broker.add_owner().await;
    broker
}

impl Broker {
    async fn add_owner(&self) {
        self.direct_chat_of(OWNER, "main").await;
        self.call("roles grant", json!({ "user": format!("http:{OWNER}"), "role": "owner" })).await;
    }

    /// A direct chat that is named after its person and wired to `agent`.
    pub async fn direct_chat_of(&self, person: &str, agent: &str) {
        let chat =
            json!({ "channel_type": "http", "platform_id": person, "unknown_sender_policy": "public" });
        self.call("messaging-groups create", chat).await;
        self.wire(person, agent, "").await;
        // The chat learns whose it is from this, and the broker drops the command without a reply.
        self.post(json!({ "chat": person, "sender": person, "text": "/login", "direct": true })).await;
    }

    /// The operator makes a task for `main`. Returns its id.
    pub async fn schedule(&self, mut args: Value) -> String {
        args["group"] = "main".into();
        id(&self.call("tasks create", args).await)
    }

    async fn task(&self, id: &str) -> Value {
        self.call("tasks get", json!({ "id": id, "limit": 100 })).await
    }

    async fn task_where(&self, id: &str, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(what, async || Some(self.task(id).await).filter(&holds)).await
    }

    /// The task, once this many of its runs have ended. There must be no more.
    pub async fn ran(&self, id: &str, count: usize) -> Value {
        let ended = |task: &Value| task["runs"][count - 1]["finished_at"].is_string();
        let task = self.task_where(id, &format!("run {count} of {id}"), ended).await;
        assert_eq!(task["runs"].as_array().unwrap().len(), count, "{task:#}");
        task
    }

    /// Moves the clock to the task's next run.
    async fn skip_to_next(&self, id: &str) {
        self.clock.set(time(&self.task(id).await["next_run"]));
    }

    /// Returns once the sweeper has dealt with all that is due, since a task due now has run.
    async fn sweep(&self) {
        let probe = self.schedule(json!({ "prompt": "probe", "process_after": "now" })).await;
        self.ran(&probe, 1).await;
        self.call("tasks delete", json!({ "id": probe })).await;
    }

    async fn wait_for_file(&self, name: &str) {
        crate::harness::until(name, async || self.workspace("main").join(name).exists()).await;
    }

    async fn task_sessions(&self) -> Vec<Value> {
        let sessions = self.call("sessions list", json!({})).await;
        let is_task =
            |it: &&Value| it["thread_id"].as_str().is_some_and(|id| id.starts_with("system:tasks:"));
        sessions.as_array().unwrap().iter().filter(is_task).cloned().collect()
    }
}
