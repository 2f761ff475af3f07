//! One logged-in connection to the mailbox.

use std::{fmt::Debug, time::Duration};

use async_imap::{Client, Session, error::Error, extensions::idle::IdleResponse};
use bytes::Bytes;
use futures_util::TryStreamExt;
use nacelle_actors::adapter::Failure;
use nacelle_schema::link::MAX_FILE;
use secrecy::ExposeSecret;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::TlsConnector;

use super::{
    Account,
    server::{Security, Server},
};

/// Room for the largest attachment in base64.
const MAX_MAIL: u64 = MAX_FILE * 3 / 2;
pub const PATIENCE: Duration = Duration::from_secs(120);
/// Routers forget a silent connection long before the 29 minutes that IMAP allows.
const IDLE_FOR: Duration = Duration::from_secs(4 * 60);
const POLL_EVERY: Duration = Duration::from_secs(30);

trait Stream: AsyncRead + AsyncWrite + Unpin + Debug + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Debug + Send> Stream for T {}

pub struct Mailbox {
    session: Session<Box<dyn Stream>>,
    can_idle: bool,
    /// Changes when the server numbers the mail anew.
    pub validity: u32,
}

#[derive(Clone)]
pub struct RawMail {
    pub bytes: Bytes,
    /// It is over the limit, and these are its first bytes.
    pub is_cut: bool,
}

/// A server that has gone away sends no error, so every step has a deadline.
async fn step<T>(work: impl Future<Output = Result<T, Error>>) -> Result<T, Failure> {
    let result = timeout(PATIENCE, work).await.map_err(|_| Failure::transient("IMAP: no answer in time"))?;
    result.map_err(|error| Failure::transient(format!("IMAP: {error}")))
}

async fn connect(server: &Server, tls: TlsConnector) -> Result<Client<Box<dyn Stream>>, Error> {
    let tcp = TcpStream::connect((server.host.as_str(), server.port)).await?;
    tcp.set_nodelay(true)?;
    let stream =
        if server.security == Security::Tls { secure(server, &tls, tcp).await? } else { Box::new(tcp) };
    let mut client = Client::new(stream);
    client.read_response().await?.ok_or(Error::ConnectionLost)?;
    if server.security == Security::StartTls {
        client.run_command_and_check_ok("STARTTLS", None).await?;
        client = Client::new(secure(server, &tls, client.into_inner()).await?);
    }
    Ok(client)
}

async fn secure(
    server: &Server,
    tls: &TlsConnector,
    stream: impl Stream + 'static,
) -> std::io::Result<Box<dyn Stream>> {
    let name = server.host.clone().try_into().map_err(std::io::Error::other)?;
    Ok(Box::new(tls.connect(name, stream).await?))
}

impl Mailbox {
    pub async fn open(Account { settings, user, password, trust, .. }: &Account) -> Result<Self, Failure> {
        let tls = trust.client().await?.into();
        let (client, name) = (step(connect(&settings.imap_url.0, tls)).await?, &settings.mailbox);
        let login = step(async {
            match client.login(user, password.expose_secret()).await {
                Err((Error::No(why), _)) if !why.contains("UNAVAILABLE") => Ok(None),
                login => login.map(Some).map_err(|(error, _)| error),
            }
        });
        let mut session = login.await?.ok_or_else(|| {
            Failure::permanent(format!(
                "the IMAP server refused the login: check `username` and {}, which for most providers \
                 must be an app password",
                settings.password_env
            ))
        })?;
        let can_idle = step(session.capabilities()).await?.has_str("IDLE");
        let selected = step(async {
            match session.select(name).await {
                Err(Error::No(_)) => Ok(None),
                selected => selected.map(|selected| selected.uid_validity),
            }
        });
        let validity = selected.await?.ok_or_else(|| {
            Failure::permanent(format!("the IMAP server has no folder {name:?}: correct `mailbox`"))
        })?;
        Ok(Self { session, can_idle, validity })
    }

    /// In order of arrival.
    pub async fn search(&mut self, query: &str) -> Result<Vec<u32>, Failure> {
        let mut uids: Vec<_> = step(self.session.uid_search(query)).await?.into_iter().collect();
        uids.sort_unstable();
        Ok(uids)
    }

    /// `None` if it has been deleted.
    pub async fn read(&mut self, uid: u32) -> Result<Option<RawMail>, Failure> {
        let fetch = async {
            let parts = self.session.uid_fetch(uid.to_string(), format!("BODY.PEEK[]<0.{MAX_MAIL}>")).await?;
            parts.try_collect::<Vec<_>>().await
        };
        let parts = step(fetch).await?;
        let Some(body) = parts.iter().find_map(|part| part.body()) else {
            // The library also ends the list quietly when the connection fails.
            return match self.search(&format!("UID {uid}")).await?.is_empty() {
                true => step(self.session.noop()).await.map(|()| None),
                false => Err(Failure::transient("IMAP: the server did not hand over a message")),
            };
        };
        Ok(Some(RawMail { bytes: Bytes::copy_from_slice(body), is_cut: body.len() as u64 >= MAX_MAIL }))
    }

    pub async fn mark_read(&mut self, uid: u32) -> Result<(), Failure> {
        step(async {
            let updates = self.session.uid_store(uid.to_string(), "+FLAGS.SILENT (\\Seen)").await?;
            updates.try_for_each(|_| std::future::ready(Ok(()))).await
        })
        .await
    }

    /// Returns once there may be new mail.
    pub async fn wait(mut self) -> Result<Self, Failure> {
        // News that came with the answer to an earlier command is not repeated.
        if std::iter::from_fn(|| self.session.unsolicited_responses.try_recv().ok()).count() > 0 {
            return Ok(self);
        }
        if !self.can_idle {
            tokio::time::sleep(POLL_EVERY).await;
            return step(self.session.noop()).await.map(|()| self);
        }
        let news = self.session.unsolicited_responses.clone();
        let mut idle = self.session.idle();
        step(idle.init()).await?;
        if news.is_empty() {
            let (change, _interrupt) = idle.wait();
            // The library's own timeout starts anew with each keep-alive.
            let change = timeout(IDLE_FOR, change).await.unwrap_or(Ok(IdleResponse::Timeout));
            step(std::future::ready(change)).await?;
        }
        Ok(Self { session: step(idle.done()).await?, ..self })
    }
}
