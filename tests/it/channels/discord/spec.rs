//! The adapter's requests against Discord's OpenAPI description.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{
    Discord,
    server::{ANN, CHANNEL},
};
use crate::{
    channels::{fake::public_file, tour},
    harness::until,
};

struct Spec(Value);

fn list(value: &Value) -> Vec<&Value> {
    value.as_array().map_or_else(|| vec![value], Vec::from_iter)
}

fn has_type(value: &Value, kind: &Value) -> bool {
    match value {
        Value::Null => kind == "null",
        Value::Bool(_) => kind == "boolean",
        Value::Number(number) => kind == "number" || (kind == "integer" && !number.is_f64()),
        Value::String(_) => kind == "string",
        Value::Array(_) => kind == "array",
        Value::Object(_) => kind == "object",
    }
}

impl Spec {
    /// Stricter than JSON Schema, which would let a misspelt field pass as a further one.
    fn allows(&self, schema: &Value, value: &Value) -> bool {
        let size = value.as_str().map(|text| text.chars().count()).or(value.as_array().map(Vec::len));
        let figure = size.map(|size| size as f64).or(value.as_f64());
        let holds = |(keyword, rule): (&String, &Value)| {
            let matching = || list(rule).into_iter().filter(|schema| self.allows(schema, value)).count();
            match keyword.as_str() {
                "$ref" => self
                    .allows(self.0.pointer(rule.as_str().unwrap().trim_start_matches('#')).unwrap(), value),
                "type" => list(rule).into_iter().any(|kind| has_type(value, kind)),
                "enum" | "const" => list(rule).contains(&value),
                "oneOf" => matching() == 1,
                "anyOf" => matching() > 0,
                "allOf" => matching() == list(rule).len(),
                "required" => {
                    !value.is_object()
                        || list(rule).into_iter().all(|key| value.get(key.as_str().unwrap()).is_some())
                }
                "properties" => value
                    .as_object()
                    .into_iter()
                    .flatten()
                    .all(|(key, field)| rule.get(key).is_some_and(|schema| self.allows(schema, field))),
                "items" => value.as_array().into_iter().flatten().all(|item| self.allows(rule, item)),
                "uniqueItems" => size.is_none_or(|size| {
                    BTreeSet::from_iter(list(value).into_iter().map(Value::to_string)).len() == size
                }),
                "minLength" | "minItems" | "minimum" => figure.is_none() || figure >= rule.as_f64(),
                "maxLength" | "maxItems" | "maximum" => figure <= rule.as_f64(),
                "pattern" if schema["format"] == "snowflake" => {
                    value.as_str().is_none_or(|id| id.parse::<u64>().is_ok())
                }
                "format" | "title" | "description" | "x-discord-union" => true,
                unknown => panic!("the keyword {unknown} is not checked"),
            }
        };
        schema.as_object().unwrap().iter().all(holds)
    }

    /// Returns the operation's id.
    fn check(&self, request: &str, sent: &Value) -> Result<String, &'static str> {
        let (method, path) = request.split_once(' ').unwrap();
        let fits = |template: &&String| {
            let mut pairs = template.split('/').zip(path.split('/'));
            template.matches('/').count() == path.matches('/').count()
                && pairs.all(|(expected, given)| expected == given || expected.starts_with('{'))
        };
        let templates = self.0["paths"].as_object().unwrap().keys().filter(fits);
        let template =
            templates.min_by_key(|template| template.matches('{').count()).ok_or("no such path")?;
        let operation = self.0["paths"][template].get(method.to_lowercase()).ok_or("no such method")?;
        let declared =
            |name: &String| list(&operation["parameters"]).iter().any(|known| known["name"] == name.as_str());
        if !sent["query"].as_object().unwrap().keys().all(declared) {
            return Err("an unknown query parameter");
        }
        let schema = operation.pointer("/requestBody/content/application~1json/schema");
        match schema.map_or(sent["body"].is_null(), |schema| self.allows(schema, &sent["body"])) {
            true => Ok(operation["operationId"].as_str().unwrap().to_owned()),
            false => Err("its body is not as described"),
        }
    }
}

#[tokio::test]
#[ignore = "needs ../shared"]
async fn every_request_agrees_with_the_openapi_description() {
    let spec = Spec(public_file("discord-openapi.json"));
    for wrong in [
        json!({ "contents": "a" }),
        json!({ "nonce": "a".repeat(26) }),
        json!({ "components": [{ "type": 1 }] }),
    ] {
        assert!(spec.check("POST /channels/1/messages", &json!({ "body": wrong, "query": {} })).is_err());
    }

    let requests = tour::requests::<Discord>(async |rig| {
        // A card for the owner opens her direct chat, and a new session reads that chat's history.
        rig.broker.ncl(&format!("roles revoke --user http:{} --role admin", crate::harness::ADMIN)).await;
        rig.broker.ncl("roles revoke --user cli:operator --role owner").await;
        rig.broker.post(json!({ "chat": "new", "sender": "bob", "text": "knock", "direct": true })).await;
        let opens = |(request, _): &(String, Value)| request == "POST /users/@me/channels";
        until("her chat to be opened", async || rig.peer.0.board.lock().requests.iter().any(opens)).await;
        rig.say("/help").await;
        rig.heard("/stop").await;
        rig.peer.0.gateway().line.take().unwrap().close(4009);
        until("a new session", async || rig.peer.0.gateway().identified.len() == 2).await;
        rig.peer.0.publish(CHANNEL, ANN, json!({ "content": "<@&5>", "mention_roles": ["5"] }));
    });
    let check = |(request, sent): &(String, Value)| {
        spec.check(request, sent).unwrap_or_else(|why| panic!("{request} {sent}: {why}"))
    };
    let operations: BTreeSet<_> = requests.await.iter().map(check).collect();
    let expected = "add_my_message_reaction create_dm create_interaction_response create_message delete_message \
                    get_bot_gateway get_channel get_guild_role get_message get_my_user list_messages \
                    trigger_typing_indicator update_message";
    assert_eq!(operations, expected.split(' ').map(str::to_owned).collect());
}
