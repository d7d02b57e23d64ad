//! The reserve: a file that sets space aside, so that removing things works on a full disk.
//!
//! A removal must write to the catalog before it can free anything. If the disk is full, the
//! reserve is deleted to make room for that write, and is made again afterwards.

use std::fs::{self, File};

use rustix::fs::FallocateFlags;

use crate::host::root::Root;
use crate::{Code, Result};

/// Enough for the log of a large removal, and for SQLite's shared index.
const RESERVE_BYTES: u64 = 4 << 20;
/// The smallest reserve that is worth having.
const MIN_RESERVE_BYTES: u64 = RESERVE_BYTES / 8;

/// Runs `attempt`. If that fails for lack of space, deletes the reserve and runs it once more.
pub(super) fn spend_if_needed<T>(root: &Root, attempt: impl Fn() -> Result<T>) -> Result<T> {
    let error = match attempt() {
        Err(error) if error.code == Code::NoSpace => error,
        result => return result,
    };

    let had_reserve = fs::remove_file(root.reserve()).is_ok();
    if !had_reserve {
        return Err(error);
    }
    // Some filesystems hand out freed blocks only after their next commit.
    rustix::fs::syncfs(File::open(root.path())?)?;
    attempt()
}

/// Makes the reserve as large as there is room for. A full disk is expected, and is no error.
pub(super) fn refill(root: &Root) {
    let opened = File::options()
        .write(true)
        .create(true)
        .truncate(false)
        .open(root.reserve());
    let Ok(file) = opened else {
        return;
    };
    if file
        .metadata()
        .is_ok_and(|file| file.len() >= RESERVE_BYTES)
    {
        return;
    }

    let mut bytes = RESERVE_BYTES;
    while bytes >= MIN_RESERVE_BYTES {
        let allocated = rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, bytes);
        if allocated.is_ok() {
            return;
        }
        bytes /= 2;
    }
    // The failed calls may have taken the last free blocks, so give them back. A file that cannot
    // be removed still serves as a small reserve.
    let _ = fs::remove_file(root.reserve());
}
