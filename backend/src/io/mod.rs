//! The ways that bytes move: through mappings, by system call, on io_uring, or on a pool of threads.

mod buffer;
mod mapped;
mod pool;
mod ring;
pub mod sys;
mod waker;

use std::fs::File;
use std::sync::Arc;

use snapblk_cache::model::block::Extent;

pub use self::buffer::Buffer;
pub use self::mapped::{Budget, Windows};
use self::pool::Pool;
pub use self::ring::Ring;
pub use self::sys::Payload;
pub use self::waker::Waker;
use crate::{Options, Way};

/// The most blocks in one background read.
pub const MAX_READ_BLOCKS: u32 = 64;
/// The most background reads at a time.
pub const MAX_READS: u8 = 128;

/// A read whose only purpose is to bring blocks into the page cache.
#[derive(Clone, Copy, Debug)]
pub struct Read {
    /// Comes back when the read ends. Below [`MAX_READS`], and unique among the reads in flight.
    pub slot: u8,
    /// The file's position in the stack.
    pub layer: u8,
    /// At most [`MAX_READ_BLOCKS`].
    pub extent: Extent,
}

/// Reads in the background, so that the queue thread never waits on the device.
///
/// It reports no errors: the request that waited reads again, and learns of them itself.
pub enum Engine {
    Ring(Box<Ring>),
    Pool(Pool),
}

impl Engine {
    /// The ring, or the pool where io_uring is forbidden. `waker` is signalled as reads end.
    pub fn new(options: &Options, waker: &Arc<Waker>) -> Self {
        if options.uses(Way::Ring) {
            match Ring::new(waker, options.uses(Way::FixedBuffers)) {
                Ok(ring) => return Self::Ring(Box::new(ring)),
                Err(error) => {
                    tracing::info!("io_uring is not available ({error}); cold reads use threads")
                }
            }
        }
        Self::Pool(Pool::new(Arc::clone(waker)))
    }

    /// Queues a read. Returns false if it could not, and then the read never ends.
    pub fn start(&mut self, read: Read, file: &Arc<File>) -> bool {
        match self {
            Self::Ring(ring) => ring.start(read, file),
            Self::Pool(pool) => pool.start(read, file),
        }
    }

    /// Sends the queued reads on their way, and calls `ended` with the slot of each that has ended.
    #[inline]
    pub fn poll(&mut self, ended: impl FnMut(u8)) {
        match self {
            Self::Ring(ring) => ring.poll(ended),
            Self::Pool(pool) => pool.poll(ended),
        }
    }

    /// Lets go of the files, since their positions are about to change.
    pub fn forget_files(&mut self) {
        if let Self::Ring(ring) = self {
            ring.forget_files();
        }
    }
}
