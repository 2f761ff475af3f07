//! Starting the channels that the settings name.

use std::{fmt::Debug, path::PathBuf, sync::Arc};

use async_trait::async_trait;
use nacelle_actors::{
    adapter::{Adapter, Capabilities, Failure, Pace, Part},
    channel::Intake,
};
use nacelle_schema::{Result, refuse};
use secrecy::{ExposeSecret, SecretString};

use super::{state::State, web::Web};
use crate::app::App;

/// The keys of a `[channels.*]` table that belong to its `type`.
pub trait Platform: Debug + Send + Sync {
    /// Does no I/O, so that it delays no start. An error shows in `ncl status`.
    fn open(&self, site: &mut Site<'_>) -> Result<Arc<dyn Adapter>>;

    /// For a `type` that stands for many platforms, whose users must not pass for each other.
    fn channel_type<'a>(&'a self, _instance: &'a str) -> Option<&'a str> {
        None
    }
}

/// What one instance gets from the broker.
pub struct Site<'a> {
    pub app: &'a App,
    pub instance: &'a str,
    secrets: Vec<SecretString>,
}

impl Site<'_> {
    /// The value of the variable that a setting such as `token_env` names.
    pub fn secret(&mut self, variable: &str) -> Result<SecretString> {
        let is_name = !variable.is_empty() && variable.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        if !is_name {
            // What stands there may be the secret itself, so it is not shown.
            refuse!(Invalid, "a key that ends in _env takes the name of a variable in .env, not the secret");
        }
        let secret = SecretString::from(self.app.secrets.get(variable)?.expose_secret().trim());
        self.secrets.push(secret.clone());
        Ok(secret)
    }

    /// A client whose errors hide every secret that has been read so far.
    pub fn web(&self) -> Web {
        Web::new(self.app.gateway.trust.clone(), self.secrets.clone())
    }

    /// The instance's own folder, which may not exist yet.
    pub fn folder(&self) -> PathBuf {
        self.app.hub.home.channels().join(self.instance)
    }

    pub fn state<T>(&self) -> State<T> {
        State::in_folder(self.folder())
    }
}

pub fn start(app: &App) {
    for (instance, settings) in app.settings.channels.iter().filter(|(_, settings)| settings.enabled) {
        let opened = settings.platform.open(&mut Site { app, instance, secrets: Vec::new() });
        let adapter = opened.unwrap_or_else(|error| Arc::new(Unopened(Failure::permanent(error))));
        let declared = adapter.capabilities();
        let capabilities = Capabilities {
            stream: declared.stream.filter(|_| settings.streaming),
            pace: settings.pace.map(Pace::per_chat).or(declared.pace),
            ..declared
        };
        let channel_type = settings.platform.channel_type(instance).unwrap_or(settings.channel_type);
        app.hub.add_channel_with(instance, channel_type, capabilities, adapter);
    }
}

/// Stands in for an adapter that could not be made, so that its replies wait and its cause is shown.
struct Unopened(Failure);

#[async_trait]
impl Adapter for Unopened {
    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    async fn run(&self, _: Intake) -> Failure {
        self.0.clone()
    }

    async fn deliver(&self, _: Part) -> Result<String, Failure> {
        Err(Failure::transient(&self.0))
    }
}
