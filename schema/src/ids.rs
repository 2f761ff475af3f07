//! Names that are checked once, where they enter, and are safe in a path or a message afterwards.

use std::{fmt, str::FromStr};

use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, ToSqlOutput, ValueRef};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Error, Result, refuse, text::preview};

macro_rules! checked_text {
    ($(#[$meta:meta])* $name:ident, $check:expr $(, random $prefix:literal)?) => {
        $(#[$meta])*
        #[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(String);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }

            $(pub fn random() -> Self {
                Self(random_id($prefix, 12))
            })?
        }

        impl TryFrom<String> for $name {
            type Error = Error;
            fn try_from(text: String) -> Result<Self> {
                $check(&text).map(|()| Self(text))
            }
        }

        impl FromStr for $name {
            type Err = Error;
            fn from_str(text: &str) -> Result<Self> {
                text.to_owned().try_into()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }

        impl rusqlite::ToSql for $name {
            fn to_sql(&self) -> rusqlite::Result<ToSqlOutput<'_>> {
                Ok(self.as_str().into())
            }
        }

        impl FromSql for $name {
            fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
                value.as_str()?.parse().map_err(FromSqlError::other)
            }
        }
    };
}

checked_text!(AgentId, check_name, random "ag");
checked_text!(ChatId, check_name, random "mg");
checked_text!(WiringId, check_name, random "w");
checked_text!(SessionId, check_name, random "s");
checked_text!(
    /// An agent's folder under `groups/`, and its short name.
    Folder,
    check_name
);
checked_text!(
    /// `<channel type>:<handle>`.
    UserId,
    check_user
);

impl UserId {
    pub fn new(channel_type: &str, handle: &str) -> Result<Self> {
        format!("{channel_type}:{handle}").try_into()
    }

    pub fn channel_type(&self) -> &str {
        self.0.split_once(':').map_or("", |(channel_type, _)| channel_type)
    }

    pub fn handle(&self) -> &str {
        self.0.split_once(':').map_or("", |(_, handle)| handle)
    }
}

/// `prefix`, a hyphen and random hex digits, 12 at most: a version 4 UUID starts with that many.
pub fn random_id(prefix: &str, digits: usize) -> String {
    format!("{prefix}-{:.digits$}", Uuid::new_v4().simple().to_string())
}

pub fn check_name(name: &str) -> Result<()> {
    let starts_well = name.starts_with(|c: char| c.is_ascii_alphanumeric());
    if !starts_well || name.len() > 64 || !name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
    {
        refuse!(
            Invalid,
            "{:?} is not a valid name: use up to 64 letters, digits, '_' or '-', starting with a letter or digit",
            preview(name, 80)
        );
    }
    Ok(())
}

fn check_user(id: &str) -> Result<()> {
    let well_formed = id.split_once(':').is_some_and(|(channel_type, handle)| {
        check_name(channel_type).is_ok()
            && (1..=320).contains(&handle.len())
            && !handle.contains(char::is_control)
    });
    if !well_formed {
        refuse!(
            Invalid,
            "{:?} is not a user id: write <channel>:<handle>, such as http:ann",
            preview(id, 80)
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_cannot_leave_its_parent() {
        for bad in ["", "..", "a/b", "-a", ".a", "a b", "界", &"a".repeat(65)] {
            assert!(bad.parse::<Folder>().is_err(), "{bad:?}");
            assert!(serde_json::from_value::<Folder>(bad.into()).is_err(), "{bad:?}");
        }
        assert_eq!("Team_2-b".parse::<Folder>().unwrap().as_str(), "Team_2-b");
    }

    #[test]
    fn a_handle_may_hold_colons() {
        let user: UserId = "matrix:@ann:example.org".parse().unwrap();
        assert_eq!((user.channel_type(), user.handle()), ("matrix", "@ann:example.org"));
        for bad in ["ann", "http:", ":ann", "http:a\nb"] {
            assert!(bad.parse::<UserId>().is_err(), "{bad:?}");
        }
    }
}
