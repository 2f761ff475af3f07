//! Attachments: by path, as images, and as transcripts.

use base64::{Engine, prelude::BASE64_STANDARD};
use nacelle_schema::link::Api;
use serde_json::{Value, json};

use super::{put, start, start_with, use_tool};
use crate::{
    harness::{ADMIN, Broker},
    model::{Answer, BOTH_APIS, Model},
};

const PNG: &[u8] = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR";

fn message(text: &str, files: &[(&str, &[u8])]) -> Value {
    let files: Vec<_> = files
        .iter()
        .map(|(name, bytes)| json!({"name": name, "data": BASE64_STANDARD.encode(bytes)}))
        .collect();
    json!({"chat": "main", "sender": ADMIN, "text": text, "attachments": files})
}

#[tokio::test]
async fn the_agent_reads_each_attachment_at_the_path_it_was_given() {
    let (broker, model) = start().await;
    let names = ["报告.txt", "a b.pdf", "../x", "same", "same", "q&a's.txt"];
    let contents = ["0", "1", "2", "3", "4", "5"];
    model.respond_with(|seen| {
        let (said, results) = (seen.said(), seen.all("result"));
        match said.split("<attachment path=\"").nth(1 + results.len()) {
            Some(rest) => Answer::call("read_file", json!({"path": rest.split('"').next()})),
            None => Answer::text(results.concat()),
        }
    });
    let files: Vec<_> = names.into_iter().zip(contents.map(str::as_bytes)).collect();
    assert_eq!(broker.exchange(message("see", &files)).await["text"], contents.concat());
}

#[tokio::test]
async fn images_reach_a_model_that_sees_whatever_they_are_called() {
    for api in BOTH_APIS {
        let (broker, model) = start_with(api, "").await;
        broker.exchange(message("", &[("photo.jpg", PNG), ("fake.png", b"text")])).await;
        assert_eq!(model.last().images, [PNG]);
        let other = [PNG, b"2"].concat();
        put(&broker, "plot.png", &other);
        use_tool(&broker, &model, "read_file", json!({"path": "plot.png"})).await;
        assert_eq!(model.last().images, [PNG, &other]);
    }
}

#[tokio::test]
async fn a_model_that_does_not_see_gets_the_path_whether_or_not_the_settings_say_so() {
    for (setting, refuses) in [("vision = false", false), ("", true)] {
        let (broker, model) = start_with(Api::OpenAi, setting).await;
        if refuses {
            model.refuse_images();
        }
        assert_eq!(broker.exchange(message("look", &[("photo.png", PNG)])).await["text"], "ok");
        assert!(model.last().images.is_empty() && model.last().said().contains("photo.png"));
    }
}

#[tokio::test]
async fn a_voice_note_is_transcribed_or_its_sender_hears_why_not() {
    let model = Model::start();
    let models = model.settings("default", Api::Anthropic) + &model.settings("ears", Api::OpenAi);
    let note = message("", &[("note.oga", b"OggS\0\x02SPOKEN:buy <milk>")]);
    let broker = Broker::start(&format!("transcription_model = 'ears'\n{models}")).await;
    assert_eq!(broker.exchange(note.clone()).await["text"], "ok");
    assert!(
        model.last().said().contains("<transcript>buy &lt;milk></transcript>"),
        "{}",
        model.last().said()
    );
    broker.post(message("", &[("note.oga", b"OggS\0\x02noise")])).await;
    broker.heard("main", "the audio is damaged").await;

    let broker = Broker::start(&models).await;
    broker.post(note).await;
    broker.heard("main", "`transcription_model`").await;
}
