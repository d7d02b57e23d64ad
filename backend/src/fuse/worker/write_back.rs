//! The one job of a process that brings the kernel's writeback cache and its mount into step.

use std::fs::File;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{Mode, OFlags};
use snapblk_cache::{Code, Result};

use crate::worker::protocol::CachedFile;

/// Returns once the mount has been sent every write that has completed, and the kernel knows the
/// file's size.
pub fn write_back(cached: &CachedFile) -> Result<()> {
    let file = open(cached, OFlags::RDONLY)?;
    file.sync_data()?;

    // With this cache, the kernel ignores the size that a mount reports, except after a truncation.
    // A write past the end makes its size too large, and a resize too small.
    if file.metadata()?.len() != cached.size_bytes {
        open(cached, OFlags::WRONLY)?.set_len(cached.size_bytes)?;
    }
    Ok(())
}

fn open(cached: &CachedFile, access: OFlags) -> Result<File> {
    // Whatever else may be at the path by now must not hang us.
    let flags = access | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(&cached.path, flags, Mode::empty())?);
    if file.metadata()?.dev() != cached.device {
        return Err(Code::Busy.error("it is no longer mounted there"));
    }
    Ok(file)
}
