//! The digests that tie the parts of an image together, and a reader that checks one.

use std::fmt;
use std::io::{self, Read};

use oci_spec::image::Sha256Digest;
use serde::Deserialize;
use sha2::{Digest as _, Sha256};
use snapblk_cache::{Code, Error, Result};

use crate::image::quote::quoted;
use crate::image::stream::{unwrap_error, wrap_error};

/// A SHA-256 digest, which is the only kind that we can check. It holds 64 hexadecimal digits and
/// nothing else, so it is safe in a path or a URL.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(Sha256Digest);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self::from_hasher(Sha256::new_with_prefix(bytes))
    }

    pub fn from_hex(hex: &str) -> Option<Self> {
        hex.parse().ok().map(Self)
    }

    /// Parses `sha256:HEX`.
    pub fn parse(text: &str) -> Result<Self> {
        if let Some(hex) = text.strip_prefix("sha256:")
            && let Some(digest) = Self::from_hex(hex)
        {
            return Ok(digest);
        }
        Err(Code::Unsupported.error(format!("{} is not a SHA-256 digest", quoted(text))))
    }

    pub fn hex(&self) -> &str {
        self.0.digest()
    }

    /// Fails unless `found` is this digest.
    pub fn check(&self, found: &Self) -> Result<()> {
        if self != found {
            return Err(damaged(format!("its digest is {found}, not {self}")));
        }
        Ok(())
    }

    pub fn from_hasher(hasher: Sha256) -> Self {
        let hash = hasher.finalize();
        let hex: String = hash.iter().map(|byte| format!("{byte:02x}")).collect();
        Self::from_hex(&hex).expect("a SHA-256 hash has 64 hexadecimal digits")
    }
}

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        Self::parse(&text)
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "sha256:{}", self.hex())
    }
}

/// The error for an image whose parts do not fit together.
pub fn damaged(why: impl fmt::Display) -> Error {
    Code::Corrupt.error(format!(
        "it is damaged: {why}; push or save the image again"
    ))
}

/// Hashes what is read through it.
pub struct DigestReader<R> {
    source: R,
    hasher: Sha256,
    allowed_bytes: u64,
}

impl<R: Read> DigestReader<R> {
    /// Reading fails once `source` has given more than `limit_bytes`.
    pub fn new(source: R, limit_bytes: u64) -> Self {
        Self {
            source,
            hasher: Sha256::new(),
            allowed_bytes: limit_bytes,
        }
    }

    /// Reads what is left, and fails unless the whole has the expected digest.
    pub fn finish(mut self, expected: &Digest) -> Result<()> {
        io::copy(&mut self, &mut io::sink()).map_err(unwrap_error)?;
        expected.check(&Digest::from_hasher(self.hasher))
    }
}

impl<R: Read> Read for DigestReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        if count as u64 > self.allowed_bytes {
            return Err(wrap_error(damaged("it is longer than its manifest says")));
        }
        self.allowed_bytes -= count as u64;
        self.hasher.update(&buffer[..count]);
        Ok(count)
    }
}
