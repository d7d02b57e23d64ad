//! Writes a tree as an ext4 filesystem, in one pass, straight into a new layer's data file.
//!
//! `mkfs.ext4 -d` would need the tree on the host, where an ordinary user cannot give files owners
//! or make devices, and it takes quadratic time in a large folder. A writer that never frees or
//! changes anything can be small: it hands out blocks and inodes in order, so each bitmap is one
//! run of ones.
//!
//! The on-disk structs follow the kernel's `Documentation/filesystems/ext4`, and their fields have
//! the kernel's names without the prefix. A field that is never set is zero.

#![expect(
    clippy::cast_possible_truncation,
    reason = "fields take the halves of numbers, or bounded lengths"
)]

mod demand;
mod directory;
mod geometry;
mod groups;
mod identity;
mod inode;
mod journal;
mod mapping;
mod name_hash;
mod numbering;
mod superblock;
mod volume;
mod writer;
mod xattr;

pub use self::writer::{LOST_AND_FOUND, write};
