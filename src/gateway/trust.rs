//! Certificates: whom the gateway trusts, and the home's own authority, which sandboxes trust so
//! that the gateway can add a secret to their HTTPS requests.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use chrono::{Datelike, Days};
use nacelle_actors::{blocking, home::Home, runtime::Mount};
use nacelle_schema::{Code, Result, Timestamp, ids::random_id};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio::sync::OnceCell;

use super::vault::replace_file;
use crate::config::GatewaySettings;

/// Inside a sandbox: the host's certificates and the home's own.
pub const BUNDLE: &str = "/opt/nacelle/trust/bundle.pem";

/// What OpenSSL and Go, curl, git, Python's requests, pip, Node, cargo and the AWS tools each read.
pub const BUNDLE_VARIABLES: [&str; 8] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
];

/// [`Trust::publish`] fills it.
pub fn bundle_mount(home: &Home) -> Mount {
    let target = Path::new(BUNDLE).parent().expect("the bundle is in a folder");
    Mount { source: home.runtime().join("trust"), target: target.into(), writable: false }
}

pub struct Trust {
    home: Home,
    ca_file: Option<PathBuf>,
    client: OnceCell<Arc<ClientConfig>>,
    authority: OnceCell<Issuer<'static, KeyPair>>,
}

impl Trust {
    pub fn new(home: &Home, settings: &GatewaySettings) -> Self {
        let ca_file = settings.ca_file.as_ref().map(|path| home.root().join(path));
        Self { home: home.clone(), ca_file, client: OnceCell::new(), authority: OnceCell::new() }
    }

    /// Writes the bundle, once. Every sandbox needs it from its start, since a secret can be set
    /// while it runs.
    pub async fn publish(&self) -> Result<()> {
        self.authority().await.map(drop)
    }

    async fn authority(&self) -> Result<&Issuer<'static, KeyPair>> {
        let load = || {
            let (home, ca_file) = (self.home.clone(), self.ca_file.clone());
            blocking(move || {
                let (issuer, certificate) = load_authority(&home)?;
                write_bundle(&home, &[roots(ca_file.as_deref())?, vec![certificate]].concat())?;
                Ok(issuer)
            })
        };
        self.authority.get_or_try_init(load).await.map_err(|error: anyhow::Error| failed(error))
    }

    /// For the gateway's own connections. It offers no protocol but HTTP/1.1.
    pub async fn client(&self) -> Result<Arc<ClientConfig>> {
        let load = || {
            let ca_file = self.ca_file.clone();
            blocking(move || client_trusting(roots(ca_file.as_deref())?).map(Arc::new))
        };
        self.client.get_or_try_init(load).await.cloned().map_err(failed)
    }

    /// What [`Trust::client`] trusts, for a library that makes its own configuration.
    pub async fn roots(&self) -> Result<Vec<CertificateDer<'static>>> {
        let ca_file = self.ca_file.clone();
        blocking(move || roots(ca_file.as_deref())).await.map_err(failed)
    }

    /// Passes for `host` before a sandbox.
    pub async fn server_for(&self, host: String, now: Timestamp) -> Result<Arc<ServerConfig>> {
        let issuer = self.authority().await?;
        let issue = || {
            let day = |time: chrono::DateTime<chrono::Utc>| {
                rcgen::date_time_ymd(time.year(), time.month() as u8, time.day() as u8)
            };
            let mut params = CertificateParams::new([host])?;
            params.distinguished_name.push(DnType::CommonName, "Nacelle gateway");
            params.not_before = day(now.utc() - Days::new(30));
            params.not_after = day(now.utc() + Days::new(30));
            params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            params.use_authority_key_identifier_extension = true;
            let key = KeyPair::generate()?;
            let chain = vec![params.signed_by(&key, issuer)?.into()];
            let config = ServerConfig::builder_with_provider(provider())
                .with_safe_default_protocol_versions()?
                .with_no_client_auth()
                .with_single_cert(chain, PrivateKeyDer::Pkcs8(key.serialize_der().into()))?;
            Ok(Arc::new(config))
        };
        issue().map_err(failed)
    }
}

pub fn client_trusting(certificates: Vec<CertificateDer<'static>>) -> anyhow::Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    let builder = ClientConfig::builder_with_provider(provider());
    Ok(builder.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth())
}

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds with a C compiler alone")]
pub fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

fn failed(error: anyhow::Error) -> nacelle_schema::Error {
    Code::Unavailable.because(format!("certificates: {error:#}"))
}

/// The host's, or those that `$SSL_CERT_FILE` names, and those of `gateway.ca_file`.
fn roots(ca_file: Option<&Path>) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let read = |path: &Path| {
        let text = fs::read(path).map_err(|error| anyhow::anyhow!("{}: {error}", path.display()))?;
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text);
        let found = CertificateDer::pem_slice_iter(text).collect::<Result<Vec<_>, _>>();
        found.map_err(|error| anyhow::anyhow!("{}: {error}", path.display()))
    };
    let mut roots = openssl_probe::probe().cert_file.as_deref().map(read).transpose()?.unwrap_or_default();
    if let Some(path) = ca_file {
        let extra = read(path)?;
        anyhow::ensure!(!extra.is_empty(), "gateway.ca_file {} holds no PEM certificate", path.display());
        roots.extend(extra);
    }
    Ok(roots)
}

/// One file holds the key and the certificate, so they cannot come from two different authorities.
fn load_authority(home: &Home) -> anyhow::Result<(Issuer<'static, KeyPair>, CertificateDer<'static>)> {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "Nacelle gateway authority");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    let path = home.gateway().join("authority.pem");
    let text = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let key = KeyPair::generate()?;
            let text = key.serialize_pem() + &params.self_signed(&key)?.pem();
            replace_file(&path, text.as_bytes())?;
            text.into_bytes()
        }
        read => read?,
    };
    let parse = || {
        let key = KeyPair::try_from(&PrivateKeyDer::from_pem_slice(&text)?)?;
        anyhow::Ok((Issuer::new(params, key), CertificateDer::from_pem_slice(&text)?))
    };
    parse().map_err(|error| {
        error.context(format!("{} is damaged: delete it to have a new one made", path.display()))
    })
}

/// Encoded afresh, so that a private key in one of the source files stays out of the sandbox.
/// It needs no sync: every broker writes it anew.
fn write_bundle(home: &Home, certificates: &[CertificateDer<'_>]) -> io::Result<()> {
    use std::os::unix::fs::PermissionsExt;
    let blocks: Vec<_> = certificates.iter().map(|der| pem::Pem::new("CERTIFICATE", der.as_ref())).collect();
    let folder = bundle_mount(home).source;
    let (draft, name) =
        (folder.join(random_id("draft", 12)), Path::new(BUNDLE).file_name().unwrap_or_default());
    fs::create_dir_all(&folder)?;
    fs::write(&draft, pem::encode_many(&blocks))?;
    fs::set_permissions(&draft, fs::Permissions::from_mode(0o644))?;
    fs::rename(draft, folder.join(name))
}
