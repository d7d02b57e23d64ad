//! Makes up the entries of an archive, and knows what an import must make of each.

use std::collections::BTreeMap;

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use snapblk_cache::model::block::{BLOCK_BYTES, ZERO_BLOCK};
use snapblk_cache::model::limits::MAX_DISK_BYTES;
use snapblk_snapshotter::fuzzing::{Inode, InodeKind, Listing};

use crate::archive::Format;

pub const SECOND: i128 = 1_000_000_000;
const BLOCK: u64 = BLOCK_BYTES as u64;

#[derive(Clone)]
pub struct Entry {
    pub path: Vec<u8>,
    pub inode: Inode,
    /// What the archive stores of a regular file.
    pub pieces: Vec<Piece>,
    /// The path of which this is another name.
    pub hard_link: Option<Vec<u8>>,
}

#[derive(Clone)]
pub struct Piece {
    pub offset: u64,
    pub bytes: Vec<u8>,
}

impl Entry {
    /// One that root owns, with no data.
    pub fn plain(path: Vec<u8>, kind: InodeKind) -> Self {
        let inode = Inode {
            kind,
            mode: 0o755,
            uid: 0,
            gid: 0,
            modified: 0,
            xattrs: BTreeMap::new(),
        };
        Self {
            path,
            inode,
            pieces: Vec::new(),
            hard_link: None,
        }
    }

    /// One of any kind, with no more in it than `format` can say.
    pub fn arbitrary(input: &mut Unstructured<'_>, path: Vec<u8>, format: Format) -> Result<Self> {
        let mut pieces = Vec::new();
        let kind = match input.int_in_range(0..=6)? {
            0 => InodeKind::Folder,
            1 => InodeKind::Fifo,
            2 => InodeKind::Symlink(vec![b't'; input.int_in_range(1..=4095)?]),
            3 => InodeKind::CharacterDevice(
                input.int_in_range(0..=0xfff)?,
                input.int_in_range(0..=0xf_ffff)?,
            ),
            4 => InodeKind::BlockDevice(
                input.int_in_range(0..=0xfff)?,
                input.int_in_range(0..=0xf_ffff)?,
            ),
            5 => {
                let bytes = data(input.int_in_range(0..=3 * BLOCK_BYTES)?, input.arbitrary()?);
                let size_bytes = bytes.len() as u64;
                pieces.push(Piece { offset: 0, bytes });
                file(size_bytes, &pieces)
            }
            _ => {
                pieces = sparse_pieces(input)?;
                let end = pieces
                    .last()
                    .map_or(0, |last| last.offset + last.bytes.len() as u64);
                file((end + gap(input)?).min(MAX_DISK_BYTES), &pieces)
            }
        };
        let mut inode = Inode {
            kind,
            mode: input.int_in_range(0..=0o7777)?,
            uid: input.arbitrary()?,
            gid: input.arbitrary()?,
            modified: i128::from(input.arbitrary::<i64>()? >> input.int_in_range(0..=40)?) * SECOND,
            xattrs: BTreeMap::new(),
        };
        if format == Format::Pax {
            inode.modified += input.int_in_range(0..=SECOND - 1)?;
            for _ in 0..input.int_in_range(0..=4)? {
                let (name, value) = xattr(input)?;
                inode.xattrs.insert(name, value);
            }
        }
        Ok(Self {
            path,
            inode,
            pieces,
            hard_link: None,
        })
    }
}

/// Entries that each have a path of their own, and the tree that they make.
pub fn distinct_entries(
    input: &mut Unstructured<'_>,
    format: Format,
) -> Result<(Vec<Entry>, Listing)> {
    let mut entries = Vec::<Entry>::new();
    let mut prefixes = vec![Vec::new()];
    for number in 0..input.int_in_range(1..=6)? {
        let mut path = input.choose(&prefixes)?.clone();
        path.push(b'0' + number);
        path.extend(vec![
            *input.choose(b"a \n=.\xff")?;
            input.int_in_range(0..=254)?
        ]);

        let last_file = entries
            .iter()
            .rfind(|entry| entry.inode.kind != InodeKind::Folder);
        let entry = match last_file {
            Some(target) if input.ratio(1, 6)? => Entry {
                path,
                hard_link: Some(target.path.clone()),
                ..target.clone()
            },
            _ => Entry::arbitrary(input, path, format)?,
        };
        if entry.inode.kind == InodeKind::Folder {
            prefixes.push([&entry.path[..], b"/"].concat());
        }
        entries.push(entry);
    }
    let listing = entries
        .iter()
        .map(|entry| (entry.path.clone(), entry.inode.clone()))
        .collect();
    Ok((entries, listing))
}

/// The regular file that has these pieces, and zeroes elsewhere.
pub fn file(size_bytes: u64, pieces: &[Piece]) -> InodeKind {
    let mut blocks = BTreeMap::new();
    for piece in pieces {
        let (mut offset, mut rest) = (piece.offset, &piece.bytes[..]);
        while !rest.is_empty() {
            let start = (offset % BLOCK) as usize;
            let (part, later) = rest.split_at(rest.len().min(BLOCK_BYTES - start));
            let block = blocks
                .entry(offset / BLOCK)
                .or_insert_with(|| vec![0; BLOCK_BYTES]);
            block[start..][..part.len()].copy_from_slice(part);
            offset += part.len() as u64;
            rest = later;
        }
    }
    blocks.retain(|_, block| *block != ZERO_BLOCK);
    InodeKind::File { size_bytes, blocks }
}

/// Zeroes for a `seed` of 0. Otherwise the bytes repeat every 251, so that a read at a wrong offset shows.
fn data(length: usize, seed: u8) -> Vec<u8> {
    let period: Vec<u8> = (1..=251).map(|step| seed.wrapping_mul(step)).collect();
    let mut bytes = period.repeat(length.div_ceil(period.len()));
    bytes.truncate(length);
    bytes
}

fn sparse_pieces(input: &mut Unstructured<'_>) -> Result<Vec<Piece>> {
    let mut pieces = Vec::new();
    let mut end = 0;
    for _ in 0..input.int_in_range(0..=30)? {
        let offset = end + gap(input)?;
        let bytes = data(
            input.int_in_range(1..=BLOCK_BYTES + 512)?,
            input.arbitrary()?,
        );
        end = offset + bytes.len() as u64;
        if end > MAX_DISK_BYTES {
            break;
        }
        pieces.push(Piece { offset, bytes });
    }
    Ok(pieces)
}

/// The length of a hole, of any magnitude up to that of the largest disk.
fn gap(input: &mut Unstructured<'_>) -> Result<u64> {
    Ok(u64::from(input.arbitrary::<u8>()?) << input.int_in_range(0..=36)?)
}

fn xattr(input: &mut Unstructured<'_>) -> Result<(Vec<u8>, Vec<u8>)> {
    if input.ratio(1, 5)? {
        let name = *input.choose(&["system.posix_acl_access", "system.posix_acl_default"])?;
        return Ok((name.into(), acl(input)?));
    }
    let mut name = Vec::from(*input.choose(&["user.", "trusted.", "security.", "com.apple."])?);
    name.extend(vec![
        *input.choose(b"ab\xe9")?;
        input.int_in_range(0..=245)?
    ]);
    let length = input.int_in_range(0..=BLOCK_BYTES)? >> input.int_in_range(0..=8)?;
    Ok((name, data(length, input.arbitrary()?)))
}

/// As `getxattr` gives it: a version, and then a tag, permissions and an ID for each entry.
fn acl(input: &mut Unstructured<'_>) -> Result<Vec<u8>> {
    const NO_ID: u32 = u32::MAX;
    let mut entries = vec![(0x01u16, NO_ID)];
    for user in 0..input.int_in_range(0..=8)? {
        entries.push((0x02, user));
    }
    entries.extend([
        (0x04, NO_ID),
        (0x08, input.arbitrary()?),
        (0x10, NO_ID),
        (0x20, NO_ID),
    ]);
    let mut value = 2u32.to_le_bytes().to_vec();
    for (tag, id) in entries {
        value.extend(tag.to_le_bytes());
        value.extend(5u16.to_le_bytes());
        value.extend(id.to_le_bytes());
    }
    Ok(value)
}
