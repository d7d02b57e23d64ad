//! Reads a tar into a tree, leaving the files' bytes where they lie.
//!
//! The `tar` crate lends its header types. Its own reader takes extension headers of any length
//! into memory, and does not say where the pieces of a sparse file are.

mod pax;
mod sparse;

use std::fmt::Display;
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use snapblk_cache::model::block::index;
use snapblk_cache::{Code, Context, Error, Result};
use tar::Header;

use self::pax::Extensions;
use super::node::{Attributes, Bytes, Device, Folder, Kind, Node, Time, quoted};
use super::tree::{Item, Tree};
use crate::progress::Progress;

pub const RECORD_BYTES: usize = 512;
/// For all the extension headers of one entry.
const MAX_EXTENSION_BYTES: u64 = 1 << 20;
const MAX_SYMLINK_BYTES: usize = 4095;

/// What shows that an archive is whole.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Proof {
    /// The record of zeroes at its end.
    EndMarker,
    /// A digest that has been checked. Some image builders write no end marker.
    Digest,
}

/// Whether these first bytes are those of a tar.
pub fn is_tar(first: &[u8]) -> bool {
    first.get(257..262) == Some(b"ustar") || first.first_chunk().is_some_and(has_checksum)
}

/// Adds every entry of `file` to `tree`.
pub fn apply(tree: &mut Tree, mut file: File, proof: Proof, progress: &Progress) -> Result<()> {
    let length = file.seek(SeekFrom::End(0))?;
    let mut reader = Reader {
        file: Arc::new(file),
        length,
        offset: 0,
    };
    while let Some((header, mut extensions)) = reader.next_header(proof)? {
        let path = extensions
            .path
            .take()
            .unwrap_or_else(|| header.path_bytes().into());
        let add = reader
            .item(&header, extensions, &path)
            .and_then(|item| tree.add(&path, item));
        add.context(|| format!("entry {}", quoted(&path)))?;
        progress.advance(0)?;
    }
    Ok(())
}

struct Reader {
    file: Arc<File>,
    length: u64,
    offset: u64,
}

impl Reader {
    /// The next entry's header, and what the headers before it say about it.
    fn next_header(&mut self, proof: Proof) -> Result<Option<(Header, Extensions)>> {
        let (mut extensions, start) = (Extensions::default(), self.offset);
        loop {
            if proof == Proof::Digest && start >= self.length {
                return Ok(None);
            }
            let (at, mut header) = (self.offset, Header::new_old());
            self.read(header.as_mut_bytes())?;
            if at == start && header.as_bytes() == &[0; RECORD_BYTES] {
                return Ok(None);
            }
            if !has_checksum(header.as_bytes()) {
                return Err(damaged(format!("there is no tar header at byte {at}")));
            }
            let kind = header.as_old().linkflag[0];
            if !matches!(kind, b'x' | b'L' | b'K' | b'g' | b'V') {
                return Ok(Some((header, extensions)));
            }
            let size = field::<u64>(&header.as_old().size, "size")?;
            if self.offset - start + size > MAX_EXTENSION_BYTES {
                return Err(damaged(format!(
                    "the extension headers at byte {start} take more than 1 MiB"
                )));
            }
            let mut body = vec![0; index(size)];
            self.read(&mut body)?;
            let text = || body.split(|&byte| byte == 0).next().map(Bytes::from);
            match kind {
                b'x' => extensions
                    .read(&body)
                    .context(|| format!("the PAX header at byte {at}"))?,
                b'L' => extensions.path = text(),
                b'K' => extensions.link = text(),
                // Global headers and volume labels describe no entry, so the archive may end here.
                _ if self.is_at_end_marker() => return Ok(None),
                _ => {}
            }
        }
    }

    fn item(&mut self, header: &Header, mut extensions: Extensions, path: &[u8]) -> Result<Item> {
        let old = header.as_old();
        let link = extensions
            .link
            .take()
            .or_else(|| header.link_name_bytes().map(Bytes::from));
        let kind = match old.linkflag[0] {
            b'1' => return Ok(Item::HardLink(link.unwrap_or_default())),
            b'2' => Kind::Symlink(
                link.filter(|link| {
                    (1..=MAX_SYMLINK_BYTES).contains(&link.len()) && !link.contains(&0)
                })
                .ok_or_else(|| {
                    damaged("its target is empty, has a NUL in it, or is over 4095 bytes")
                })?,
            ),
            b'3' => Kind::CharacterDevice(device(header)?),
            b'4' => Kind::BlockDevice(device(header)?),
            b'5' => Kind::Folder(Folder::default()),
            b'6' => Kind::Fifo,
            // The oldest format has no other sign for a folder.
            0 | b'0' if path.ends_with(b"/") => Kind::Folder(Folder::default()),
            0 | b'0' | b'7' | b'S' => Kind::File(self.contents(header, &extensions)?),
            other => {
                let other = quoted([other]);
                return Err(Code::Unsupported.error(format!(
                    "its type is {other}; make the tar again with --format=posix"
                )));
            }
        };
        let whole_seconds = || {
            field(&old.mtime, "time").map(|seconds| Time {
                seconds,
                nanoseconds: 0,
            })
        };
        let attributes = Attributes {
            mode: (field::<u32>(&old.mode, "mode")? & 0o7777) as u16,
            uid: extensions
                .uid
                .map_or_else(|| field(&old.uid, "owner"), Ok)?,
            gid: extensions
                .gid
                .map_or_else(|| field(&old.gid, "group"), Ok)?,
            modified: extensions.modified.map_or_else(whole_seconds, Ok)?,
            xattrs: extensions.xattrs.into_iter().collect(),
        };
        Ok(Item::Node(Node { kind, attributes }))
    }

    fn is_at_end_marker(&self) -> bool {
        let mut record = [0; RECORD_BYTES];
        self.file.read_exact_at(&mut record, self.offset).is_ok() && record == [0; RECORD_BYTES]
    }

    fn read(&mut self, buffer: &mut [u8]) -> Result<()> {
        let start = self.skip(buffer.len() as u64)?;
        Ok(self.file.read_exact_at(buffer, start)?)
    }

    /// Passes `bytes` and their padding, and returns where they start.
    fn skip(&mut self, bytes: u64) -> Result<u64> {
        let start = self.offset;
        if start.saturating_add(bytes) > self.length {
            let length = self.length;
            return Err(damaged(format!("the tar is cut short at byte {length}")));
        }
        self.offset = (start + bytes).next_multiple_of(RECORD_BYTES as u64);
        Ok(start)
    }
}

fn device(header: &Header) -> Result<Device> {
    let bytes = header.as_bytes();
    let (major, minor) = (
        field(&bytes[329..337], "device")?,
        field(&bytes[337..345], "device")?,
    );
    if major >= 1 << 12 || minor >= 1 << 20 {
        return Err(damaged(format!("Linux has no device {major}:{minor}")));
    }
    Ok(Device { major, minor })
}

/// The checksum counts its own field as spaces. Some writers add the bytes up as signed.
fn has_checksum(record: &[u8; RECORD_BYTES]) -> bool {
    let counted = || record[..148].iter().chain(&[b' '; 8]).chain(&record[156..]);
    field::<i64>(&record[148..156], "checksum").is_ok_and(|sum| {
        sum == counted().map(|&byte| i64::from(byte)).sum::<i64>()
            || sum
                == counted()
                    .map(|&byte| i64::from(byte.cast_signed()))
                    .sum::<i64>()
    })
}

/// A header's number: octal, blank for zero, or with the top bit set, two's complement in base 256.
fn field<T: TryFrom<i64>>(bytes: &[u8], what: &str) -> Result<T> {
    let number = match bytes {
        [first @ 0x80..=0xff, rest @ ..] => {
            let top = i64::from((first << 1).cast_signed() >> 1);
            rest.iter().try_fold(top, |sum, &byte| {
                sum.checked_mul(256)?.checked_add(byte.into())
            })
        }
        _ => str::from_utf8(bytes)
            .ok()
            .and_then(|text| match text.trim_matches([' ', '\0']) {
                "" => Some(0),
                digits => i64::from_str_radix(digits, 8).ok(),
            }),
    };
    let fitting = number.and_then(|number| number.try_into().ok());
    fitting.ok_or_else(|| damaged(format!("its {what} is no number, or out of range")))
}

fn damaged(why: impl Display) -> Error {
    Code::Corrupt.error(format!("{why}; get a sound copy of the archive"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_octal_blank_or_base_256() {
        assert_eq!(field::<u32>(b" 0644 \0\0", "").unwrap(), 0o644);
        assert_eq!(field::<u32>(&[0; 8], "").unwrap(), 0);
        assert_eq!(
            field::<u32>(&[0x80, 0, 0, 0, 0xff, 0, 0, 1], "").unwrap(),
            0xff00_0001
        );
        assert_eq!(field::<i64>(&[0xff; 12], "").unwrap(), -1);
        for bad in [&[0xff; 12][..], &[0xbf; 12], b"0000009\0"] {
            assert!(field::<u64>(bad, "").is_err(), "{bad:?}");
        }
    }
}
