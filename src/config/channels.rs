//! `[channels.<instance>]`. A table's `type` decides which other keys it may have.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use nacelle_schema::{Result, ids::check_name};
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, IgnoredAny},
};
use toml::{
    Spanned,
    de::{DeTable, DeValue, ValueDeserializer},
};

use super::at_line;
use crate::channels::{KINDS, Platform};

/// The instances of the broker's own channels.
const RESERVED: [&str; 2] = ["cli", "http"];
const COMMON_KEYS: [&str; 4] = ["type", "enabled", "streaming", "pace"];

type Read = fn(ValueDeserializer<'_>) -> Result<Arc<dyn Platform>, toml::de::Error>;

/// A value of `type`, and how to read the keys that go with it.
pub struct ChannelKind {
    name: &'static str,
    read: Read,
}

impl ChannelKind {
    pub const fn of<P: Platform + DeserializeOwned + 'static>(name: &'static str) -> Self {
        Self { name, read: |keys| Ok(Arc::new(P::deserialize(keys)?)) }
    }
}

#[derive(Debug, Clone)]
pub struct ChannelSettings {
    pub channel_type: &'static str,
    pub enabled: bool,
    /// Whether replies are shown while they are written, where the platform can.
    pub streaming: bool,
    /// The time between messages in one chat. Unset: what the platform asks for.
    pub pace: Option<Duration>,
    pub platform: Arc<dyn Platform>,
}

#[derive(Deserialize)]
struct Common {
    #[serde(rename = "type")]
    channel_type: Option<Spanned<String>>,
    enabled: Option<bool>,
    streaming: Option<bool>,
    #[serde(default, with = "humantime_serde")]
    pace: Option<Duration>,
}

/// Serde's tagged enums forget the line of each key, so [`read`] makes a pass of its own.
pub(super) fn read_later<'de, D: Deserializer<'de>>(
    tables: D,
) -> Result<BTreeMap<String, ChannelSettings>, D::Error> {
    BTreeMap::<String, BTreeMap<String, IgnoredAny>>::deserialize(tables).map(|_| BTreeMap::new())
}

pub(super) fn read(text: &str) -> Result<BTreeMap<String, ChannelSettings>> {
    let root = DeTable::parse(text).map_err(|error| at_line(text, error.span(), error.message()))?;
    let tables = root.get_ref().get("channels").and_then(|tables| tables.get_ref().as_table());
    let entry = |(name, table): (&Spanned<_>, &Spanned<DeValue<'_>>)| {
        let instance = ToString::to_string(name.get_ref());
        let refuse = |why: &str| at_line(text, Some(name.span()), why);
        check_name(&instance).map_err(|error| refuse(&error.message))?;
        if RESERVED.iter().any(|reserved| instance.eq_ignore_ascii_case(reserved)) {
            return Err(refuse(&format!(
                "{instance} is one of the broker's own channels: choose another name"
            )));
        }
        let settings = read_one(text, &instance, table.clone())?;
        Ok((instance, settings))
    };
    tables.into_iter().flatten().map(entry).collect()
}

fn read_one(text: &str, instance: &str, mut table: Spanned<DeValue<'_>>) -> Result<ChannelSettings> {
    let header = table.span();
    let located = |error: toml::de::Error| {
        let mut message = error.message().to_owned();
        if message.starts_with("unknown field") {
            message.extend(COMMON_KEYS.map(|key| format!(", `{key}`")));
        }
        at_line(text, error.span().or(Some(header.clone())), &message)
    };
    let common = Common::deserialize(ValueDeserializer::from(table.clone())).map_err(located)?;
    let (name, span) = match &common.channel_type {
        Some(name) => (name.get_ref().trim(), name.span()),
        None => (instance, header.clone()),
    };
    let kind = KINDS.iter().find(|kind| kind.name.eq_ignore_ascii_case(name)).ok_or_else(|| {
        let known = KINDS.iter().map(|kind| kind.name).collect::<Vec<_>>().join(", ");
        at_line(text, Some(span), &format!("channel {instance} needs a `type` that is one of: {known}"))
    })?;
    if common.pace.is_some_and(|pace| pace > Duration::from_secs(3600)) {
        return Err(at_line(text, Some(header), "`pace` can be at most \"1h\""));
    }
    if let DeValue::Table(keys) = table.get_mut() {
        COMMON_KEYS.into_iter().for_each(|key| drop(keys.remove(key)));
    }
    Ok(ChannelSettings {
        channel_type: kind.name,
        enabled: common.enabled.unwrap_or(true),
        streaming: common.streaming.unwrap_or(true),
        pace: common.pace,
        platform: (kind.read)(table.into()).map_err(located)?,
    })
}
