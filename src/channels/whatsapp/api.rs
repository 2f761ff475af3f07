//! Calls to Meta's Graph API.

use std::time::Duration;

use bytes::Bytes;
use nacelle_actors::adapter::{Class, Failure, PartFile};
use nacelle_schema::link::MAX_FILE;
use reqwest::{Client, RequestBuilder, multipart::Form};
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};
use url::Url;

use super::{Settings, messages};
use crate::channels::web::{Upload, Web};

const MEDIA_DOMAINS: [&str; 4] = ["fbsbx.com", "facebook.com", "fbcdn.net", "whatsapp.net"];
const INVALID_TOKEN: u64 = 190;
/// These come with status 400.
const THROTTLED: [u64; 4] = [4, 80_007, 130_429, 131_056];
/// How often WhatsApp lets a business write to one person in the long run.
const THROTTLE_WAIT: Duration = Duration::from_secs(6);
const OUTSIDE_WINDOW: u64 = 131_047;

pub struct Api {
    pub settings: Settings,
    pub token: SecretString,
    pub web: Web,
}

/// An error object, of an answer or of a later status.
pub fn explain(error: &Value) -> String {
    let said = [&error["error_data"]["details"], &error["message"], &error["title"]];
    match error["code"].as_u64() {
        Some(OUTSIDE_WINDOW) => "WhatsApp delivers only within 24 hours of that person's last message".into(),
        _ => {
            let said = said.into_iter().find_map(Value::as_str).unwrap_or_default();
            format!("WhatsApp error {}: {said}", error["code"])
        }
    }
}

impl Api {
    async fn call(&self, request: impl FnOnce(&Client) -> RequestBuilder) -> Result<Value, Failure> {
        let reply = self.web.send(|client| request(client).bearer_auth(self.token.expose_secret())).await?;
        let answer: Value = reply.json()?;
        if reply.status.is_success() {
            return Ok(answer);
        }
        let (error, cause) = (&answer["error"], explain(&answer["error"]));
        Err(match error["code"].as_u64().unwrap_or_default() {
            INVALID_TOKEN => {
                let remedy = format!("put a system user's permanent token in {}", self.settings.token_env);
                self.web.failure(Class::Permanent, format!("{cause}: {remedy}"))
            }
            code if THROTTLED.contains(&code) => {
                self.web.failure(Class::Transient { retry_after: Some(THROTTLE_WAIT) }, cause)
            }
            _ if error["is_transient"] == true => {
                self.web.failure(Class::Transient { retry_after: None }, cause)
            }
            _ => self.web.failure(reply.class(), cause),
        })
    }

    fn at(&self, edge: &str) -> Url {
        self.settings.api_url.at([self.settings.phone_number_id.as_str(), edge])
    }

    /// Whether the token may use the phone number.
    pub async fn check(&self) -> Result<(), Failure> {
        let number = self.settings.api_url.at([self.settings.phone_number_id.as_str()]);
        self.call(|client| client.get(number)).await.map(drop)
    }

    pub async fn message(&self, mut message: Value) -> Result<Value, Failure> {
        message["messaging_product"] = "whatsapp".into();
        self.call(|client| client.post(self.at("messages")).json(&message)).await
    }

    /// The type and content of the message that shows the file.
    pub async fn upload(&self, file: &PartFile) -> Result<(&'static str, Value), Failure> {
        let upload = Upload::open(file, MAX_FILE).await?;
        let (kind, media_type) = messages::media(&file.name, upload.size);
        let part = upload.into_form_part().mime_str(media_type).map_err(Failure::permanent)?;
        let form =
            Form::new().text("messaging_product", "whatsapp").text("type", media_type).part("file", part);
        let id = self.call(|client| client.post(self.at("media")).multipart(form)).await?["id"].take();
        Ok((
            kind,
            if kind == "document" { json!({ "id": id, "filename": file.name }) } else { json!({ "id": id }) },
        ))
    }

    pub async fn download(&self, media: &str) -> Result<Bytes, Failure> {
        let found = self.call(|client| client.get(self.settings.api_url.at([media]))).await?;
        let url = found["url"].as_str().and_then(|url| Url::parse(url).ok());
        let url = url.filter(|url| self.settings.api_url.covers(url, &MEDIA_DOMAINS));
        let url = url.ok_or_else(|| Failure::permanent("its address is not one of Meta's"))?;
        let download =
            self.web.download(MAX_FILE, |client| client.get(url).bearer_auth(self.token.expose_secret()));
        Ok(download.await?.body)
    }
}
