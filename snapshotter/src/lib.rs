//! Bytes in and out of the host: stores, image files and folders.
//!
//! Each job runs in a process of its own, with its caller's environment and credentials, so neither
//! the network nor the AWS SDK ever enters the process that serves a guest. The crate is private to
//! snapblk: the command line is the API.

mod download;
mod export;
mod import;
pub mod job;
mod manifest;
mod parallel;
mod process;
mod pull;
mod push;
mod store;
mod verify;
mod vhs;

pub use process::run;
