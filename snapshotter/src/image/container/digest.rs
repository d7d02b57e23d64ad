//! The digests that tie the parts of an image together, and a reader that checks one.

use std::fmt;
use std::io::{self, Read};

use serde::Deserialize;
use sha2::{Digest as _, Sha256};
use snapblk_cache::{Code, Error, Result};

use crate::image::node::quoted;
use crate::image::stream::{carried, unwrapped};

/// A SHA-256 digest. It holds 64 hexadecimal digits and nothing else, so it is safe in a path or a URL.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self::from_hasher(Sha256::new_with_prefix(bytes))
    }

    pub fn from_hex(hex: &str) -> Option<Self> {
        let is_sound = hex.len() == 64
            && hex
                .bytes()
                .all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'));
        is_sound.then(|| Self(hex.into()))
    }

    pub fn hex(&self) -> &str {
        &self.0
    }

    /// Fails unless `found` is the same.
    pub fn check(&self, found: &Self) -> Result<()> {
        if self == found {
            Ok(())
        } else {
            Err(damaged(format!("its digest is {found}, not {self}")))
        }
    }

    fn from_hasher(hasher: Sha256) -> Self {
        Self(
            hasher
                .finalize()
                .iter()
                .map(|byte| format!("{byte:02x}"))
                .collect(),
        )
    }
}

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let digest = text.strip_prefix("sha256:").and_then(Self::from_hex);
        digest.ok_or_else(|| {
            Code::Unsupported.error(format!("{} is not a SHA-256 digest", quoted(&text)))
        })
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "sha256:{}", self.0)
    }
}

pub fn damaged(why: impl fmt::Display) -> Error {
    Code::Corrupt.error(format!(
        "it is damaged: {why}; push or save the image again"
    ))
}

/// Hashes what is read through it, and fails rather than give more than `limit_bytes`.
pub struct Checked<R> {
    source: R,
    hasher: Sha256,
    left_bytes: u64,
}

impl<R: Read> Checked<R> {
    pub fn new(source: R, limit_bytes: u64) -> Self {
        Self {
            source,
            hasher: Sha256::new(),
            left_bytes: limit_bytes,
        }
    }

    /// Reads what is left, and fails unless the whole has this digest.
    pub fn finish(mut self, expected: &Digest) -> Result<()> {
        io::copy(&mut self, &mut io::sink()).map_err(unwrapped)?;
        expected.check(&Digest::from_hasher(self.hasher))
    }
}

impl<R: Read> Read for Checked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        let left = self.left_bytes.checked_sub(count as u64);
        self.left_bytes =
            left.ok_or_else(|| carried(damaged("it is longer than its manifest says")))?;
        self.hasher.update(&buffer[..count]);
        Ok(count)
    }
}
