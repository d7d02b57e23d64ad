//! Reads blocks into the page cache in the background, on io_uring or on a pool of threads.

mod pool;
mod read;
mod ring;

use std::fs::File;
use std::sync::Arc;

use self::pool::Pool;
pub use self::read::{BackgroundRead, MAX_READ_BLOCKS, MAX_READS};
pub use self::ring::Ring;
use super::waker::Waker;
use crate::{Optimization, Options};

/// Reads in the background, so that the thread that serves requests never waits for the host's disk.
///
/// It reports no errors. The request that waited reads the blocks again, and learns of them itself.
pub enum BackgroundReader {
    Ring(Box<Ring>),
    Pool(Pool),
}

impl BackgroundReader {
    /// Uses io_uring, or the pool where that is forbidden. `waker` is signalled as reads end.
    pub fn new(options: &Options, waker: &Arc<Waker>) -> Self {
        if options.uses(Optimization::Ring) {
            match Ring::new(waker, options.uses(Optimization::FixedBuffers)) {
                Ok(ring) => return Self::Ring(Box::new(ring)),
                Err(error) => {
                    tracing::info!("io_uring is not available ({error}); cold reads use threads");
                }
            }
        }
        Self::Pool(Pool::new(Arc::clone(waker)))
    }

    /// Queues a read. Returns false if it could not, and then the read never ends.
    pub fn start(&mut self, read: BackgroundRead, file: &Arc<File>) -> bool {
        match self {
            Self::Ring(ring) => ring.start(read, file).is_ok(),
            Self::Pool(pool) => pool.start(read, file),
        }
    }

    /// Submits the queued reads, and calls `on_end` with the slot of each read that has ended.
    #[inline]
    pub fn poll(&mut self, on_end: impl FnMut(u8)) {
        match self {
            Self::Ring(ring) => ring.poll(on_end),
            Self::Pool(pool) => pool.poll(on_end),
        }
    }

    /// Lets go of the files, since their positions are about to change.
    pub fn forget_files(&mut self) {
        if let Self::Ring(ring) = self {
            ring.forget_files();
        }
    }
}
