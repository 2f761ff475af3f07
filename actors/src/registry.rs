//! Where modules plug in. The core runs with any entry left out.

use std::{collections::HashMap, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};
use nacelle_schema::{Result, entities::Session};
use serde_json::Value;
use uuid::Uuid;

use crate::{
    adapter::Click,
    container::Launcher,
    drainer::Posting,
    envelope::Origin,
    policy::engage::Gates,
    router::{Inbound, Receipt, Request},
};

pub type Hook<In, Out = ()> = Arc<dyn Fn(In) -> BoxFuture<'static, Result<Out>> + Send + Sync>;

/// A hook that ends routing by giving a receipt.
pub type Claim<In> = Hook<In, Option<Receipt>>;

/// Makes a hook of an async function whose first argument is `context`.
pub fn hook<C, In, Out, F, Fut>(context: &C, run: F) -> Hook<In, Out>
where
    C: Clone + Send + Sync + 'static,
    F: Fn(C, In) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<Out>> + Send + 'static,
{
    let context = context.clone();
    Arc::new(move |input| run(context.clone(), input).boxed())
}

pub struct Registry {
    pub launcher: Arc<dyn Launcher>,
    /// In order, before routing. The first to give a receipt claims the message.
    pub interceptors: Vec<Claim<Arc<Inbound>>>,
    /// The same, for a card's answer, whether clicked or typed.
    pub responses: Vec<Claim<(Arc<Inbound>, Click)>>,
    pub gates: Gates,
    /// A stranger engaged an agent, or addressed the bot in a chat with no wiring. True if someone
    /// is now being asked to let the message in.
    pub access_request: Option<Hook<Request, bool>>,
    /// Outgoing system actions, by name. One can run again after a crash, so it records its id in
    /// the transaction of its effect. An `Unavailable` error is retried; any other is final.
    pub actions: HashMap<&'static str, Hook<Action>>,
    /// Before each attempt to post to a chat.
    pub before_delivery: Vec<Hook<Arc<Posting>>>,
    /// Handlers of timers by kind, given the timer's key. One can run again after a crash or an error.
    pub timers: HashMap<&'static str, Hook<String>>,
    /// Hourly.
    pub housekeeping: Vec<Hook<()>>,
}

impl Registry {
    pub fn new(launcher: Arc<dyn Launcher>) -> Self {
        Self {
            launcher,
            interceptors: Vec::new(),
            responses: Vec::new(),
            gates: Gates::default(),
            access_request: None,
            actions: HashMap::new(),
            before_delivery: Vec::new(),
            timers: HashMap::new(),
            housekeeping: Vec::new(),
        }
    }
}

pub struct Action {
    /// The same on every attempt, and unique across sessions.
    pub id: Uuid,
    pub session: Arc<Session>,
    /// Of the row that was being answered.
    pub origin: Option<Origin>,
    pub args: Value,
}
