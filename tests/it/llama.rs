//! Both model protocols against llama.cpp's server, with a small real model.

use std::{fs::File, process::Stdio};

use tokio::process::{Child, Command};

use crate::harness::{Broker, eventually};

const PEER: &str = "/usr/local/lib/nacelle-peers/llama";
const KEY: &str = "key-of-the-llama-server";

/// The server, and its address.
async fn serve(broker: &Broker) -> (Child, String) {
    let log = broker.dir.path().join("llama.log");
    let mut server = Command::new(format!("{PEER}/cpp/bin/llama-server"))
        .args([
            "--model",
            &format!("{PEER}/model.gguf"),
            "--api-key",
            KEY,
            "--host",
            "127.0.0.1",
            "--port",
            "0",
        ])
        .args("--offline --no-ui --threads 1 --parallel 1 --ctx-size 8192 --temp 0 --jinja".split(' '))
        .args(["--chat-template-file", concat!(env!("CARGO_MANIFEST_DIR"), "/.ci/peers/llama.jinja")])
        .stdout(Stdio::null())
        .stderr(File::create(&log).unwrap())
        .kill_on_drop(true)
        .spawn()
        .expect("run .ci/peers/llama.sh first");
    let listening = async || {
        let log = std::fs::read_to_string(&log).unwrap();
        assert!(server.try_wait().unwrap().is_none(), "{log}");
        Some(log.split_once("listening on ")?.1.split_once('\n')?.0.trim().to_owned())
    };
    let address = eventually("llama-server", listening).await;
    (server, address)
}

#[tokio::test]
#[ignore = "needs .ci/peers/llama.sh"]
async fn a_real_model_calls_a_tool_and_answers_in_both_protocols() {
    let mut broker = Broker::new("").await;
    let (_server, address) = serve(&broker).await;
    let table = |api: &str, path: &str| {
        format!(
            "[models.{api}]\napi = '{api}'\nmodel = '{api}'\nbase_url = '{address}{path}'\nkey_env = 'LLAMA_KEY'\n\
             context_window = 8192\nmax_tokens = 60\n"
        )
    };
    broker.configure(&(table("openai", "/v1") + &table("anthropic", "")));
    broker.secret("LLAMA_KEY", KEY);
    broker.serve().await;

    for (api, file) in [("openai", "pear"), ("anthropic", "plum")] {
        broker.agent(api).await;
        broker.ncl(&format!("groups config update {api} --model {api} --max-steps 3")).await;
        broker.chat(api, "public", api, "--engage-mode pattern --engage-pattern .").await;
        let reply = broker.ask_in(api, &format!("Run: touch {file}")).await;
        assert!(broker.workspace(api).join(file).exists(), "{api}: {reply}");

        let calls = broker.list(&format!("audit list --group {api} --kind model")).await;
        let counted_by_the_server =
            |outcome: &str| outcome.starts_with("200, ") && !outcome.contains("about");
        assert!(
            calls.len() == 2
                && calls.iter().all(|call| counted_by_the_server(call["outcome"].as_str().unwrap())),
            "{api}: {reply}: {calls:?}"
        );
        let usage = broker.list(&format!("usage --group {api}")).await.remove(0);
        assert!(
            usage["output_tokens"].as_u64() > Some(10) && usage["cache_read_tokens"].as_u64() > Some(500),
            "{usage}"
        );
    }
}
