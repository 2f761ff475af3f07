//! Where a mail server is, and how the connection to it is protected.

use serde::Deserialize;
use url::{Host, Url};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Security {
    Tls,
    /// Required: a server that does not offer it never sees the password.
    StartTls,
    Plain,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Server {
    pub host: String,
    pub port: u16,
    pub security: Security,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "Url")]
pub struct ImapUrl(pub Server);

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "Url")]
pub struct SmtpUrl(pub Server);

impl TryFrom<Url> for ImapUrl {
    type Error = String;

    fn try_from(url: Url) -> Result<Self, String> {
        Server::at(&url, "imap", 993, 143).map(Self)
    }
}

impl TryFrom<Url> for SmtpUrl {
    type Error = String;

    fn try_from(url: Url) -> Result<Self, String> {
        Server::at(&url, "smtp", 465, 587).map(Self)
    }
}

impl Server {
    fn at(url: &Url, protocol: &str, tls_port: u16, other_port: u16) -> Result<Self, String> {
        let usage = || format!("write {protocol}s://HOST for TLS, or {protocol}://HOST for STARTTLS");
        let (security, port) = match url.scheme().strip_prefix(protocol) {
            Some("s") => (Security::Tls, tls_port),
            Some("") => (Security::StartTls, other_port),
            Some("+plain") => (Security::Plain, other_port),
            _ => return Err(usage()),
        };
        if !url.username().is_empty() || url.password().is_some() {
            return Err("give the login as `username` and `password_env`, not in the address".into());
        }
        let host = match url.host().ok_or_else(usage)? {
            Host::Ipv6(address) => address.to_string(),
            host => host.to_string(),
        };
        let is_local = host == "localhost" || host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback());
        if security == Security::Plain && !is_local {
            return Err(format!(
                "only a server on this machine may get the password unencrypted: {}",
                usage()
            ));
        }
        Ok(Self { host, port: url.port().unwrap_or(port), security })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_password_leaves_this_machine_only_encrypted() {
        let read =
            |url: &str| ImapUrl::try_from(Url::parse(url).unwrap()).map(|it| (it.0.security, it.0.port));
        assert_eq!(read("imaps://mail.example"), Ok((Security::Tls, 993)));
        assert_eq!(read("imap://mail.example"), Ok((Security::StartTls, 143)));
        assert_eq!(read("imap+plain://[::1]:1143"), Ok((Security::Plain, 1143)));
        for bad in ["imap+plain://mail.example", "smtps://mail.example", "imaps://ann:secret@mail.example"] {
            assert!(read(bad).is_err(), "{bad}");
        }
    }
}
