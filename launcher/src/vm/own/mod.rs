//! `suspend`, `resume` and `resize` for a Firecracker that the user has started, in a jail or not.
//!
//! Unlike `run`, each of these commands meets the VM afresh. So it checks that the Firecracker uses
//! the disk, and finds what earlier commands knew of the VM in a `history` file.

mod config;
mod drives;
mod firecracker;
pub mod guard;
mod history;
mod resume;
mod suspend;
mod volumes;

pub use self::drives::{announce_size, drive_of};
pub use self::firecracker::OwnFirecracker;
pub use self::resume::resume;
pub use self::suspend::{SuspendRequest, suspend};
