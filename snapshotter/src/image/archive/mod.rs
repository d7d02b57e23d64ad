//! Reads a tar into a tree, and leaves the files' bytes where they lie.
//!
//! We take only the header types from the `tar` crate. Its own reader loads extension headers of
//! any length into memory, and does not say where the pieces of a sparse file are.

mod cursor;
mod entries;
mod header;
mod pax;
mod sparse;

pub use self::entries::{Ending, apply, for_each_entry, symlink};
pub use self::header::{RECORD_BYTES, is_tar};
