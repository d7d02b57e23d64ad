//! Reads what can be imported: disk images, folders, tars and container images.
//!
//! `input` is the way in. A raw disk image is copied by `raw`. Files are first read into a `tree`
//! in memory, by `folder`, `archive` or `container`, and `ext4` then writes that as a filesystem.
//! `files` goes the other way, from a filesystem to a listing or a tar.

mod archive;
pub mod container;
pub mod contents;
mod decompress;
mod detect;
pub mod device;
pub mod entry_log;
pub mod ext4;
pub mod files;
mod folder;
mod format;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod host_file;
pub mod input;
mod node;
mod partitions;
pub mod quote;
pub mod raw;
pub mod spool;
mod stream;
pub mod tree;

pub use self::format::Format;
