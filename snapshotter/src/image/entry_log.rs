//! The entries of a tar without their data, from which its effect on a tree can be repeated.

use serde::{Deserialize, Serialize};
use snapblk_cache::model::limits::MAX_DISK_BYTES;
use snapblk_cache::{Code, Error, Result};

use super::archive;
use super::contents::{Backing, Contents};
use super::node::{self, Attributes, Bytes, Device, Folder, Kind, Node};
use super::tree::{Item, Tree};

/// A log stops growing here, which takes about a million entries.
const MAX_LOG_BYTES: usize = 96 << 20;
/// A tar's own limit on the headers of one entry is half of this.
const MAX_ENTRY_BYTES: usize = 2 << 20;
const NANOSECONDS_PER_SECOND: u32 = 1_000_000_000;

/// Entries in the `postcard` encoding, one after another.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct EntryLog {
    bytes: Vec<u8>,
}

/// Listings store this, so its fields and their order are fixed.
#[derive(Serialize, Deserialize)]
struct Entry {
    path: Bytes,
    kind: EntryKind,
    attributes: Attributes,
}

#[derive(Serialize, Deserialize)]
enum EntryKind {
    Folder,
    File { size_bytes: u64, data_bytes: u64 },
    Symlink(Bytes),
    HardLink(Bytes),
    CharacterDevice(Device),
    BlockDevice(Device),
    Fifo,
}

impl EntryLog {
    pub fn push(&mut self, path: &[u8], item: &Item) {
        if self.is_complete() {
            let bytes = postcard::to_stdvec(&Entry::new(path, item));
            self.bytes.extend(bytes.expect("a vector takes any entry"));
        }
    }

    /// Whether it has every entry that it was given.
    pub fn is_complete(&self) -> bool {
        self.bytes.len() < MAX_LOG_BYTES
    }

    /// Adds the entries to `tree` as one container layer, trusting none of them.
    pub fn replay(&self, tree: &mut Tree) -> Result<()> {
        tree.start_layer();
        let mut rest = &self.bytes[..];
        while !rest.is_empty() {
            let window = &rest[..rest.len().min(MAX_ENTRY_BYTES)];
            let (entry, unread): (Entry, _) =
                postcard::take_from_bytes(window).map_err(|_| impossible_entry())?;
            rest = &rest[window.len() - unread.len()..];
            tree.add(&entry.path, item(entry.kind, entry.attributes)?)?;
        }
        Ok(())
    }
}

impl Entry {
    fn new(path: &[u8], item: &Item) -> Self {
        let (kind, attributes) = match item {
            Item::HardLink(target) => (EntryKind::HardLink(target.clone()), Attributes::default()),
            Item::Node(node) => (EntryKind::of(&node.kind), node.attributes.clone()),
        };
        Self {
            path: path.into(),
            kind,
            attributes,
        }
    }
}

impl EntryKind {
    fn of(kind: &Kind) -> Self {
        match kind {
            Kind::Folder(_) => Self::Folder,
            Kind::File(contents) => Self::File {
                size_bytes: contents.size_bytes,
                data_bytes: contents.data_bytes(),
            },
            Kind::Symlink(target) => Self::Symlink(target.clone()),
            Kind::CharacterDevice(device) => Self::CharacterDevice(*device),
            Kind::BlockDevice(device) => Self::BlockDevice(*device),
            Kind::Fifo => Self::Fifo,
        }
    }
}

fn item(kind: EntryKind, attributes: Attributes) -> Result<Item> {
    if attributes.mode != node::permissions(attributes.mode.into())
        || attributes.modified.nanoseconds >= NANOSECONDS_PER_SECOND
    {
        return Err(impossible_entry());
    }
    let kind = match kind {
        EntryKind::HardLink(target) => return Ok(Item::HardLink(target)),
        EntryKind::Folder => Kind::Folder(Folder::default()),
        EntryKind::File {
            size_bytes,
            data_bytes,
        } if size_bytes.max(data_bytes) <= MAX_DISK_BYTES => Kind::File(Contents {
            backing: Backing::Imported { data_bytes },
            size_bytes,
            pieces: Vec::new(),
        }),
        EntryKind::File { .. } => return Err(impossible_entry()),
        EntryKind::Symlink(target) => archive::symlink(target)?,
        EntryKind::CharacterDevice(device) => Kind::CharacterDevice(device),
        EntryKind::BlockDevice(device) => Kind::BlockDevice(device),
        EntryKind::Fifo => Kind::Fifo,
    };
    Ok(Item::Node(Node { kind, attributes }))
}

fn impossible_entry() -> Error {
    Code::Corrupt.error("it has an entry that no tar can have")
}
