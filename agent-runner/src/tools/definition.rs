//! How one type becomes a tool's schema, its help, its argument check and its behaviour.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use nacelle_schema::{
    Code, Result,
    link::{MAX_FRAME, Setup, encode},
    message::{Body, Outgoing},
    refuse,
};
use schemars::{JsonSchema, Schema, generate::SchemaSettings, transform::RecursiveTransform};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use uuid::Uuid;

use super::{Output, announce, announce_refused};
use crate::turn::Turn;

/// The fields are the arguments, and the doc comments are what the model reads.
pub trait Tool: DeserializeOwned + JsonSchema + Send + 'static {
    const NAME: &'static str;

    fn offered(_setup: &Setup) -> bool {
        true
    }

    /// For the chat's sign of life and the audit log. Never the text of a message or a file.
    fn summary(&self) -> String;

    /// How long it may run. The call is ended shortly after.
    fn time(&self) -> Duration {
        Duration::from_secs(60)
    }

    /// An error goes back to the caller as the result.
    fn run(self, call: &Invocation<'_>) -> impl Future<Output = Result<Output>> + Send;
}

/// More arguments for a tool that sends. What it puts in `Content::extra` reaches the adapter unchanged.
pub trait Extension: DeserializeOwned + JsonSchema {
    fn apply(self, setup: &Setup, outgoing: &mut Outgoing) -> Result<()>;
}

pub struct Spec {
    pub name: String,
    pub description: String,
    pub schema: Map<String, Value>,
    /// About what it adds to a request.
    pub bytes: usize,
}

pub struct Definition {
    pub spec: Arc<Spec>,
    pub offered: fn(&Setup) -> bool,
    run: for<'a> fn(&'a Invocation<'a>) -> BoxFuture<'a, Result<Output>>,
    extensions: Vec<fn(&Invocation<'_>, &mut Outgoing) -> Result<()>>,
}

/// One call of a built-in tool.
pub struct Invocation<'a> {
    pub turn: &'a Turn,
    pub id: Uuid,
    tool: &'a Definition,
    input: Value,
}

/// Lets a tool that keeps its own time report first.
const GRACE: Duration = Duration::from_secs(5);

pub fn define<T: Tool>() -> Definition {
    let mut schema = schema_of::<T>();
    let description = schema.shift_remove("description").and_then(|text| text.as_str().map(str::to_owned));
    Definition {
        spec: Spec::new(T::NAME.into(), description.unwrap_or_default(), schema),
        offered: T::offered,
        run: |call| {
            Box::pin(async move {
                let tool: T = call.arguments().inspect_err(|_| announce_refused(call.turn, T::NAME))?;
                let time = tool.time();
                announce(&call.turn.runner, T::NAME, &tool.summary(), time);
                let ran = tokio::time::timeout(time + GRACE, tool.run(call)).await;
                ran.map_err(|_| {
                    Code::Unavailable.because(format!("ended after its limit of {} s", time.as_secs()))
                })?
            })
        },
        extensions: Vec::new(),
    }
}

/// Plain and short: every request carries it, and some servers know only the core of JSON Schema.
fn schema_of<T: JsonSchema>() -> Map<String, Value> {
    let simplify = RecursiveTransform(|schema: &mut Schema| {
        let Some(keywords) = schema.as_object_mut() else { return };
        keywords.retain(|keyword, _| !["title", "format", "default", "minimum"].contains(&keyword.as_str()));
        if let Some(first) = keywords.get("type").and_then(|types| types.get(0)).cloned() {
            keywords.insert("type".into(), first);
        }
        if let Some(Value::String(description)) = keywords.get_mut("description") {
            *description = description.replace('\n', " ");
        }
    });
    let settings = SchemaSettings::draft07().with(|settings| {
        (settings.meta_schema, settings.inline_subschemas) = (None, true);
    });
    let schema = settings.with_transform(simplify).into_generator().into_root_schema_for::<T>();
    schema.as_object().cloned().unwrap_or_default()
}

impl Definition {
    pub fn extended<E: Extension>(mut self) -> Self {
        let mut schema = self.spec.schema.clone();
        if let (Some(Value::Object(own)), Some(Value::Object(more))) =
            (schema.get_mut("properties"), schema_of::<E>().remove("properties"))
        {
            own.extend(more);
        }
        self.spec = Spec::new(self.spec.name.clone(), self.spec.description.clone(), schema);
        self.extensions.push(|call, outgoing| call.arguments::<E>()?.apply(&call.turn.setup, outgoing));
        self
    }

    pub async fn call(&self, turn: &Turn, id: Uuid, input: Map<String, Value>) -> Result<Output> {
        // A misspelt `to` would otherwise send to the wrong chat.
        if let Some(unknown) = input.keys().find(|key| self.spec.arguments().all(|(known, _)| known != *key))
        {
            announce_refused(turn, &self.spec.name);
            refuse!(Usage, "unknown argument {unknown:?}. Usage: {}", self.spec.usage());
        }
        (self.run)(&Invocation { turn, id, tool: self, input: input.into() }).await
    }
}

impl Spec {
    pub fn new(name: String, description: String, schema: Map<String, Value>) -> Arc<Self> {
        let bytes = encode(&(&name, &description, &schema)).len() + 60;
        Arc::new(Self { name, description, schema, bytes })
    }

    fn arguments(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.schema.get("properties").and_then(Value::as_object).into_iter().flatten()
    }

    pub fn usage(&self) -> String {
        let required = self.schema.get("required").and_then(Value::as_array);
        let line = |(name, property): (&String, &Value)| {
            let optional = if required.is_some_and(|names| names.contains(&name.as_str().into())) {
                ""
            } else {
                ", optional"
            };
            let text = |key: &str| property[key].as_str().unwrap_or_default();
            format!("    {name} ({}{optional}) {}", text("type"), text("description")).trim_end().to_owned()
                + "\n"
        };
        format!("{}: {}\n{}", self.name, self.description, self.arguments().map(line).collect::<String>())
    }
}

impl Invocation<'_> {
    fn arguments<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(&self.input).map_err(|error| {
            Code::Usage.because(format!("{:.200}. Usage: {}", error.to_string(), self.tool.spec.usage()))
        })
    }

    pub fn send(&self, body: Body) -> Result<()> {
        let mut outgoing = self.turn.outgoing(self.id, body);
        self.tool.extensions.iter().try_for_each(|extend| extend(self, &mut outgoing))?;
        // The broker would refuse the frame from this runner and from every one after it.
        if encode(&outgoing).len() > MAX_FRAME - 1024 {
            refuse!(Invalid, "this is too large to send: put it in a file and use send_file");
        }
        self.turn.send(outgoing)
    }
}
