//! The three binaries of snapblk: the command line, the backend that serves a disk, and the
//! snapshotter that moves bytes in and out of the host.
//!
//! `engine` does the storage work. `vm` runs guests, as one client of the engine. `cli` parses the
//! command line, calls one of those two, and prints the result.
//!
//! This library exists for those binaries and offers no API. The command line is the API.

mod cli;
mod engine;
#[cfg(test)]
mod simulation;
mod sys;
mod vm;

#[doc(hidden)]
pub use cli::{backend_main, snapblk_main, snapshotter_main};
