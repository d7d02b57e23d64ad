//! What the commands do. Each returns a value whose fields are its JSON, and prints nothing.

pub mod commands;
pub mod host;
pub mod images;
pub mod memory;
mod merge;
pub mod persist;
pub mod platform;
mod restore;
pub mod serve;
pub mod snapshotter;
pub mod stack;
pub mod transfer;

pub use self::commands::{create, resize, snapshot, stats};
