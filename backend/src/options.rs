//! The settings with which a disk is served.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

/// The choices that `serve` and `mount` offer.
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
    /// Whether writes and flushes wait while the disk's [`crate::LeaseDeadline`] has passed.
    #[serde(default)]
    pub is_leased: bool,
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
            is_leased: false,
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
    /// Giving writes to the write thread while the kernel makes writers wait.
    WriteThread,
}

/// What the kernel may cache of a mounted file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CacheMode {
    /// Nothing: it passes every request on.
    None,
    /// It reads ahead and caches. Each write still reaches us before it completes.
    Read,
    /// It also gathers writes, and passes them on later, or at a sync.
    Writeback,
}

/// How a mounted file appears.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FileOptions {
    /// The user and the group that the file is for, if not us.
    pub for_user: Option<(u32, u32)>,
    /// Whether every user may read it.
    #[serde(default)]
    pub is_shared: bool,
    pub is_read_only: bool,
    /// Whether the contents never change.
    pub is_frozen: bool,
    pub cache: CacheMode,
    /// The time that `stat` shows.
    pub created: SystemTime,
}
