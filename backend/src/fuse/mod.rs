//! The FUSE front end: a disk, or a part of a snapshot, as one file.
//!
//! A mount is one process. Its main thread is the disk's owner, and its other threads are the device.
//! The two sides share no state but the meters and the count of open files: the owner sends loads, and
//! the device sends notices.

mod device;
mod file;
mod loads;
mod memory_diff;
mod mount;
mod mount_point;
mod notices;
mod parked;
mod request;
mod stale_vm;
mod sys;
mod users;

pub use self::memory_diff::MemoryDiffFile;
pub use self::mount::{Backing, Mount, Plan};
pub use self::mount_point::{detach_dead_mounts, detach_if_dead};
