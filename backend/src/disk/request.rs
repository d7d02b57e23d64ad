//! A request to a disk: what it asks for, why an attempt at it can stop, and how it ends.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use snapblk_cache::model::block::Block;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::sys::sigbus::Fault;

use crate::io::{BlockWrite, Buffer, Payload};
use crate::lease::Lapse;

/// What a request asks for. Offsets and lengths are in bytes.
#[derive(Clone, Copy, Debug)]
pub enum Op<'a> {
    Read {
        offset: u64,
        into: Buffer<'a>,
    },
    Write {
        offset: u64,
        from: Payload<'a>,
    },
    WriteZeroes {
        offset: u64,
        bytes: u64,
    },
    /// Zeroes the whole blocks in the range, and leaves its edges alone.
    Discard {
        offset: u64,
        bytes: u64,
    },
    Flush(Scope),
}

/// Which overlays a flush covers. The wider scope compares as greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    /// Those that were swapped out, so that they can be sealed.
    SwappedOut,
    /// Those and the top one. A guest's flush must also cover the writes that a swap has moved
    /// down a layer.
    Everything,
}

/// A request's identity, and its history across attempts.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    /// The caller's name for the request.
    pub tag: u32,
    /// How often it has waited for cold blocks.
    pub(super) fetches: u8,
    /// When it first had to wait for space or for the store.
    pub(super) held_since: Option<Instant>,
    /// How many of its first bytes a write has written.
    pub(super) written_bytes: u64,
    /// The disk's count of swaps when it wrote them.
    pub(super) swap_count: u64,
}

impl Ticket {
    /// The ticket for a request's first attempt.
    #[inline]
    pub fn new(tag: u32) -> Self {
        Self {
            tag,
            fetches: 0,
            held_since: None,
            written_bytes: 0,
            swap_count: 0,
        }
    }

    #[inline]
    pub(super) fn note_written(&mut self, bytes: u64, swap_count: u64) {
        self.written_bytes = bytes;
        self.swap_count = swap_count;
    }
}

/// How a request ended. The error is shared, because one flush serves many requests.
pub type Outcome = Result<(), Arc<io::Error>>;

/// What to do next with a parked request.
#[derive(Debug)]
pub enum Wakeup {
    /// Submit it again, with this ticket.
    Retry(Ticket),
    /// The request with this tag has ended.
    Done(u32, Outcome),
}

impl Wakeup {
    /// The tag of the request that it is about.
    #[inline]
    pub fn tag(&self) -> u32 {
        match self {
            Self::Retry(ticket) => ticket.tag,
            Self::Done(tag, _) => *tag,
        }
    }
}

/// Why an attempt stopped.
pub enum Stop {
    /// This block of the layer at this position is being read into memory in the background.
    Cold {
        position: u8,
        block: Block,
    },
    /// A frame of this layer has not arrived from the store.
    Missing(LayerId),
    /// It is a write, and writes are paused.
    Paused,
    /// It is a write or a flush, and the disk's lease has run out.
    NoLease(Lapse),
    /// It is a long write, and others must have their turn before it goes on.
    TurnIsOver,
    /// It is a write, and this part of it is for the write thread.
    Offloaded(Box<BlockWrite>),
    /// The write thread has some of its blocks, or has no room for its write.
    Locked,
    Io(io::Error),
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

/// The error for a fault in the memory that came with a request.
#[cold]
pub fn unbacked_buffer(_: Fault) -> io::Error {
    io::Error::other("the request's buffer is not backed by memory")
}
