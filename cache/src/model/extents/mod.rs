//! Which blocks a layer holds, and which of those are zero.
//!
//! A sealed layer has a list of extents. An overlay, which still changes, has a map with two bits
//! for each block.

pub mod block_map;
mod encoding;
mod list;
mod references;

pub use self::encoding::{ENTRY_BYTES, ListKind, MAX_FILE_BYTES};
pub use self::list::{Content, Extents};
pub use self::references::BlockReference;
