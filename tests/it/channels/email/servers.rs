//! Dovecot for IMAP and SMTP submission, which relays to an aiosmtpd that keeps what it gets.

use mail_parser::{Message, MessageParser, MimeHeaders};
use nacelle_actors::policy::split::Limit;
use tokio::net::TcpStream;

use crate::channels::{
    daemon::{Daemon, free_port},
    peer::{Peer, Room, Said, Seen, Who},
};

pub const ANN: &str = "ann@a.test";
pub const PASSED: &str = "Authentication-Results: mx.test; dmarc=pass header.from=a.test";
const PASSWORD: &str = "mail-password";

pub struct Mail {
    /// Each plain or with STARTTLS, and with TLS.
    pub imap: [u16; 2],
    pub smtp: [u16; 2],
    pub certificate: String,
    pub dovecot: Daemon,
    relay: Daemon,
}

impl Mail {
    pub async fn session(&self) -> async_imap::Session<TcpStream> {
        let client = async_imap::Client::new(TcpStream::connect(("127.0.0.1", self.imap[0])).await.unwrap());
        client.login("bot@mx.test", PASSWORD).await.map_err(|(error, _)| error).unwrap()
    }

    pub async fn deliver_to(&self, folder: &str, mail: &str) {
        let mail = mail.replace("\r\n", "\n").replace('\n', "\r\n");
        self.session().await.append(folder, None, None, mail).await.unwrap();
    }

    /// From Ann, as her own.
    pub async fn deliver(&self, rest: &str) {
        self.deliver_to("INBOX", &format!("{PASSED}\nFrom: Ann <{ANN}>\n{rest}")).await;
    }

    /// Oldest first.
    pub fn sent(&self) -> Vec<Message<'static>> {
        let files = std::fs::read_dir(self.relay.folder.join("mail/new")).into_iter().flatten();
        let mut files: Vec<_> = files.map(Result::unwrap).collect();
        files.sort_by_key(|file| file.metadata().unwrap().modified().unwrap());
        let read = |file: std::fs::DirEntry| std::fs::read(file.path()).unwrap();
        files.into_iter().map(|file| MessageParser::new().parse(&read(file)).unwrap().into_owned()).collect()
    }
}

fn dovecot_settings(server: &Daemon, imap: [u16; 2], smtp: [u16; 2], relay: u16) -> String {
    let folder = server.folder.display();
    let listeners = |name: &str, [plain, tls]: [u16; 2]| {
        format!(
            "service {name}-login {{\nchroot =\ninet_listener {name} {{\nport = {plain}\n}}\n\
             inet_listener {name}s {{\nport = {tls}\nssl = yes\n}}\n}}\n"
        )
    };
    format!(
        "base_dir = {folder}/run\nstate_dir = {folder}/state\nlog_path = /dev/stderr\nlisten = 127.0.0.1\n\
         protocols = imap submission\nhostname = mx.test\nssl_cert = <{folder}/cert.pem\nssl_key = <{folder}/key.pem\n\
         auth_failure_delay = 0\nmail_location = maildir:{folder}/mail\nmail_fsync = never\n\
         submission_relay_host = 127.0.0.1\nsubmission_relay_port = {relay}\n\
         passdb {{\ndriver = passwd-file\nargs = {folder}/users\n}}\n\
         userdb {{\ndriver = static\nargs = uid=nobody gid=nogroup home={folder}/home\n}}\n{}{}",
        listeners("imap", imap),
        listeners("submission", smtp),
    )
}

impl Peer for Mail {
    const TYPE: &'static str = "email";
    const LIMIT: Option<Limit> = None;

    async fn start() -> Self {
        let (imap, smtp, port) = ([free_port(), free_port()], [free_port(), free_port()], free_port());
        let relay =
            format!("/usr/bin/python3 -m aiosmtpd -n -l 127.0.0.1:{port} -c aiosmtpd.handlers.Mailbox mail");
        let (relay, dovecot) = (relay.split(' ').collect::<Vec<_>>(), Daemon::prepare());
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let certificate = dovecot.write("cert.pem", &identity.cert.pem());
        dovecot.write("key.pem", &identity.signing_key.serialize_pem());
        dovecot.write("users", &format!("bot@mx.test:{{PLAIN}}{PASSWORD}\n"));
        let settings = dovecot.write("dovecot.conf", &dovecot_settings(&dovecot, imap, smtp, port));
        let command = ["/usr/sbin/dovecot", "-F", "-c", &settings];
        let (relay, dovecot) =
            tokio::join!(Daemon::prepare().run(&relay, port), dovecot.run(&command, smtp[1]));
        Self { imap, smtp, certificate, dovecot, relay }
    }

    fn settings(&self) -> String {
        format!(
            "address = 'Bot <bot@mx.test>'\nauthserv_id = 'mx.test'\n\
             imap_url = 'imap+plain://127.0.0.1:{}'\nsmtp_url = 'smtp+plain://127.0.0.1:{}'",
            self.imap[0], self.smtp[0]
        )
    }

    fn secrets(&self) -> Vec<(&'static str, String)> {
        vec![("password_env", PASSWORD.into())]
    }

    fn ann(&self) -> String {
        ANN.into()
    }

    fn chat(&self, room: Room) -> Option<String> {
        (room == Room::Direct).then(|| ANN.into())
    }

    async fn say(&self, said: Said) -> String {
        use lettre::message::{Attachment, MultiPart, SinglePart};
        let id = format!("{}@a.test", fastrand::u64(..));
        let mut headers = format!("Message-ID: <{id}>\nSubject: Hello\nMIME-Version: 1.0\n");
        let mut text = said.text;
        if let Some(quoted) = said.quote {
            headers += &format!("In-Reply-To: <{}>\n", quoted.id);
            text += &format!("\n\nOn 2 Jan, Bot wrote:\n> {}", quoted.text);
        }
        if said.who == Who::OtherBot {
            headers += "Auto-Submitted: auto-replied\n";
        }
        let mut body = MultiPart::mixed().singlepart(SinglePart::plain(text));
        if let Some((name, bytes)) = said.file {
            body = body
                .singlepart(Attachment::new(name).body(bytes, "application/octet-stream".parse().unwrap()));
        }
        self.deliver(&(headers + str::from_utf8(&body.formatted()).unwrap())).await;
        id
    }

    async fn seen(&self, _: Room) -> Vec<Seen> {
        let file = |part: &mail_parser::MessagePart| {
            (part.attachment_name().unwrap().into(), part.contents().into())
        };
        let read = |mail: &Message| Seen {
            id: mail.message_id().unwrap().into(),
            text: mail.body_text(0).unwrap().into(),
            files: mail.attachments().map(file).collect(),
            ..Seen::default()
        };
        let to_ann = |mail: &&Message| mail.header_raw("X-RcptTo").unwrap().trim() == ANN;
        self.sent().iter().filter(to_ann).map(read).collect()
    }
}
