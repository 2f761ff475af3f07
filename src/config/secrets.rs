//! `.env`. Its values never enter the process environment, so no child can inherit them.

use std::collections::HashMap;

use nacelle_actors::home::Home;
use nacelle_schema::{Code, Result, refuse};
use secrecy::SecretString;

#[derive(Debug, Default)]
pub struct Secrets(HashMap<String, SecretString>);

impl Secrets {
    pub fn load(home: &Home) -> Result<Self> {
        let path = home.secrets();
        match std::fs::read_to_string(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(Self::default()),
            read => read
                .map_err(Into::into)
                .and_then(|text| Self::parse(&text))
                .map_err(|error| Code::Invalid.because(format!("{}: {error}", path.display()))),
        }
    }

    fn parse(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        if let Some(index) = text.lines().position(has_bare_dollar) {
            refuse!(Invalid, "line {}: a value with $ must be in single quotes", index + 1);
        }
        let mut values = HashMap::new();
        for entry in dotenvy::from_read_iter(text.as_bytes()) {
            match entry {
                Ok((name, value)) => values.insert(name, value.into()),
                // The library's message quotes the line, which holds a secret.
                Err(dotenvy::Error::LineParse(bad, _)) => {
                    let before = text.rfind(bad.trim_end()).and_then(|at| text.get(..at)).unwrap_or_default();
                    let line = before.matches('\n').count() + 1;
                    refuse!(
                        Invalid,
                        "line {line}: write NAME=value, with the value in quotes if it has spaces"
                    )
                }
                Err(error) => refuse!(Invalid, "{error}"),
            };
        }
        Ok(Self(values))
    }

    pub fn in_file(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// The process environment wins over the file. An empty value counts as none.
    pub fn get(&self, name: &str) -> Result<SecretString> {
        use secrecy::ExposeSecret;
        let from_process = std::env::var(name).ok().map(SecretString::from);
        let mut values = from_process.into_iter().chain(self.0.get(name).cloned());
        values.find(|value| !value.expose_secret().is_empty()).ok_or_else(|| {
            Code::NotFound.because(format!("{name} is not set: add it to .env in the Nacelle home"))
        })
    }
}

/// The library would take it for a variable, and silently drop that part of a password.
fn has_bare_dollar(line: &str) -> bool {
    let value = line
        .split_once('=')
        .filter(|_| !line.trim_start().starts_with('#'))
        .map_or("", |(_, value)| value.trim());
    let uncommented =
        if value.starts_with('"') { value } else { value.split(" #").next().unwrap_or_default() };
    !value.starts_with('\'') && uncommented.contains('$')
}

#[cfg(test)]
mod tests {
    use secrecy::ExposeSecret;

    use super::*;

    #[test]
    fn values_are_what_a_person_meant() {
        let secrets =
            Secrets::parse("\u{feff}NCL_A=b # note\r\n\r\nNCL_B=\"a#b\"\r\nexport NCL_C=1\r\n").unwrap();
        for (name, value) in [("NCL_A", "b"), ("NCL_B", "a#b"), ("NCL_C", "1")] {
            assert_eq!(secrets.get(name).unwrap().expose_secret(), value);
        }
    }

    #[test]
    fn a_dollar_is_kept_or_refused_but_never_dropped() {
        let secrets = Secrets::parse("# A=$1\rNCL_A='pa$s'\rNCL_B=x # costs $5").unwrap();
        assert_eq!(secrets.get("NCL_A").unwrap().expose_secret(), "pa$s");
        for bad in ["\nA=pa$s", "\nA=\"pa #$s\""] {
            assert!(Secrets::parse(bad).unwrap_err().message.starts_with("line 2: a value with $"));
        }
    }

    #[test]
    fn a_bad_line_is_named_but_not_shown() {
        let error = Secrets::parse("A=1\nKEY=hunter2 oops\n").unwrap_err().message;
        assert!(error.starts_with("line 2") && !error.contains("hunter2"), "{error}");
    }
}
