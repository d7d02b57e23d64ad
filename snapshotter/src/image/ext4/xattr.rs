//! Stores and reads extended attributes: in the inode while they fit, and the rest in one block.
//!
//! Both places have the same layout, apart from the header:
//!
//! ```text
//! | header | entries, each with its name → | four zero bytes | free | ← values |
//! ```

use snapblk_cache::model::block::BLOCK_BYTES;
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::damage::damaged;
use crate::image::node::{Bytes, Xattr};

const MAGIC: U32 = U32::new(0xea02_0000);
/// The zeroes after the last entry.
const END_MARKER_BYTES: usize = 4;
/// Names and values are padded to a multiple of this.
const ALIGNMENT: usize = 4;
const MAX_NAME_BYTES: usize = 255;

/// The prefixes that Linux allows in a name, and the number that stands for each on the disk.
const NAMESPACES: [(&[u8], u8); 3] = [(b"user.", 1), (b"trusted.", 4), (b"security.", 6)];
/// The names of the two ACLs, for each of which a number stands in the same way.
const ACL_NAMES: [(&[u8], u8); 2] = [
    (b"system.posix_acl_access", 2),
    (b"system.posix_acl_default", 3),
];
/// The namespace and the name of the attribute that has the rest of a file's inline data.
const INLINE_DATA: (u8, &[u8]) = (7, b"data");

/// Why a file's attributes cannot be stored, as words that follow "the file".
type Refusal = &'static str;

/// `struct ext4_xattr_header`. In an inode, the header is only the magic number.
#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C)]
struct BlockHeader {
    magic: U32,
    /// How many inodes share the block.
    refcount: U32,
    blocks: U32,
    hash: U32,
    checksum: U32,
    reserved: [U32; 3],
}

/// `struct ext4_xattr_entry`, without the name that follows it.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct EntryHeader {
    name_len: u8,
    name_index: u8,
    value_offs: U16,
    value_inum: U32,
    value_size: U32,
    hash: U32,
}

/// An attribute in the form that ext4 stores.
struct Stored<'a> {
    namespace: u8,
    /// What follows the namespace's prefix.
    name: &'a [u8],
    value: Vec<u8>,
}

/// Fills `inode_space`. Returns a block with the attributes that did not fit, if there are any.
pub fn place(
    xattrs: &[Xattr],
    inode_space: &mut [u8],
) -> Result<Option<[u8; BLOCK_BYTES]>, Refusal> {
    let mut stored = Vec::new();
    for xattr in xattrs {
        if let Some(known) = Stored::new(xattr)? {
            stored.push(known);
        }
    }
    if stored.is_empty() {
        return Ok(None);
    }
    // The kernel searches a block in this order.
    stored.sort_by_key(|xattr| (xattr.namespace, xattr.name.len(), xattr.name));

    // In an inode, offsets count from the end of the header. In a block they count from its start.
    let (header, after_header) = inode_space.split_at_mut(size_of_val(&MAGIC));
    header.copy_from_slice(MAGIC.as_bytes());
    let left_over = pack(after_header, 0, stored);
    if left_over.is_empty() {
        return Ok(None);
    }

    let header = BlockHeader {
        magic: MAGIC,
        refcount: U32::new(1),
        blocks: U32::new(1),
        ..BlockHeader::new_zeroed()
    };
    let mut block = [0; BLOCK_BYTES];
    block[..size_of::<BlockHeader>()].copy_from_slice(header.as_bytes());
    let left_over = pack(&mut block, size_of::<BlockHeader>(), left_over);
    if !left_over.is_empty() {
        return Err("has more than 4 KiB of extended attributes");
    }
    Ok(Some(block))
}

/// Puts entries into `space` upwards from `entry_offset`, and their values downwards from its end.
/// Returns the attributes that find no room.
fn pack<'a>(space: &mut [u8], mut entry_offset: usize, xattrs: Vec<Stored<'a>>) -> Vec<Stored<'a>> {
    let mut value_offset = space.len();
    let mut left_over = Vec::new();
    for xattr in xattrs {
        let entry_bytes = size_of::<EntryHeader>() + xattr.name.len().next_multiple_of(ALIGNMENT);
        let value_bytes = xattr.value.len().next_multiple_of(ALIGNMENT);
        if entry_offset + entry_bytes + END_MARKER_BYTES + value_bytes > value_offset {
            left_over.push(xattr);
            continue;
        }

        value_offset -= value_bytes;
        let padded_value = &mut space[value_offset..][..value_bytes];
        padded_value[..xattr.value.len()].copy_from_slice(&xattr.value);

        let value_offs = if value_bytes == 0 { 0 } else { value_offset };
        let header = EntryHeader {
            name_len: xattr.name.len() as u8,
            name_index: xattr.namespace,
            value_offs: U16::new(value_offs as u16),
            value_inum: U32::ZERO,
            value_size: U32::new(xattr.value.len() as u32),
            hash: U32::new(hash(xattr.name, padded_value)),
        };
        let (head, name) = space[entry_offset..].split_at_mut(size_of::<EntryHeader>());
        head.copy_from_slice(header.as_bytes());
        name[..xattr.name.len()].copy_from_slice(xattr.name);
        entry_offset += entry_bytes;
    }
    left_over
}

fn hash(name: &[u8], padded_value: &[u8]) -> u32 {
    let mut hash: u32 = 0;
    for &byte in name {
        hash = hash.rotate_left(5) ^ u32::from(byte);
    }
    let (words, _) = padded_value.as_chunks();
    for &word in words {
        hash = hash.rotate_left(16) ^ u32::from_le_bytes(word);
    }
    hash
}

impl<'a> Stored<'a> {
    /// Returns `None` for an attribute that Linux would not take, such as those that macOS puts
    /// in a tar.
    fn new(xattr: &'a Xattr) -> Result<Option<Self>, Refusal> {
        if xattr.name.len() > MAX_NAME_BYTES || xattr.name.contains(&0) {
            return Err("has an extended attribute whose name is too long, or has a NUL in it");
        }

        for (acl_name, namespace) in ACL_NAMES {
            if *xattr.name == *acl_name {
                let value = acl_on_disk(&xattr.value).ok_or("has a malformed ACL")?;
                return Ok(Some(Self {
                    namespace,
                    name: b"",
                    value,
                }));
            }
        }
        for (prefix, namespace) in NAMESPACES {
            if let Some(name) = xattr.name.strip_prefix(prefix)
                && !name.is_empty()
            {
                return Ok(Some(Self {
                    namespace,
                    name,
                    value: xattr.value.to_vec(),
                }));
            }
        }
        Ok(None)
    }
}

/// An attribute that has been read from the disk.
pub struct Found<'a> {
    namespace: u8,
    name: &'a [u8],
    pub value: Value<'a>,
}

pub enum Value<'a> {
    Here(&'a [u8]),
    /// It is the contents of this inode.
    InInode(u32),
}

impl Found<'_> {
    pub fn is_inline_data(&self) -> bool {
        (self.namespace, self.name) == INLINE_DATA
    }

    /// The attribute as `getxattr` gives it. Returns `None` for one that Linux does not list.
    pub fn with_value(&self, value: &[u8]) -> snapblk_cache::Result<Option<Xattr>> {
        for (name, namespace) in ACL_NAMES {
            if self.namespace == namespace {
                let value = acl_in_xattr(value).ok_or_else(|| damaged("an ACL is malformed"))?;
                let name = name.into();
                return Ok(Some(Xattr { name, value }));
            }
        }
        for (prefix, namespace) in NAMESPACES {
            if self.namespace == namespace {
                return Ok(Some(Xattr {
                    name: [prefix, self.name].concat().into(),
                    value: value.into(),
                }));
            }
        }
        Ok(None)
    }
}

/// Whether the room that an inode has for attributes is in use.
pub fn is_in_use(inode_space: &[u8]) -> bool {
    inode_space.starts_with(MAGIC.as_bytes())
}

pub fn decode_in_inode(inode_space: &[u8]) -> snapblk_cache::Result<Vec<Found<'_>>> {
    match inode_space.strip_prefix(MAGIC.as_bytes()) {
        Some(after_header) => unpack(after_header, 0).ok_or_else(malformed),
        None => Ok(Vec::new()),
    }
}

pub fn decode_block(block: &[u8]) -> snapblk_cache::Result<Vec<Found<'_>>> {
    if !block.starts_with(MAGIC.as_bytes()) {
        return Err(malformed());
    }
    unpack(block, size_of::<BlockHeader>()).ok_or_else(malformed)
}

fn malformed() -> snapblk_cache::Error {
    damaged("a file's extended attributes are malformed")
}

/// The reverse of [`pack`].
fn unpack(space: &[u8], mut entry_offset: usize) -> Option<Vec<Found<'_>>> {
    let mut found = Vec::new();
    loop {
        let rest = space.get(entry_offset..)?;
        if rest.starts_with(&[0; END_MARKER_BYTES]) {
            return Some(found);
        }
        let (header, after_header) = EntryHeader::read_from_prefix(rest).ok()?;
        let name = after_header.get(..usize::from(header.name_len))?;
        if name.contains(&0) {
            return None;
        }
        let value = match header.value_inum.get() {
            0 => {
                let from_value = space.get(usize::from(header.value_offs.get())..)?;
                Value::Here(from_value.get(..header.value_size.get() as usize)?)
            }
            inode => Value::InInode(inode),
        };
        found.push(Found {
            namespace: header.name_index,
            name,
            value,
        });
        entry_offset += size_of::<EntryHeader>() + name.len().next_multiple_of(ALIGNMENT);
    }
}

const ACL_VERSION_IN_XATTR: U32 = U32::new(2);
const ACL_VERSION_ON_DISK: U32 = U32::new(1);

const ACL_OWNER: u16 = 0x01;
const ACL_NAMED_USER: u16 = 0x02;
const ACL_OWNING_GROUP: u16 = 0x04;
const ACL_NAMED_GROUP: u16 = 0x08;
const ACL_MASK: u16 = 0x10;
const ACL_OTHERS: u16 = 0x20;

/// `struct posix_acl_xattr_entry`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct AclEntry {
    tag: U16,
    perm: U16,
    id: U32,
}

/// Converts an ACL from the form that `getxattr` gives to the form on the disk, in which only the
/// entries for a named user or group have an ID. Returns `None` if it is malformed.
fn acl_on_disk(value: &[u8]) -> Option<Vec<u8>> {
    let entries = value.strip_prefix(ACL_VERSION_IN_XATTR.as_bytes())?;
    let entries = <[AclEntry]>::ref_from_bytes(entries).ok()?;

    let mut on_disk = ACL_VERSION_ON_DISK.as_bytes().to_vec();
    for entry in entries {
        on_disk.extend(entry.tag.as_bytes());
        on_disk.extend(entry.perm.as_bytes());
        match entry.tag.get() {
            ACL_NAMED_USER | ACL_NAMED_GROUP => on_disk.extend(entry.id.as_bytes()),
            ACL_OWNER | ACL_OWNING_GROUP | ACL_MASK | ACL_OTHERS => {}
            _ => return None,
        }
    }
    Some(on_disk)
}

/// The reverse of [`acl_on_disk`].
fn acl_in_xattr(on_disk: &[u8]) -> Option<Bytes> {
    let mut rest = on_disk.strip_prefix(ACL_VERSION_ON_DISK.as_bytes())?;
    let mut value = ACL_VERSION_IN_XATTR.as_bytes().to_vec();
    while !rest.is_empty() {
        let ([tag, perm], after_permissions) = <[U16; 2]>::read_from_prefix(rest).ok()?;
        let (id, after_entry) = match tag.get() {
            ACL_NAMED_USER | ACL_NAMED_GROUP => U32::read_from_prefix(after_permissions).ok()?,
            ACL_OWNER | ACL_OWNING_GROUP | ACL_MASK | ACL_OTHERS => {
                (U32::MAX_VALUE, after_permissions)
            }
            _ => return None,
        };
        value.extend(AclEntry { tag, perm, id }.as_bytes());
        rest = after_entry;
    }
    Some(value.into())
}
