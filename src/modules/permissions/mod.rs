//! Permissions: whom a chat admits, asking about strangers and new chats, and pairing the first owner.

mod pairing;
mod requests;
mod store;

use nacelle_actors::{
    policy::engage::{Gates, Standing},
    registry::hook,
};
use nacelle_schema::entities::{SenderScope, UnknownSenderPolicy};

use crate::app::Module;

pub const GATES: Gates = Gates {
    access: Some(|chat, standing| {
        chat.unknown_sender_policy == UnknownSenderPolicy::Public || standing != Standing::Stranger
    }),
    sender_scope: Some(|wiring, standing| {
        wiring.sender_scope == SenderScope::All || standing != Standing::Stranger
    }),
};

pub const MODULE: Module = Module {
    commands: pairing::declare,
    install: |app, registry, extensions| {
        registry.gates = GATES;
        registry.access_request = Some(hook(app, requests::ask));
        registry.interceptors.push(hook(&pairing::Pairing::new(app), pairing::Pairing::intercept));
        extensions.approval_handlers.insert(requests::SENDER, hook(app, requests::admit_sender));
        extensions.approval_handlers.insert(requests::CHAT, hook(app, requests::connect_chat));
    },
};
