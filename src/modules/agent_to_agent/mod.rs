//! Agent to agent: messages with a return path, the limit on chains, per-pair approval, and agents
//! that create agents.

mod create;
mod messages;
mod policies;
mod store;

use nacelle_actors::{envelope::TO_AGENT, registry::hook};

use crate::app::{App, Module};

pub const MODULE: Module = Module {
    commands: policies::declare,
    install: |app, registry, extensions| {
        registry.actions.insert(TO_AGENT, hook(app, messages::send));
        registry.actions.insert(create::ACTION, hook(app, create::ask));
        extensions.approval_handlers.insert(messages::ACTION, hook(app, messages::release));
        extensions.approval_handlers.insert(create::ACTION, hook(app, create::apply));
        registry.housekeeping.push(hook(app, |app: App, ()| {
            let now = app.hub.clock.now();
            app.hub.central.write_lazily(move |db| store::prune_chains(db, now))
        }));
    },
};
