//! `nacelle.toml`. Each setting is declared here once, with its default.

mod channels;
mod secrets;

use std::{collections::BTreeMap, net::SocketAddr, num::NonZero, path::PathBuf, time::Duration};

use chrono_tz::Tz;
use nacelle_actors::home::Home;
use nacelle_schema::{
    Code, Result,
    entities::{AgentConfig, Provider},
    ids::check_name,
    keyword,
    link::Api,
    refuse,
};
use serde::Deserialize;
use url::Url;

pub use self::{
    channels::{ChannelKind, ChannelSettings},
    secrets::Secrets,
};

/// The model of an agent that names none.
pub const DEFAULT_MODEL: &str = "default";

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub timezone: Zone,
    pub runtime: RuntimeSettings,
    pub delivery: DeliverySettings,
    pub approvals: ApprovalSettings,
    pub gateway: GatewaySettings,
    pub http: Option<HttpSettings>,
    pub webhooks: WebhookSettings,
    #[serde(deserialize_with = "channels::read_later")]
    pub channels: BTreeMap<String, ChannelSettings>,
    pub models: BTreeMap<String, ModelSettings>,
    /// The `[models.*]` table whose server transcribes voice notes.
    pub transcription_model: Option<String>,
}

/// An IANA time zone, in any letter case.
#[derive(Debug, Clone, Copy, Default, Deserialize, serde::Serialize)]
#[serde(try_from = "String")]
pub struct Zone(pub Tz);

impl Zone {
    /// UTC if it has none that is known.
    pub fn of_this_machine() -> Self {
        iana_time_zone::get_timezone().ok().and_then(|name| name.parse().ok()).unwrap_or_default()
    }
}

impl std::str::FromStr for Zone {
    type Err = nacelle_schema::Error;

    fn from_str(name: &str) -> Result<Self> {
        match Tz::from_str_insensitive(name.trim()) {
            Ok(zone) => Ok(Self(zone)),
            Err(_) => refuse!(Invalid, "unknown time zone {name:?}: use an IANA name, such as Europe/Berlin"),
        }
    }
}

impl TryFrom<String> for Zone {
    type Error = nacelle_schema::Error;

    fn try_from(name: String) -> Result<Self> {
        name.parse()
    }
}

keyword! {
    pub enum RuntimeKind {
        /// Docker or Podman
        Docker = "docker",
        /// Linux namespaces, with nothing to install
        Builtin = "builtin",
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RuntimeSettings {
    pub kind: RuntimeKind,
    pub max_sandboxes: NonZero<usize>,
    /// How many sessions wait open for a sandbox. More wait on disk, which costs no memory.
    pub max_queued: NonZero<usize>,
    pub memory_mb: NonZero<u32>,
    pub max_processes: NonZero<u32>,
    /// Unset: `$DOCKER_HOST`, else the usual socket.
    pub docker_host: Option<String>,
    #[serde(with = "humantime_serde")]
    pub idle_timeout: Duration,
    #[serde(with = "humantime_serde")]
    pub heartbeat_timeout: Duration,
    #[serde(with = "humantime_serde")]
    pub progress_timeout: Duration,
    /// A turn whose sandbox has died twice waits twice this long, then four and eight times.
    #[serde(with = "humantime_serde")]
    pub retry_delay: Duration,
}

impl Default for RuntimeSettings {
    fn default() -> Self {
        Self {
            kind: RuntimeKind::Builtin,
            max_sandboxes: const { NonZero::new(32).unwrap() },
            max_queued: const { NonZero::new(1000).unwrap() },
            memory_mb: const { NonZero::new(2048).unwrap() },
            max_processes: const { NonZero::new(512).unwrap() },
            docker_host: None,
            idle_timeout: Duration::from_secs(10 * 60),
            heartbeat_timeout: Duration::from_secs(60),
            progress_timeout: Duration::from_secs(30 * 60),
            retry_delay: Duration::from_secs(5),
        }
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DeliverySettings {
    #[serde(with = "humantime_serde")]
    pub retry_for: Duration,
}

impl Default for DeliverySettings {
    fn default() -> Self {
        Self { retry_for: Duration::from_secs(24 * 3600) }
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ApprovalSettings {
    #[serde(with = "humantime_serde")]
    pub expire_after: Duration,
}

impl Default for ApprovalSettings {
    fn default() -> Self {
        Self { expire_after: Duration::from_secs(7 * 24 * 3600) }
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GatewaySettings {
    /// More certificate authorities to trust, as PEM. A relative path starts at the home.
    pub ca_file: Option<PathBuf>,
    /// How many entries the audit log keeps of each agent and kind.
    pub audit_entries: NonZero<u32>,
}

impl Default for GatewaySettings {
    fn default() -> Self {
        Self { ca_file: None, audit_entries: const { NonZero::new(10_000).unwrap() } }
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HttpSettings {
    pub listen: SocketAddr,
}

impl Default for HttpSettings {
    fn default() -> Self {
        Self { listen: ([127, 0, 0, 1], 7447).into() }
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct WebhookSettings {
    /// Used only if a channel takes webhooks.
    pub listen: SocketAddr,
}

impl Default for WebhookSettings {
    fn default() -> Self {
        Self { listen: ([127, 0, 0, 1], 7448).into() }
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelSettings {
    pub api: Api,
    /// Unset: the API's own service.
    pub base_url: Option<Url>,
    pub model: String,
    /// Unset for a server that needs no key.
    pub key_env: Option<String>,
    #[serde(default = "default_context_window")]
    pub context_window: u64,
    /// The longest answer. Unset: a quarter of the window, 16,000 at most.
    pub max_tokens: Option<u64>,
    #[serde(default = "default_vision")]
    pub vision: bool,
}

fn default_context_window() -> u64 {
    128_000
}

fn default_vision() -> bool {
    true
}

impl Settings {
    pub fn load(home: &Home) -> Result<Self> {
        let path = home.settings();
        std::fs::read_to_string(&path)
            .map_err(Into::into)
            .and_then(|text| Self::parse(&text))
            .map_err(|error| Code::Invalid.because(format!("{}: {error}", path.display())))
    }

    pub fn parse(text: &str) -> Result<Self> {
        let mut settings: Self =
            toml::from_str(text).map_err(|error| at_line(text, error.span(), error.message()))?;
        settings.channels = channels::read(text)?;
        settings.models.keys().try_for_each(|name| check_name(name))?;
        settings.transcription_model.iter().try_for_each(|name| settings.model(name).map(drop))?;
        if settings.runtime.heartbeat_timeout < Duration::from_secs(1) {
            refuse!(Invalid, "runtime.heartbeat_timeout must be at least \"1s\"");
        }
        Ok(settings)
    }

    pub fn model(&self, name: &str) -> Result<&ModelSettings> {
        self.models.get(name).ok_or_else(|| {
            let known = self.models.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
            let known = if known.is_empty() { "none" } else { &known };
            Code::NotFound.because(format!("nacelle.toml has no [models.{name}] (it has: {known})"))
        })
    }

    /// An agent that names no provider uses a model as soon as one is connected.
    pub fn provider(&self, config: &AgentConfig) -> Provider {
        let has_model = config.model.is_some() || self.models.contains_key(DEFAULT_MODEL);
        config.provider.unwrap_or(if has_model { Provider::Native } else { Provider::Basic })
    }
}

/// The line itself is not shown, since people paste keys into the wrong file.
fn at_line(text: &str, span: Option<std::ops::Range<usize>>, message: &str) -> nacelle_schema::Error {
    let before = span.and_then(|span| text.get(..span.start)).unwrap_or_default();
    Code::Invalid.because(format!("line {}: {}", before.matches('\n').count() + 1, suggest_key(message)))
}

/// Adds the nearest known key to serde's ``unknown field `x`, expected `a` or `b` ``.
pub fn suggest_key(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    let nearest = quoted.next().filter(|_| message.starts_with("unknown field")).and_then(|unknown| {
        let typed = unknown.to_lowercase();
        let nearest = quoted
            .min_by_key(|known| (!known.starts_with(&typed), strsim::damerau_levenshtein(&typed, known)))?;
        Some(format!("unknown key `{unknown}`; the nearest known key is `{nearest}`"))
    });
    nearest.unwrap_or_else(|| message.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_name_the_line_and_the_cause() {
        for (text, expected) in [
            (
                "[runtime]\nkind = \"docker\"\nmax_sandbox = 3",
                "line 3: unknown key `max_sandbox`; the nearest known key is `max_sandboxes`",
            ),
            ("\nTimeZone = \"UTC\"", "line 2: unknown key `TimeZone`; the nearest known key is `timezone`"),
            ("timezone = \"Mars/Base\"", "line 1: unknown time zone"),
            ("[runtime]\nmax_sandboxes = 0", "line 2: invalid value: integer `0`"),
            ("[models.a]\napi = \"openai\"", "missing field `model`"),
            (
                "[channels.a]\ntype = \"telegram\"\n\ntoken = \"X\"",
                "line 4: unknown key `token`; the nearest known key is `token_env`",
            ),
            (
                "[channels.slack]\nenable = false",
                "line 2: unknown key `enable`; the nearest known key is `enabled`",
            ),
            (
                "[channels.a]\ntype = \"telegraph\"",
                "line 2: channel a needs a `type` that is one of: telegram",
            ),
            ("\n[channels.http]\ntype = \"slack\"", "line 2: http is one of the broker's own channels"),
            (
                "[channels.discord]\napi_url = \"ftp://x.test\"",
                "line 2: the address must start with https://",
            ),
            ("transcription_model = \"whisper\"", "no [models.whisper]"),
        ] {
            let error = Settings::parse(text).unwrap_err().message;
            assert!(error.contains(expected), "{text:?} gave {error:?}");
        }
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let text = "\u{feff}timezone = \"europe/berlin\"\r\n\r\n[runtime]\r\nkind = \"Docker\"\r\nidle_timeout = \"90s\"\r\n";
        let settings = Settings::parse(text).unwrap();
        assert_eq!((settings.timezone.0, settings.runtime.kind), (Tz::Europe__Berlin, RuntimeKind::Docker));
        assert_eq!(settings.runtime.idle_timeout, Duration::from_secs(90));
    }
}
