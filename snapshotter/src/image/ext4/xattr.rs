//! Extended attributes: in the inode while they fit, and the rest in one block.

use snapblk_cache::model::block::BLOCK_BYTES;

use super::Fields;
use crate::image::node::Bytes;

const MAGIC: u32 = 0xea02_0000;
const BLOCK_HEADER_BYTES: usize = 32;
const ENTRY_BYTES: usize = 16;
/// The word of zeroes after the last entry.
const END_BYTES: usize = 4;
/// The namespaces that Linux has, and the numbers that stand for them.
const NAMESPACES: [(&[u8], u8); 3] = [(b"user.", 1), (b"trusted.", 4), (b"security.", 6)];
const ACLS: [(&[u8], u8); 2] = [
    (b"system.posix_acl_access", 2),
    (b"system.posix_acl_default", 3),
];

struct Xattr<'a> {
    namespace: u8,
    name: &'a [u8],
    value: Vec<u8>,
}

/// Fills `inode_space`, and returns the block, if one is needed. The error says what the file has too much of.
pub fn place(
    xattrs: &[(Bytes, Bytes)],
    inode_space: &mut [u8],
) -> Result<Option<[u8; BLOCK_BYTES]>, &'static str> {
    let mut known = Vec::new();
    for (name, value) in xattrs {
        known.extend(Xattr::new(name, value)?);
    }
    if known.is_empty() {
        return Ok(None);
    }
    // The kernel searches a block in this order.
    known.sort_by_key(|xattr| (xattr.namespace, xattr.name.len(), xattr.name));
    inode_space.set32(0, MAGIC);
    let left_over = pack(&mut inode_space[4..], 0, known);
    if left_over.is_empty() {
        return Ok(None);
    }
    let mut block = [0; BLOCK_BYTES];
    // Then come how many inodes share it, and its length in blocks.
    block.set(0, [MAGIC, 1, 1].map(u32::to_le_bytes).as_flattened());
    if pack(&mut block, BLOCK_HEADER_BYTES, left_over).is_empty() {
        Ok(Some(block))
    } else {
        Err("has more than 4 KiB of extended attributes")
    }
}

/// Entries go up from `entry_at`, and values down from the end. Returns those that find no room.
fn pack<'a>(space: &mut [u8], mut entry_at: usize, mut xattrs: Vec<Xattr<'a>>) -> Vec<Xattr<'a>> {
    let mut value_at = space.len();
    xattrs.retain(|xattr| {
        let entry_bytes = ENTRY_BYTES + xattr.name.len().next_multiple_of(4);
        let value_bytes = xattr.value.len().next_multiple_of(4);
        if entry_at + entry_bytes + END_BYTES + value_bytes > value_at {
            return true;
        }
        value_at -= value_bytes;
        space.set(value_at, &xattr.value);
        let hash = hash(xattr.name, &space[value_at..][..value_bytes]);
        let entry = &mut space[entry_at..];
        entry.set(0, &[xattr.name.len() as u8, xattr.namespace]);
        entry.set16(2, if value_bytes == 0 { 0 } else { value_at as u32 });
        entry.set32(8, xattr.value.len() as u32);
        entry.set32(12, hash);
        entry.set(ENTRY_BYTES, xattr.name);
        entry_at += entry_bytes;
        false
    });
    xattrs
}

fn hash(name: &[u8], padded_value: &[u8]) -> u32 {
    let of_name = name
        .iter()
        .fold(0, |hash: u32, &byte| hash.rotate_left(5) ^ u32::from(byte));
    let words = padded_value.as_chunks().0.iter();
    words.fold(of_name, |hash, &word| {
        hash.rotate_left(16) ^ u32::from_le_bytes(word)
    })
}

impl<'a> Xattr<'a> {
    /// `None` for one that Linux would not take, such as those that macOS puts in a tar.
    fn new(full_name: &'a [u8], value: &[u8]) -> Result<Option<Self>, &'static str> {
        if full_name.len() > 255 || full_name.contains(&0) {
            return Err("has an extended attribute whose name is too long, or has a NUL in it");
        }
        if let Some(&(_, namespace)) = ACLS.iter().find(|acl| acl.0 == full_name) {
            return Ok(Some(Self {
                namespace,
                name: b"",
                value: acl(value).ok_or("has a malformed ACL")?,
            }));
        }
        Ok(NAMESPACES.iter().find_map(|&(prefix, namespace)| {
            let name = full_name
                .strip_prefix(prefix)
                .filter(|name| !name.is_empty())?;
            Some(Self {
                namespace,
                name,
                value: value.into(),
            })
        }))
    }
}

/// An ACL as `getxattr` gives it is version 2. On the disk it is version 1, where only the entries for
/// a named user or group have an ID.
fn acl(value: &[u8]) -> Option<Vec<u8>> {
    let (entries, []) = value.strip_prefix(&2u32.to_le_bytes())?.as_chunks::<8>() else {
        return None;
    };
    let mut stored = 1u32.to_le_bytes().to_vec();
    for entry in entries {
        stored.extend(match entry {
            [0x02 | 0x08, 0, ..] => &entry[..],
            [0x01 | 0x04 | 0x10 | 0x20, 0, ..] => &entry[..4],
            _ => return None,
        });
    }
    Some(stored)
}
