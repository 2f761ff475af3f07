//! What the model is told besides the message, and how that stays inside its window.

use nacelle_schema::link::Api;
use serde_json::json;

use super::{put, restart_sandbox, start, start_with, use_tool};
use crate::{
    harness::{ADMIN, eventually},
    model::{Answer, BOTH_APIS, Seen},
};

fn is_summary(seen: &Seen) -> bool {
    seen.tools.is_empty()
}

/// Runs a tool in every third turn, so that compaction meets calls wherever it cuts.
fn busy_agent() -> impl FnMut(&Seen) -> Answer {
    let mut calls = 0;
    move |seen| {
        calls += 1;
        match () {
            () if is_summary(seen) => Answer::text("SUMMARY"),
            () if calls % 4 == 0 => Answer::shell(&format!("seq {}", calls % 97 * 3)),
            () => Answer::text(format!("answer {}", "word ".repeat(calls % 31)).trim()),
        }
    }
}

#[tokio::test]
async fn two_hundred_turns_and_a_huge_result_fit_a_window_of_8000_tokens() {
    for api in BOTH_APIS {
        let (broker, model) = start_with(api, "context_window = 8000").await;
        model.set_window(8000 - 2000);
        model.respond_with(busy_agent());
        let mut cursor = 0;
        for number in 0..200 {
            if number == 100 {
                model.script([Answer::shell("head -c 5000000 /dev/zero | tr '\\0' x")]);
            }
            let question = format!("question {number}.");
            broker.say("main", ADMIN, &question).await;
            let reply = eventually(&question, async || broker.page("main", cursor, 5).await.pop()).await;
            cursor = reply["cursor"].as_u64().unwrap();
            assert!(reply["text"].as_str().unwrap().starts_with("answer"), "{reply}");
            assert!(model.last().said().contains(&question), "{question}");
        }
        assert!(model.last().said().contains("SUMMARY") && !model.last().said().contains("question 1."));
        assert_eq!(model.overflows(), 0);
        let summaries = model.requests().into_iter().filter(is_summary).count();
        assert!((5..40).contains(&summaries), "{summaries}");
    }
}

#[tokio::test]
async fn a_window_smaller_than_the_settings_say_is_learnt_from_overflow_errors() {
    for api in BOTH_APIS {
        let (broker, model) = start_with(api, "").await;
        model.set_window(6000);
        model.respond_with(busy_agent());
        model.script([Answer::shell("seq 1000000")]);
        for number in 0..40 {
            assert!(
                broker.ask(&format!("question {number} {}", "界".repeat(200))).await.starts_with("answer")
            );
        }
        assert!((1..=4).contains(&model.overflows()), "{}", model.overflows());
    }
}

#[tokio::test]
async fn a_message_larger_than_the_window_reaches_the_agent_as_a_file() {
    let (broker, model) = start_with(Api::OpenAi, "context_window = 8000").await;
    model.set_window(6000);
    model.respond_with(|seen| match seen.said().split_once("The whole text is in ") {
        Some((_, rest)) if seen.all("result").is_empty() => {
            Answer::shell(&format!("wc -c < {}", rest.split('<').next().unwrap()))
        }
        _ => Answer::text(seen.last_result()),
    });
    assert_eq!(broker.ask(&"界".repeat(100_000)).await, "300000");
}

#[tokio::test]
async fn compact_replaces_the_conversation_which_stays_searchable() {
    let (broker, model) = start().await;
    broker.ask("我的护照放在蓝色抽屉里").await;
    model.script([Answer::Fails(402, "Add credit"), Answer::text("SUMMARY")]);
    assert!(broker.ask("/compact").await.contains("Nothing was compacted"));
    assert!(broker.ask("/compact").await.starts_with("Compacted"));
    assert!(model.last().said().contains("蓝色抽屉"));
    restart_sandbox(&broker).await;
    let found = use_tool(&broker, &model, "search_memory", json!({"query": "护照在哪"})).await;
    assert!(found.contains("蓝色抽屉"), "{found}");
    assert!(model.last().said().contains("SUMMARY") && !model.last().said().contains("蓝色抽屉"));
}

#[tokio::test]
async fn instructions_skills_and_the_memory_index_reach_the_next_turn() {
    let (broker, model) = start().await;
    broker.ask("hi").await;
    broker.ncl("groups update main --instructions 'Answer in verse.'").await;
    put(&broker, "skills/deploy/SKILL.md", "---\nname: deploy\ndescription: Ships the site\n---\nSTEPS");
    put(&broker, "memory/index.md", "- people.md: who is who");
    let skill = use_tool(&broker, &model, "read_file", json!({"path": "skills/deploy/SKILL.md"})).await;
    let system = model.last().system;
    for part in ["Answer in verse.", "skills/deploy/SKILL.md: Ships the site", "people.md: who is who"] {
        assert!(system.contains(part), "{system}");
    }
    assert!(!system.contains("STEPS") && skill.contains("STEPS"));
}

#[tokio::test]
async fn search_follows_the_memory_files_as_they_change() {
    let (broker, model) = start().await;
    let search =
        async |query: &str| use_tool(&broker, &model, "search_memory", json!({"query": query})).await;
    put(&broker, "memory/people/ann.md", "Ann likes hiking.");
    put(&broker, "memory/trips.MD", "王芳下周去北京");
    assert!(search("hikes").await.starts_with("## memory/people/ann.md\nAnn likes hiking."));
    assert!(search("北京").await.contains("王芳"));
    put(&broker, "memory/people/ann.md", "Ann likes sailing now.");
    std::fs::remove_file(broker.workspace("main").join("memory/trips.MD")).unwrap();
    assert!(search("hikes 北京").await.starts_with("Nothing matches"));
    assert!(search("sail").await.contains("sailing"));
}

#[tokio::test]
async fn each_request_extends_the_one_before_it_and_marks_where_to_cache() {
    let (broker, model) = start().await;
    model.script([Answer::text("one"), Answer::shell("date +%N"), Answer::text("two")]);
    broker.ask("first").await;
    broker.ask("second").await;
    restart_sandbox(&broker).await;
    broker.ask("third").await;
    for pair in model.requests().windows(2) {
        let (earlier, later) = (&pair[0], &pair[1]);
        assert_eq!(
            (&earlier.body["tools"], &earlier.body["system"]),
            (&later.body["tools"], &later.body["system"])
        );
        assert!(later.pieces.starts_with(&earlier.pieces));
        let ends_earlier = &later.body["messages"][earlier.body["messages"].as_array().unwrap().len() - 1];
        assert_eq!(ends_earlier, earlier.body["messages"].as_array().unwrap().last().unwrap());
        assert_eq!(later.body.to_string().matches(r#""cache_control":{"type":"ephemeral"}"#).count(), 4);
    }
}
