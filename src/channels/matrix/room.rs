//! What the bot needs of a room's state.

use std::collections::BTreeMap;

use serde_json::Value;

#[derive(Debug, Clone, Default)]
pub struct Room {
    pub name: Option<String>,
    pub alias: Option<String>,
    /// Joined or invited, with their display names.
    pub members: BTreeMap<String, Option<String>>,
    /// The content of `m.room.encryption`.
    pub encryption: Option<Value>,
}

impl Room {
    pub fn apply(&mut self, event: &Value) {
        let (Some(kind), Some(key)) = (event["type"].as_str(), event["state_key"].as_str()) else { return };
        let content = &event["content"];
        let text = |field: &str| content[field].as_str().filter(|text| !text.is_empty()).map(str::to_owned);
        match (kind, key) {
            ("m.room.name", "") => self.name = text("name"),
            ("m.room.canonical_alias", "") => self.alias = text("alias"),
            ("m.room.encryption", "") => self.encryption = Some(content.clone()),
            ("m.room.member", user) if matches!(content["membership"].as_str(), Some("join" | "invite")) => {
                self.members.insert(user.to_owned(), text("displayname"));
            }
            ("m.room.member", user) => _ = self.members.remove(user),
            _ => {}
        }
    }

    pub fn title(&self) -> Option<&String> {
        self.name.as_ref().or(self.alias.as_ref())
    }

    /// Matrix has no direct chats, only rooms that are used as such: two members, and no name.
    pub fn is_direct_with(&self, user: &str) -> bool {
        self.title().is_none() && self.members.len() == 2 && self.members.contains_key(user)
    }

    pub fn name_of(&self, user: &str) -> Option<String> {
        self.members.get(user)?.clone()
    }
}
