//! Versions of stored formats: every format has one, and a list of features that a reader must know.

use crate::{Code, Result};

/// The version of every format that this release writes and reads.
pub const VERSION: u32 = 1;

/// The length of the preamble that opens each binary file of a layer.
pub const PREAMBLE_BYTES: usize = 64;

/// Refuses, by name, a version or a required feature that this release does not know.
pub fn check<S: AsRef<str>>(version: u32, requires: impl IntoIterator<Item = S>) -> Result<()> {
    let unknown = match requires.into_iter().next() {
        _ if version != VERSION => format!("has format version {version}"),
        Some(feature) => format!("requires the feature {:?}", feature.as_ref()),
        None => return Ok(()),
    };
    Err(Code::Unsupported.error(format!("it {unknown}, which this release does not know; upgrade snapblk")))
}

/// Eight bytes of magic, the version, and the required features, separated by spaces and padded with NUL.
pub fn preamble(magic: &[u8; 8]) -> [u8; PREAMBLE_BYTES] {
    let mut bytes = [0; PREAMBLE_BYTES];
    bytes[..8].copy_from_slice(magic);
    bytes[8..12].copy_from_slice(&VERSION.to_le_bytes());
    bytes
}

/// Checks the preamble that opens `bytes`, and returns what follows it.
pub fn after_preamble<'a>(magic: &[u8; 8], bytes: &'a [u8]) -> Result<&'a [u8]> {
    let Some((head, rest)) =
        bytes.split_at_checked(PREAMBLE_BYTES).filter(|(head, _)| head.starts_with(magic))
    else {
        return Err(Code::Corrupt.error("its header is damaged"));
    };
    let requires = String::from_utf8_lossy(&head[12..]);
    check(u32_at(head, 8), requires.trim_end_matches('\0').split_whitespace())?;
    Ok(rest)
}

/// The little-endian number at `offset`, which the caller knows to be in bounds.
#[inline]
pub fn u32_at(bytes: &[u8], offset: usize) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|i| bytes[offset + i]))
}

/// The little-endian number at `offset`, which the caller knows to be in bounds.
#[inline]
pub fn u64_at(bytes: &[u8], offset: usize) -> u64 {
    u64::from_le_bytes(std::array::from_fn(|i| bytes[offset + i]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_version_or_an_unknown_feature_is_refused_by_name() {
        let good = preamble(b"SNAPTEST");
        assert!(after_preamble(b"SNAPTEST", &good).unwrap().is_empty());
        assert_eq!(after_preamble(b"SNAPELSE", &good).unwrap_err().code, Code::Corrupt);

        let mut newer = good;
        newer[8] = 2;
        assert!(after_preamble(b"SNAPTEST", &newer).unwrap_err().message.contains("version 2"));

        let mut encrypted = good;
        encrypted[12..22].copy_from_slice(b"encryption");
        let error = after_preamble(b"SNAPTEST", &encrypted).unwrap_err();
        assert_eq!(error.code, Code::Unsupported);
        assert!(error.message.contains("\"encryption\""), "{error}");
    }
}
