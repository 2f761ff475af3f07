//! Secrets that the gateway adds to requests for one host. Their values are in one private file
//! and in memory, and nowhere else.

use std::{
    fmt,
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
    str::FromStr,
    sync::Arc,
};

use http::{HeaderName, HeaderValue};
use nacelle_actors::{blocking, home::Home};
use nacelle_schema::{AgentId, Code, Error, Result, Timestamp, ids::check_name, refuse};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize, Serializer};
use tokio::sync::{Mutex, MutexGuard};

use super::egress::Target;

/// A shorter value would also be found, and masked, in ordinary answers.
const LENGTH: std::ops::RangeInclusive<usize> = 8..=8192;

/// A scheme, a host and a port. A secret goes to exactly one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Origin {
    pub tls: bool,
    pub target: Target,
}

impl Origin {
    fn usual_port(tls: bool) -> u16 {
        if tls { 443 } else { 80 }
    }

    /// As a `Host` header has it.
    pub fn authority(&self) -> String {
        let Self { tls, target } = self;
        if target.port == Self::usual_port(*tls) { target.host.to_string() } else { target.to_string() }
    }
}

impl FromStr for Origin {
    type Err = Error;

    /// HTTPS unless it says `http://`.
    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim().to_lowercase();
        let (tls, authority) = match text.split_once("://") {
            Some(("http", authority)) => (false, authority),
            Some(("https", authority)) => (true, authority),
            _ => (true, text.as_str()),
        };
        Ok(Self { tls, target: Target::parse(authority.trim_end_matches('/'), Self::usual_port(tls))? })
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", if self.tls { "https" } else { "http" }, self.authority())
    }
}

impl TryFrom<String> for Origin {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Origin> for String {
    fn from(origin: Origin) -> Self {
        origin.to_string()
    }
}

/// All that may be shown of a secret.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Label {
    pub name: String,
    pub host: Origin,
    /// `Name: prefix {}`.
    pub header: String,
    /// Unset: every agent.
    pub agent_group_id: Option<AgentId>,
    pub created_at: Timestamp,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Secret {
    #[serde(flatten)]
    pub label: Label,
    #[serde(serialize_with = "expose")]
    pub value: SecretString,
}

fn expose<S: Serializer>(value: &SecretString, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(value.expose_secret())
}

impl Secret {
    /// No error quotes the template or the value: people put the one in place of the other.
    pub fn header(&self) -> Result<(HeaderName, HeaderValue)> {
        let parts = self.label.header.split_once(':').filter(|(_, template)| template.contains("{}"));
        let Some((Ok(name), template)) =
            parts.map(|(name, template)| (name.trim().parse::<HeaderName>(), template))
        else {
            refuse!(Invalid, "write the header as 'Name: prefix {{}}', with {{}} where the value goes");
        };
        if name == http::header::HOST
            || name == http::header::CONTENT_LENGTH
            || super::web::is_hop_header(&name)
        {
            refuse!(Invalid, "a secret cannot go in the header {name}");
        }
        let Ok(mut value) = HeaderValue::try_from(template.trim().replace("{}", self.value.expose_secret()))
        else {
            refuse!(Invalid, "a secret's value must be one line, without control characters");
        };
        value.set_sensitive(true);
        Ok((name, value))
    }
}

pub struct Vault {
    path: PathBuf,
    /// Read at first use. A change holds the lock until it is on disk.
    secrets: Mutex<Option<Arc<Vec<Secret>>>>,
}

impl Vault {
    pub fn new(home: &Home) -> Self {
        Self { path: home.gateway().join("secrets.json"), secrets: Mutex::new(None) }
    }

    async fn open(&self) -> Result<(MutexGuard<'_, Option<Arc<Vec<Secret>>>>, Arc<Vec<Secret>>)> {
        let mut guard = self.secrets.lock().await;
        let secrets = match (&*guard, self.path.display()) {
            (Some(secrets), _) => secrets.clone(),
            (None, path) => match tokio::fs::read(&self.path).await {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Arc::default(),
                Err(error) => refuse!(Unavailable, "{path}: {error}"),
                // The parser's message can quote a value.
                Ok(text) => serde_json::from_slice(&text).map_err(|error| {
                    let line = error.line();
                    Code::Corrupt.because(format!("{path} is damaged at line {line}: repair or delete it"))
                })?,
            },
        };
        *guard = Some(secrets.clone());
        Ok((guard, secrets))
    }

    pub async fn labels(&self) -> Result<Vec<Label>> {
        Ok(self.open().await?.1.iter().map(|secret| secret.label.clone()).collect())
    }

    /// Those of all agents come first, so that an agent's own wins where both set one header.
    pub async fn find(&self, agent: &AgentId, origin: &Origin) -> Result<Vec<Secret>> {
        let applies = |label: &Label| {
            label.host == *origin && label.agent_group_id.as_ref().is_none_or(|id| id == agent)
        };
        let mut found: Vec<_> =
            self.open().await?.1.iter().filter(|secret| applies(&secret.label)).cloned().collect();
        found.sort_by_key(|secret| secret.label.agent_group_id.is_some());
        Ok(found)
    }

    /// Replaces the secret of the same name.
    pub async fn set(&self, new: Secret) -> Result<()> {
        check_name(&new.label.name)?;
        if !LENGTH.contains(&new.value.expose_secret().len()) {
            refuse!(
                Invalid,
                "a secret's value has {} to {} bytes, and comes from standard input",
                LENGTH.start(),
                LENGTH.end()
            );
        }
        let place = |secret: &Secret| {
            secret
                .header()
                .map(|(name, _)| (name, secret.label.host.clone(), secret.label.agent_group_id.clone()))
        };
        let wanted = place(&new)?;
        self.change(|secrets| {
            secrets.retain(|old| old.label.name != new.label.name);
            if let Some(Secret { label, .. }) =
                secrets.iter().find(|old| place(old).is_ok_and(|taken| taken == wanted))
            {
                refuse!(
                    Conflict,
                    "secret {} already sets {} for {}: remove it first",
                    label.name,
                    wanted.0,
                    label.host
                );
            }
            secrets.push(new);
            Ok(())
        })
        .await
    }

    pub async fn remove(&self, name: &str) -> Result<Label> {
        self.change(|secrets| match secrets.iter().position(|secret| secret.label.name == name) {
            Some(at) => Ok(secrets.remove(at).label),
            None => refuse!(NotFound, "there is no secret of that name: see `ncl secrets list`"),
        })
        .await
    }

    async fn change<T>(&self, edit: impl FnOnce(&mut Vec<Secret>) -> Result<T>) -> Result<T> {
        let (mut guard, secrets) = self.open().await?;
        let mut secrets = Vec::clone(&secrets);
        let result = edit(&mut secrets)?;
        let (path, text) = (self.path.clone(), serde_json::to_vec_pretty(&secrets)?);
        // Whatever becomes of the write, the next reader takes what the file then says.
        *guard = None;
        blocking(move || replace_file(&path, &text)).await?;
        Ok(result)
    }
}

/// Writes a file that only its owner can read, so that a crash leaves either the old or the new.
pub(super) fn replace_file(path: &Path, contents: &[u8]) -> io::Result<()> {
    let (folder, draft) = (path.parent().unwrap_or(path), path.with_extension("new"));
    let is_new = !folder.exists();
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    file.write_all(contents)?;
    file.sync_all()?;
    fs::rename(draft, path)?;
    folder.ancestors().take(if is_new { 2 } else { 1 }).try_for_each(|folder| File::open(folder)?.sync_all())
}
