//! Model calls through the gateway: keys, models, usage and the budget.

use std::time::Duration;

use axum::response::{IntoResponse, Redirect};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::StatusCode;
use nacelle_schema::link::Api;
use serde_json::{Value, json};

use crate::{
    harness::{ADMIN, Broker, eventually, texts, until},
    model::{Answer, BOTH_APIS, Model},
    site::{Authority, Site, TRUSTED},
};

pub const KEY: &str = "marker-key-5f1c9e0b7d";

/// Not yet started. Its default model is `model`, which takes only [`KEY`].
pub async fn keyed(model: &Model, api: Api, more_settings: &str) -> Broker {
    model.require_key(KEY);
    let table = model.settings("default", api);
    let broker = Broker::new(&format!("{more_settings}\n{table}key_env = 'MODEL_KEY'")).await;
    broker.secret("MODEL_KEY", KEY);
    broker
}

#[tokio::test]
async fn each_call_gets_the_key_and_is_counted() {
    for api in BOTH_APIS {
        let model = Model::start();
        let mut broker = keyed(&model, api, "").await;
        broker.serve().await;
        for question in ["one", "two"] {
            assert_eq!(broker.ask(question).await, "ok");
        }
        let prompts: u64 = model.requests().iter().map(|seen| seen.tokens).sum();
        let [row] = &broker.list("usage").await[..] else { panic!("expected one row") };
        assert_eq!((&row["group"], &row["model"]), (&"main".into(), &"default".into()));
        assert_eq!([&row["calls"], &row["input_tokens"], &row["output_tokens"]], [2, prompts, 14]);
    }
}

/// A broker whose default model is served by `site`, with [`KEY`].
async fn served_by(site: &Site, more_settings: &str) -> Broker {
    let table = format!("api = 'openai'\nmodel = 'm'\nbase_url = '{}/v1'\nkey_env = 'MODEL_KEY'", site.url);
    let broker = Broker::new(&format!("{more_settings}\n[models.default]\n{table}")).await;
    broker.secret("MODEL_KEY", KEY);
    broker
}

#[tokio::test]
async fn a_stream_that_the_server_cuts_is_counted_beside_its_retry() {
    let model = Model::start();
    let broker = Broker::start(&model.settings("default", Api::Anthropic)).await;
    model.script([Answer::CutStream]);
    assert_eq!(broker.ask("hi").await, "ok");
    let row = broker.list("usage").await.remove(0);
    assert_eq!([&row["calls"], &row["input_tokens"]], [2, 2 * model.last().tokens]);
    assert!(row["output_tokens"].as_u64() > Some(7), "{row}");
}

#[tokio::test]
async fn an_abandoned_stream_is_counted() {
    for api in BOTH_APIS {
        let model = Model::start();
        let mut broker = keyed(&model, api, "").await;
        broker.serve().await;
        model.script([Answer::Hangs]);
        broker.say("main", ADMIN, "hi").await;
        model.request(0).await;
        broker.say("main", ADMIN, "/stop").await;
        let row = eventually("the usage", async || broker.list("usage").await.pop()).await;
        assert!(row["calls"] == 1 && row["input_tokens"].as_u64() > Some(100), "{row}");
    }
}

#[tokio::test]
async fn a_spent_budget_stops_calls_until_the_next_day_also_across_a_restart() {
    let model = Model::start();
    let mut broker = keyed(&model, Api::Anthropic, "").await;
    broker.ncl("groups config update main --daily-tokens 10").await;
    broker.ncl("roles grant --user http:olga --role owner").await;
    broker.clock.set("2031-05-05T12:00:00Z".parse::<chrono::DateTime<chrono::Utc>>().unwrap().into());
    broker.embed(|_| {}).await;
    broker.ncl("messaging-groups create --channel-type http --platform-id olga").await;
    broker.wire("olga", "main", "").await;
    broker.exchange(json!({ "chat": "olga", "sender": "olga", "text": "/help", "direct": true })).await;

    assert_eq!(broker.ask("one").await, "ok");
    assert!(broker.ask("two").await.contains("daily budget of 10 tokens"));
    broker.heard("olga", "daily budget").await;
    broker.stop().await;
    broker.embed(|_| {}).await;
    assert!(broker.ask("three").await.contains("daily budget of 10 tokens"));
    assert_eq!(model.requests().len(), 1);

    broker.clock.set(broker.clock.now() + Duration::from_secs(12 * 3600));
    assert_eq!(broker.ask("four").await, "ok");
    broker.ncl("groups config update main --daily-tokens 1000000").await;
    assert_eq!(broker.ask("five").await, "ok");
    let told = broker.messages("olga").await;
    assert_eq!(texts(&told).iter().filter(|text| text.contains("daily budget")).count(), 1);
    let days =
        async |flags| broker.list(flags).await.iter().map(|row| row["day"].clone()).collect::<Vec<_>>();
    assert_eq!(days("usage").await, ["2031-05-05", "2031-05-06"]);
    assert_eq!(days("usage --days 1").await, ["2031-05-06"]);
}

#[tokio::test]
async fn an_agent_reads_only_its_own_usage_and_its_tool_calls_are_audited() {
    let model = Model::start();
    let broker = Broker::start(&model.settings("default", Api::OpenAi)).await;
    broker.agent("other").await;
    broker.chat("other", "public", "other", "--engage-mode pattern --engage-pattern .").await;
    broker.ask_in("other", "hi").await;
    model.script([Answer::shell("ncl usage --json")]);
    broker.ask("what have you spent?").await;
    let rows: Vec<Value> = serde_json::from_str(model.last().last_result()).unwrap();
    assert!(rows.len() == 1 && rows[0]["group"] == "main", "{rows:?}");
    assert_eq!(broker.list("usage").await.len(), 2);

    let entries = broker.list("audit list --group main").await;
    let mut kinds: Vec<_> = entries.iter().map(|entry| entry["kind"].as_str().unwrap()).collect();
    kinds.sort();
    assert_eq!(kinds, ["model", "model", "tool"]);
    assert!(entries.iter().any(|entry| entry["subject"] == "shell ncl usage --json"), "{entries:?}");
}

#[tokio::test]
async fn a_missing_key_is_named_and_nothing_is_sent() {
    let model = Model::start();
    let broker =
        Broker::start(&format!("{}key_env = 'UNSET_KEY'", model.settings("default", Api::OpenAi))).await;
    assert!(broker.ask("hi").await.contains("UNSET_KEY is not set"));
    assert!(model.requests().is_empty());
    assert_eq!(broker.list("audit list --kind model").await.len(), 1);
}

#[tokio::test]
async fn an_error_over_tls_arrives_without_the_key_that_it_quotes() {
    let authority = Authority::generate();
    let site = Site::start(Some(&authority), |head, _| {
        let message = format!("wrong key {}", head.headers["authorization"].to_str().unwrap());
        (StatusCode::UNAUTHORIZED, axum::Json(json!({ "error": { "message": message } })))
    });
    let site = site.await;
    let mut broker = served_by(&site, TRUSTED).await;
    authority.install(&broker);
    broker.serve().await;
    let notice = broker.ask("hi").await;
    assert!(notice.contains("wrong key Bearer") && !notice.contains(KEY), "{notice}");
    assert_eq!(site.headers("authorization"), [format!("Bearer {KEY}")]);
    assert!(broker.list("usage").await.is_empty());
}

#[tokio::test]
async fn a_redirect_is_not_followed() {
    let elsewhere = Site::echo(None).await;
    let address = elsewhere.url.clone();
    let site = Site::start(None, move |_, _| Redirect::temporary(&address).into_response()).await;
    let mut broker = served_by(&site, "").await;
    broker.serve().await;
    assert!(broker.ask("hi").await.contains("correct base_url"));
    assert_eq!((site.requests().len(), elsewhere.requests().len()), (1, 0));
}

#[tokio::test]
async fn a_voice_note_goes_to_the_transcription_model() {
    let model = Model::start();
    let ears =
        format!("transcription_model = 'ears'\n{}key_env = 'MODEL_KEY'", model.settings("ears", Api::OpenAi));
    let mut broker = keyed(&model, Api::Anthropic, &ears).await;
    broker.serve().await;
    let note = json!({ "name": "note.ogg", "data": BASE64_STANDARD.encode("OggS SPOKEN:buy milk") });
    broker.exchange(json!({ "chat": "main", "sender": "ann", "text": "", "attachments": [note] })).await;
    assert!(model.last().said().contains("buy milk"));
    assert!(broker.list("usage").await.iter().any(|row| row["model"] == "ears"));
}

/// The status and body that a tool process gets from the model endpoint.
async fn post(broker: &Broker, path: &str, body: &Value, flags: &str) -> (u16, String) {
    let command = format!(
        "!curl -sN -w '\\n%{{http_code}}' {flags} -d '{body}' 'http://127.0.0.1:7480/models/{path}' --noproxy '*'"
    );
    let reply = broker.ask(&command).await;
    let (body, status) = reply.trim().rsplit_once('\n').expect(&reply);
    (status.parse().expect(&reply), body.to_owned())
}

#[tokio::test]
#[ignore = "needs curl"]
async fn a_tool_process_reaches_only_inference_on_the_agents_own_models() {
    let site = Site::start(None, |_, body| body).await;
    let table = |name: &str, url: &str| {
        format!("[models.{name}]\napi = 'anthropic'\nmodel = 'id-{name}'\nbase_url = '{url}'\n")
    };
    // Bound but not listening, so nothing else can take the port.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let away = table("away", &format!("http://{}", closed.local_addr().unwrap()));
    let broker =
        Broker::start(&[table("default", &site.url), table("other", &site.url), away].concat()).await;
    broker.ncl("groups config update main --provider basic --fallback-model away").await;

    let body = json!({ "model": "dearer" });
    for path in ["default/v1/messages?beta=true", "default/v1/messages/count_tokens"] {
        let sent = post(&broker, path, &body, "-H 'x-api-key: own' -H 'anthropic-beta: b'").await;
        assert_eq!(sent, (200, json!({ "model": "id-default" }).to_string()));
    }
    let search = json!({ "tools": [{ "type": "web_search_20250305" }] });
    for (path, body, flags, status, cause) in [
        ("other/v1/messages", &body, "", 403, "not this agent's model"),
        ("default/v1/audio/transcriptions", &body, "", 403, "not this agent's model"),
        ("default/v1/chat/completions", &body, "", 400, "has no chat/completions"),
        ("default/v1/messages/batches", &body, "", 404, "passes on only"),
        ("default/v1/messages/../files", &body, "--path-as-is", 404, "passes on only"),
        ("default/v1/messages", &body, "-X DELETE", 404, "passes on only"),
        ("default/v1/messages", &search, "", 400, "egress policy"),
        ("default/v1/messages", &json!("text"), "", 400, "malformed"),
        ("default/v1/messages", &body, "-H 'Content-Length: 99000000'", 413, "at most"),
        ("away/v1/messages", &body, "", 502, "Connection refused"),
    ] {
        let (answered, error) = post(&broker, path, body, flags).await;
        let error: Value = serde_json::from_str(&error).unwrap();
        assert!(
            answered == status && error["error"]["message"].as_str().unwrap().contains(cause),
            "{path}: {answered} {error}"
        );
    }
    let paths: Vec<_> = site.requests().iter().map(|head| head.uri.to_string()).collect();
    assert_eq!(paths, ["/v1/messages?beta=true", "/v1/messages/count_tokens"]);
    assert_eq!(
        (site.headers("x-api-key").concat(), site.headers("anthropic-beta").concat()),
        ("".into(), "bb".into())
    );
}

#[tokio::test]
#[ignore = "needs curl"]
async fn an_answer_arrives_before_it_ends() {
    use futures_util::{StreamExt, stream};
    let site = Site::start(None, |_, _| {
        let first = stream::iter([Ok::<_, std::io::Error>("data: first\n\n")]);
        (
            [("content-type", "text/event-stream")],
            axum::body::Body::from_stream(first.chain(stream::pending())),
        )
    });
    let site = site.await;
    let mut broker = served_by(&site, "").await;
    broker.ncl("groups config update main --provider basic").await;
    broker.serve().await;
    let command =
        "!curl -sN --noproxy '*' -d {} http://127.0.0.1:7480/models/default/v1/chat/completions >heard";
    broker.say("main", ADMIN, command).await;
    let heard = broker.workspace("main").join("heard");
    until("the first event", async || {
        std::fs::read_to_string(&heard).is_ok_and(|text| text == "data: first\n\n")
    })
    .await;
}
