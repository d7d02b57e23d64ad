//! One disk, served over vhost-user, or as a file through [`fuse`].
//!
//! The [`keeper`] owns the VMM's connection, the locks and the paths. The [`worker`] does the I/O and
//! holds only descriptors, so it can be killed and replaced under a running guest. The crate is
//! private to snapblk: the command line is the API.

pub mod control;
mod disk;
pub mod firecracker;
pub mod fuse;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod io;
pub mod keeper;
pub mod meters;
mod options;
pub mod probe;
#[cfg(test)]
mod simulation;
mod throttle;
mod virtio;
pub mod worker;

pub use options::{Options, Way};
