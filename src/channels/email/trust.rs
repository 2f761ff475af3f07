//! Which mail is from a person, and from the person that it names.

use mail_parser::{Message, MimeHeaders};

/// Oldest last: each server adds its own on top.
fn headers<'a>(mail: &'a Message, name: &'a str) -> impl Iterator<Item = &'a str> {
    // A value that is not UTF-8 keeps its place, or a forged one below it would count as the first.
    let named = mail.headers().iter().filter(move |header| header.name().eq_ignore_ascii_case(name));
    named.map(|header| {
        let raw = mail.raw_message.get(header.offset_start as usize..header.offset_end as usize);
        raw.and_then(|raw| str::from_utf8(raw).ok()).unwrap_or_default().trim()
    })
}

/// Mail that RFC 3834 forbids answering, because the answer could be answered in turn.
pub fn is_automatic(mail: &Message) -> bool {
    let has = |name, holds: fn(&str) -> bool| headers(mail, name).any(|value| holds(&value.to_lowercase()));
    has("Auto-Submitted", |value| value.split([';', ' ', '(']).next() != Some("no"))
        || has("Return-Path", |value| value.trim_matches(['<', '>', ' ']).is_empty())
        || has("Precedence", |value| ["bulk", "list", "junk", "auto_reply"].contains(&value))
        || ["List-Id", "List-Unsubscribe", "X-Autoreply", "X-Autorespond"].iter().any(|it| has(it, |_| true))
        || mail.is_content_type("multipart", "report")
}

/// The address in lower case, and the name. Mail with several authors has none, since a server may
/// have checked one and a reader see another.
pub fn author<'a>(mail: &'a Message) -> Option<(String, Option<&'a str>)> {
    let [author] = mail.from()?.as_list()? else { return None };
    let address: lettre::Address = author.address()?.parse().ok()?;
    (headers(mail, "From").count() == 1).then(|| (address.to_string().to_lowercase(), author.name()))
}

/// Whether the receiving server, named by `server`, saw DMARC pass for the domain of `address`.
pub fn authenticate(mail: &Message, address: &str, server: &str) -> Result<(), String> {
    let topmost = headers(mail, "Authentication-Results").next();
    let clauses = clauses(topmost.ok_or("it has no Authentication-Results header")?);
    let stamped_by = clauses.first().and_then(|words| words.first()).map_or("", String::as_str);
    if !stamped_by.eq_ignore_ascii_case(server) {
        return Err(format!("its first Authentication-Results header is not from {server} (`authserv_id`)"));
    }
    let domain = address.rsplit_once('@').map_or("", |(_, domain)| domain);
    let is_dmarc = |words: &&Vec<String>| words.first().is_some_and(|word| word.starts_with("dmarc="));
    match clauses.iter().filter(is_dmarc).collect::<Vec<_>>().as_slice() {
        [words] if words[0] == "dmarc=pass" && words.contains(&format!("header.from={domain}")) => Ok(()),
        _ => Err(format!("it did not pass DMARC for {domain}")),
    }
}

/// The words of each clause of RFC 8601, in lower case. Comments and quoted strings can hold a
/// sender's text, so nothing in them ends a word or a clause.
fn clauses(header: &str) -> Vec<Vec<String>> {
    let (mut bare, mut depth, mut quoted) = (String::new(), 0_usize, false);
    let mut characters = header.chars();
    while let Some(character) = characters.next() {
        match character {
            '\\' => _ = characters.next(),
            '"' if depth == 0 => quoted = !quoted,
            ';' | ' ' | '\t' | '\r' | '\n' if quoted => bare.push('_'),
            '(' if !quoted => depth += 1,
            ')' if !quoted => depth = depth.saturating_sub(1),
            _ if depth == 0 => bare.push(character.to_ascii_lowercase()),
            _ => {}
        }
    }
    bare.split(';').map(|clause| clause.split_whitespace().map(str::to_owned).collect()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(headers: &str) -> Message<'static> {
        let raw = format!("{headers}\r\nSubject: hi\r\n\r\nhello");
        mail_parser::MessageParser::new().parse(&raw).unwrap().into_owned()
    }

    #[test]
    fn only_a_dmarc_pass_from_our_own_server_counts() {
        const PASS: &str = "dmarc=pass header.from=a.example";
        for (results, trusted) in [
            (format!("mx.test; {PASS}"), true),
            ("MX.test 1;\r\n spf=pass;\r\n\tDMARC=Pass (p=NONE; sp=NONE) header.from=A.example".into(), true),
            ("mx.test; dmarc=pass header.from=\"a.example\"".into(), true),
            (format!("other.test; {PASS}"), false),
            (format!("mx.test; dmarc=fail\r\nAuthentication-Results: mx.test; {PASS}"), false),
            ("mx.test; spf=pass smtp.mailfrom=a.example; dkim=pass header.d=b.example".into(), false),
            ("mx.test; dmarc=pass header.from=b.example".into(), false),
            (format!("mx.test; spf=none (x; {PASS} )"), false),
            (format!("mx.test; spf=none smtp.mailfrom=\"x; {PASS} \"@b.example"), false),
            (format!("mx.test; {PASS}; dmarc=fail header.from=a.example"), false),
        ] {
            let mail = parse(&format!("Authentication-Results: {results}"));
            assert_eq!(authenticate(&mail, "ann@a.example", "mx.test").is_ok(), trusted, "{results}");
        }
        assert!(authenticate(&parse("To: bot@mx.test"), "ann@a.example", "mx.test").is_err());
    }

    #[test]
    fn mail_has_one_author_or_none() {
        assert_eq!(author(&parse("From: Ann <Ann@A.example>")), Some(("ann@a.example".into(), Some("Ann"))));
        for from in ["From: a@a.example, b@b.example", "From: a@a.example\r\nfrom: b@b.example", "From: Ann"]
        {
            assert_eq!(author(&parse(from)), None, "{from}");
        }
    }

    #[test]
    fn automatic_mail_is_recognised() {
        for (header, automatic) in [
            ("Auto-Submitted: No", false),
            ("Return-Path: <ann@a.example>", false),
            ("auto-submitted: auto-replied", true),
            ("Return-Path: <>", true),
            ("Precedence: Bulk", true),
            ("List-Id: <news.a.example>", true),
            ("Content-Type: multipart/report; boundary=x", true),
        ] {
            assert_eq!(is_automatic(&parse(header)), automatic, "{header}");
        }
    }
}
