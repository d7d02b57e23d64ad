//! Reads the PAX records that extend a tar header.

use std::collections::BTreeMap;
use std::str::FromStr;

use snapblk_cache::Result;

use super::header::damaged;
use crate::image::node::{Bytes, Time};
use crate::image::quote::quoted;

const NANOSECONDS_PER_SECOND: i128 = 1_000_000_000;

/// The values that override those in an entry's own header.
#[derive(Default)]
pub struct Extensions {
    pub path: Option<Bytes>,
    pub link: Option<Bytes>,
    /// The length of the entry's data in the tar.
    pub size: Option<u64>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub modified: Option<Time>,
    pub xattrs: BTreeMap<Bytes, Bytes>,
    /// The length of a sparse file of version 1.0, whose data starts with its map.
    pub sparse_size: Option<u64>,
    /// The length of a sparse file of version 0.0 or 0.1, whose map is `old_sparse_map`.
    pub old_sparse_size: Option<u64>,
    /// An offset and a length for each region.
    pub old_sparse_map: Vec<u64>,
}

impl Extensions {
    /// Takes in the records of one PAX header.
    pub fn read(&mut self, mut records: &[u8]) -> Result<()> {
        let mut sparse_path = None;
        while !records.is_empty() {
            let Some(Record { key, value }) = take_record(&mut records) else {
                return Err(damaged("a record is malformed"));
            };
            if let Some(name) = key.strip_prefix(b"SCHILY.xattr.") {
                self.xattrs.insert(name.into(), value.into());
                continue;
            }
            if value.is_empty() {
                continue;
            }

            let bad = || damaged(format!("its {} is no number, or out of range", quoted(key)));
            match key {
                b"path" => self.path = Some(value.into()),
                b"linkpath" => self.link = Some(value.into()),
                b"size" => self.size = Some(decimal(value).ok_or_else(bad)?),
                b"uid" => self.uid = Some(decimal(value).ok_or_else(bad)?),
                b"gid" => self.gid = Some(decimal(value).ok_or_else(bad)?),
                b"mtime" => self.modified = Some(time(value).ok_or_else(bad)?),
                b"GNU.sparse.name" => sparse_path = Some(value.into()),
                b"GNU.sparse.realsize" => self.sparse_size = Some(decimal(value).ok_or_else(bad)?),
                b"GNU.sparse.size" => self.old_sparse_size = Some(decimal(value).ok_or_else(bad)?),
                // Version 0.0 has a record for each number, and 0.1 has one for them all.
                b"GNU.sparse.offset" | b"GNU.sparse.numbytes" | b"GNU.sparse.map" => {
                    for number in value.split(|&byte| byte == b',') {
                        self.old_sparse_map.push(decimal(number).ok_or_else(bad)?);
                    }
                }
                _ => {}
            }
        }

        // A sparse file's `path` is a made-up one, for readers that know nothing of sparse files.
        if sparse_path.is_some() {
            self.path = sparse_path;
        }
        Ok(())
    }
}

struct Record<'a> {
    key: &'a [u8],
    value: &'a [u8],
}

/// Takes one `LENGTH KEY=VALUE\n` off the front. Only the length says where a record ends, because
/// a value can hold any bytes.
fn take_record<'a>(records: &mut &'a [u8]) -> Option<Record<'a>> {
    let space = records.iter().position(|&byte| byte == b' ')?;
    let length: usize = decimal(&records[..space])?;
    let record = records.split_off(..length)?;

    let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
    let equals = pair.iter().position(|&byte| byte == b'=')?;
    Some(Record {
        key: &pair[..equals],
        value: &pair[equals + 1..],
    })
}

pub fn decimal<T: FromStr>(digits: &[u8]) -> Option<T> {
    str::from_utf8(digits).ok()?.parse().ok()
}

/// Reads seconds since 1970, which may be negative and may have a fraction.
fn time(value: &[u8]) -> Option<Time> {
    let text = str::from_utf8(value).ok()?;
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    // With the fraction padded or cut to nine digits, the number without its point is nanoseconds.
    let total: i128 = format!("{whole}{fraction:0<9.9}").parse().ok()?;
    Some(Time {
        seconds: total.div_euclid(NANOSECONDS_PER_SECOND).try_into().ok()?,
        nanoseconds: total.rem_euclid(NANOSECONDS_PER_SECOND).try_into().ok()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_keeps_its_fraction_on_either_side_of_1970() {
        for (text, seconds, nanoseconds) in [
            ("7", 7, 0),
            ("7.0000000019", 7, 1),
            ("-0.25", -1, 750_000_000),
        ] {
            assert_eq!(
                time(text.as_bytes()),
                Some(Time {
                    seconds,
                    nanoseconds
                })
            );
        }
    }

    #[test]
    fn a_record_whose_length_is_wrong_is_refused() {
        for records in [
            "0 a=b\n",
            "5 a=b\n",
            "7 a=b\n",
            "6 a b\n",
            "a=b\n",
            "18 uid=4294967296\n",
        ] {
            assert!(
                Extensions::default().read(records.as_bytes()).is_err(),
                "{records:?}"
            );
        }
    }
}
