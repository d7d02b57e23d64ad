//! What can be imported: disk images, folders, tars and container images.
//!
//! Tars and container images take one way: `archive` reads their entries into a `tree` in memory, and
//! `ext4` writes that as a filesystem.

pub mod archive;
pub mod container;
pub mod detect;
pub mod ext4;
pub mod folder;
mod format;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod node;
pub mod raw;
pub mod stream;
pub mod tree;

pub use self::format::Format;
