//! Email: IMAP for reading, SMTP for sending. Each correspondent is a direct chat.

mod imap;
mod incoming;
mod outgoing;
mod quoting;
mod server;
mod thread;
mod trust;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use lettre::message::Mailbox as Sender;
use mail_parser::{MessageParser, MessagePart};
use nacelle_actors::{
    adapter::{Adapter, Capabilities, Event, Failure, Pace, Part, Threads},
    blocking,
    channel::Intake,
};
use nacelle_schema::{Clock, Code, Result, Timestamp, link::MAX_FILE};
use secrecy::SecretString;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use self::{
    imap::{Mailbox, RawMail},
    incoming::Location,
    server::{ImapUrl, SmtpUrl},
};
use super::{Platform, Site, state::State};
use crate::gateway::trust::Trust;

/// Slow enough that a loop with an automatic sender that hides its nature does little harm.
const PACE: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// With or without a name.
    address: String,
    /// Unset: the address.
    username: Option<String>,
    password_env: String,
    imap_url: ImapUrl,
    smtp_url: SmtpUrl,
    /// How the receiving server names itself in `Authentication-Results`.
    authserv_id: String,
    #[serde(default = "inbox")]
    mailbox: String,
}

fn inbox() -> String {
    "INBOX".into()
}

impl Platform for Settings {
    fn open(&self, site: &mut Site<'_>) -> Result<Arc<dyn Adapter>> {
        let from: Sender = self.address.parse().map_err(|_| {
            Code::Invalid.because("write `address` as bot@example.com, or as Name <bot@example.com>")
        })?;
        let account = Account {
            user: self.username.clone().unwrap_or_else(|| from.email.to_string()),
            password: site.secret(&self.password_env)?,
            settings: self.clone(),
            trust: site.app.gateway.trust.clone(),
            from,
        };
        Ok(Arc::new(Email {
            account,
            state: site.state(),
            clock: site.app.hub.clock.clone(),
            at_hand: watch::Sender::new(None),
        }))
    }
}

/// What both servers are reached with.
struct Account {
    settings: Settings,
    from: Sender,
    user: String,
    password: SecretString,
    trust: Arc<Trust>,
}

struct Email {
    account: Account,
    state: State<Cursor>,
    clock: Clock,
    /// The mail being handed over, by validity and UID, so that its attachments need no second download.
    at_hand: watch::Sender<Option<((u32, u32), RawMail)>>,
}

#[derive(Serialize, Deserialize)]
struct Cursor {
    validity: u32,
    /// Of the last mail that has been dealt with.
    uid: u32,
    saved_at: Timestamp,
}

impl Email {
    /// Whose UIDs the cursor counts.
    fn owner(&self) -> String {
        let Account { user, settings, .. } = &self.account;
        format!("{user} {} {}", settings.imap_url.0.host, settings.mailbox)
    }

    async fn advance(&self, validity: u32, uid: u32) -> Result<u32, Failure> {
        let cursor = Cursor { validity, uid, saved_at: self.clock.now() };
        self.state.save(&self.owner(), &cursor).await.map(|()| uid)
    }

    async fn listen(&self, intake: &Intake) -> Result<std::convert::Infallible, Failure> {
        let mut mailbox = Mailbox::open(&self.account).await?;
        self.account.check_smtp().await?;
        let mut last = self.resume(&mut mailbox, intake).await?;
        loop {
            // A range that starts past the end still matches the newest mail.
            for uid in mailbox.search(&format!("UID {}:*", last.saturating_add(1))).await? {
                if uid > last {
                    self.take(&mut mailbox, uid, intake).await?;
                    last = self.advance(mailbox.validity, uid).await?;
                }
            }
            mailbox = mailbox.wait().await?;
        }
    }

    /// The UID after which mail is new. What was there before the first start is not answered.
    async fn resume(&self, mailbox: &mut Mailbox, intake: &Intake) -> Result<u32, Failure> {
        let newest = mailbox.search("UID *").await?.pop().unwrap_or(0);
        let Some(cursor) = self.state.load(&self.owner()).await? else {
            return self.advance(mailbox.validity, newest).await.inspect(|_| intake.connected());
        };
        intake.connected();
        if cursor.validity == mailbox.validity {
            return Ok(cursor.uid);
        }
        // The old numbers mean nothing now. The server's days may start before ours.
        let since = (cursor.saved_at.utc() - chrono::Days::new(1)).format("%d-%b-%Y");
        for uid in mailbox.search(&format!("UNSEEN SINCE {since}")).await? {
            self.take(mailbox, uid, intake).await?;
        }
        self.advance(mailbox.validity, newest).await
    }

    /// Mail that is ignored stays unread, for a person to find.
    async fn take(&self, mailbox: &mut Mailbox, uid: u32, intake: &Intake) -> Result<(), Failure> {
        let Some(raw) = mailbox.read(uid).await? else { return Ok(()) };
        let at = Location { validity: mailbox.validity, uid, index: 0 };
        let (mail, own, server) =
            (raw.clone(), self.account.from.email.to_string(), self.account.settings.authserv_id.clone());
        // A panic of the parser would meet the same mail after each restart.
        let read = blocking(move || std::panic::catch_unwind(|| judge(&mail, at, &own, &server))).await;
        match read.unwrap_or_else(|_| Err("it cannot be parsed".into())) {
            Ok(None) => {}
            Ok(Some(event)) => {
                self.at_hand.send_replace(Some(((at.validity, uid), raw)));
                let stored = intake.hand_over([event]).await;
                self.at_hand.send_replace(None);
                stored?;
                intake.report("the last mail", None);
                mailbox.mark_read(uid).await?;
            }
            Err(why) => intake.report("the last mail", Some(&format!("it was left unread, because {why}"))),
        }
        Ok(())
    }
}

/// `None` for mail that must get no answer; an error for mail that cannot be trusted.
fn judge(raw: &RawMail, at: Location, own_address: &str, server: &str) -> Result<Option<Event>, String> {
    let mail = MessageParser::new().parse(&*raw.bytes).ok_or("it has no headers")?;
    if trust::is_automatic(&mail) {
        return Ok(None);
    }
    let (address, name) = trust::author(&mail).ok_or("it does not have exactly one sender")?;
    if address.eq_ignore_ascii_case(own_address) {
        return Ok(None);
    }
    trust::authenticate(&mail, &address, server)?;
    Ok(Some(incoming::event(&mail, &address, name, at, raw.is_cut)))
}

#[async_trait]
impl Adapter for Email {
    fn capabilities(&self) -> Capabilities {
        Capabilities { threads: Threads::OnByDefault, pace: Some(Pace::per_chat(PACE)), ..Default::default() }
    }

    async fn run(&self, intake: Intake) -> Failure {
        let Err(failure) = self.listen(&intake).await;
        failure
    }

    async fn deliver(&self, part: Part) -> Result<String, Failure> {
        self.account.send(part).await
    }

    async fn fetch(&self, reference: &str) -> Result<Bytes, Failure> {
        let at: Location = serde_json::from_str(reference).map_err(|_| {
            Failure::permanent(format!(
                "the mail is larger than {} MiB or has too many files",
                MAX_FILE >> 20
            ))
        })?;
        let at_hand = self.at_hand.borrow().clone().filter(|(key, _)| *key == (at.validity, at.uid));
        let raw = match at_hand {
            Some((_, raw)) => Some(raw),
            None => match Mailbox::open(&self.account).await? {
                mut mailbox if mailbox.validity == at.validity => mailbox.read(at.uid).await?,
                _ => None,
            },
        };
        let extract = move || {
            let raw = raw?;
            let mail = MessageParser::new().parse(&*raw.bytes)?;
            mail.attachments().nth(at.index).map(MessagePart::contents).map(Bytes::copy_from_slice)
        };
        blocking(extract).await.ok_or_else(|| Failure::permanent("the mail is no longer in the mailbox"))
    }

    async fn open_direct(&self, handle: &str) -> Result<String, Failure> {
        outgoing::recipient(handle).map(|_| handle.to_lowercase())
    }
}
