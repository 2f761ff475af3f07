//! From nothing to an answer.

use crate::harness::{Broker, texts};

#[tokio::test]
async fn a_message_is_answered_from_a_sandbox() {
    let broker = Broker::start("").await;
    assert_eq!(broker.ask("hello").await, "hello");
    assert_eq!(texts(&broker.messages("main").await), ["hello"]);
    assert_eq!(broker.ask("!pwd").await.trim(), "/workspace/agent");
    assert_eq!(broker.runners().len(), 1);
}
