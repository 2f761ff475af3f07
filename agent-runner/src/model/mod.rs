//! One streamed model call through the gateway, in either protocol, tried again while that may help.

mod anthropic;
mod failure;
mod openai;
mod reply;

use std::{
    collections::HashMap,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use eventsource_stream::Eventsource;
use futures_util::StreamExt;
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode, header};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use nacelle_schema::link::{Api, MAX_TEXT, MODELS, Model};
use serde_json::Value;
use tokio::time::{Instant, timeout, timeout_at};

use self::reply::Draft;
pub use self::{
    failure::{Cause, Failure},
    reply::{Reply, Stop, Usage},
};
use crate::{
    conversation::{Item, Part},
    link,
    prompt::media::{self, Image},
    tools::Spec,
    turn::{Narration, Turn},
};

/// Before the second, third and fourth try, unless the server names a wait.
const BACKOFF: [Duration; 3] = [Duration::from_millis(500), Duration::from_secs(2), Duration::from_secs(8)];
/// A server that asks for more is given up on, since someone is waiting.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// A local model can take minutes to read a long prompt.
const SILENCE: Duration = Duration::from_secs(300);
const LONGEST_CALL: Duration = Duration::from_secs(20 * 60);
const MAX_EVENT: usize = 2 * MAX_TEXT;
const MAX_STREAM: usize = 128 << 20;
/// Of encoded images in one request. The oldest are left out.
const IMAGE_BYTES: usize = 16 << 20;
const MAX_IMAGES: usize = 20;

#[derive(Clone)]
pub struct Request<'a> {
    pub model: &'a Model,
    pub system: &'a str,
    pub tools: &'a [Arc<Spec>],
    pub items: Vec<&'a Item>,
    /// Whether people may watch the text arrive.
    pub public: bool,
}

type Images<'a> = HashMap<&'a Path, Image>;

impl<'a> Request<'a> {
    fn images(&self) -> Images<'a> {
        let paths: Vec<_> =
            self.items.iter().filter(|_| self.model.vision).flat_map(|item| item.images()).collect();
        let loaded =
            paths.into_iter().rev().filter_map(|path| Some((path.as_path(), media::load_image(path)?)));
        let mut bytes = 0;
        let fits = |(_, image): &(_, Image)| {
            bytes += image.base64.len();
            bytes <= IMAGE_BYTES
        };
        loaded.take(MAX_IMAGES).take_while(fits).collect()
    }

    /// A step's parts, without reasoning that another model made.
    fn parts(&self, item: &'a Item) -> impl Iterator<Item = &'a Part> {
        let own = matches!(item, Item::Step { model, .. } if *model == self.model.model);
        item.parts().iter().filter(move |part| own || !matches!(part, Part::Reasoning(_)))
    }
}

pub async fn ask(turn: &Turn, request: &Request<'_>) -> Result<Reply, Failure> {
    let mut backoff = BACKOFF.into_iter();
    loop {
        let result = attempt(turn, request).await;
        let Err(Failure { cause: Cause::Transient(after), .. }) = &result else { return result };
        match backoff.next().map(|usual| after.unwrap_or(usual)) {
            Some(wait) if wait <= LONGEST_WAIT => tokio::time::sleep(wait).await,
            _ => return result,
        }
    }
}

async fn attempt(turn: &Turn, request: &Request<'_>) -> Result<Reply, Failure> {
    let narration = turn.narrate(request.public);
    let (path, body) = match request.model.api {
        Api::Anthropic => ("messages", anthropic::encode(request, &request.images())),
        Api::OpenAi => ("chat/completions", openai::encode(request, &request.images())),
    };
    let path = format!("{MODELS}{}/v1/{path}", request.model.name);
    let body = link::full(body.map_err(|error| Cause::Rejected.because(error.to_string()))?);
    let mut call =
        link::to_broker(Method::POST, &path, body).map_err(|error| Cause::Denied.because(error.message))?;
    call.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    if request.model.api == Api::Anthropic {
        call.headers_mut().insert("anthropic-version", HeaderValue::from_static("2023-06-01"));
    }
    let response = timeout(SILENCE, turn.runner.link.request(call)).await;
    let response = response.map_err(|_| silent())?.map_err(Failure::transient)?;
    let content_type =
        response.headers().get(header::CONTENT_TYPE).map(HeaderValue::as_bytes).unwrap_or_default();
    if !response.status().is_success() || content_type.starts_with(b"application/json") {
        return Err(refusal(response).await);
    }
    Ok(read_stream(request.model.api, response, narration).await?.into_reply(request))
}

fn silent() -> Failure {
    Failure::transient("the model's server stopped answering")
}

async fn refusal(response: Response<Incoming>) -> Failure {
    let (status, headers) = (response.status(), response.headers().clone());
    // The status says enough when the body cannot be read.
    let body =
        timeout(SILENCE, link::read(response, 1 << 20)).await.ok().and_then(Result::ok).unwrap_or_default();
    if status.is_success() && serde_json::from_slice::<Value>(&body).is_ok_and(|json| json["error"].is_null())
    {
        return Cause::Denied
            .because("the server did not stream its answer; check the model's `base_url` and `api`");
    }
    Failure::from_answer(status, &headers, &String::from_utf8_lossy(&body))
}

async fn read_stream(
    api: Api,
    response: Response<Incoming>,
    mut narration: Narration<'_>,
) -> Result<Draft, Failure> {
    // The event parser has no bound of its own on a line that never ends.
    let unparsed = AtomicUsize::new(0);
    let chunks = response.into_body().into_data_stream().map(|chunk| match chunk {
        Ok(chunk) if unparsed.fetch_add(chunk.len(), Ordering::Relaxed) <= MAX_EVENT => Ok(chunk),
        Ok(_) => Err("an event never ends".to_owned()),
        Err(error) => Err(link::broken(error).message),
    });
    let mut events = chunks.eventsource();
    let (mut draft, mut received, deadline) = (Draft::default(), 0, Instant::now() + LONGEST_CALL);
    while !draft.ended {
        let next = timeout_at(deadline.min(Instant::now() + SILENCE), events.next()).await;
        let Some(event) = next.map_err(|_| silent())? else { break };
        let data = event.map_err(|error| Failure::transient(format!("the answer broke off: {error}")))?.data;
        received += unparsed.swap(0, Ordering::Relaxed);
        let text = match api {
            Api::Anthropic => anthropic::decode(&mut draft, &parse(&data)?),
            Api::OpenAi if data.trim() == "[DONE]" => {
                draft.stop.get_or_insert(Stop::Done);
                break;
            }
            Api::OpenAi => openai::decode(&mut draft, &parse(&data)?),
        }?;
        narration.push(&text);
        if draft.is_overlong() || received > MAX_STREAM {
            (draft.stop, draft.ended) = (Some(Stop::Length), true);
        }
    }
    // Some compatible servers leave out `[DONE]`, so there a finish reason is the end.
    if draft.ended || api == Api::OpenAi && draft.stop.is_some() {
        return Ok(draft);
    }
    Err(Failure::transient("the answer broke off before its end"))
}

fn parse(data: &str) -> Result<Value, Failure> {
    if data.trim().is_empty() {
        return Ok(Value::Null);
    }
    match serde_json::from_str::<Value>(data) {
        Ok(event) if event["error"].is_null() => Ok(event),
        Ok(_) => Err(Failure::from_answer(StatusCode::OK, &HeaderMap::new(), data)),
        Err(error) => Err(Failure::transient(format!("the answer is malformed: {error}"))),
    }
}
