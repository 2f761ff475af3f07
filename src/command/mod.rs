//! Commands, declared once. A [`Verb`] gives the command line its flags and help, the socket its
//! checking of arguments, and a sandbox its permission.

mod audience;
mod call;

use futures_util::{FutureExt, future::BoxFuture};
use nacelle_actors::{Peer, home::Home};
use nacelle_schema::{Code, Result, entities::CliScope, refuse, socket::Request, text::preview};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::sync::mpsc;

pub use self::{
    audience::Audience,
    call::{Call, Caller, Named, no_such},
};
use crate::{
    app::{App, Module},
    config::suggest_key,
    resources,
};

/// Which agents may run a verb.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Operator,
    /// Those with `cli_scope` `global`.
    Global,
    /// Any, and one with `cli_scope` `group` sees only its own.
    Own,
}

/// Who must agree before an agent's change is made.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Consent {
    Nobody,
    AgentAdmin,
    /// The change reaches beyond the agent.
    GlobalAdmin,
}

type Handler = Box<dyn Fn(Call, Value) -> Result<BoxFuture<'static, Result<Value>>> + Send + Sync>;

/// Given the home, which may not exist, and the arguments.
type Standalone = fn(Option<&Home>, Value) -> Result<Value>;

pub struct Verb {
    /// Its words, such as `groups config get`.
    pub path: &'static str,
    /// Unset for a verb that only other commands call.
    pub about: Option<&'static str>,
    pub example: &'static str,
    /// The fields that a table shows. Empty: all.
    pub columns: &'static [&'static str],
    /// Shown when no `ncl serve` is running.
    pub offline_note: Option<&'static str>,
    /// The argument that is read from standard input, and so shows in no process list or history.
    pub piped: Option<&'static str>,
    /// What the operator's command line runs in place of a call to a broker.
    pub standalone: Option<Standalone>,
    pub flags: fn(clap::Command) -> clap::Command,
    pub parse: fn(&clap::ArgMatches) -> Result<Value>,
    reach: Reach,
    consent: Consent,
    handler: Handler,
}

impl Verb {
    /// The flags of an example that needs some.
    pub fn example(&mut self, arguments: &'static str) -> &mut Self {
        self.example = arguments;
        self
    }

    pub fn columns(&mut self, columns: &'static [&'static str]) -> &mut Self {
        self.columns = columns;
        self
    }

    pub fn reach(&mut self, reach: Reach) -> &mut Self {
        self.reach = reach;
        self
    }

    pub fn consent(&mut self, consent: Consent) -> &mut Self {
        self.consent = consent;
        self
    }

    pub fn offline_note(&mut self, note: &'static str) -> &mut Self {
        self.offline_note = Some(note);
        self
    }

    pub fn piped(&mut self, argument: &'static str) -> &mut Self {
        self.piped = Some(argument);
        self
    }

    pub fn standalone(&mut self, run: Standalone) -> &mut Self {
        self.standalone = Some(run);
        self
    }

    pub fn hidden(&mut self) -> &mut Self {
        self.about = None;
        self
    }
}

#[derive(Default)]
pub struct Commands {
    /// Each resource's words and description.
    pub resources: Vec<(&'static str, &'static str)>,
    pub verbs: Vec<Verb>,
}

impl Commands {
    pub fn of(modules: &[Module]) -> Self {
        let mut commands = Self::default();
        resources::declare(&mut commands);
        modules.iter().for_each(|module| (module.commands)(&mut commands));
        commands
    }

    pub fn resource(&mut self, path: &'static str, about: &'static str) {
        self.resources.push((path, about));
    }

    /// The verb is the operator's alone until [`Verb::reach`] says otherwise. Its arguments are a struct
    /// made with [`crate::arguments!`].
    pub fn verb<A, T, F, Fut>(&mut self, path: &'static str, about: &'static str, run: F) -> &mut Verb
    where
        A: clap::Args + Serialize + DeserializeOwned,
        T: Serialize,
        F: Fn(Call, A) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<T>> + Send + 'static,
    {
        let handler = move |call, args: Value| {
            let args = if args.is_null() { Value::Object(Default::default()) } else { args };
            let args = serde_json::from_value(args)
                .map_err(|error| Code::Usage.because(suggest_key(&error.to_string())))?;
            Ok(run(call, args).map(|data| Ok(serde_json::to_value(data?)?)).boxed())
        };
        self.verbs.push(Verb {
            path,
            about: Some(about),
            example: "",
            columns: &[],
            offline_note: None,
            piped: None,
            standalone: None,
            flags: A::augment_args,
            parse: |matches| {
                let args =
                    A::from_arg_matches(matches).map_err(|error| Code::Usage.because(error.to_string()))?;
                Ok(serde_json::to_value(args)?)
            },
            reach: Reach::Operator,
            consent: Consent::AgentAdmin,
            handler: Box::new(handler),
        });
        self.verbs.last_mut().expect("just pushed")
    }

    pub fn find(&self, path: &str) -> Result<&Verb> {
        self.verbs.iter().find(|verb| verb.path == path).ok_or_else(|| {
            Code::Usage.because(format!("unknown command {:?}: `ncl --help` lists them", preview(path, 80)))
        })
    }
}

/// A verb's arguments: flags on the command line, and a JSON object on the socket.
#[macro_export]
macro_rules! arguments {
    ($($item:item)+) => {$(
        #[derive(Debug, clap::Args, serde::Serialize, serde::Deserialize)]
        #[serde(deny_unknown_fields)]
        $item
    )+};
}

arguments! {
    pub struct Nothing {}

    pub struct ById {
        /// Its id, as `list` shows it
        pub id: String,
    }

    pub struct ByGroup {
        /// Only this agent's, by id or folder
        #[arg(long, alias = "agent-group", alias = "agent-group-id")]
        pub group: Option<String>,
    }
}

/// An agent's command that is valid, and waits for a person's consent.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Held {
    pub peer: Peer,
    pub request: Request,
    pub needs_global_admin: bool,
}

/// `events` takes what a streaming command sends before its result.
pub async fn run(
    app: &App,
    caller: Caller,
    request: Request,
    events: Option<mpsc::Sender<Value>>,
) -> Result<Value> {
    let verb = app.commands.find(&request.command)?;
    let Caller::Agent { peer, approved } = caller else {
        return (verb.handler)(Call::by_operator(app, events), request.args)?.await;
    };
    let scope = app.hub.directory.agent(&peer.agent)?.config.cli_scope;
    match (scope, verb.reach) {
        (CliScope::Disabled, _) => {
            refuse!(Forbidden, "this agent's cli_scope is disabled: ask the operator to run it")
        }
        (_, Reach::Operator) => {
            refuse!(Forbidden, "`ncl {}` is the operator's alone: ask them to run it", verb.path)
        }
        (CliScope::Group, Reach::Global) => refuse!(
            NotFound,
            "`ncl {}` is not found in this agent's scope, which is its own config, sessions, tasks, destinations and members",
            verb.path
        ),
        (CliScope::Group | CliScope::Global, _) => {}
    }
    let may_change = approved || verb.consent == Consent::Nobody;
    let call = Call::by_agent(app, peer.clone(), scope, may_change, &request)?;
    match ((verb.handler)(call, request.args.clone())?.await, &app.extensions().command_approval) {
        (Err(error), Some(ask)) if error.code == Code::ApprovalPending => {
            let needs_global_admin = scope == CliScope::Global || verb.consent == Consent::GlobalAdmin;
            let id = ask(Held { peer, request, needs_global_admin }).await?;
            refuse!(
                ApprovalPending,
                "an admin has been asked to approve this ({id}). You will be told the outcome: do not run it again"
            )
        }
        (result, _) => result,
    }
}
