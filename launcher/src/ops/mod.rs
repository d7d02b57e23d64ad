//! What the commands do. Each returns a value whose fields are its JSON, and prints nothing.

pub mod create;
pub mod diff;
pub mod flatten;
pub mod gc;
pub mod inspect;
pub mod list;
mod merge;
pub mod remove;
pub mod resize;
pub mod revert;
pub mod run;
pub mod serve;
pub mod snapshot;
mod snapshotter;
mod stack;
pub mod transfer;
