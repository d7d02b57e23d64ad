//! Tries the kernel features that a server would like to use, for `doctor`.

use std::path::Path;
use std::time::SystemTime;
use std::{io, thread};

use snapblk_cache::Result;

use crate::fuse::{MountPoint, MountSite};
use crate::io::{Ring, Waker};
use crate::options::{CacheMode, FileOptions};
use crate::worker::confine;

/// Sets up io_uring as a worker does.
pub fn ring() -> io::Result<()> {
    let waker = Waker::new()?;
    Ring::new(&waker, false)?;
    Ok(())
}

/// Applies Landlock as a worker does. That cannot be undone, so it uses a thread of its own.
pub fn landlock() -> io::Result<()> {
    let confined = thread::spawn(confine::drop_paths);
    confined.join().expect("confining a thread does not panic")
}

/// Mounts a file at this free path as a keeper does, and takes it away again.
pub fn mount(path: &Path) -> Result<()> {
    let mut mount_point = MountPoint::claim(MountSite::Path(path.into()))?;
    mount_point.mount(FileOptions {
        for_user: None,
        is_shared: false,
        is_read_only: false,
        is_frozen: false,
        cache: CacheMode::None,
        created: SystemTime::now(),
    })?;
    Ok(())
}
