//! The tools that work inside the sandbox.

use axum::{
    Router,
    response::{Html, Redirect},
    routing::get,
};
use serde_json::json;

use super::{is_running, start, start_with, use_tool, website};
use crate::{
    harness::{Broker, until},
    model::{Answer, BOTH_APIS},
};

#[tokio::test]
async fn files_are_written_edited_and_read() {
    let (broker, model) = start().await;
    let tool = async |name, input| use_tool(&broker, &model, name, input).await;
    tool("write_file", json!({"path": "a/b.txt", "content": "one\ntwo\n"})).await;
    tool("edit_file", json!({"path": "a/b.txt", "old": "two", "new": "二"})).await;
    assert_eq!(tool("read_file", json!({"path": "/workspace/agent/a/b.txt", "offset": 2})).await, "二\n");
    assert_eq!(std::fs::read_to_string(broker.workspace("main").join("a/b.txt")).unwrap(), "one\n二\n");
    assert!(tool("read_file", json!({"path": "/dev/zero"})).await.contains("not a file"));
    assert!(tool("write_file", json!({"path": "/usr/x", "content": ""})).await.contains("Read-only"));
}

#[tokio::test]
async fn a_bad_call_goes_back_to_the_model_as_an_error() {
    for api in BOTH_APIS {
        let (broker, model) = start_with(api, "").await;
        let cases = [
            ("shell", r#"{"command": "touch ran"#, "one JSON object"),
            ("shell", "[1]", "one JSON object"),
            ("shell", "", "missing field `command`"),
            ("shell", r#"{"command": 7}"#, "expected a string"),
            ("send_message", r#"{"text": "hi", "too": "ops"}"#, "unknown argument \"too\""),
            ("no such tool", "{}", "use one of shell, read_file"),
        ];
        let calls = cases.map(|(name, arguments, _)| (name.into(), arguments.into())).into();
        model.script([Answer::Says { text: String::new(), calls }]);
        assert_eq!(broker.ask("go").await, "ok");
        let seen = model.last();
        assert_eq!(seen.all("result").len(), cases.len());
        for (result, (.., cause)) in seen.all("result").into_iter().zip(cases) {
            assert!(result.contains(cause), "{result}");
        }
    }
}

#[tokio::test]
async fn a_command_is_bounded_in_time_and_output_and_runs_in_the_agents_zone() {
    let (broker, model) = start().await;
    broker.ncl("groups config update main --timezone Asia/Tokyo").await;
    let shell = async |input| use_tool(&broker, &model, "shell", input).await;
    let result =
        shell(json!({"command": "echo $TZ; (setsid sleep 7774 &); sleep 7775", "timeout_secs": 1})).await;
    assert_eq!(result, "Asia/Tokyo\n[ended after its limit of 1 s]");
    until("the commands to end", async || !is_running(&broker, "sleep 777")).await;
    let result = shell(json!({"command": "seq 1000000"})).await;
    assert!(result.len() <= 30_000 && result.starts_with("1\n2\n") && result.ends_with("\n1000000"));
}

#[tokio::test]
async fn a_tool_process_holds_no_end_of_the_link() {
    let broker = Broker::start("").await;
    assert_eq!(broker.ask("!ls /proc/self/fd | xargs").await, "0 1 2 3");
    assert!(broker.ask("!ls /proc/$PPID/fd").await.contains("Permission denied"));
}

#[tokio::test]
async fn web_fetch_follows_redirects_and_gives_text_under_the_egress_policy() {
    let (broker, model) = start().await;
    let page = "<style>p {}</style><h1>标题</h1><script>hidden()</script><p>a &amp; <a href='/b'>b</a></p>";
    let routes = Router::new()
        .route("/old", get(Redirect::permanent("new?x=1")))
        .route("/new", get(Html(page)))
        .route("/loop", get(Redirect::temporary("/loop")))
        .route("/long", get("界".repeat(15_000)));
    let site = website(&broker, routes).await;
    let fetch = async |path: &str, page: u32| {
        use_tool(&broker, &model, "web_fetch", json!({"url": format!("{site}{path}"), "page": page})).await
    };
    let text = fetch("/old#top", 1).await;
    assert!(
        text.starts_with("# 标题")
            && text.contains("a & ")
            && text.contains("/b")
            && !text.contains("hidden"),
        "{text}"
    );
    assert!(fetch("/loop", 1).await.contains("redirects"));
    assert!(fetch("/gone", 1).await.starts_with("404"));
    let pages = fetch("/long", 1).await + &fetch("/long", 2).await;
    assert!(pages.matches('界').count() == 15_000 && pages.ends_with("[Page 2 of 2.]"));

    broker.ncl("groups config update main --egress none").await;
    assert!(fetch("/new", 1).await.starts_with("403"));
    assert!(
        use_tool(&broker, &model, "web_fetch", json!({"url": "file:///etc/passwd"}))
            .await
            .contains("not a web address")
    );
}

#[tokio::test]
async fn the_ncl_tool_follows_the_agents_scope() {
    let (broker, model) = start().await;
    let config =
        use_tool(&broker, &model, "ncl", json!({"args": ["groups", "config", "get", "--json"]})).await;
    assert!(config.contains("\"native\""), "{config}");
    broker.ncl("groups config update main --cli-scope disabled").await;
    assert!(
        use_tool(&broker, &model, "ncl", json!({"args": ["groups", "list"]}))
            .await
            .contains("there is no tool")
    );
    assert!(!model.last().tools.contains(&"ncl".to_owned()));
}

#[tokio::test]
async fn a_script_lists_and_calls_the_same_tools() {
    let broker = Broker::start("").await;
    assert!(broker.ask("!ncl tool").await.contains("send_file: Send a file.\n    path (string)"));
    assert_eq!(broker.ask(r#"!echo 界 > a; ncl tool read_file '{"path": "a"}'"#).await, "界");
    let refusal = broker.ask("!ncl tool read_file").await;
    assert!(refusal.contains("missing field `path`") && refusal.ends_with("[exit status 2]"), "{refusal}");
}

#[tokio::test]
async fn only_an_admins_text_runs_as_a_command() {
    let broker = Broker::start("").await;
    assert_eq!(
        broker.exchange(json!({"chat": "main", "sender": "ann", "text": "!echo hi"})).await["text"],
        "!echo hi"
    );
    assert_eq!(broker.ask("!echo hi; exit 3").await, "hi\n[exit status 3]");
}
