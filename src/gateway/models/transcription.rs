//! Rebuilds a transcription request's form, for the configured model.

use std::convert::Infallible;

use bytes::Bytes;
use http::{HeaderMap, header::CONTENT_TYPE};
use nacelle_schema::text::preview;
use reqwest::multipart::{Form, Part};

use super::refusal::Refusal;

const PASSED: [&str; 5] = ["file", "language", "prompt", "response_format", "temperature"];

pub async fn pin(headers: &HeaderMap, body: Bytes, model: &str) -> Result<Form, Refusal> {
    let malformed = |error: multer::Error| Refusal::invalid(format!("malformed transcription form: {error}"));
    let content_type = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let boundary = multer::parse_boundary(content_type).map_err(malformed)?;
    let mut fields =
        multer::Multipart::new(futures_util::stream::iter([Ok::<_, Infallible>(body)]), boundary);
    let (mut form, mut unused) = (Form::new().text("model", model.to_owned()), PASSED.to_vec());
    while let Some(field) = fields.next_field().await.map_err(malformed)? {
        let name = field.name().unwrap_or_default();
        if name == "model" {
            continue;
        }
        let Some(name) = unused.iter().position(|&passed| passed == name).map(|at| unused.swap_remove(at))
        else {
            return Err(Refusal::invalid(format!(
                "the form field {:?} is repeated, or is not passed on",
                preview(name, 80)
            )));
        };
        let (file_name, mut part_headers) = (field.file_name().map(str::to_owned), HeaderMap::new());
        part_headers.extend(field.headers().get(CONTENT_TYPE).map(|value| (CONTENT_TYPE, value.clone())));
        let part = Part::stream(field.bytes().await.map_err(malformed)?).headers(part_headers);
        form = form.part(name, file_name.into_iter().fold(part, Part::file_name));
    }
    Ok(form)
}
