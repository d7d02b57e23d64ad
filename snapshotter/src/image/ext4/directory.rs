//! Encodes and decodes the blocks of a folder.
//!
//! A folder that outgrows one block gets a hash index. The kernel indexes a folder only at the
//! moment when it takes its second block, so if we left the index out, every lookup would read the
//! whole folder for as long as the filesystem lasts.
//!
//! ```text
//! | root | leaves: the entries, in the order of their hashes | branches, if the root is too small |
//! ```
//!
//! To a reader that knows nothing of indexes, the root and the branches look like blocks of
//! entries. Each starts with entries that claim the whole block, and hides its index in their slack.

use snapblk_cache::Result;
use snapblk_cache::model::block::{BLOCK_BYTES, whole_blocks};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::damage::damaged;
use super::inode::FileType;
use super::name_hash;

/// The length of the entries `.` and `..`, which open the root.
const DOTS_BYTES: usize = 24;
const ROOT_INDEX_OFFSET: usize = DOTS_BYTES + size_of::<RootInfo>();
/// A branch opens with one unused entry, which has no name.
const BRANCH_INDEX_OFFSET: usize = size_of::<EntryHeader>();
/// Set in a leaf's hash if names with that hash begin in the leaf before.
const HASH_CONTINUES: u32 = 1;
/// The length of an entry that fills a block of this size does not fit in its field.
const LARGEST_BLOCK_BYTES: usize = 1 << 16;

/// `struct ext4_dir_entry_2`, without the name that follows it.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct EntryHeader {
    inode: U32,
    /// The distance to the next entry.
    rec_len: U16,
    name_len: u8,
    file_type: u8,
}

/// `struct dx_root_info`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct RootInfo {
    reserved_zero: U32,
    hash_version: u8,
    info_length: u8,
    /// The levels of branches between the root and the leaves.
    indirect_levels: u8,
    unused_flags: u8,
}

/// `struct dx_entry`: one child of the root or of a branch.
#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
struct IndexEntry {
    /// The least hash below the child.
    hash: U32,
    /// Which block of the folder the child is.
    block: U32,
}

/// `struct dx_countlimit`. The first entry of an index needs no hash, and has this in its place.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct CountLimit {
    limit: U16,
    count: U16,
}

/// One name in a folder.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub name: &'a [u8],
    pub inode: u32,
    file_type: u8,
}

impl<'a> Entry<'a> {
    const UNUSED: Self = Self {
        name: b"",
        inode: 0,
        file_type: 0,
    };

    pub fn new(name: &'a [u8], inode: u32, file_type: FileType) -> Self {
        Self {
            name,
            inode,
            file_type: file_type as u8,
        }
    }

    fn encoded_bytes(&self) -> usize {
        size_of::<EntryHeader>() + self.name.len().next_multiple_of(4)
    }
}

struct HashedEntry<'a> {
    hash: u32,
    entry: Entry<'a>,
}

/// Returns the blocks of a folder, or `None` if two levels of index are not enough for it.
pub fn encode(
    own_inode: u32,
    parent_inode: u32,
    entries: Vec<Entry<'_>>,
    hash_seed: [u32; 4],
) -> Option<Vec<u8>> {
    let dots = [
        Entry::new(b".", own_inode, FileType::Folder),
        Entry::new(b"..", parent_inode, FileType::Folder),
    ];
    let entry_bytes: usize = entries.iter().map(Entry::encoded_bytes).sum();
    if DOTS_BYTES + entry_bytes <= BLOCK_BYTES {
        return Some(encode_block(dots.iter().chain(&entries)).to_vec());
    }

    let mut hashed = Vec::with_capacity(entries.len());
    for entry in entries {
        let hash = name_hash::hash(entry.name, hash_seed);
        hashed.push(HashedEntry { hash, entry });
    }
    hashed.sort_unstable_by_key(|hashed| hashed.hash);

    let mut blocks = encode_block(&dots).to_vec();
    let mut children = append_leaves(&mut blocks, &hashed);
    let mut indirect_levels = 0;
    if children.len() > index_capacity(ROOT_INDEX_OFFSET) {
        children = append_branches(&mut blocks, &children);
        indirect_levels = 1;
    }
    if children.len() > index_capacity(ROOT_INDEX_OFFSET) {
        return None;
    }

    let info = RootInfo {
        reserved_zero: U32::ZERO,
        hash_version: name_hash::VERSION_TEA,
        info_length: size_of::<RootInfo>() as u8,
        indirect_levels,
        unused_flags: 0,
    };
    blocks[DOTS_BYTES..ROOT_INDEX_OFFSET].copy_from_slice(info.as_bytes());
    write_index(&mut blocks, ROOT_INDEX_OFFSET, &children);
    Some(blocks)
}

/// Packs sorted entries into leaves, and returns an index entry for each leaf.
fn append_leaves(blocks: &mut Vec<u8>, mut rest: &[HashedEntry<'_>]) -> Vec<IndexEntry> {
    let mut leaves = Vec::new();
    let mut previous_hash = None;
    while !rest.is_empty() {
        let (leaf, later) = rest.split_at(count_fitting_in_block(rest));

        let mut hash = leaf[0].hash;
        if previous_hash == Some(hash) {
            hash |= HASH_CONTINUES;
        }
        leaves.push(IndexEntry {
            hash: U32::new(hash),
            block: U32::new(whole_blocks(blocks.len())),
        });
        blocks.extend(encode_block(leaf.iter().map(|hashed| &hashed.entry)));

        previous_hash = leaf.last().map(|last| last.hash);
        rest = later;
    }
    leaves
}

fn count_fitting_in_block(entries: &[HashedEntry<'_>]) -> usize {
    let mut bytes = 0;
    for (count, hashed) in entries.iter().enumerate() {
        bytes += hashed.entry.encoded_bytes();
        if bytes > BLOCK_BYTES {
            return count;
        }
    }
    entries.len()
}

/// Packs the leaves' index entries into branches, and returns an index entry for each branch.
fn append_branches(blocks: &mut Vec<u8>, leaves: &[IndexEntry]) -> Vec<IndexEntry> {
    let mut branches = Vec::new();
    for children in leaves.chunks(index_capacity(BRANCH_INDEX_OFFSET)) {
        branches.push(IndexEntry {
            hash: children[0].hash,
            block: U32::new(whole_blocks(blocks.len())),
        });
        let mut block = encode_block(&[Entry::UNUSED]);
        write_index(&mut block, BRANCH_INDEX_OFFSET, children);
        blocks.extend(block);
    }
    branches
}

/// Encodes entries that fit in one block. The last of them claims the rest of the block.
fn encode_block<'a>(entries: impl IntoIterator<Item = &'a Entry<'a>>) -> [u8; BLOCK_BYTES] {
    let mut block = [0; BLOCK_BYTES];
    let mut offset = 0;
    let mut entries = entries.into_iter().peekable();
    while let Some(entry) = entries.next() {
        let length = match entries.peek() {
            Some(_) => entry.encoded_bytes(),
            None => BLOCK_BYTES - offset,
        };
        let header = EntryHeader {
            inode: U32::new(entry.inode),
            rec_len: U16::new(length as u16),
            name_len: entry.name.len() as u8,
            file_type: entry.file_type,
        };

        let (head, name) = block[offset..].split_at_mut(size_of::<EntryHeader>());
        head.copy_from_slice(header.as_bytes());
        name[..entry.name.len()].copy_from_slice(entry.name);
        offset += length;
    }
    block
}

/// How many children an index can have that starts at this offset of its block.
fn index_capacity(offset: usize) -> usize {
    (BLOCK_BYTES - offset) / size_of::<IndexEntry>()
}

fn write_index(block: &mut [u8], offset: usize, children: &[IndexEntry]) {
    let count_limit = CountLimit {
        limit: U16::new(index_capacity(offset) as u16),
        count: U16::new(children.len() as u16),
    };
    let index = &mut block[offset..];
    index[..size_of_val(children)].copy_from_slice(children.as_bytes());
    index[..size_of::<CountLimit>()].copy_from_slice(count_limit.as_bytes());
}

/// The entries of one block that are in use. An index has none but `.` and `..`.
pub fn decode_block(block: &[u8]) -> Result<Vec<Entry<'_>>> {
    let malformed = || damaged("a folder has a malformed entry");
    let mut entries = Vec::new();
    let mut rest = block;
    while !rest.is_empty() {
        let (header, _) = EntryHeader::read_from_prefix(rest).map_err(|_| malformed())?;
        let length = match header.rec_len.get() {
            0 | u16::MAX if block.len() == LARGEST_BLOCK_BYTES => LARGEST_BLOCK_BYTES,
            length => usize::from(length),
        };
        let record = rest.split_off(..length).ok_or_else(malformed)?;
        let name_end = size_of::<EntryHeader>() + usize::from(header.name_len);
        let name = record.get(size_of::<EntryHeader>()..name_end);
        let name = name.ok_or_else(malformed)?;
        if header.inode.get() == 0 {
            continue;
        }

        if name.is_empty() || name.contains(&b'/') || name.contains(&0) {
            return Err(damaged("a name is empty, or has a slash or a NUL in it"));
        }
        entries.push(Entry {
            name,
            inode: header.inode.get(),
            file_type: header.file_type,
        });
    }
    Ok(entries)
}
