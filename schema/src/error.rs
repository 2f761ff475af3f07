//! The one error that crosses actors, the socket and the link.

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The message names the cause and, where there is one, the next step.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub code: Code,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    /// The request is malformed: an unknown command, flag or field.
    Usage,
    /// A value is well formed but not acceptable.
    Invalid,
    NotFound,
    Conflict,
    Forbidden,
    /// Nothing has changed yet: a person has been asked.
    ApprovalPending,
    /// Trying again later can succeed.
    Unavailable,
    Corrupt,
    Internal,
}

impl Code {
    pub fn because(self, message: impl Into<String>) -> Error {
        Error { code: self, message: message.into() }
    }
}

/// Returns an [`Error`] of this [`Code`], with a formatted message.
#[macro_export]
macro_rules! refuse {
    ($code:ident, $($message:tt)+) => {
        return Err($crate::Code::$code.because(format!($($message)+)).into())
    };
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        use rusqlite::ErrorCode::*;
        let code = match error.sqlite_error_code() {
            Some(DatabaseCorrupt | NotADatabase) => Code::Corrupt,
            Some(DiskFull | SystemIoFailure | DatabaseBusy | CannotOpen) => Code::Unavailable,
            _ => Code::Internal,
        };
        code.because(format!("database: {error}"))
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Code::Unavailable.because(error.to_string())
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Code::Invalid.because(error.to_string())
    }
}
