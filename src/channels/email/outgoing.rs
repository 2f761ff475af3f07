//! Writing a mail, and handing it to the SMTP server.

use lettre::{
    Address, AsyncSmtpTransport, AsyncTransport, Message, Tokio1Executor,
    message::{
        Attachment, Body, MessageBuilder, MultiPart,
        header::{ContentTransferEncoding, ContentType, HeaderName, HeaderValue},
    },
    transport::smtp::{
        self,
        authentication::Credentials,
        client::{Certificate, CertificateStore, Tls, TlsParameters},
    },
};
use nacelle_actors::{
    adapter::{Class, Failure, Operation, Part},
    blocking,
};
use nacelle_schema::text::preview;
use secrecy::ExposeSecret;

use super::{
    Account,
    incoming::is_message_id,
    server::Security,
    thread::{Thread, one_line},
};
use crate::channels::markdown::{Dialect, render};

const LOGIN_REFUSED: [u16; 3] = [530, 534, 535];

pub fn recipient(address: &str) -> Result<Address, Failure> {
    address
        .parse()
        .map_err(|_| Failure::permanent(format!("{:?} is not a mail address", preview(address, 80))))
}

impl Account {
    async fn transport(&self) -> Result<AsyncSmtpTransport<Tokio1Executor>, Failure> {
        let server = &self.settings.smtp_url.0;
        let parameters =
            TlsParameters::builder(server.host.clone()).certificate_store(CertificateStore::None);
        let roots = self.trust.roots().await?.into_iter();
        // One odd certificate among the host's must not cost the others.
        let roots = roots.filter(|root| rustls::RootCertStore::empty().add(root.clone()).is_ok());
        let roots = roots.filter_map(|root| Certificate::from_der(root.to_vec()).ok());
        let parameters = roots.fold(parameters, |parameters, root| parameters.add_root_certificate(root));
        let parameters = parameters.build_rustls().map_err(|error| self.failure(&error))?;
        let tls = match server.security {
            Security::Tls => Tls::Wrapper(parameters),
            Security::StartTls => Tls::Required(parameters),
            Security::Plain => Tls::None,
        };
        let login = Credentials::new(self.user.clone(), self.password.expose_secret().to_owned());
        let builder = AsyncSmtpTransport::<Tokio1Executor>::builder_dangerous(&server.host);
        Ok(builder.port(server.port).tls(tls).credentials(login).build())
    }

    fn failure(&self, error: &smtp::Error) -> Failure {
        let cause = format!("SMTP: {error}").replace(self.password.expose_secret(), "[secret]");
        match error.status().map(u16::from) {
            Some(code) if LOGIN_REFUSED.contains(&code) => {
                Failure::permanent(format!("{cause}: check `username` and {}", self.settings.password_env))
            }
            _ if error.is_permanent() || error.is_client() => Failure::permanent(cause),
            _ => Failure::transient(cause),
        }
    }

    /// Logs in, so that a wrong setting shows before the first reply is due.
    pub async fn check_smtp(&self) -> Result<(), Failure> {
        let transport = self.transport().await?;
        let checked = tokio::time::timeout(super::imap::PATIENCE, transport.test_connection()).await;
        let checked = checked.map_err(|_| Failure::transient("SMTP: no answer in time"))?;
        checked.map(drop).map_err(|error| self.failure(&error))
    }

    /// Returns the `Message-ID`. It is the same on each attempt, so most mailboxes drop a repeat.
    pub async fn send(&self, part: Part) -> Result<String, Failure> {
        let id = format!("{}@{}", part.key, self.from.email.domain());
        let headers = Message::builder().from(self.from.clone()).message_id(Some(format!("<{id}>")));
        let mail = blocking(move || compose(headers, &part)).await?;
        self.transport().await?.send(mail).await.map(|_| id).map_err(|error| {
            let failure = self.failure(&error);
            // The reply can wait for a new password.
            let is_login = error.status().is_some_and(|code| LOGIN_REFUSED.contains(&code.into()));
            if is_login {
                Failure { class: Class::Transient { retry_after: None }, ..failure }
            } else {
                failure
            }
        })
    }
}

fn compose(headers: MessageBuilder, part: &Part) -> Result<Message, Failure> {
    let plain = render(&part.text, Dialect::Plain);
    let thread = part.thread.as_deref().map(Thread::from_id);
    let parent = match &part.operation {
        Operation::Post { in_reply_to } => in_reply_to.as_deref(),
        _ => None,
    };
    let subject = match &thread {
        Some(thread) => format!("Re: {}", thread.subject),
        None => {
            let name = part.files.first().map(|file| file.name.as_str());
            preview(&one_line(plain.lines().next().or(name).unwrap_or_default()), 70).into_owned()
        }
    };
    let ancestors = [thread.as_ref().map(|thread| thread.root.as_str()), parent].into_iter().flatten();
    let mut ancestors: Vec<_> =
        ancestors.filter(|id| is_message_id(id)).map(|id| format!("<{id}>")).collect();
    ancestors.dedup();

    let raw = |name, value: &str| HeaderValue::new(HeaderName::new_from_ascii_str(name), value.to_owned());
    let mut headers = headers
        .to(recipient(&part.chat)?.into())
        .subject(subject)
        .raw_header(raw("Auto-Submitted", if parent.is_some() { "auto-replied" } else { "auto-generated" }))
        .raw_header(raw("X-Auto-Response-Suppress", "All"));
    if let Some(last) = ancestors.last() {
        headers = headers.in_reply_to(last.clone()).references(ancestors.join(" "));
    }

    let mut body = MultiPart::alternative_plain_html(plain, render(&part.text, Dialect::MatrixHtml));
    if !part.files.is_empty() {
        body = MultiPart::mixed().multipart(body);
    }
    for file in &part.files {
        let bytes = std::fs::read(&file.path)
            .map_err(|error| Failure::unclassified(format!("cannot read {:?}: {error}", file.name)))?;
        let kind = ContentType::parse(mime_guess::from_path(&file.name).first_or_octet_stream().as_ref());
        // Any other encoding lets servers change line ends.
        let bytes = Body::new_with_encoding(bytes, ContentTransferEncoding::Base64)
            .map_err(|_| Failure::permanent("cannot encode a file"))?;
        body = body
            .singlepart(Attachment::new(one_line(&file.name)).body(bytes, kind.map_err(Failure::permanent)?));
    }
    headers.multipart(body).map_err(Failure::permanent)
}
