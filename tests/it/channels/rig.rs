//! A broker with one platform, on which Ann is an owner and each room is wired to `main`.

use serde_json::{Value, json};

use super::peer::{Peer, Room, Said, Seen};
use crate::harness::{Broker, eventually};

/// Not the type's name, so that nothing can mix the two up unnoticed.
pub const INSTANCE: &str = "bot";
/// Most cases are not about pacing, and need not wait for it.
pub const UNPACED: &str = "pace = '0s'";

pub struct Rig<P> {
    pub peer: P,
    pub broker: Broker,
}

pub fn variable(instance: &str, key: &str) -> String {
    format!("{instance}_{}", key.trim_end_matches("_env")).replace('.', "_").to_uppercase()
}

pub fn table<P: Peer>(peer: &P, instance: &str, keys: &str) -> String {
    let secret = |(key, _): (&str, String)| format!("{key} = '{}'\n", variable(instance, key));
    let secrets: String = peer.secrets().into_iter().map(secret).collect();
    format!("[channels.{instance}]\ntype = '{}'\n{keys}\n{secrets}{}\n", P::TYPE, peer.settings())
}

impl Broker {
    pub fn keep_secrets(&self, peer: &impl Peer, instance: &str) {
        peer.secrets()
            .iter()
            .for_each(|(key, value)| self.secret(&variable(instance, key), &format!("'{value}'")));
    }

    /// The channel's line of `ncl status`, once it is in this state.
    pub async fn channel(&self, instance: &str, state: &str) -> Value {
        let is_it = |channel: &&Value| channel["instance"] == instance && channel["state"] == state;
        let look = async || self.status().await["channels"].as_array().unwrap().iter().find(is_it).cloned();
        eventually(&format!("{instance} to be {state}"), look).await
    }

    pub async fn wire_room<P: Peer>(&self, peer: &P, instance: &str, room: Room) {
        let Some(id) = peer.chat(room) else { return };
        let mut chat = json!({ "channel_type": P::TYPE, "instance": instance, "platform_id": id });
        let mut wiring = chat.clone();
        (chat["is_group"], chat["unknown_sender_policy"]) = ((room == Room::Group).into(), "public".into());
        wiring["agent_group"] = "main".into();
        self.call("messaging-groups create", chat).await;
        self.call("wirings create", wiring).await;
    }
}

impl<P: Peer> Rig<P> {
    /// `keys` go into the channel's table and `tables` after it. It has no secrets yet, and does not run.
    pub async fn configured(keys: &str, tables: &str) -> Self {
        let peer = P::start().await;
        let broker = Broker::new(&(table(&peer, INSTANCE, keys) + tables)).await;
        Self { peer, broker }
    }

    /// Connected, with no role and no wiring.
    pub async fn unwired(keys: &str, tables: &str) -> Self {
        let mut rig = Self::configured(keys, tables).await;
        rig.broker.keep_secrets(&rig.peer, INSTANCE);
        rig.serve().await;
        rig
    }

    pub async fn start() -> Self {
        Self::with(UNPACED, "").await
    }

    pub async fn with(keys: &str, tables: &str) -> Self {
        let rig = Self::unwired(keys, tables).await;
        rig.make_ann_owner().await;
        for room in [Room::Direct, Room::Group] {
            rig.broker.wire_room(&rig.peer, INSTANCE, room).await;
        }
        rig
    }

    pub async fn make_ann_owner(&self) {
        let user = format!("{}:{}", P::TYPE, self.peer.ann());
        self.broker.call("roles grant", json!({ "user": user, "role": "owner" })).await;
    }

    pub async fn serve(&mut self) {
        self.broker.serve().await;
        self.broker.channel(INSTANCE, "connected").await;
        self.peer.meet(&self.broker, INSTANCE).await;
    }

    pub async fn say(&self, text: &str) -> String {
        self.peer.say(Said::new(P::HOME, text)).await
    }

    /// The first of the bot's messages in the room for which `is_it` holds.
    pub async fn find(&self, room: Room, what: &str, is_it: impl Fn(&Seen) -> bool) -> Seen {
        eventually(what, async || self.peer.seen(room).await.into_iter().find(&is_it)).await
    }

    pub async fn heard_in(&self, room: Room, part: &str) -> Seen {
        self.find(room, &format!("{part:?} in {room:?}"), |seen| seen.text.contains(part)).await
    }

    pub async fn heard(&self, part: &str) -> Seen {
        self.heard_in(P::HOME, part).await
    }

    /// Says something that provider `basic` repeats, and waits for that.
    pub async fn echo(&self, text: &str) -> Seen {
        self.say(text).await;
        self.heard(text).await
    }

    pub async fn texts_in(&self, room: Room) -> Vec<String> {
        self.peer.seen(room).await.into_iter().map(|seen| seen.text.trim().to_owned()).collect()
    }

    pub async fn texts(&self) -> Vec<String> {
        self.texts_in(P::HOME).await
    }

    /// Has the agent run a script from its workspace, so that no platform's escaping can change it.
    /// Returns the id of Ann's message.
    pub async fn run(&self, script: &str) -> String {
        self.run_in(P::HOME, script).await
    }

    pub async fn run_in(&self, room: Room, script: &str) -> String {
        let (workspace, name) = (self.broker.workspace("main"), format!("script{}", fastrand::u32(..)));
        std::fs::create_dir_all(&workspace).unwrap();
        std::fs::write(workspace.join(&name), script).unwrap();
        self.peer.say(Said::new(room, &format!("!sh {name}"))).await
    }

    /// Has the agent answer with exactly this Markdown.
    pub async fn reply_with(&self, markdown: &str) {
        self.run(&format!("cat <<'END'\n{markdown}\nEND")).await;
    }
}

/// A line of shell that calls one of the agent's tools and prints nothing.
pub fn tool(name: &str, input: Value) -> String {
    format!("ncl tool {name} {} >/dev/null\n", shlex::try_quote(&input.to_string()).unwrap())
}
