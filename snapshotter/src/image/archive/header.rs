//! Reads the fields of a tar header, trusting none of them.

use std::fmt::Display;
use std::ops::Range;

use snapblk_cache::{Code, Error, Result};
use tar::Header;

use crate::image::node::Device;

/// A tar is made of records of this length. A header is one, and data is padded to whole records.
pub const RECORD_BYTES: usize = 512;

const CHECKSUM_FIELD: Range<usize> = 148..156;
const MAGIC_FIELD: Range<usize> = 257..262;
const DEVICE_MAJOR_FIELD: Range<usize> = 329..337;
const DEVICE_MINOR_FIELD: Range<usize> = 337..345;

const MAX_DEVICE_MAJOR: u32 = (1 << 12) - 1;
const MAX_DEVICE_MINOR: u32 = (1 << 20) - 1;

/// Whether a file that starts with these bytes is a tar.
pub fn is_tar(head: &[u8]) -> bool {
    // The oldest format has no magic number.
    head.get(MAGIC_FIELD) == Some(b"ustar") || head.first_chunk().is_some_and(has_valid_checksum)
}

/// The checksum is the sum of the header's bytes, with spaces in place of its own field.
pub fn has_valid_checksum(record: &[u8; RECORD_BYTES]) -> bool {
    let Ok(stored) = number::<i64>(&record[CHECKSUM_FIELD], "checksum") else {
        return false;
    };
    let mut counted = *record;
    counted[CHECKSUM_FIELD].fill(b' ');

    let unsigned = |&byte: &u8| i64::from(byte);
    // Some writers add the bytes up as signed numbers.
    let signed = |&byte: &u8| i64::from(byte.cast_signed());
    stored == counted.iter().map(unsigned).sum::<i64>()
        || stored == counted.iter().map(signed).sum::<i64>()
}

pub fn device(header: &Header) -> Result<Device> {
    let major = number(&header.as_bytes()[DEVICE_MAJOR_FIELD], "device")?;
    let minor = number(&header.as_bytes()[DEVICE_MINOR_FIELD], "device")?;
    if major > MAX_DEVICE_MAJOR || minor > MAX_DEVICE_MINOR {
        return Err(damaged(format!("Linux has no device {major}:{minor}")));
    }
    Ok(Device { major, minor })
}

/// Reads a numeric field. `what` names it in the error.
pub fn number<T: TryFrom<i64>>(field: &[u8], what: &str) -> Result<T> {
    let parsed = match field {
        [first, rest @ ..] if first & 0x80 != 0 => base_256(*first, rest),
        _ => octal(field),
    };
    match parsed.map(T::try_from) {
        Some(Ok(number)) => Ok(number),
        _ => Err(damaged(format!("its {what} is no number, or out of range"))),
    }
}

/// The usual form of a number. A blank field is zero.
fn octal(field: &[u8]) -> Option<i64> {
    let digits = str::from_utf8(field).ok()?.trim_matches([' ', '\0']);
    if digits.is_empty() {
        return Some(0);
    }
    i64::from_str_radix(digits, 8).ok()
}

/// GNU's form for large and negative numbers: a flag in the top bit, and then two's complement.
fn base_256(first: u8, rest: &[u8]) -> Option<i64> {
    // The shifts replace the flag with a copy of the sign bit.
    let mut number = i64::from((first << 1).cast_signed() >> 1);
    for &byte in rest {
        number = number.checked_mul(256)?.checked_add(byte.into())?;
    }
    Some(number)
}

/// The error for a tar that makes no sense.
pub fn damaged(why: impl Display) -> Error {
    Code::Corrupt.error(format!("{why}; get a sound copy of the archive"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_octal_blank_or_base_256() {
        assert_eq!(number::<u32>(b" 0644 \0\0", "").unwrap(), 0o644);
        assert_eq!(number::<u32>(&[0; 8], "").unwrap(), 0);
        assert_eq!(
            number::<u32>(&[0x80, 0, 0, 0, 0xff, 0, 0, 1], "").unwrap(),
            0xff00_0001
        );
        assert_eq!(number::<i64>(&[0xff; 12], "").unwrap(), -1);
        for bad in [&[0xff; 12][..], &[0xbf; 12], b"0000009\0"] {
            assert!(number::<u64>(bad, "").is_err(), "{bad:?}");
        }
    }
}
