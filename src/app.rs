//! What commands and modules work with: the core, the settings, and what other modules registered.

use std::{
    collections::HashMap,
    net::SocketAddr,
    ops::Deref,
    sync::{Arc, OnceLock},
};

use nacelle_actors::{
    Hub,
    registry::{Hook, Registry},
};

use crate::{
    channels::{terminal::Terminal, webhook},
    command::{Commands, Held},
    config::{Secrets, Settings},
    gateway::Gateway,
    modules::approvals::{Applied, Approval},
};

#[derive(Clone)]
pub struct App(pub(crate) Arc<Shared>);

pub struct Shared {
    pub hub: Hub,
    pub settings: Arc<Settings>,
    pub secrets: Arc<Secrets>,
    pub gateway: Gateway,
    pub commands: Commands,
    pub terminal: Terminal,
    /// Where the HTTP server listens, if it does.
    pub http: Option<SocketAddr>,
    pub webhooks: Arc<webhook::Listener>,
    pub(crate) extensions: OnceLock<Extensions>,
}

impl Deref for App {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl App {
    pub fn extensions(&self) -> &Extensions {
        self.extensions.get().expect("modules are installed before anything is served")
    }
}

/// The extension points that the core does not know of.
#[derive(Default)]
pub struct Extensions {
    /// Asks a person about an agent's command, and returns the request's id.
    pub command_approval: Option<Hook<Held, String>>,
    /// By action. One is called for a denial too, and can be called again after a crash.
    pub approval_handlers: HashMap<&'static str, Hook<Approval, Applied>>,
}

/// A feature: a folder under `modules/`, and one line in its list.
#[derive(Clone, Copy)]
pub struct Module {
    /// Runs in the command line too, with no broker.
    pub commands: fn(&mut Commands),
    pub install: fn(&App, &mut Registry, &mut Extensions),
}
