//! The model fails, and the sender gets an answer or one plain notice.

use nacelle_schema::link::{Api, MAX_TEXT};

use super::{start, start_with, turn};
use crate::{
    harness::Broker,
    model::{Answer, BOTH_APIS, Model},
};

async fn one_notice(broker: &Broker, question: &str, cause: &str) {
    let (outcome, texts) = turn(broker, question).await;
    assert!(outcome == "failed" && texts.len() == 1 && texts[0].contains(cause), "{outcome}: {texts:?}");
}

#[tokio::test]
async fn passing_failures_are_retried_and_their_partial_text_is_dropped() {
    for api in BOTH_APIS {
        let (broker, model) = start_with(api, "").await;
        for failure in [
            Answer::Fails(429, "slow down"),
            Answer::Fails(529, "busy"),
            Answer::CutStream,
            Answer::ErrorInStream,
        ] {
            model.script([failure, Answer::text("whole")]);
            assert_eq!(broker.ask("hi").await, "whole");
        }
        assert_eq!(model.requests().len(), 8);
        assert_eq!(model.last().all("assistant"), ["whole"; 3]);
    }
}

#[tokio::test]
async fn a_billing_error_is_one_notice_and_no_retry() {
    for (api, status) in [(Api::Anthropic, 402), (Api::OpenAi, 403)] {
        let (broker, model) = start_with(api, "").await;
        model.script([Answer::Fails(status, "Add credit")]);
        one_notice(&broker, "QUESTION", &format!("Add credit (HTTP {status})")).await;
        assert_eq!(model.requests().len(), 1);
        assert_eq!(turn(&broker, "again").await.1, ["ok"]);
        assert!(model.last().said().contains("QUESTION"));
    }
}

#[tokio::test]
async fn a_wrong_key_is_one_notice() {
    let (broker, model) = start().await;
    model.require_key("another");
    one_notice(&broker, "hi", "HTTP 401").await;
}

#[tokio::test]
async fn the_fallback_takes_over_in_mid_turn_across_protocols() {
    let (first, second) = (Model::start(), Model::start());
    let broker =
        Broker::start(&(first.settings("default", Api::OpenAi) + &second.settings("spare", Api::OpenAi)))
            .await;
    first.respond_with(|_| Answer::Fails(503, "down"));
    one_notice(&broker, "hi", "down (HTTP 503)").await;
    assert_eq!((first.requests().len(), second.requests().len()), (4, 0));

    let broker =
        Broker::start(&(first.settings("default", Api::Anthropic) + &second.settings("spare", Api::OpenAi)))
            .await;
    broker.ncl("groups config update main --fallback-model spare").await;
    first.script([Answer::shell("echo RESULT")]);
    second.script([Answer::shell("true"), Answer::text("from the spare")]);
    assert_eq!(broker.ask("hi").await, "from the spare");
    assert_eq!(second.request(0).await.last_result(), "RESULT");
    assert_eq!(first.requests().len(), 4 + 1 + 4);

    first.script([Answer::text("recovered")]);
    assert_eq!(broker.ask("again").await, "recovered");
}

#[tokio::test]
async fn a_message_that_the_model_refuses_fails_no_later_turn() {
    let (broker, model) = start().await;
    model.respond_with(|seen| {
        if seen.said().contains("FORBIDDEN") { Answer::Fails(400, "filtered") } else { Answer::text("fine") }
    });
    one_notice(&broker, "FORBIDDEN", "filtered").await;
    assert_eq!(turn(&broker, "hello").await.1, ["fine"]);
}

#[tokio::test]
async fn endless_output_is_cut_off_and_the_next_turn_works() {
    for api in BOTH_APIS {
        let (broker, model) = start_with(api, "").await;
        model.script([Answer::Endless]);
        let reply = broker.ask("talk").await;
        assert!(reply.len() <= MAX_TEXT && reply.ends_with("[Cut off at the length limit.]"));
        assert_eq!(broker.ask("again").await, "ok");
    }
}

#[tokio::test]
async fn provider_native_without_a_model_says_how_to_add_one() {
    let broker = Broker::start("").await;
    broker.ncl("groups config update main --provider native").await;
    one_notice(&broker, "hi", "[models.default]").await;
}
