//! Shortening and quoting text and making names of it, without cutting a character.

use std::borrow::Cow;

/// At most `limit` characters, the last of which is an ellipsis if any were dropped.
pub fn preview(text: &str, limit: usize) -> Cow<'_, str> {
    match text.chars().nth(limit) {
        None => text.into(),
        Some(_) => text.chars().take(limit.saturating_sub(1)).chain(['…']).collect(),
    }
}

/// Lower-case ASCII words joined by hyphens, 40 characters at most; `fallback` if there are none.
pub fn slug(text: &str, fallback: &str) -> String {
    let words: Vec<_> = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|w| !w.is_empty()).collect();
    let slug = format!("{:.40}", words.join("-")).trim_end_matches('-').to_ascii_lowercase();
    if slug.is_empty() { fallback.to_owned() } else { slug }
}

/// Someone else's text as a Markdown code block, which nothing in it can close.
pub fn fenced(text: &str) -> String {
    let longest_run = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest_run.max(2) + 1);
    format!("{fence}\n{text}\n{fence}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_preview_counts_characters() {
        for ascii in ["", "a", "ab", "abc"] {
            let text = format!("{ascii}{}", "界".repeat(2000));
            assert_eq!(preview(&text, 100).chars().count(), 100);
        }
        assert_eq!(preview("界界", 2), "界界");
        assert_eq!(preview("界界界", 2), "界…");
    }

    #[test]
    fn a_slug_is_a_valid_name() {
        assert_eq!(slug("  Ops / On-Call!", "x"), "ops-on-call");
        assert_eq!(slug("报告", "chat"), "chat");
    }
}
