//! Reads the files of an ext2, ext3 or ext4 filesystem as a mount would show them, trusting none of it.
//!
//! Any read may have to wait for a store. So each step takes many files, and asks for their blocks together.
//!
//! Orphans need no work. A deleted file that is still open has no name, and a file that was being truncated has its
//! new size already, past which nothing is read.
//!
//! The `ext4-view` crate reads one block at a time, and gives neither inode numbers, nor the places of a file's blocks,
//! nor extended attributes. A comparison and an export need all of those.

mod budget;
mod changes;
mod contents;
mod folders;
mod locate;
mod log;
mod open;
mod replayed;
mod xattrs;

pub use self::changes::Suspects;
pub use self::contents::Contents;
pub use self::folders::Listing;
pub use self::open::{OpenInode, View};
