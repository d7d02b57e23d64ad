//! Bytes in and out of the host: stores, image files and folders.
//!
//! Each job runs in a process of its own, with its caller's environment and credentials, and one [`daemon`] for
//! each root fills lazily restored layers. So neither the network nor the AWS SDK ever enters the process that serves a guest. The crate is private to
//! snapblk: the command line is the API.

#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod image;
pub mod jobs;
mod parallel;
mod progress;
mod repository;
#[cfg(feature = "simulation")]
pub mod simulation;
mod store;
pub mod transfer;
mod vhs;

pub use jobs::process::run;
