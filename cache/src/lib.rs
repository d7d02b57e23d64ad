//! What lies on this host: layers, their block maps and extent lists, the catalog, and the locks.
//!
//! Nothing here is async, touches the network or starts a process. The crate is private to snapblk:
//! the command line is the API.

pub mod block;
pub mod catalog;
pub mod channel;
pub mod config;
pub mod copy;
pub mod counters;
pub mod diff;
pub mod error;
pub mod evict;
pub mod extents;
pub mod fill_protocol;
pub mod format;
pub mod frames;
pub mod hints;
pub mod id;
pub mod layer;
pub mod limits;
pub mod lock;
pub mod mapping;
pub mod medium;
pub mod memory_image;
pub mod merge;
pub mod name;
pub mod overlay;
pub mod persistence;
pub mod process;
pub mod renewal;
pub mod residency;
pub mod root;
pub mod safety;
pub mod sigbus;
pub mod socket;
pub mod stack;
pub mod stack_map;
mod stamp;
pub mod store_url;
pub mod sweep;
pub mod units;

pub use error::{Code, Context, Error, Result};
