//! The reserve.

use std::fs::{self, File};

use crate::host::root::Root;
use crate::{Code, Result};

/// Enough for the log of a large removal, and for SQLite's shared index.
const RESERVE_BYTES: u64 = 4 << 20;

pub(super) fn with_reserve<T>(root: &Root, attempt: impl Fn() -> Result<T>) -> Result<T> {
    match attempt() {
        Err(error) if error.code == Code::NoSpace && fs::remove_file(root.reserve()).is_ok() => {
            // Some filesystems hand freed blocks out only after their next commit.
            rustix::fs::syncfs(File::open(root.path())?)?;
            attempt()
        }
        other => other,
    }
}

pub(super) fn restock(root: &Root) {
    let Ok(file) = File::options()
        .write(true)
        .create(true)
        .truncate(false)
        .open(root.reserve())
    else {
        return;
    };
    let has_room_for =
        |bytes| rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, bytes).is_ok();
    let shares = [1, 2, 4, 8].map(|parts| RESERVE_BYTES / parts);
    let is_whole = file
        .metadata()
        .is_ok_and(|file| file.len() >= RESERVE_BYTES);
    if !is_whole && !shares.into_iter().any(has_room_for) {
        let _ = fs::remove_file(root.reserve());
    }
}
