//! Model calls through the gateway: keys, models, usage and the budget.

use nacelle_schema::link::Api;

use crate::{
    harness::Broker,
    model::{BOTH_APIS, Model},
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
