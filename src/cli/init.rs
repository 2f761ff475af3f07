//! `ncl init`: making a home, or changing the settings that its flags name.

use std::{
    fs::{self, Permissions},
    io::Write,
    net::SocketAddr,
    os::unix::fs::PermissionsExt,
    path::Path,
};

use nacelle_actors::{home::Home, store::files};
use nacelle_schema::{Code, Result, entities::AgentConfig, link::Api, refuse};
use serde_json::{Value, json};
use toml_edit::{DocumentMut, Item, Table, value};

use super::{client::Client, output};
use crate::{
    broker::Mode,
    config::{DEFAULT_MODEL, HttpSettings, RuntimeKind, RuntimeSettings, Secrets, Settings, Zone},
    http::TOKEN_ENV,
    runtimes,
};

pub const CONNECT_A_MODEL: &str = "No model is connected, so provider `basic` answers: it repeats your text, and runs `!command` \
    in the sandbox.\nTo connect one, set ANTHROPIC_API_KEY, OPENAI_API_KEY or OPENROUTER_API_KEY (for a local server: \
    OPENAI_BASE_URL and OPENAI_MODEL) and run `ncl init`.";

/// The prefix of its variables, its API, its address if not the API's own, and a model to begin with.
const SERVICES: [(&str, Api, Option<&str>, &str); 3] = [
    ("ANTHROPIC", Api::Anthropic, None, "claude-sonnet-4-6"),
    ("OPENAI", Api::OpenAi, None, "gpt-5"),
    ("OPENROUTER", Api::OpenAi, Some("https://openrouter.ai/api/v1"), "openrouter/auto"),
];

#[derive(clap::Args, Default)]
pub struct Init {
    /// [default: docker if it can start a sandbox, else builtin]
    #[arg(long)]
    runtime: Option<RuntimeKind>,
    /// The HTTP channel's address [default: 127.0.0.1:7447]
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// An IANA time zone [default: this machine's]
    #[arg(long, value_name = "ZONE")]
    timezone: Option<Zone>,
}

impl Init {
    pub async fn run(self, home: &Home, json: bool) -> Result<()> {
        let settings = self.create(home).await?;
        let model = settings.models.get(DEFAULT_MODEL).map(|model| &model.model);
        let summary = json!({
            "home": home.root(),
            "runtime": settings.runtime.kind,
            "timezone": settings.timezone,
            "listen": settings.http.as_ref().map(|http| http.listen),
            "provider": settings.provider(&AgentConfig::default()),
            "model": model,
        });
        output::print(&summary, &[], json)?;
        if !json {
            eprintln!(
                "\n{}",
                if model.is_none() { CONNECT_A_MODEL } else { "Talk to your agent with `ncl chat`." }
            );
        }
        Ok(())
    }

    pub async fn create(self, home: &Home) -> Result<Settings> {
        files::create_dir(home.root())?;
        fs::set_permissions(home.root(), Permissions::from_mode(0o700))?;
        let secrets = Secrets::load(home)?;
        if !secrets.in_file(TOKEN_ENV) {
            let known = if home.secrets().try_exists()? {
                fs::read_to_string(home.secrets())? + "\n"
            } else {
                String::new()
            };
            let token = [(); 2].map(|()| uuid::Uuid::new_v4().simple().to_string()).concat();
            replace(&home.secrets(), &format!("{known}{TOKEN_ENV}={token}\n"))?;
        }
        let changed = self.write_settings(home, &secrets).await?;
        let client = Client::open(home, Mode::OneCommand).await?;
        if changed && !client.runs_its_own() {
            eprintln!("A broker is running: restart it to apply the changed settings.");
        }
        let seeded = client.call("seed", Value::Null).await;
        client.close().await;
        seeded.and_then(|_| Settings::load(home))
    }

    /// Keeps whatever else the file has, comments included. True if it changed.
    async fn write_settings(self, home: &Home, secrets: &Secrets) -> Result<bool> {
        let is_new = !home.settings().try_exists()?;
        let (settings, text) = if is_new {
            Default::default()
        } else {
            (Settings::load(home)?, fs::read_to_string(home.settings())?)
        };
        let mut file: DocumentMut =
            text.parse().map_err(|error: toml_edit::TomlError| Code::Invalid.because(error.message()))?;
        let before = file.to_string();
        if let Some(Zone(zone)) = self.timezone.or(is_new.then(Zone::of_this_machine)) {
            file["timezone"] = value(zone.name());
        }
        if is_new || self.runtime.is_some() {
            table(file.as_item_mut(), "runtime")["kind"] =
                value(working_runtime(home, &settings, self.runtime).await?.as_str());
        }
        if let Some(listen) = self.listen.or(is_new.then(|| HttpSettings::default().listen)) {
            table(file.as_item_mut(), "http")["listen"] = value(listen.to_string());
        }
        if let Some(model) =
            model_from_environment(secrets).filter(|_| !settings.models.contains_key(DEFAULT_MODEL))
        {
            table(file.as_item_mut(), "models")[DEFAULT_MODEL] = Item::Table(model);
        }
        let text = file.to_string();
        if text != before {
            Settings::parse(&text)?;
            replace(&home.settings(), &text)?;
        }
        Ok(text != before)
    }
}

fn table<'a>(parent: &'a mut Item, name: &str) -> &'a mut Item {
    let mut empty = Table::new();
    empty.set_implicit(true);
    parent[name].or_insert(Item::Table(empty))
}

/// The first that really starts a sandbox. There is no unsandboxed mode.
async fn working_runtime(
    home: &Home,
    settings: &Settings,
    asked: Option<RuntimeKind>,
) -> Result<RuntimeKind> {
    let mut failures = String::new();
    for kind in asked.map_or(vec![RuntimeKind::Docker, RuntimeKind::Builtin], |kind| vec![kind]) {
        match runtimes::probe(
            &RuntimeSettings { kind, ..settings.runtime.clone() },
            home,
            &std::env::current_exe()?,
        )
        .await
        {
            Ok(()) => return Ok(kind),
            Err(error) => failures += &format!("\n  {kind}: {error}"),
        }
    }
    refuse!(Unavailable, "no sandbox can start:{failures}")
}

fn model_from_environment(secrets: &Secrets) -> Option<Table> {
    SERVICES.into_iter().find_map(|(prefix, api, address, model)| {
        let variable =
            |name: &str| std::env::var(format!("{prefix}_{name}")).ok().filter(|value| !value.is_empty());
        let key_env = Some(format!("{prefix}_API_KEY")).filter(|name| secrets.get(name).is_ok());
        // Without a key, only a local server that is named in full counts.
        if key_env.is_none() && variable("BASE_URL").and(variable("MODEL")).is_none() {
            return None;
        }
        let fields = [
            ("api", Some(api.to_string())),
            ("base_url", variable("BASE_URL").or(address.map(String::from))),
            ("model", variable("MODEL").or(Some(model.to_owned()))),
            ("key_env", key_env),
        ];
        Some(fields.into_iter().filter_map(|(key, text)| Some((key, value(text?)))).collect())
    })
}

/// Atomically, and readable by the owner alone.
fn replace(path: &Path, text: &str) -> Result<()> {
    let dir = path.parent().unwrap_or(path);
    let mut file = tempfile::NamedTempFile::new_in(dir)?;
    file.write_all(text.as_bytes())?;
    file.as_file().sync_all()?;
    file.persist(path).map_err(|failed| failed.error)?;
    Ok(files::sync_dir(dir)?)
}
