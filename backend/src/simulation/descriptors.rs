//! Finds every descriptor that this process has of one file.

#![allow(unsafe_code)]

use std::fs;
use std::os::fd::{BorrowedFd, RawFd};

/// Runs `act` on each descriptor of a file that only this thread uses.
pub fn for_each_of(file: BorrowedFd<'_>, act: impl Fn(BorrowedFd<'_>)) {
    let wanted = rustix::fs::fstat(file).unwrap();
    for entry in fs::read_dir("/proc/self/fd").unwrap().flatten() {
        // Another thread may have closed it since it was listed.
        let Ok(found) = rustix::fs::stat(entry.path()) else {
            continue;
        };
        if found.st_dev != wanted.st_dev || found.st_ino != wanted.st_ino {
            continue;
        }

        let number: RawFd = entry.file_name().to_str().unwrap().parse().unwrap();
        // SAFETY: it was open just now, and no other thread has this file, so none can close it.
        act(unsafe { BorrowedFd::borrow_raw(number) });
    }
}
