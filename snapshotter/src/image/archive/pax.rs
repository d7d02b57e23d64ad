//! The PAX records that extend a tar header.

use std::collections::BTreeMap;
use std::str::FromStr;

use snapblk_cache::{Code, Result};

use super::damaged;
use crate::image::node::{Bytes, Time, quoted};

/// What overrides an entry's own header.
#[derive(Default)]
pub struct Extensions {
    pub path: Option<Bytes>,
    pub link: Option<Bytes>,
    pub size: Option<u64>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub modified: Option<Time>,
    pub xattrs: BTreeMap<Bytes, Bytes>,
    /// The length of a sparse file, whose data starts with its map.
    pub sparse_size: Option<u64>,
}

impl Extensions {
    /// Takes in the records of one header.
    pub fn read(&mut self, mut records: &[u8]) -> Result<()> {
        let mut sparse_path = None;
        while !records.is_empty() {
            let (key, value) =
                next_record(&mut records).ok_or_else(|| damaged("a record is malformed"))?;
            let bad = || damaged(format!("its {} is no number, or out of range", quoted(key)));
            if let Some(name) = key.strip_prefix(b"SCHILY.xattr.") {
                self.xattrs.insert(name.into(), value.into());
            }
            match key {
                _ if value.is_empty() => {}
                b"path" => self.path = Some(value.into()),
                b"linkpath" => self.link = Some(value.into()),
                b"size" => self.size = Some(decimal(value).ok_or_else(bad)?),
                b"uid" => self.uid = Some(decimal(value).ok_or_else(bad)?),
                b"gid" => self.gid = Some(decimal(value).ok_or_else(bad)?),
                b"mtime" => self.modified = Some(time(value).ok_or_else(bad)?),
                b"GNU.sparse.name" => sparse_path = Some(value.into()),
                b"GNU.sparse.realsize" => self.sparse_size = Some(decimal(value).ok_or_else(bad)?),
                b"GNU.sparse.size" => {
                    return Err(Code::Unsupported.error(
                        "its sparse format is 0.x; make the tar again with --sparse-version=1.0",
                    ));
                }
                _ => {}
            }
        }
        self.path = sparse_path.or(self.path.take());
        Ok(())
    }
}

/// A record is `LENGTH KEY=VALUE\n`. Only the length says where it ends, since a value holds any bytes.
fn next_record<'a>(records: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let space = records.iter().position(|&byte| byte == b' ')?;
    let record = records.split_off(..decimal::<usize>(&records[..space])?)?;
    let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
    let equals = pair.iter().position(|&byte| byte == b'=')?;
    Some((&pair[..equals], &pair[equals + 1..]))
}

pub fn decimal<T: FromStr>(digits: &[u8]) -> Option<T> {
    str::from_utf8(digits).ok()?.parse().ok()
}

fn time(value: &[u8]) -> Option<Time> {
    const SECOND: i128 = 1_000_000_000;
    let text = str::from_utf8(value).ok()?;
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let total: i128 = format!("{whole}{fraction:0<9.9}").parse().ok()?;
    let (seconds, nanoseconds) = (total.div_euclid(SECOND), total.rem_euclid(SECOND));
    Some(Time {
        seconds: seconds.try_into().ok()?,
        nanoseconds: nanoseconds.try_into().ok()?,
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
