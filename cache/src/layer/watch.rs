//! Lets a server notice that frames have been evicted, without a lock, a message or a system call.
//!
//! An evicted frame is a hole, which reads as zeroes. So an eviction marks its frames as missing, then changes the
//! map's *nonce*, and only then punches them. A server looks at the nonce after each read. If that is still the one
//! under which it learnt that the blocks had arrived, no hole can have been punched in between.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use vm_memory::Bytes;

use super::arrivals::{Arrivals, NONCE_OFFSET};
use crate::sys::mapping::Mapping;
use crate::sys::sigbus::guarded;

/// One server's view of a layer's map of frames.
#[derive(Debug)]
pub struct FrameWatch {
    arrivals: Arc<Arrivals>,
    header: Mapping,
    nonce: u64,
    /// Whether every frame is known to have arrived under this nonce.
    is_complete: bool,
}

impl FrameWatch {
    /// Starts to watch a map.
    pub fn new(arrivals: Arc<Arrivals>) -> io::Result<Self> {
        let header = Mapping::new(arrivals.file(), 0, NONCE_OFFSET + size_of::<u64>(), false)?;
        let nonce = read_nonce(&header)?;
        let is_complete = arrivals.missing_bytes()? == 0;
        Ok(Self {
            arrivals,
            header,
            nonce,
            is_complete,
        })
    }

    /// The map, unless there is no need to look at it.
    #[inline]
    pub fn arrivals_if_incomplete(&self) -> Option<&Arrivals> {
        (!self.is_complete).then_some(&self.arrivals)
    }

    /// The nonce that was last seen.
    pub fn nonce(&self) -> u64 {
        self.nonce
    }

    /// Whether frames have been evicted since the last call. If so, the caller must discard what it has just read, and
    /// all that it knows of which blocks have arrived.
    #[inline]
    pub fn detect_eviction(&mut self) -> io::Result<bool> {
        // The caller's reads of the data come first.
        fence(Ordering::Acquire);
        let nonce = read_nonce(&self.header)?;
        if nonce == self.nonce {
            return Ok(false);
        }
        self.nonce = nonce;
        self.is_complete = false;
        Ok(true)
    }
}

#[inline]
fn read_nonce(header: &Mapping) -> io::Result<u64> {
    match guarded(|| header.slice().load(NONCE_OFFSET, Ordering::Acquire)) {
        Ok(Ok(nonce)) => Ok(nonce),
        _ => Err(io::Error::other("a layer's map of frames cannot be read")),
    }
}
