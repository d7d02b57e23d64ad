//! The FUSE front end: a disk, or a part of a snapshot, as one file.
//!
//! The [`keeper`] mounts the file and holds its connection to the kernel. The [`worker`] takes the
//! kernel's requests, and keeps each in the shared [`inflight`] record until it is answered. So a new
//! worker can finish what a dead one has left, and the file's users see only a pause.
//!
//! This speaks the kernel's [`protocol`] itself. A FUSE library owns the buffer that requests are read
//! into, and a request there would die with its process.

mod connection;
mod file;
mod inflight;
mod keeper;
mod memory_diff;
mod mount_point;
pub mod mounter;
mod protocol;
mod register;
mod request;
mod users;
pub(crate) mod worker;

pub use self::keeper::{Backing, Mount, Plan};
pub use self::memory_diff::MemoryDiffFile;
pub(crate) use self::mount_point::MountPoint;
pub use self::mount_point::{MountSite, detach_dead_mounts, detach_if_dead};
pub use self::register::{DeadMount, dead_mounts, forget_ended_mounts, frozen_mount_sockets};
