//! Email, against real servers.

mod servers;

use serde_json::json;

use self::servers::{ANN, Mail, PASSED};
use super::{
    peer::Room,
    rig::{INSTANCE, Rig, UNPACED, table, tool},
};
use crate::harness::{ADMIN, until};

conformance!(#[ignore = "needs Dovecot and root"] Mail: basic, token, instances, bots, quotes, direct, files);

/// With the channel's table changed, and not yet running.
async fn adjusted(change: impl FnOnce(&Mail, String) -> String) -> Rig<Mail> {
    let rig = Rig::<Mail>::configured("", "").await;
    rig.broker.configure(&change(&rig.peer, table(&rig.peer, INSTANCE, UNPACED)));
    rig.broker.keep_secrets(&rig.peer, INSTANCE);
    rig
}

async fn wired(rig: &mut Rig<Mail>) {
    rig.serve().await;
    rig.broker.wire_room(&rig.peer, INSTANCE, Room::Direct).await;
}

#[tokio::test]
#[ignore = "needs Dovecot and root"]
async fn a_reply_continues_the_thread_without_the_quoted_text() {
    let rig = Rig::<Mail>::start().await;
    let headers = "Message-ID: <3@a.test>\nReferences: <1@a.test> <2@mx.test>\nReply-To: eve@b.test\n\
        Subject: RE: =?utf-8?q?Pl=C3=A4ne=0D=0ABcc:_eve@b.test?=\nContent-Type: text/html";
    let body = "<p>**yes** &lt;b&gt;</p><div>On 2 Jan, Bot wrote:</div><blockquote>earlier</blockquote>";
    rig.peer.deliver(&format!("{headers}\n\n{body}")).await;
    assert_eq!(rig.heard("yes").await.text.trim(), "yes <b>");
    let reply = rig.peer.sent().remove(0);
    assert_eq!(reply.subject(), Some("Re: Pläne Bcc: eve@b.test"));
    assert!(reply.body_html(0).unwrap().contains("<strong>yes</strong> &lt;b&gt;"));
    for (name, value) in [
        ("In-Reply-To", "<3@a.test>"),
        ("References", "<1@a.test> <3@a.test>"),
        ("Auto-Submitted", "auto-replied"),
        ("X-Auto-Response-Suppress", "All"),
        ("X-RcptTo", ANN),
    ] {
        assert_eq!(reply.header_raw(name).unwrap().trim(), value);
    }
}

#[tokio::test]
#[ignore = "needs Dovecot and root"]
async fn forged_automatic_and_broken_mail_stays_unread_and_holds_up_nothing() {
    let rig = Rig::<Mail>::start().await;
    for mail in [
        "\n\n".to_owned(),
        format!("{PASSED}\nFrom: {ANN}\nList-Id: <news.a.test>\n\nnews"),
        format!("From: {ANN}\n\nforged"),
        format!("Authentication-Results: mx.test; dmarc=fail\n{PASSED}\nFrom: {ANN}\n\nforged"),
    ] {
        rig.peer.deliver_to("INBOX", &mail).await;
    }
    until("the problem", async || rig.broker.status().await["problems"].to_string().contains("DMARC")).await;
    rig.echo("real").await;
    assert_eq!(rig.texts().await, ["real"]);
    let mut session = rig.peer.session().await;
    session.examine("INBOX").await.unwrap();
    until("one mail to be read", async || {
        session.noop().await.unwrap();
        session.uid_search("SEEN").await.unwrap() == [5].into()
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Dovecot and root"]
async fn mail_from_before_the_first_start_is_left_and_mail_from_a_downtime_is_answered() {
    let mut rig = adjusted(|_, table| table).await;
    rig.say("old").await;
    wired(&mut rig).await;
    rig.broker.kill().await;
    rig.say("meanwhile").await;
    rig.serve().await;
    rig.heard("meanwhile").await;
    assert_eq!(rig.texts().await, ["meanwhile"]);
    assert!(rig.broker.list("approvals list").await.is_empty());
}

#[tokio::test]
#[ignore = "needs Dovecot and root"]
async fn a_folder_that_is_numbered_anew_loses_nothing() {
    let mut rig = adjusted(|_, table| table + "mailbox = 'Agent'").await;
    let mut session = rig.peer.session().await;
    session.create("Agent").await.unwrap();
    wired(&mut rig).await;
    let mail = |text: &str| format!("{PASSED}\nFrom: {ANN}\n\n{text}");
    rig.peer.deliver_to("Agent", &mail("first")).await;
    rig.heard("first").await;
    session.create("New").await.unwrap();
    rig.peer.deliver_to("New", &mail("second")).await;
    rig.broker.stop().await;
    session.delete("Agent").await.unwrap();
    session.rename("New", "Agent").await.unwrap();
    rig.serve().await;
    rig.heard("second").await;
}

#[tokio::test]
#[ignore = "needs Dovecot and root"]
async fn a_lost_connection_is_made_again() {
    let rig = Rig::<Mail>::start().await;
    let settings = rig.peer.dovecot.folder.join("dovecot.conf");
    let kick = async || {
        let mut doveadm = tokio::process::Command::new("doveadm");
        doveadm
            .arg("-c")
            .arg(&settings)
            .args(["kick", "bot@mx.test"])
            .output()
            .await
            .unwrap()
            .status
            .success()
    };
    until("the connection to be cut", kick).await;
    rig.echo("after").await;
    assert!(rig.broker.log().contains("disconnected"));
}

#[tokio::test]
#[ignore = "needs Dovecot and root"]
async fn both_kinds_of_tls_work_and_check_the_certificate() {
    for (scheme, port, trusted) in [("s:", 1, true), (":", 0, true), (":", 0, false)] {
        let mut rig = adjusted(|mail, table| {
            let ports =
                [mail.imap, mail.smtp].map(|ports| (format!(":{}'", ports[0]), format!(":{}'", ports[port])));
            let table = ports
                .iter()
                .fold(table.replace("+plain:", scheme), |table, (old, new)| table.replace(old, new));
            if trusted { format!("gateway.ca_file = '{}'\n{table}", mail.certificate) } else { table }
        })
        .await;
        if trusted {
            wired(&mut rig).await;
            rig.echo("protected").await;
        } else {
            rig.broker.serve().await;
            assert!(rig.broker.channel(INSTANCE, "down").await["cause"].to_string().contains("certificate"));
        }
        let log = rig.peer.dovecot.log();
        let secure_logins = log.lines().filter(|line| line.contains("Login: user") && line.contains(", TLS"));
        assert_eq!(secure_logins.count() >= 2, trusted, "{log}");
    }
}

#[tokio::test]
#[ignore = "needs Dovecot and root"]
async fn the_bot_writes_first_under_an_address_that_is_not_its_login() {
    let mut rig = adjusted(|_, table| table.replace("<bot@", "<help@") + "username = 'bot@mx.test'").await;
    rig.serve().await;
    rig.make_ann_owner().await;
    rig.broker.ncl(&format!("roles revoke --user http:{ADMIN} --role admin")).await;
    rig.broker.post(json!({ "chat": "new", "sender": "eve", "text": "anyone there", "mention": true })).await;
    rig.heard("anyone there").await;
    let mail = rig.peer.sent().remove(0);
    assert!(mail.from().unwrap().contains("help@mx.test") && mail.in_reply_to().is_empty());
}

#[tokio::test]
#[ignore = "needs Dovecot and root"]
async fn too_many_files_get_a_notice_and_a_file_name_starts_no_header() {
    let rig = Rig::<Mail>::start().await;
    let files = "--b\nContent-Disposition: attachment; filename=a.txt\n\na\n".repeat(21);
    rig.peer
        .deliver(&format!("Content-Type: multipart/mixed; boundary=b\n\n--b\n\nmany\n{files}--b--"))
        .await;
    rig.heard("too many files").await;
    let name = "a\r\nBcc: eve@b.test";
    rig.run(&format!("echo a >'{name}'\n{}", tool("send_file", json!({ "path": name })))).await;
    rig.find(Room::Direct, "the file", |seen| !seen.files.is_empty()).await;
    assert!(
        rig.peer.sent().iter().all(|mail| !String::from_utf8_lossy(mail.raw_message()).contains("\nBcc:"))
    );
}
