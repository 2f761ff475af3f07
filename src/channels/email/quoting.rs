//! Telling what a person wrote from the earlier mail that their program put below it.

/// The new text, and the quoted text that followed it. A quote with an answer below it stays in the
/// new text, since the answer makes no sense without it.
pub fn separate(body: &str) -> (String, String) {
    let lines: Vec<_> = body.lines().collect();
    let is_filler = |line: &&str| line.trim().is_empty();
    let signature = lines.iter().rposition(|line| *line == "-- ");
    // Some programs put the signature below the quote.
    let end = signature.filter(|at| !lines[*at..].iter().any(is_quoted)).unwrap_or(lines.len());
    let lines = &lines[..end];
    let start = header_block(lines).unwrap_or_else(|| {
        let own = lines.iter().rposition(|line| !is_quoted(line) && !is_filler(line)).map_or(0, |at| at + 1);
        if lines[own..].iter().all(is_filler) { lines.len() } else { own - attribution(&lines[..own]) }
    });
    let (new, quoted) = lines.split_at(start);
    let quoted: Vec<_> = quoted.iter().map(|line| line.trim_start_matches(['>', ' '])).collect();
    (without_signature(&new.join("\n")), quoted.join("\n").trim().to_owned())
}

/// A signature is a few lines at the end. More than that after the mark is somebody's message.
pub fn without_signature(body: &str) -> String {
    let lines: Vec<_> = body.trim_end().lines().collect();
    let mark = lines.iter().rposition(|line| *line == "-- ").filter(|at| lines.len() - at <= 10);
    lines[..mark.unwrap_or(lines.len())].join("\n").trim().to_owned()
}

fn is_quoted(line: &&str) -> bool {
    line.starts_with('>')
}

/// How many of the last lines say "On Monday at 9:00, Ann wrote:", in whichever language.
fn attribution(lines: &[&str]) -> usize {
    let is_dated = |line: &str| line.contains(|c: char| c.is_ascii_digit());
    match lines {
        [.., last] if !last.trim_end().ends_with([':', '：']) => 0,
        // A long one is wrapped in or before the address.
        [.., "", first, last] if is_dated(first) && [*first, *last].concat().contains('@') => 2,
        [.., last] if is_dated(last) => 1,
        _ => 0,
    }
}

/// Outlook marks no line, and starts the earlier mail with a copy of its headers.
fn header_block(lines: &[&str]) -> Option<usize> {
    let starts = |line: &str, names: &[&str]| {
        line.split_once(':').is_some_and(|(name, _)| names.contains(&name.trim_matches(['*', ' '])))
    };
    let at = lines.windows(2).position(|pair| {
        starts(pair[0], &["From", "Von", "De"]) && starts(pair[1], &["Sent", "Gesendet", "Envoyé", "Enviado"])
    })?;
    let is_rule =
        |line: &&&str| line.trim().is_empty() || line.starts_with("-----") || line.starts_with("_____");
    Some(at - lines[..at].iter().rev().take_while(is_rule).count())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn earlier_mail_is_removed_but_nothing_that_the_sender_wrote() {
        for (body, new) in [
            ("Yes.\r\n\r\nOn 2 Jan 2027, Bot <b@x.test> wrote:\r\n> Ready?\r\n>\r\n", "Yes."),
            ("Ja.\n\nAm 2. Jan. 2027 um 09:00 schrieb Bot <\nb@x.test>:\n\n> Fertig?", "Ja."),
            ("Yes.\nOn 2 Jan 2027, Bot wrote:\n> Ready?", "Yes."),
            ("Yes.\n\n________________\nFrom: Bot\nSent: Monday\nTo: Ann\n\nReady?", "Yes."),
            ("Yes.\n-- \nAnn\n\nOn 2 Jan, Bot wrote:\n> Ready?", "Yes."),
            ("Yes.\n\n> Ready?\n\n-- \nAnn", "Yes."),
            ("> Ready?\nYes.\n> Sure?\nNo.", "> Ready?\nYes.\n> Sure?\nNo."),
            ("Translate this:\n> Bonjour", "Translate this:"),
            ("Bring 2 things:\n", "Bring 2 things:"),
            ("", ""),
        ] {
            assert_eq!(separate(body).0, new, "{body:?}");
        }
        assert_eq!(separate("Translate this:\n> Bonjour").1, "Bonjour");
    }
}
