//! What a worker does with either front end: it confines itself, and follows its keeper's commands.
//!
//! A worker has no orderly end. The keeper kills it, for an upgrade as for a disconnect, so recovery
//! from a crash is the path that every disk takes every day.

pub mod confine;
mod life;
pub mod notices;
pub mod protocol;

pub use self::life::{FrontEnd, KeeperChannel, Startup, confine_calls, out_of_turn};
