//! Where modules plug in. The core runs with any entry left out.

use std::{collections::HashMap, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};
use nacelle_schema::{
    Result,
    entities::{Session, Wiring},
    message::{Echo, Row},
};
use serde_json::Value;
use uuid::Uuid;

use crate::{
    adapter::Click,
    container::Launcher,
    drainer::Posting,
    envelope::Origin,
    policy::engage::Gates,
    router::{Inbound, Receipt, Request},
    store::incoming::NewRow,
};

pub type Hook<In, Out = ()> = Arc<dyn Fn(In) -> BoxFuture<'static, Result<Out>> + Send + Sync>;

/// A hook that ends routing by giving a receipt.
pub type Claim<In> = Hook<In, Option<Receipt>>;

/// Looks at a chat's message without copying it, and returns what to do once it is stored, if anything.
pub type FollowUp = Box<dyn Fn(&Wiring, &NewRow) -> Option<BoxFuture<'static, Result<()>>> + Send + Sync>;

/// Given a session, and the origin and first row of its next turn, returns how to fetch what was said
/// outside the session, if there can be any.
pub type Overhear =
    Box<dyn Fn(&Session, &Origin, &Row) -> Option<BoxFuture<'static, Result<Vec<Echo>>>> + Send + Sync>;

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
    /// Not for a duplicate. The message is safe by then, so an error is only logged.
    pub after_store: Option<FollowUp>,
    /// After an error the turn goes ahead without.
    pub before_turn: Option<Overhear>,
    /// Outgoing system actions, by name. One can run again after a crash, so it records its id in
    /// the transaction of its effect. An `Unavailable` error is retried; any other is final.
    pub actions: HashMap<&'static str, Hook<Action>>,
    /// Before each attempt to post to a chat.
    pub before_delivery: Vec<Hook<Arc<Posting>>>,
    /// Once the chat has all of it. One can run again after a crash, and an error is only logged.
    pub after_delivery: Vec<Hook<Arc<Posting>>>,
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
            after_store: None,
            before_turn: None,
            actions: HashMap::new(),
            before_delivery: Vec::new(),
            after_delivery: Vec::new(),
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
