//! The names that users give, and the ways they refer to a disk or a snapshot.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::model::id::{RecordId, looks_like_id};
use crate::model::limits::{MAX_GENERATION, MAX_NAME_BYTES};
use crate::{Code, Error, Result};

/// A checked name, which is safe inside a path or an object key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

impl Name {
    /// The name that a disk or a snapshot gets when its own name has been lost.
    pub fn recovered(id: impl fmt::Display) -> Self {
        Self(format!("recovered/{id}"))
    }

    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Name {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-/".contains(c);
        if let Some(bad) = text.chars().find(|&c| !is_allowed(c)) {
            return Err(Code::Usage.error(format!(
                "a name cannot hold {bad:?}; use A-Z, a-z, 0-9, '.', '_' and '-', \
                 with '/' between parts"
            )));
        }

        let length = text.len();
        if length > MAX_NAME_BYTES {
            return Err(Code::Usage.error(format!(
                "a name has at most {MAX_NAME_BYTES} characters, and this one has {length}"
            )));
        }

        // Such a part could lead out of a folder, or be taken for a flag.
        let is_bad_part = |part: &str| part.is_empty() || part.starts_with(['.', '-']);
        if text.split('/').any(is_bad_part) {
            let message = "no part of a name may be empty or start with '.' or '-'";
            return Err(Code::Usage.error(message));
        }

        if looks_like_id(&text) {
            return Err(Code::Usage.error(
                "32 hexadecimal digits would be taken for an ID; add a prefix such as \"vm-\"",
            ));
        }
        Ok(Self(text))
    }
}

impl FromStr for Name {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.to_owned().try_into()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// How a command points at a disk or a snapshot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reference {
    /// `NAME`: the local one, else the newest generation on this host, else the store's newest.
    Name(Name),
    /// `NAME@N`.
    Generation(Name, u64),
    /// `NAME@latest`, which always asks the store.
    Latest(Name),
    /// An ID.
    Id(RecordId),
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split_once('@') {
            None if looks_like_id(text) => Ok(Self::Id(text.parse()?)),
            None => Ok(Self::Name(text.parse()?)),
            Some((name, "latest")) => Ok(Self::Latest(name.parse()?)),
            Some((name, number)) => {
                let generation = parse_generation(number)?;
                Ok(Self::Generation(name.parse()?, generation))
            }
        }
    }
}

fn parse_generation(text: &str) -> Result<u64> {
    if let Ok(generation) = text.parse()
        && (1..=MAX_GENERATION).contains(&generation)
    {
        return Ok(generation);
    }
    Err(Code::Usage.error("after '@' comes a generation, counted from 1, or \"latest\""))
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Generation(name, number) => write!(f, "{name}@{number}"),
            Self::Latest(name) => write!(f, "{name}@latest"),
            Self::Id(id) => id.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_could_leave_a_folder_or_pass_for_a_flag_are_refused() {
        let long = "a".repeat(129);
        let id = "0123456789abcdef0123456789abcdef";
        for bad in [
            "", "/a", "a/", "a//b", "..", "a/../b", ".a", "-a", "a/-b", "a b", "é", "a\n", &long,
            id,
        ] {
            assert_eq!(
                bad.parse::<Name>().unwrap_err().code,
                Code::Usage,
                "{bad:?}"
            );
        }
        for good in ["a", "team/web-1.2_x", &long[1..]] {
            assert_eq!(good.parse::<Name>().unwrap().as_str(), good);
        }
    }

    #[test]
    fn references_print_as_they_were_typed() {
        for text in ["a/b", "a@7", "a@latest", "0123456789abcdef0123456789abcdef"] {
            assert_eq!(text.parse::<Reference>().unwrap().to_string(), text);
        }
        for bad in ["a@", "a@0", "a@-1", "a@x", "@1", "a@1@2", "a@10000000000"] {
            assert!(bad.parse::<Reference>().is_err(), "{bad:?}");
        }
    }
}
