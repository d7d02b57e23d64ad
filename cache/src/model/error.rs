//! A failure as the user sees it: a stable code and one message.

use std::{fmt, io};

use serde::{Deserialize, Serialize};

/// The result of anything whose failure reaches the user.
pub type Result<T> = std::result::Result<T, Error>;

/// What kind of failure it is. The names are part of the command line's contract.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    /// Written by a newer release, in a format that this one does not know.
    Unsupported,
    /// The command or its input is wrong.
    Usage,
    /// No such name or file.
    NotFound,
    /// The name is taken.
    Exists,
    /// Another process is using it.
    Busy,
    /// Another host has pushed a persistent disk's name since this one last did.
    Diverged,
    /// No store has a copy of the data.
    Unpushed,
    /// Stored bytes are damaged or missing.
    Corrupt,
    /// The store cannot be reached, or refuses us.
    Unavailable,
    /// The filesystem is full.
    NoSpace,
    /// Anything that no other code describes, and any code that a later release sends us.
    #[serde(other)]
    Failed,
}

impl Code {
    /// The exit status of a command that fails this way.
    pub fn exit_status(self) -> u8 {
        match self {
            Self::Failed | Self::Unsupported => 1,
            Self::Usage => 2,
            Self::NotFound => 3,
            Self::Exists | Self::Busy | Self::Diverged | Self::Unpushed => 4,
            Self::Corrupt => 5,
            Self::Unavailable => 6,
            Self::NoSpace => 7,
        }
    }

    /// An error with this code.
    pub fn error(self, message: impl Into<String>) -> Error {
        Error {
            code: self,
            message: message.into(),
            existing: None,
            saved: None,
        }
    }
}

/// A failure that can cross a process boundary and be printed as JSON.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// What kind of failure it is.
    pub code: Code,
    /// What failed, on what, why, and what to do.
    pub message: String,
    /// With [`Code::Exists`], the record that has the name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub existing: Option<Box<serde_json::Value>>,
    /// With [`Code::Diverged`], the generation that has this host's version.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub saved: Option<Box<serde_json::Value>>,
}

impl Error {
    /// Puts what was being done in front of the message.
    #[must_use]
    pub fn within(self, doing: impl fmt::Display) -> Self {
        Self {
            message: format!("{doing}: {}", self.message),
            ..self
        }
    }
}

/// Whether a call failed for lack of space, so that it may work later.
pub fn is_out_of_space(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
    )
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        if is_out_of_space(&error) {
            Code::NoSpace.error(format!("{error}; free some space and try again"))
        } else {
            Code::Failed.error(error.to_string())
        }
    }
}

impl From<rustix::io::Errno> for Error {
    fn from(errno: rustix::io::Errno) -> Self {
        io::Error::from(errno).into()
    }
}

/// Puts what was being done in front of an error's message, and keeps its code.
pub trait Context<T> {
    /// Adds the text that `doing` returns, such as `cannot open layer 12ab`, to an error.
    fn context<D: fmt::Display>(self, doing: impl FnOnce() -> D) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for std::result::Result<T, E> {
    fn context<D: fmt::Display>(self, doing: impl FnOnce() -> D) -> Result<T> {
        self.map_err(|error| error.into().within(doing()))
    }
}

/// Turns "no such file" into `None`.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_with_a_later_releases_code_keeps_its_message() {
        let heard: Error = serde_json::from_str(r#"{"code":"new","message":"why"}"#).unwrap();
        assert_eq!((heard.code, heard.message.as_str()), (Code::Failed, "why"));
    }
}
