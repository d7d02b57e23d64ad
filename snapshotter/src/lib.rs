//! Bytes in and out of the host: stores, image files and folders.
//!
//! Each job runs in a process of its own, with its caller's environment and credentials, and one [`daemon`] for
//! each root fills lazily restored layers. So neither the network nor the AWS SDK ever enters the process that serves a guest. The crate is private to
//! snapblk: the command line is the API.

mod adopt;
mod collect;
pub mod daemon;
mod download;
mod eviction;
mod export;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod hints;
mod hold;
mod identity;
mod import;
pub mod job;
mod manifest;
mod marks;
mod names;
mod objects;
mod origins;
mod parallel;
mod probe;
mod process;
mod pull;
mod push;
mod remove;
mod replace;
mod restore;
mod sameness;
#[cfg(feature = "simulation")]
pub mod simulation;
mod store;
mod upload;
mod verify;
mod vhs;

pub use process::run;
