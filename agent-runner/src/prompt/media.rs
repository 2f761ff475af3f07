//! Images for a model that sees, and transcripts of audio.

use std::{
    fs::{self, File},
    io::Read,
    path::Path,
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderValue, Method, header};
use nacelle_schema::{Code, Result, link::MODELS, refuse};
use serde::Deserialize;
use uuid::Uuid;

use crate::{link, tools, turn::Turn};

/// What fits the 5 MB that Anthropic allows an image once it is encoded.
const MAX_IMAGE: u64 = 3_750_000;
const MAX_AUDIO: u64 = 25 << 20;
const TRANSCRIPTION_TIME: Duration = Duration::from_secs(300);

pub struct Image {
    pub media_type: &'static str,
    pub base64: String,
}

/// By its first bytes, since a platform's label may be wrong and an API refuses a mismatch.
fn kind_of(path: &Path, max_size: u64) -> Option<infer::Type> {
    fs::metadata(path).ok().filter(|file| file.is_file() && file.len() <= max_size)?;
    let mut start = Vec::new();
    File::open(path).and_then(|file| file.take(512).read_to_end(&mut start)).ok()?;
    infer::get(&start)
}

fn image_type(path: &Path) -> Option<&'static str> {
    let media_type = kind_of(path, MAX_IMAGE)?.mime_type();
    ["image/png", "image/jpeg", "image/gif", "image/webp"].contains(&media_type).then_some(media_type)
}

/// Of a kind and size that both protocols take. Any other file reaches the agent by its path.
pub fn is_image(path: &Path) -> bool {
    image_type(path).is_some()
}

/// `None` if the file has gone, or is no longer such an image.
pub fn load_image(path: &Path) -> Option<Image> {
    Some(Image { media_type: image_type(path)?, base64: BASE64_STANDARD.encode(fs::read(path).ok()?) })
}

pub fn is_audio(path: &Path, label: Option<&str>) -> bool {
    label.is_some_and(|label| label.to_ascii_lowercase().starts_with("audio/"))
        || kind_of(path, u64::MAX).is_some_and(|kind| kind.matcher_type() == infer::MatcherType::Audio)
}

pub async fn transcribe(turn: &Turn, path: &Path) -> Result<String> {
    #[derive(Deserialize)]
    struct Transcript {
        text: String,
    }

    let Some(model) = &turn.setup.transcription_model else {
        refuse!(Unavailable, "no transcription model is set (`transcription_model` in nacelle.toml).");
    };
    if fs::metadata(path)?.len() > MAX_AUDIO {
        refuse!(Invalid, "it is over {} MiB.", MAX_AUDIO >> 20);
    }
    tools::announce(&turn.runner, "transcribe", &path.to_string_lossy(), TRANSCRIPTION_TIME);
    let boundary = Uuid::new_v4().simple().to_string();
    let form = form(&boundary, &model.model, extension(path), &tokio::fs::read(path).await?);
    let address = format!("{MODELS}{}/v1/audio/transcriptions", model.name);
    let mut request = link::to_broker(Method::POST, &address, link::full(form))?;
    let content_type = HeaderValue::try_from(format!("multipart/form-data; boundary={boundary}"));
    request.headers_mut().insert(header::CONTENT_TYPE, content_type.expect("a boundary is hex digits"));
    let answer = async {
        link::read(link::expect_success(turn.runner.link.request(request).await?).await?, 4 << 20).await
    };
    let answer = tokio::time::timeout(TRANSCRIPTION_TIME, answer).await;
    let answer =
        answer.map_err(|_| Code::Unavailable.because("the transcription server did not answer."))??;
    match serde_json::from_slice(&answer) {
        Ok(Transcript { text }) if !text.trim().is_empty() => Ok(text),
        Ok(_) => refuse!(Invalid, "no words were heard in it."),
        Err(error) => refuse!(Invalid, "the transcription server's answer is malformed: {error}"),
    }
}

/// Servers tell the format from the name, and know Opus only as Ogg.
fn extension(path: &Path) -> &str {
    let named = path
        .extension()
        .and_then(|name| name.to_str())
        .filter(|name| name.chars().all(char::is_alphanumeric));
    match kind_of(path, u64::MAX).map(|kind| kind.extension()).or(named) {
        None | Some("opus" | "oga") => "ogg",
        Some(other) => other,
    }
}

fn form(boundary: &str, model: &str, extension: &str, audio: &[u8]) -> Vec<u8> {
    let head = format!(
        "--{boundary}\r\nContent-Disposition: form-data; name=\"model\"\r\n\r\n{model}\r\n\
         --{boundary}\r\nContent-Disposition: form-data; name=\"file\"; filename=\"voice.{extension}\"\r\n\
         Content-Type: application/octet-stream\r\n\r\n"
    );
    [head.as_bytes(), audio, format!("\r\n--{boundary}--\r\n").as_bytes()].concat()
}
