//! The one place that wires the core, the runtime, the channels and the modules together.

mod crash_loop;
mod lock;

use std::{
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use nacelle_actors::{Duty, Hub, Tuning, home::Home, registry::Registry, runtime::Runtime};
use nacelle_schema::{Clock, Result};

pub use self::{crash_loop::CrashLoop, lock::Lock};
use crate::{
    app::{App, Extensions, Module, Shared},
    channels::{self, terminal::Terminal},
    command::Commands,
    config::{Secrets, Settings},
    gateway::Gateway,
    http,
    link::LinkServer,
    modules, runtimes,
    socket::SocketServer,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// `ncl serve`.
    Serve,
    /// For as long as `ncl chat` runs: no channel but the terminal.
    Terminal,
    /// For one command: it listens nowhere, starts no sandbox and fires no timer.
    OneCommand,
}

pub struct Options {
    pub home: Home,
    pub mode: Mode,
    pub clock: Clock,
    /// The binary that sandboxes run.
    pub ncl: PathBuf,
    /// In place of the one that the settings name.
    pub runtime: Option<Arc<dyn Runtime>>,
    pub modules: Vec<Module>,
}

impl Options {
    pub fn new(home: Home, mode: Mode) -> Result<Self> {
        Ok(Self {
            home,
            mode,
            clock: Clock::default(),
            ncl: std::env::current_exe()?,
            runtime: None,
            modules: modules::all(),
        })
    }
}

pub struct Broker {
    pub app: App,
    mode: Mode,
    socket: Option<SocketServer>,
    _lock: Lock,
}

impl Broker {
    /// Call on an actix system. When this returns, the broker is ready.
    pub fn start(options: Options, lock: Lock) -> Result<Self> {
        let Options { home, mode, clock, ncl, runtime, modules } = options;
        let (settings, secrets) = (Arc::new(Settings::load(&home)?), Arc::new(Secrets::load(&home)?));
        raise_descriptor_limit();
        let listener = settings.http.as_ref().filter(|_| mode == Mode::Serve).map(http::bind).transpose()?;
        let address = listener.as_ref().map(|listener| listener.local_addr()).transpose()?;
        let runtime = runtime.unwrap_or_else(|| runtimes::open(&settings.runtime, &home, &ncl));
        let duty = if mode == Mode::OneCommand { Duty::OnRequest } else { Duty::Full };

        let app = Hub::start(home, clock, tuning(&settings), duty, |hub| {
            let app = App(Arc::new(Shared {
                hub: hub.clone(),
                commands: Commands::of(&modules),
                terminal: Terminal::start(hub)?,
                gateway: Gateway::new(hub, settings.clone(), secrets.clone()),
                http: address,
                webhooks: channels::webhook::Listener::new(settings.webhooks.listen),
                extensions: OnceLock::new(),
                settings,
                secrets,
            }));
            let mut registry = Registry::new(Arc::new(LinkServer::new(app.clone(), runtime)));
            let mut extensions = Extensions::default();
            app.terminal.install(&mut registry);
            if mode == Mode::Serve {
                channels::start(&app);
            }
            if let Some(listener) = listener {
                let routes = channels::http::start(&app, &mut registry)?;
                http::serve(&app, listener, routes)?;
            }
            modules.iter().for_each(|module| (module.install)(&app, &mut registry, &mut extensions));
            app.extensions.get_or_init(|| extensions);
            Ok((registry, app))
        })?;
        let socket = (mode != Mode::OneCommand).then(|| SocketServer::start(&app)).transpose()?;
        Ok(Self { app, mode, socket, _lock: lock })
    }

    pub async fn stop(self) {
        if let Some(socket) = self.socket {
            // Another terminal may have found this broker, and has no other.
            socket.close(self.mode == Mode::Terminal).await;
        }
        self.app.hub.stop().await;
    }
}

fn tuning(settings: &Settings) -> Tuning {
    let runtime = &settings.runtime;
    Tuning {
        max_sandboxes: runtime.max_sandboxes.get(),
        max_queued: runtime.max_queued.get(),
        idle_timeout: runtime.idle_timeout,
        heartbeat_timeout: runtime.heartbeat_timeout,
        progress_timeout: runtime.progress_timeout,
        retry_delay: runtime.retry_delay,
        delivery_retry_for: settings.delivery.retry_for,
    }
}

/// Each live session holds two descriptors, and each sandbox a few more.
fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let limit = getrlimit(Resource::Nofile);
    // macOS reports no maximum, but refuses more than this.
    let current = limit.maximum.or(Some(10_240));
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current, ..limit }) {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
}
