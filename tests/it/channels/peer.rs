//! A platform as its people see it: a real server with a client, or a fake.

use nacelle_actors::policy::split::Limit;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Room {
    /// Between Ann and the bot.
    Direct,
    Group,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Who {
    /// An owner.
    Ann,
    OtherBot,
}

#[derive(Debug, Clone)]
pub struct Said {
    pub room: Room,
    pub who: Who,
    /// As typed, so the peer escapes it if its platform does.
    pub text: String,
    /// The peer puts the platform's mention of the bot before the text.
    pub mention: bool,
    pub thread: Option<String>,
    /// One of the bot's messages.
    pub quote: Option<Seen>,
    pub file: Option<(String, Vec<u8>)>,
}

impl Said {
    /// From Ann, addressed to the bot.
    pub fn new(room: Room, text: &str) -> Self {
        let (who, mention) = (Who::Ann, room == Room::Group);
        Self { room, who, text: text.into(), mention, thread: None, quote: None, file: None }
    }
}

/// One of the bot's messages.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Seen {
    pub id: String,
    /// What a reader sees: no markup and no escapes.
    pub text: String,
    pub thread: Option<String>,
    pub files: Vec<(String, Vec<u8>)>,
    /// Each label, and what its button carries.
    pub buttons: Vec<(String, String)>,
    pub edits: usize,
    pub pings_room: bool,
}

pub trait Peer: Sized {
    const TYPE: &'static str;
    /// The platform's own, on the text that a reader sees.
    const LIMIT: Option<Limit>;
    /// Where the cases that need no particular room take place.
    const HOME: Room = Room::Direct;

    /// A bot, a person and rooms that no other test uses.
    async fn start() -> Self;

    /// The lines of its `[channels.*]` table, but for `type` and the secrets. Other tables may follow.
    fn settings(&self) -> String;

    /// Each key such as `token_env`, and the secret for it. The first one signs in.
    fn secrets(&self) -> Vec<(&'static str, String)>;

    /// Ann's user id, without `<type>:`.
    fn ann(&self) -> String;

    /// The room's platform id; `None` if the platform has no such room.
    fn chat(&self, room: Room) -> Option<String>;

    /// After each start of the broker, for a peer that must find its port.
    async fn meet(&self, _broker: &crate::harness::Broker, _instance: &str) {}

    /// Returns the platform's id of the message.
    async fn say(&self, said: Said) -> String;

    /// The bot's messages in the room and its threads, oldest first, as they now stand.
    async fn seen(&self, room: Room) -> Vec<Seen>;
}

pub trait Threads: Peer {
    /// A new thread in the group.
    async fn open_thread(&self) -> String;
}

pub trait Buttons: Peer {
    /// Ann clicks the button that carries `payload`. Returns once the platform is satisfied.
    async fn click(&self, room: Room, card: &Seen, payload: &str);
}

pub trait Reactions: Peer {
    /// The bot's, as emoji.
    async fn reactions(&self, message: &str) -> Vec<String>;
}

pub trait Typing: Peer {
    const TYPES_IN: Room = Self::HOME;

    /// How often the bot has been shown as typing.
    async fn typings(&self) -> usize;
}
