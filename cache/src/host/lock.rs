//! File locks that die with their process, and that notice when their file was removed.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::host::root::{Root, RunFile};
use crate::model::error::if_present;
use crate::model::id::RecordId;
use crate::{Context, Result};

/// Whether `path` still leads to `file`.
///
/// `flock` succeeds on a file that has been removed or renamed, so whoever locks must then ask this.
pub fn is_still_at(file: &File, path: &Path) -> io::Result<bool> {
    let held = file.metadata()?;
    Ok(if_present(fs::metadata(path))?
        .is_some_and(|named| (named.dev(), named.ino()) == (held.dev(), held.ino())))
}

/// Takes an exclusive lock if nobody holds one of any kind.
pub fn try_exclusive(file: &File) -> io::Result<bool> {
    match file.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// A lock on an empty file, which needs no space on the disk.
#[derive(Debug)]
pub struct Lock(File);

impl Lock {
    /// Waits for the lock on `path`.
    pub fn wait(path: &Path) -> Result<Self> {
        let lock = Self::take(path, |file| file.lock().map(|()| true))?;
        Ok(lock.expect("a blocking lock is taken or fails"))
    }

    /// Waits for a share in the lock on `path`.
    pub fn share(path: &Path) -> Result<Self> {
        let lock = Self::take(path, |file| file.lock_shared().map(|()| true))?;
        Ok(lock.expect("a blocking lock is taken or fails"))
    }

    /// Takes the lock on `path` if it is free.
    pub fn try_take(path: &Path) -> Result<Option<Self>> {
        Self::take(path, try_exclusive)
    }

    /// Waits until no other command is changing the disk's record.
    pub fn edit(root: &Root, disk: RecordId) -> Result<Self> {
        Self::wait(&root.run_file(disk, RunFile::EditLock))
    }

    fn take(path: &Path, lock: impl Fn(&File) -> io::Result<bool>) -> Result<Option<Self>> {
        let take = || loop {
            let file = File::options()
                .write(true)
                .create(true)
                .truncate(false)
                .open(path)?;
            if !lock(&file)? {
                return io::Result::Ok(None);
            }
            if is_still_at(&file, path)? {
                return Ok(Some(Self(file)));
            }
        };
        take().context(|| format!("cannot lock {}", path.display()))
    }
}

impl AsFd for Lock {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
