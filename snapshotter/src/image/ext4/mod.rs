//! Writes a tree as an ext4 filesystem, straight into the data files of new layers. `reader`,
//! `free` and `view` read any such filesystem.
//!
//! `mkfs.ext4 -d` would need the tree on the host, where an ordinary user cannot give files owners
//! or make devices, and it takes quadratic time in a large folder.
//!
//! This writer hands out blocks and inodes in order, and never hands one out twice. So what it writes for
//! a tree depends only on that tree's history, and a tree that has grown needs only one more layer. A change
//! to what it writes needs a new `LAYOUT` in `transfer/import/steps.rs`.
//!
//! The on-disk structs follow the kernel's `Documentation/filesystems/ext4`, and their fields have
//! the kernel's names without the prefix. A field that is never set is zero.

#![expect(
    clippy::cast_possible_truncation,
    reason = "fields take the halves of numbers, or bounded lengths"
)]

mod damage;
mod demand;
mod directory;
mod features;
mod file;
mod filesystem;
mod flat;
pub mod free;
mod geometry;
mod groups;
mod identity;
mod inode;
mod inode_table;
mod journal;
mod mapping;
mod name_hash;
mod node;
mod reader;
mod size;
mod superblock;
pub mod view;
mod volume;
mod walk;
mod xattr;

pub use self::damage::damaged;
pub use self::file::FileWriter;
pub use self::filesystem::{Filesystem, LOST_AND_FOUND, add_lost_and_found};
pub use self::flat::write_flat;
pub use self::geometry::Geometry;
pub use self::identity::Identity;
pub use self::inode::FileType;
pub use self::size::Ext4Size;
pub use self::volume::full;
pub use self::walk::Walk;
