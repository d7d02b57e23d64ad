//! How a disk is served.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The choices that `serve` offers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Options {
    /// Refuse writes, and tell the guest so.
    pub read_only: bool,
    /// How long a request may wait for space or for the store before it fails.
    pub io_deadline: Duration,
    /// The longest that the worker looks for more requests before it sleeps.
    pub poll: Duration,
    /// Whether the worker gives up paths and system calls.
    pub confined: bool,
    /// Ways that are turned off.
    pub without: Vec<Way>,
}

impl Options {
    pub(crate) fn uses(&self, way: Way) -> bool {
        !self.without.contains(&way)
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

/// A way to speed up I/O. Turning one off changes no behaviour.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Way {
    /// Copies through mappings. Without it, every request makes a system call.
    Mapped,
    /// io_uring for cold reads. Without it, a pool of threads does them.
    Ring,
    /// Buffers that are registered with the ring.
    FixedBuffers,
    /// Reading ahead of a sequential reader.
    Readahead,
}
