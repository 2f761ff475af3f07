//! GitHub: a repository is a chat, and each issue or pull request a thread in it.

mod events;
mod item;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use nacelle_actors::{
    adapter::{Adapter, Capabilities, Class, Failure, Operation, Pace, Part, Threads},
    channel::Intake,
    policy::split::Limit,
};
use nacelle_schema::{Clock, Result};
use reqwest::{Method, StatusCode};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde_json::{Value, json};

use self::{
    events::Events,
    item::{Item, Kind},
};
use super::{
    Platform, Site,
    markdown::{Dialect, render},
    web::{BaseUrl, Reply, Web, seconds},
    webhook::{Endpoint, SIGNATURE_HEADER},
};

const API_VERSION: &str = "2022-11-28";
/// What GitHub asks for when a rate limit names no time.
const UNSTATED_WAIT: Duration = Duration::from_secs(60);
const REACTIONS: [(&str, &str); 8] = [
    ("👍", "+1"),
    ("👎", "-1"),
    ("😄", "laugh"),
    ("😕", "confused"),
    ("❤", "heart"),
    ("🎉", "hooray"),
    ("🚀", "rocket"),
    ("👀", "eyes"),
];

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The bot's account. It is a setting so that webhooks can be read while the API is out of reach.
    login: String,
    token_env: String,
    secret_env: String,
    #[serde(default = "default_api_url")]
    api_url: BaseUrl,
}

fn default_api_url() -> BaseUrl {
    BaseUrl::of("https://api.github.com")
}

impl Platform for Settings {
    fn open(&self, site: &mut Site<'_>) -> Result<Arc<dyn Adapter>> {
        Ok(Arc::new(GitHub {
            token: site.secret(&self.token_env)?,
            endpoint: Endpoint::new(site, &self.secret_env, SIGNATURE_HEADER)?,
            events: Arc::new(Events { login: self.login.trim_start_matches('@').to_owned() }),
            settings: self.clone(),
            clock: site.app.hub.clock.clone(),
            web: site.web(),
        }))
    }
}

struct GitHub {
    settings: Settings,
    token: SecretString,
    endpoint: Endpoint,
    events: Arc<Events>,
    clock: Clock,
    web: Web,
}

impl GitHub {
    async fn call(&self, method: Method, path: &str, body: Option<Value>) -> Result<Value, Failure> {
        let reply = self.web.send(|client| {
            let request = client.request(method, self.settings.api_url.at(path.split('/')));
            let request = request.bearer_auth(self.token.expose_secret());
            let request = request.header("accept", "application/vnd.github+json");
            let request = request.header("x-github-api-version", API_VERSION);
            body.iter().fold(request, |request, body| request.json(body))
        });
        let reply = reply.await?;
        let answer: Value = reply.json()?;
        if reply.status.is_success() {
            return Ok(answer);
        }
        let said = answer["message"].as_str().unwrap_or_default();
        if let Some(wait) = self.rate_limit(&reply, said) {
            return Err(self
                .web
                .failure(Class::Transient { retry_after: Some(wait) }, format!("GitHub: {said}")));
        }
        let remedy = match reply.status.as_u16() {
            401 => format!(": put a valid token in {}", self.settings.token_env),
            403 | 404 => ": the token needs write access to the repository's issues and pull requests".into(),
            _ => String::new(),
        };
        Err(self.web.failure(reply.class(), format!("GitHub answered {} ({said}){remedy}", reply.status)))
    }

    /// GitHub also throttles with 403.
    fn rate_limit(&self, reply: &Reply, said: &str) -> Option<Duration> {
        let number = |name: &str| reply.headers.get(name)?.to_str().ok()?.parse::<f64>().ok();
        let reset = number("x-ratelimit-reset").filter(|_| number("x-ratelimit-remaining") == Some(0.0));
        let until_reset = reset.map(|at| (at - self.clock.now().utc().timestamp() as f64).max(1.0));
        let stated = number("retry-after").or(until_reset).and_then(seconds);
        let is_limit = match reply.status {
            StatusCode::TOO_MANY_REQUESTS => true,
            StatusCode::FORBIDDEN => stated.is_some() || said.contains("rate limit"),
            _ => false,
        };
        is_limit.then(|| stated.unwrap_or(UNSTATED_WAIT))
    }

    async fn connect(&self, intake: &Intake) -> Result<(), Failure> {
        self.endpoint.open(intake, self.events.clone()).await?;
        match self.call(Method::GET, "user", None).await?["login"].as_str().unwrap_or_default() {
            login if login.eq_ignore_ascii_case(&self.events.login) => Ok(()),
            // It would not know its own comments, and would answer them.
            login => {
                Err(Failure::permanent(format!("the token is {login}'s: correct `login`, or the token")))
            }
        }
    }

    async fn post(&self, repository: &str, at: Item, body: Value) -> Result<String, Failure> {
        let (kind, path) = match at.review_thread {
            Some(root) => (Kind::ReviewComment, format!("pulls/{}/comments/{root}/replies", at.number)),
            None => (Kind::Comment, format!("issues/{}/comments", at.number)),
        };
        let posted = self.call(Method::POST, &format!("{repository}/{path}"), Some(body)).await?;
        let id =
            posted["id"].as_u64().ok_or_else(|| Failure::unclassified("GitHub gave the comment no id"))?;
        Ok(Item { kind, id, ..at }.to_string())
    }
}

#[async_trait]
impl Adapter for GitHub {
    fn capabilities(&self) -> Capabilities {
        let second = Duration::from_secs(1);
        Capabilities {
            threads: Threads::OnByDefault,
            edits: true,
            reactions: true,
            limit: Some(Limit::Chars(65_536)),
            measure: Some(|text| render(text, Dialect::GitHub).chars().count()),
            pace: Some(Pace { overall: second, ..Pace::per_chat(second) }),
            ..Capabilities::default()
        }
    }

    async fn run(&self, intake: Intake) -> Failure {
        if let Err(failure) = self.connect(&intake).await {
            return failure;
        }
        intake.connected();
        std::future::pending().await
    }

    async fn deliver(&self, part: Part) -> Result<String, Failure> {
        if !part.files.is_empty() {
            return Err(Failure::permanent("GitHub's API cannot attach a file: put its text in the comment"));
        }
        if part.chat.split('/').count() != 2 {
            return Err(Failure::permanent("a GitHub chat's id is owner/repository"));
        }
        let repository = format!("repos/{}", part.chat);
        let body = json!({ "body": render(&part.text, Dialect::GitHub) });
        match part.operation {
            Operation::Post { in_reply_to } => {
                let at = part.thread.or(in_reply_to);
                let nowhere =
                    || Failure::permanent("on GitHub a message must answer an issue or pull request");
                self.post(&repository, at.ok_or_else(nowhere)?.parse()?, body).await
            }
            Operation::Edit { message } => {
                let path = format!("{repository}/{}", message.parse::<Item>()?.path());
                self.call(Method::PATCH, &path, Some(body)).await.map(|_| message)
            }
            Operation::React { message, emoji } => {
                let known =
                    REACTIONS.iter().find(|(symbol, name)| emoji.starts_with(symbol) || emoji == *name);
                let (_, content) = known.ok_or_else(|| {
                    let all = REACTIONS.map(|(symbol, _)| symbol).join(" ");
                    Failure::permanent(format!("GitHub has only these reactions: {all}"))
                })?;
                let path = format!("{repository}/{}/reactions", message.parse::<Item>()?.path());
                self.call(Method::POST, &path, Some(json!({ "content": content }))).await.map(|_| message)
            }
        }
    }
}
