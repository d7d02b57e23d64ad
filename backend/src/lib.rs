//! One disk, served over vhost-user, or as a file through [`fuse`].
//!
//! The [`keeper`] owns the VMM's connection, the locks and the paths. The [`worker`] does the I/O and
//! holds only descriptors, so it can be killed and replaced under a running guest. The crate is
//! private to snapblk: the command line is the API.

mod disk;
pub mod firecracker;
pub mod fuse;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod io;
pub mod metrics;
mod options;
pub mod owner;
pub mod probe;
#[cfg(test)]
mod simulation;
mod throttle;
pub mod vhost;

pub use options::{Options, Way};
