//! Makes the catalog's writers wait in line.
//!
//! SQLite has its writers poll for its lock, and hundreds of those leave the one that has it no CPU. So a writer first
//! sleeps on a lock of ours. That lock protects nothing, and the first release does not take it.

use std::fs::File;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use crate::host::lock;
use crate::host::root::Root;
use crate::{Code, Result};

/// How long a writer waits. Only a process that is frozen in a transaction holds others up for so long.
pub(super) const TIMEOUT: Duration = Duration::from_secs(60);

/// The right to begin a transaction, until it is dropped.
pub(super) struct Turn {
    /// The lock is on the root's folder, which needs no space on a full disk.
    folder: File,
}

impl Turn {
    pub fn wait(root: &Root) -> Result<Self> {
        let folder = File::open(root.path())?;
        if lock::try_exclusive(&folder)? {
            return Ok(Self { folder });
        }

        // `flock` has no timeout, so another thread waits in it.
        let (sender, receiver) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            let turn = folder.lock().map(|()| Self { folder });
            // If we have given up by now, this drops the turn.
            let _ = sender.send(turn);
        })?;
        match receiver.recv_timeout(TIMEOUT) {
            Ok(turn) => Ok(turn?),
            Err(_timeout) => Err(Code::Busy.error(
                "the catalog has been locked for a minute; look for a snapblk process that is stopped",
            )),
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        // Closing would not be enough while a child that is being started has a copy of the descriptor.
        let _ = self.folder.unlock();
    }
}
