//! The adapter's requests, and the fake's messages, against the public description of the Bot API.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::Telegram;
use crate::{
    channels::{fake::public_file, tour},
    harness::until,
};

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn is_of(spec: &Value, value: &Value, kind: &str) -> bool {
    match (kind, kind.strip_prefix("Array of ")) {
        (_, Some(item)) => {
            value.as_array().is_some_and(|items| items.iter().all(|value| is_of(spec, value, item)))
        }
        ("Integer", _) => value.is_i64(),
        ("Boolean", _) => value.is_boolean(),
        ("String" | "InputFile", _) => value.is_string(),
        _ if spec["types"][kind]["subtypes"].is_array() => {
            list(&spec["types"][kind]["subtypes"]).any(|kind| is_of(spec, value, kind.as_str().unwrap()))
        }
        _ => has_fields(spec, value, &spec["types"][kind]),
    }
}

/// All that are required, none that is unknown, and each of its type.
fn has_fields(spec: &Value, value: &Value, described: &Value) -> bool {
    let Some(given) = value.as_object().filter(|_| described.is_object()) else { return false };
    let fits = |field: &Value| match given.get(field["name"].as_str().unwrap()) {
        Some(value) => list(&field["types"]).any(|kind| is_of(spec, value, kind.as_str().unwrap())),
        None => field["required"] == false,
    };
    let is_known = |name: &String| list(&described["fields"]).any(|field| field["name"] == name.as_str());
    list(&described["fields"]).all(fits) && given.keys().all(is_known)
}

#[tokio::test]
#[ignore = "needs ../shared"]
async fn every_request_agrees_with_the_bot_api() {
    let spec = public_file("telegram-api.json");
    let is_valid = |name: &str, value: &Value| {
        has_fields(&spec, value, spec["methods"].get(name).unwrap_or(&spec["types"][name]))
    };
    assert!(!is_valid("sendMessage", &json!({ "chat_id": 1 })));
    assert!(!is_valid("sendMessage", &json!({ "chat_id": 1, "text": "a", "reply_parameters": { "id": 1 } })));

    let requests = tour::requests::<Telegram>(async |rig| {
        rig.peer.server.account().has_webhook = true;
        rig.peer.server.news.notify_waiters();
        until("the webhook to go", async || !rig.peer.server.account().has_webhook).await;
    });
    let requests = requests.await;
    for (name, parameters) in &requests {
        assert!(is_valid(name, parameters), "{name} {parameters}");
    }
    let expected = "Message answerCallbackQuery deleteMessage deleteWebhook editMessageText getFile getMe getUpdates \
                    sendChatAction sendDocument sendMessage sendPhoto setMessageReaction";
    assert_eq!(
        BTreeSet::from_iter(requests.iter().map(|(name, _)| name.as_str())),
        expected.split(' ').collect()
    );
}
