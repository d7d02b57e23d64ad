//! The commands, one to a file.

pub mod cache;
pub mod create;
pub mod diff;
pub mod endpoint;
pub mod events;
pub mod export;
pub mod files;
pub mod flatten;
pub mod gc;
pub mod import;
pub mod inspect;
pub mod limit;
pub mod list;
pub mod pull;
pub mod push;
pub mod recover;
pub mod reload;
pub mod remove;
pub mod resize;
pub mod revert;
pub mod snapshot;
pub mod stats;
pub mod usage;
pub mod verify;
