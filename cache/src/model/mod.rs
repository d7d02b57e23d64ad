//! The values that everything else is made of: blocks, extents, IDs, names, limits and formats.

pub mod block;
pub mod disk_limits;
pub mod error;
pub mod event;
pub mod extents;
pub mod format;
pub mod frames;
pub mod id;
pub mod lease;
pub mod limits;
pub mod name;
pub mod part;
pub mod persistence;
pub mod serde_path;
pub mod shared_layers;
pub mod units;
