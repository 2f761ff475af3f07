//! Reading the web, through the gateway and so under the agent's egress policy.

use http::{Request, Response, header};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use nacelle_schema::{Code, Result, refuse};
use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use super::{
    MAX_OUTPUT, Output,
    definition::{Invocation, Tool},
};
use crate::{link, proxy, runner::Runner};

const MAX_REDIRECTS: usize = 8;
const MAX_DOWNLOAD: usize = 4 << 20;
/// In bytes, with room for the notes around it.
const PAGE: usize = MAX_OUTPUT - 200;

/// Get a web page as text.
#[derive(Deserialize, JsonSchema)]
pub struct WebFetch {
    url: String,
    /// For a long one, from 1
    page: Option<usize>,
}

impl Tool for WebFetch {
    const NAME: &'static str = "web_fetch";

    /// Without the query and the password, which can be credentials.
    fn summary(&self) -> String {
        Url::parse(&self.url).map(|url| url.origin().ascii_serialization() + url.path()).unwrap_or_default()
    }

    async fn run(self, call: &Invocation<'_>) -> Result<Output> {
        let response = follow(&call.turn.runner, &self.url).await?;
        let status = response.status();
        let text = page(&read_text(response).await?, self.page.unwrap_or(1).max(1));
        Ok(if status.is_success() { Output::text(text) } else { Output::error(format!("{status}\n{text}")) })
    }
}

async fn follow(runner: &Runner, address: &str) -> Result<Response<Incoming>> {
    let invalid = |why: String| {
        Code::Invalid.because(format!("not a web address ({why}): give one like https://example.org/"))
    };
    let mut url = Url::parse(address).map_err(|error| invalid(error.to_string()))?;
    for _ in 0..=MAX_REDIRECTS {
        if !matches!(url.scheme(), "http" | "https") {
            return Err(invalid(format!("{}:", url.scheme())));
        }
        url.set_fragment(None);
        let request = Request::get(url.as_str())
            .header(header::USER_AGENT, concat!("Nacelle/", env!("CARGO_PKG_VERSION")))
            .header(header::ACCEPT, "text/markdown, text/html;q=0.9, */*;q=0.8")
            .header(header::ACCEPT_ENCODING, "identity")
            .body(link::full(""));
        let response = proxy::fetch(runner, request.map_err(|error| invalid(error.to_string()))?).await?;
        let Some(next) =
            response.headers().get(header::LOCATION).filter(|_| response.status().is_redirection())
        else {
            return Ok(response);
        };
        url = url
            .join(&String::from_utf8_lossy(next.as_bytes()))
            .map_err(|error| invalid(error.to_string()))?;
    }
    refuse!(Invalid, "more than {MAX_REDIRECTS} redirects")
}

async fn read_text(response: Response<Incoming>) -> Result<String> {
    let media_type = response.headers().get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let is_html = media_type.is_some_and(|media_type| media_type.to_ascii_lowercase().contains("html"));
    let (mut body, mut bytes) = (response.into_body(), Vec::new());
    while bytes.len() <= MAX_DOWNLOAD
        && let Some(frame) = body.frame().await
    {
        bytes.extend(frame.map_err(link::broken)?.data_ref().into_iter().flatten());
    }
    if bytes.contains(&0) {
        refuse!(Invalid, "this is not text: download it with curl in the shell");
    }
    let cut = if bytes.len() > MAX_DOWNLOAD { "\n[Only the start was downloaded.]" } else { "" };
    if !is_html {
        return Ok(String::from_utf8_lossy(&bytes).into_owned() + cut);
    }
    // On another thread, since a large page takes long enough to hold up the link.
    let render = move || {
        html2text::config::plain().raw_mode(true).allow_width_overflow().string_from_read(&*bytes, 1000)
    };
    match tokio::task::spawn_blocking(render).await {
        Ok(Ok(text)) => Ok(text + cut),
        _ => refuse!(Invalid, "the page cannot be turned into text: fetch it with curl in the shell"),
    }
}

fn page(text: &str, number: usize) -> String {
    let shown: String =
        text.char_indices().filter(|(at, _)| at / PAGE + 1 == number).map(|(_, c)| c).collect();
    match text.len().div_ceil(PAGE) {
        0 | 1 if number == 1 => shown,
        pages => format!("{shown}\n[Page {number} of {pages}.]"),
    }
}
