//! What the commands do. Each returns a value whose fields are its JSON, and prints nothing.

pub mod cache;
pub mod create;
pub mod diff;
pub mod flatten;
pub mod gc;
pub mod host;
pub mod images;
pub mod inspect;
pub mod limit;
pub mod list;
pub mod memory;
mod merge;
pub mod persist;
pub mod platform;
pub mod recover;
pub mod remove;
pub mod resize;
mod restore;
pub mod revert;
pub mod serve;
pub mod snapshot;
pub mod snapshotter;
pub mod stack;
pub mod stats;
pub mod transfer;
