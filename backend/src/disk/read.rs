//! Reading: one copy or one system call for each run of blocks that one layer serves.

use std::io;

use snapblk_cache::model::block::{Block, Extent, index};
use snapblk_cache::sys::sigbus::{Fault, guarded};
use vm_memory::VolatileSlice;

use super::{Disk, Stop};
use crate::io::{Buffer, sys};

/// After this many waits, a request reads on the queue thread. So it ends even if its blocks are
/// evicted as fast as they arrive, and it learns of an error that the background read swallowed.
const MAX_FETCHES: u8 = 4;

impl Disk {
    #[inline]
    pub(super) fn read(
        &mut self,
        mut offset: u64,
        mut into: Buffer<'_>,
        fetches: u8,
    ) -> Result<(), Stop> {
        let whole = Extent::covering(offset, into.len() as u64);
        let (mut cold, mut missing, mut all_mapped) = (None, None, true);
        while into.len() > 0 {
            let start = Block::containing(offset);
            let (layer, end) = self.stack.plan(whole.from(start));
            let (run, part) = (
                Extent { start, end },
                into.take(index(end.offset() - offset)),
            );
            match layer {
                None => guarded(|| part.zero()).map_err(guest_memory)?,
                Some(layer) if self.stack.has_failed(layer) => {
                    return Err(io::Error::other(
                        "its blocks may have been lost when a sync failed",
                    )
                    .into());
                }
                Some(layer) if self.read_mapped(layer, run, offset, part) => {}
                Some(layer) => {
                    all_mapped = false;
                    // The later runs are asked for too, so that they arrive side by side.
                    if !self.has_arrived(layer, run)? {
                        missing = Some(Stop::Missing(self.stack.sources[usize::from(layer)].id));
                    } else if !self.read_file(layer, run, offset, part, fetches)? {
                        cold = Some(Stop::Cold(layer, self.fetcher.want(layer, run)));
                    }
                }
            }
            offset = end.offset();
        }
        let stop = missing.or(cold);
        if !all_mapped && fetches == 0 {
            self.read_ahead(whole, stop.is_some());
        }
        stop.map_or(Ok(()), Err)
    }

    /// The bytes of a read where they lie, if they are in memory and in one piece. Only the kernel may touch them.
    #[inline]
    pub fn lend(&mut self, offset: u64, bytes: usize) -> Option<VolatileSlice<'_>> {
        let whole = Extent::covering(offset, bytes as u64);
        let (layer, end) = self.stack.plan(whole);
        let layer = layer.filter(|&layer| end == whole.end && !self.stack.has_failed(layer))?;
        let source = &mut self.stack.sources[usize::from(layer)];
        let blocks = source
            .windows
            .readable(&source.file, source.is_overlay, whole)?;
        blocks
            .subslice(index(offset - whole.start.offset()), bytes)
            .ok()
    }

    /// Notes that the block at `offset` is about to be copied. Told of a whole batch, the CPU waits for memory
    /// once, and not once for each request.
    #[inline]
    pub fn expect(&mut self, offset: u64) {
        if offset < self.stack.size_bytes
            && let Some(bytes) = self.lend(offset, 1)
        {
            snapblk_cache::sys::copy::prefetch(bytes);
        }
    }

    /// Whether the layer's file holds these blocks yet. If not, their frames are asked for.
    #[inline]
    fn has_arrived(&mut self, layer: u8, run: Extent) -> io::Result<bool> {
        let source = &self.stack.sources[usize::from(layer)];
        source.arrivals.as_ref().map_or(Ok(true), |arrivals| {
            self.misses.has_or_ask(source.id, arrivals, run)
        })
    }

    /// After a fault, the system call says which side failed and why.
    #[inline]
    fn read_mapped(&mut self, layer: u8, run: Extent, offset: u64, into: Buffer<'_>) -> bool {
        let source = &mut self.stack.sources[usize::from(layer)];
        let mapped = source
            .windows
            .readable(&source.file, source.is_overlay, run);
        let bytes =
            mapped.and_then(|blocks| blocks.offset(index(offset - run.start.offset())).ok());
        bytes.is_some_and(|bytes| guarded(|| into.copy_from(bytes)).is_ok())
    }

    /// Returns false if the blocks are not in memory.
    fn read_file(
        &mut self,
        layer: u8,
        run: Extent,
        offset: u64,
        into: Buffer<'_>,
        fetches: u8,
    ) -> Result<bool, Stop> {
        let source = &mut self.stack.sources[usize::from(layer)];
        // Trying a cold block starts a read of its own, one call to the device for each request.
        // While others are waiting, this one is likely cold too, and does better to join their batch.
        // A longer run is more likely part of a walk, which has been read ahead of.
        if fetches == 0 && run.blocks() == 1 && self.fetcher.has_waiters() {
            return Ok(false);
        }
        match (fetches < MAX_FETCHES).then(|| sys::read_cached(&source.file, into, offset)) {
            Some(Ok(true)) => {}
            Some(Ok(false)) => return Ok(false),
            // Some filesystems cannot tell what is cached. One wait makes it likely.
            Some(Err(error)) if error.kind() == io::ErrorKind::Unsupported && fetches == 0 => {
                return Ok(false);
            }
            _ => sys::read(&source.file, into, offset)?,
        }
        source.windows.touched(run, None, &mut self.stack.budget);
        if !source.is_overlay {
            self.meters.add_to_trail(run);
        }
        Ok(true)
    }

    fn read_ahead(&mut self, read: Extent, cold: bool) {
        let Some(mut ahead) = self
            .readahead
            .as_mut()
            .and_then(|streams| streams.observe(read, cold))
        else {
            return;
        };
        ahead = ahead.until(Block::at_or_after(self.stack.size_bytes));
        while !ahead.is_empty() {
            let (layer, end) = self.stack.plan(ahead);
            if let Some(layer) = layer
                && self.has_arrived(layer, ahead.until(end)).unwrap_or(false)
            {
                self.fetcher.want(layer, ahead.until(end));
            }
            ahead.start = end;
        }
    }
}

#[cold]
pub(super) fn guest_memory(_: Fault) -> io::Error {
    io::Error::other("the request's buffer is not backed by memory")
}
