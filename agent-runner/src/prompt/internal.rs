//! `<internal>` spans are the agent's own, also while its text is still arriving.

const OPEN: &str = "<internal>";
const CLOSE: &str = "</internal>";

/// A span that is never closed runs to the end.
pub fn strip(text: &str) -> String {
    let mut filter = Filter::default();
    (filter.push(text) + filter.rest()).trim().to_owned()
}

#[derive(Default)]
pub struct Filter {
    inside: bool,
    /// May turn out to be the start of the next tag.
    held: String,
}

impl Filter {
    /// What can be shown now.
    pub fn push(&mut self, text: &str) -> String {
        let mut shown = String::new();
        for c in text.chars() {
            let tag = if self.inside { CLOSE } else { OPEN };
            let continues =
                tag.chars().nth(self.held.len()).is_some_and(|next| next.eq_ignore_ascii_case(&c));
            if !continues {
                shown.push_str(self.rest());
                self.held.clear();
            }
            if continues || c == '<' {
                self.held.push(c);
            } else if !self.inside {
                shown.push(c);
            }
            if self.held.len() == tag.len() {
                *self = Self { inside: !self.inside, held: String::new() };
            }
        }
        shown
    }

    fn rest(&self) -> &str {
        if self.inside { "" } else { &self.held }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_are_hidden_however_the_text_is_split() {
        let cases = [
            ("a<internal>x</internal>b<INTERNAL><</Internal>界", "ab界"),
            ("a <<internal>never closed", "a <"),
            ("1 < 2 <int> </internal> <inter", "1 < 2 <int> </internal> <inter"),
        ];
        for (text, expected) in cases {
            assert_eq!(strip(text), expected);
            let mut filter = Filter::default();
            let shown: String = text.chars().map(|c| filter.push(&c.to_string())).collect();
            assert_eq!(shown + filter.rest(), expected);
        }
    }
}
