//! Calling the Bot API. The token is part of every address.

use bytes::Bytes;
use nacelle_actors::adapter::{Class, Failure};
use reqwest::{RequestBuilder, multipart::Form};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};

use crate::channels::web::{BaseUrl, Upload, Web, seconds};

const MAX_DOWNLOAD: u64 = 20 << 20;

pub struct Api {
    pub web: Web,
    pub base: BaseUrl,
    pub token: SecretString,
    /// Where the token came from.
    pub variable: String,
}

pub struct Refusal {
    pub failure: Failure,
    /// Unset if Telegram itself did not answer.
    pub code: Option<u16>,
    pub moved_to: Option<i64>,
}

impl Refusal {
    /// Telegram tells its errors apart only in words.
    pub fn says(&self, words: &str) -> bool {
        self.failure.cause.to_lowercase().contains(words)
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self { failure, code: None, moved_to: None }
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        refusal.failure
    }
}

#[derive(Deserialize)]
struct Answer<T> {
    result: Option<T>,
    #[serde(default)]
    description: String,
    #[serde(default)]
    parameters: Parameters,
}

#[derive(Default, Deserialize)]
struct Parameters {
    retry_after: Option<f64>,
    migrate_to_chat_id: Option<i64>,
}

/// An optional parameter is left out, never null.
fn given(parameters: Value) -> Map<String, Value> {
    let Value::Object(mut parameters) = parameters else { return Map::new() };
    parameters.retain(|_, value| !value.is_null());
    parameters
}

impl Api {
    fn bot(&self) -> String {
        format!("bot{}", self.token.expose_secret())
    }

    pub async fn call<T: DeserializeOwned>(&self, method: &str, parameters: Value) -> Result<T, Refusal> {
        self.request(method, |request| request.json(&given(parameters))).await
    }

    /// `field` is the parameter that takes the file.
    pub async fn upload<T: DeserializeOwned>(
        &self,
        method: &str,
        parameters: Value,
        field: &'static str,
        file: Upload,
    ) -> Result<T, Refusal> {
        let form = given(parameters).into_iter().fold(Form::new(), |form, (name, value)| match value {
            Value::String(text) => form.text(name, text),
            other => form.text(name, other.to_string()),
        });
        self.request(method, |request| request.multipart(form.part(field, file.into_form_part()))).await
    }

    async fn request<T: DeserializeOwned>(
        &self,
        method: &str,
        body: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<T, Refusal> {
        let reply = self.web.send(|client| body(client.post(self.base.at([&*self.bot(), method])))).await?;
        let Answer { result, description, parameters } = reply.json()?;
        if let Some(result) = result {
            return Ok(result);
        }
        let (code, variable) = (reply.status.as_u16(), &self.variable);
        let class = match parameters.retry_after.and_then(seconds) {
            Some(wait) => Class::Transient { retry_after: Some(wait) },
            // A revoked token is replaced sooner or later, and replies wait for that.
            None if code == 401 && method != "getMe" => Class::Transient { retry_after: None },
            None => reply.class(),
        };
        let remedy = match code {
            401 | 404 => format!(": get the bot's token from @BotFather, and set {variable} to it"),
            403 => ": the person must start or unblock the bot, or a group's admin let it write".to_owned(),
            _ => String::new(),
        };
        let failure = self.web.failure(class, format!("Telegram refused {method} ({description}){remedy}"));
        Err(Refusal { failure, code: Some(code), moved_to: parameters.migrate_to_chat_id })
    }

    pub async fn download(&self, file_id: &str) -> Result<Bytes, Failure> {
        #[derive(Deserialize)]
        struct File {
            file_path: String,
        }
        let File { file_path } = match self.call("getFile", json!({ "file_id": file_id })).await {
            Err(refusal) if refusal.says("too big") => {
                return Err(Failure::permanent("it is larger than the 20 MB that Telegram gives a bot"));
            }
            file => file?,
        };
        let address = self.base.at(["file", &self.bot()].into_iter().chain(file_path.split('/')));
        Ok(self.web.download(MAX_DOWNLOAD, |client| client.get(address)).await?.body)
    }
}
