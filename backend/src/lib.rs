//! One disk, served as a vhost-user device ([`vhost`]) or as a file ([`fuse`]).
//!
//! Serving has two sides, and each is written once:
//!
//! - The [`owner`] holds the disk's locks and paths, answers commands, and seals layers.
//! - The *device* does the I/O, from descriptors that the owner hands it. Its requests are driven by
//!   `disk::driver`.
//!
//! A front end connects the two, and feeds the device with requests. The crate is private to snapblk:
//! the command line is the API.

mod backoff;
mod disk;
pub mod firecracker;
pub mod fuse;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod io;
mod keeper;
mod lease;
pub mod metrics;
mod options;
pub mod owner;
pub mod probe;
#[cfg(test)]
mod simulation;
mod throttle;
pub mod vhost;
mod wait;
mod worker;
mod worker_entry;

pub use lease::LeaseDeadline;
pub use options::{CacheMode, Optimization, Options};
pub use worker_entry::run_worker;
