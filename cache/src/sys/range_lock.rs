//! Shared locks on single bytes of a file, which end when their open file is closed.
//!
//! These are Linux's open file description locks. They have no effect on reads, on writes or on `flock`.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

/// One past the last byte that can be locked.
pub const END: i64 = i64::MAX;

/// Takes a shared lock on one byte, which may lie past the end of the file.
pub fn lock_shared(file: &File, byte: i64) -> io::Result<()> {
    fcntl(file, libc::F_OFD_SETLK, libc::F_RDLCK, byte..byte + 1)?;
    Ok(())
}

/// Whether another open of the file has a lock on any of these bytes.
pub fn is_locked(file: &File, bytes: Range<i64>) -> io::Result<bool> {
    // To the kernel, a length of zero means all the rest.
    if bytes.is_empty() {
        return Ok(false);
    }
    let found = fcntl(file, libc::F_OFD_GETLK, libc::F_WRLCK, bytes)?;
    Ok(found != libc::F_UNLCK)
}

/// Returns the kind of lock that the kernel has left in the request.
fn fcntl(file: &File, command: i32, kind: i32, bytes: Range<i64>) -> io::Result<i32> {
    let mut request = libc::flock {
        l_type: kind.try_into().map_err(io::Error::other)?,
        // The range counts from the start of the file.
        l_whence: 0,
        l_start: bytes.start,
        l_len: bytes.end - bytes.start,
        l_pid: 0,
    };
    // SAFETY: both commands take a pointer to one `flock`, which they use only during the call.
    let result = unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut request) };
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(request.l_type.into())
}
