//! Chooses the size of a filesystem, and its number of inodes, from what it has to hold.

use snapblk_cache::model::limits::MAX_DISK_BYTES;
use snapblk_cache::{Code, Error};

const GIB: u64 = 1 << 30;
/// The default of `mkfs.ext4`, and so what people expect of a filesystem of a given size.
const BYTES_PER_INODE: u64 = 16 << 10;
/// Covers the inodes that ext4 reserves, and leaves a few free in the smallest filesystem.
const SPARE_INODES: u64 = 64;

/// What a tree needs of a filesystem.
#[derive(Clone, Copy)]
pub struct Demand {
    /// The number of files of every kind, including folders.
    pub files: u64,
    /// The data of the regular files, each rounded up to whole blocks.
    pub bytes: u64,
}

impl Demand {
    /// The size for a user who gives none. It is generous, because empty space costs the host
    /// nothing, and a sandbox that runs out of space is a nuisance.
    pub fn default_size(self) -> u64 {
        let needed_bytes = self.bytes.max(self.files * BYTES_PER_INODE);
        let generous_bytes = (needed_bytes * 2 + GIB).next_multiple_of(GIB);
        generous_bytes.min(MAX_DISK_BYTES)
    }

    /// How many inodes a filesystem of this size should have.
    pub fn inodes(self, size_bytes: u64) -> u64 {
        (size_bytes / BYTES_PER_INODE).max(self.min_inodes())
    }

    /// How many inodes it should have, whatever its size.
    pub fn min_inodes(self) -> u64 {
        self.files * 2 + SPARE_INODES
    }

    /// The error for a filesystem of this size that turns out to be too small.
    pub fn does_not_fit(self, size_bytes: u64) -> Error {
        let Self { files, bytes } = self;
        Code::Usage.error(format!(
            "its {files} files of {bytes} bytes, with the journal and the tables of ext4, do not \
             fit in --size {size_bytes}; give more, or leave it out"
        ))
    }
}

/// A size that has room for a journal after these many bytes and inodes have been handed out.
pub fn size_to_reach(bytes: u64, inodes: u64) -> u64 {
    let reached_bytes = bytes.max(inodes * BYTES_PER_INODE);
    (reached_bytes + GIB / 4)
        .next_multiple_of(GIB)
        .min(MAX_DISK_BYTES)
}
