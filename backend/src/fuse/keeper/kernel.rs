//! Lends the kernel's connection to one worker after another.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use snapblk_cache::Result;

use crate::Options;
use crate::fuse::connection::KernelConnection;
use crate::keeper::{Connection, Opening};
use crate::options::FileOptions;
use crate::worker::protocol::Command;

pub struct Kernel {
    pub connection: KernelConnection,
    pub inflight: File,
    pub file: FileOptions,
    /// The size that the worker serves.
    pub size_bytes: u64,
}

/// A worker reads and writes the keeper's own descriptor, so there is nothing to set up or to replay.
impl Connection for Kernel {
    type Handover = ();

    const TAKES_REVISION_0: bool = false;

    fn open_for_worker(&self, options: Options) -> Result<(Opening, ())> {
        let opening = Opening {
            command: Command::StartMount {
                file: self.file,
                options,
            },
            connection: self.connection.as_fd().try_clone_to_owned()?,
            inflight: self.inflight.try_clone()?.into(),
        };
        Ok((opening, ()))
    }

    fn prepare(&self, (): &()) -> io::Result<()> {
        Ok(())
    }

    fn switch_to(&mut self, (): ()) -> io::Result<()> {
        Ok(())
    }

    fn forget_worker(&mut self) {}

    fn set_size(&mut self, size_bytes: u64) {
        self.size_bytes = size_bytes;
    }
}
