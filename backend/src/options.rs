//! The settings with which a disk is served.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The choices that `serve` offers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Options {
    /// Whether the disk refuses writes, and tells the guest so.
    pub read_only: bool,
    /// How long a request may wait for space or for the store before it fails.
    pub io_deadline: Duration,
    /// The longest that the worker looks for more requests before it sleeps.
    pub poll: Duration,
    /// Whether the worker confines itself with Landlock and seccomp.
    pub confined: bool,
    /// The optimizations that are turned off.
    pub without: Vec<Optimization>,
}

impl Options {
    pub(crate) fn uses(&self, optimization: Optimization) -> bool {
        !self.without.contains(&optimization)
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            read_only: false,
            io_deadline: Duration::from_secs(600),
            poll: Duration::from_micros(50),
            confined: true,
            without: Vec::new(),
        }
    }
}

/// An optimization of I/O. Turning one off changes only the speed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Optimization {
    /// Copying through mappings. Without it, every request makes a system call.
    Mapped,
    /// Reading cold blocks with io_uring. Without it, a pool of threads reads them.
    Ring,
    /// Registering the buffer of those reads with io_uring.
    FixedBuffers,
    /// Reading ahead of a sequential reader.
    Readahead,
}
