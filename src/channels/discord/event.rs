//! Reading messages and clicks as events.

use dashmap::DashMap;
use nacelle_actors::{
    adapter::{Class, Click, Enclosure, Event, Failure},
    channel::Intake,
};
use nacelle_schema::message::Quote;
use reqwest::Method;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use url::Url;

use super::{Discord, message_id};

const MAX_KNOWN: usize = 5000;
/// The types of message that a person writes.
const DEFAULT: u32 = 0;
const REPLY: u32 = 19;
const DIRECT_CHANNEL: u32 = 1;
const THREADS: std::ops::RangeInclusive<u32> = 10..=12;
/// Answers a click and changes nothing.
const DEFERRED_UPDATE: u32 = 6;

/// What messages do not say, by id.
#[derive(Default)]
pub struct Known {
    channels: DashMap<String, Channel>,
    roles: DashMap<String, Role>,
}

#[derive(Clone, Deserialize)]
struct Channel {
    #[serde(rename = "type")]
    kind: u32,
    name: Option<String>,
    parent_id: Option<String>,
    guild_id: Option<String>,
}

#[derive(Clone, Deserialize)]
struct Role {
    #[serde(default)]
    tags: Value,
}

#[derive(Deserialize)]
pub struct Message {
    pub id: String,
    pub channel_id: String,
    #[serde(rename = "type")]
    kind: u32,
    author: User,
    webhook_id: Option<String>,
    #[serde(flatten)]
    content: Content,
    #[serde(default)]
    mentions: Vec<User>,
    #[serde(default)]
    mention_roles: Vec<String>,
    referenced_message: Option<Box<Message>>,
    /// What it forwards.
    #[serde(default)]
    message_snapshots: Vec<Snapshot>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Content {
    content: String,
    attachments: Vec<Attachment>,
}

#[derive(Deserialize)]
struct Snapshot {
    message: Content,
}

#[derive(Deserialize)]
struct Attachment {
    id: String,
    filename: String,
    title: Option<String>,
    content_type: Option<String>,
    url: Url,
}

#[derive(Deserialize)]
struct User {
    id: String,
    username: String,
    global_name: Option<String>,
    #[serde(default)]
    bot: bool,
}

impl User {
    fn name(&self) -> &str {
        self.global_name.as_ref().unwrap_or(&self.username)
    }
}

impl Attachment {
    /// Discord reduces a file's name to ASCII, and keeps the stem as it was in the title.
    fn name(&self) -> String {
        match (&self.title, self.filename.rsplit_once('.')) {
            (Some(title), Some((_, extension))) if !title.ends_with(extension) => {
                format!("{title}.{extension}")
            }
            (title, _) => title.as_ref().unwrap_or(&self.filename).clone(),
        }
    }
}

impl Message {
    fn attachments(&self) -> impl Iterator<Item = &Attachment> {
        let forwarded = self.message_snapshots.iter().map(|snapshot| &snapshot.message);
        [&self.content].into_iter().chain(forwarded).flat_map(|content| &content.attachments)
    }

    pub fn address_of(&self, attachment: &str) -> Option<&Url> {
        self.attachments().find(|known| known.id == attachment).map(|known| &known.url)
    }

    /// Without a leading mention of the bot, and with names for the others.
    fn text(&self, calls: &[String]) -> String {
        let written = self.content.content.replace("<@!", "<@");
        let unaddressed = calls.iter().find_map(|call| written.strip_prefix(call)).map(str::trim_start);
        let text = unaddressed.filter(|rest| !rest.is_empty()).unwrap_or(&written).to_owned();
        let named = |text: String, user: &User| {
            text.replace(&format!("<@{}>", user.id), &format!("@{}", user.name()))
        };
        self.mentions.iter().fold(text, named)
    }

    fn quote(&self) -> Option<Quote> {
        let replied = self
            .referenced_message
            .as_ref()
            .map(|replied| Quote { sender: Some(replied.author.name().to_owned()), text: replied.text(&[]) });
        let forwarded = self.message_snapshots.first().map(|snapshot| snapshot.message.content.clone());
        replied.or(forwarded.map(|text| Quote { sender: None, text }))
    }
}

impl Discord {
    /// `None` for what the bot may not see.
    async fn look_up<T: Clone + DeserializeOwned>(
        &self,
        known: &DashMap<String, T>,
        path: &[&str],
    ) -> Result<Option<T>, Failure> {
        let key = path.join("/");
        if let Some(found) = known.get(&key) {
            return Ok(Some(found.clone()));
        }
        let found: T = match self.api.get(path).await {
            Ok(found) => found,
            Err(failure) if matches!(failure.class, Class::Transient { .. }) => return Err(failure),
            // Not remembered, since a permission can be given at any time.
            Err(failure) => {
                tracing::warn!("cannot look up {key}: {failure}");
                return Ok(None);
            }
        };
        if known.len() >= MAX_KNOWN {
            known.clear();
        }
        known.insert(key, found.clone());
        Ok(Some(found))
    }

    /// An event with only its place and its sender, and the place's server.
    async fn placed(&self, id: &str, sender: &User) -> Result<Option<(Event, Option<String>)>, Failure> {
        let Some(channel) = self.look_up(&self.known.channels, &["channels", id]).await? else {
            return Ok(None);
        };
        let (chat, thread, chat_name) = match channel.parent_id.filter(|_| THREADS.contains(&channel.kind)) {
            Some(parent) => {
                let name = self
                    .look_up(&self.known.channels, &["channels", &parent])
                    .await?
                    .and_then(|parent| parent.name);
                (parent, Some(id.to_owned()), name)
            }
            None => (id.to_owned(), None, channel.name),
        };
        let (direct, sender_name) = (channel.kind == DIRECT_CHANNEL, Some(sender.name().to_owned()));
        let event = Event {
            chat,
            thread,
            chat_name,
            direct,
            sender: sender.id.clone(),
            sender_name,
            ..Event::default()
        };
        Ok(Some((event, channel.guild_id)))
    }

    /// `None` for what no person has said.
    pub(super) async fn said(&self, message: Message, bot: &str) -> Result<Option<Event>, Failure> {
        if message.author.bot || message.webhook_id.is_some() || ![DEFAULT, REPLY].contains(&message.kind) {
            return Ok(None);
        }
        let Some((place, guild)) = self.placed(&message.channel_id, &message.author).await? else {
            return Ok(None);
        };
        let mut calls =
            Vec::from_iter(message.mentions.iter().any(|user| user.id == bot).then(|| format!("<@{bot}>")));
        // A bot has a role of the same name, and people pick that as often as the bot.
        for id in &message.mention_roles {
            let role = self
                .look_up(&self.known.roles, &["guilds", guild.as_deref().unwrap_or("0"), "roles", id])
                .await?;
            calls.extend(role.filter(|role| role.tags["bot_id"] == bot).map(|_| format!("<@&{id}>")));
        }
        let answers_bot = message.referenced_message.as_ref().is_some_and(|replied| replied.author.id == bot);
        let id = message_id(&message.channel_id, &message.id);
        let enclosure = |file: &Attachment| Enclosure {
            name: file.name(),
            media_type: file.content_type.clone(),
            reference: format!("{id}/{}", file.id),
        };
        let (text, quote, attachments) =
            (message.text(&calls), message.quote(), message.attachments().map(enclosure).collect());
        let event =
            Event { id, text, quote, attachments, mention: answers_bot || !calls.is_empty(), ..place };
        Ok(Some(event).filter(|event| event.bytes() > 0))
    }

    pub(super) async fn store_click(&self, intake: &Intake, interaction: Value) -> Result<(), Failure> {
        let field = |name: &str| interaction[name].as_str();
        let user = interaction.pointer("/member/user").unwrap_or(&interaction["user"]);
        let click = interaction["data"]["custom_id"].as_str().and_then(Click::typed);
        let (Some(id), Some(token), Some(channel), Ok(user), Some(_)) =
            (field("id"), field("token"), field("channel_id"), User::deserialize(user), &click)
        else {
            intake.skipped("an interaction that is no click on a card");
            return Ok(());
        };
        let place = self.placed(channel, &user).await?;
        intake.hand_over(place.map(|(place, _)| Event { id: format!("click:{id}"), click, ..place })).await?;
        let (path, answer) = (["interactions", id, token, "callback"], json!({ "type": DEFERRED_UPDATE }));
        // It only stops the button's spinner, and is refused after three seconds.
        let _ = self.api.call(Method::POST, &path, |request| request.json(&answer)).await;
        Ok(())
    }
}
