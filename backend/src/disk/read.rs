//! Reads from a disk, with one copy or one system call for each run that one layer serves.

use std::fs::File;
use std::io;

use snapblk_cache::layer::FrameWatch;
use snapblk_cache::model::block::{Block, Extent, index};
use snapblk_cache::sys::prefetch::Upcoming;
use snapblk_cache::sys::sigbus::guarded;

use super::Disk;
use super::request::{Stop, unbacked_buffer};
use crate::io::{Buffer, sys};

/// After this many waits for cold blocks, a request reads them synchronously. So it ends
/// even if its blocks are evicted as fast as they arrive, and it learns of any error that the
/// background read ignored.
const MAX_FETCHES: u8 = 4;

impl Disk {
    /// Fills `into` from `offset`.
    ///
    /// A run that is not ready does not end the attempt. The later runs are asked for too, so that
    /// they all arrive side by side.
    #[inline]
    pub(super) fn read(
        &mut self,
        mut offset: u64,
        mut into: Buffer<'_>,
        fetches: u8,
    ) -> Result<(), Stop> {
        let whole = Extent::covering(offset, into.len() as u64);
        let mut cold = None;
        let mut missing = None;
        let mut was_all_mapped = true;

        while into.len() > 0 {
            let run = self
                .stack
                .first_run(whole.starting_at(Block::containing(offset)));
            let run_end = run.extent.end.offset();
            let rest = into;
            let part = into.take(index(run_end - offset));

            if let Some(place) = run.place {
                let position = place.position;
                if self.stack.has_failed(position) {
                    return Err(lost_in_failed_sync());
                }
                let in_layer = place.extent(run.extent);
                let layer_offset = place.start.offset() + (offset - run.extent.start.offset());
                let was_mapped = self.read_mapped(position, in_layer, layer_offset, part);
                if !was_mapped {
                    was_all_mapped = false;
                    if !self.check_or_request_frames(position, in_layer)? {
                        missing = Some(Stop::Missing(self.stack.layer(position).id));
                    } else if !self.read_file(position, in_layer, layer_offset, part, fetches)? {
                        let block = self.fetcher.fetch(position, in_layer);
                        cold = Some(Stop::Cold { position, block });
                    } else if !self.stack.layer(position).is_overlay {
                        self.meters.add_to_trail(run.extent);
                    }
                }
                if self.stack.layer_mut(position).detect_frame_eviction()? {
                    self.misses.forget_requests();
                    into = rest;
                    continue;
                }
            } else {
                guarded(|| part.zero()).map_err(unbacked_buffer)?;
            }
            offset = run_end;
        }

        // The store is slower than the host's disk, so a missing frame is the thing to wait for.
        let stop = missing.or(cold);
        if was_all_mapped {
            if let Some(readahead) = &mut self.readahead {
                readahead.observe_cached(whole);
            }
        } else if fetches == 0 {
            self.read_ahead(whole, stop.is_some());
        }
        match stop {
            Some(stop) => Err(stop),
            None => Ok(()),
        }
    }

    /// These bytes of the disk, for a prefetch. That is nothing unless they are in memory and in one piece.
    #[inline]
    pub fn upcoming(&mut self, offset: u64, bytes: u64) -> Upcoming {
        self.try_upcoming(offset, bytes)
            .unwrap_or(Upcoming::NOTHING)
    }

    #[inline]
    fn try_upcoming(&mut self, offset: u64, bytes: u64) -> Option<Upcoming> {
        if bytes == 0 || self.check_range(offset, bytes).is_err() {
            return None;
        }
        let whole = Extent::covering(offset, bytes);
        let run = self.stack.first_run(whole);
        let place = run.place?;
        if run.extent.end != whole.end {
            return None;
        }
        let layer = self.stack.layer_mut(place.position);
        let blocks = layer.mapped(place.extent(whole))?;
        let skip = index(offset - whole.start.offset());
        blocks.subslice(skip, index(bytes)).ok().map(Upcoming::from)
    }

    /// Whether the layer's file holds these blocks yet. If not, asks for their frames.
    #[inline]
    fn check_or_request_frames(&mut self, position: u8, run: Extent) -> io::Result<bool> {
        let layer = self.stack.layer(position);
        let frames = layer.frames.as_ref();
        match frames.and_then(FrameWatch::arrivals_if_incomplete) {
            Some(arrivals) => self.misses.check_or_request(layer.id, arrivals, run),
            None => Ok(true),
        }
    }

    /// Copies from the layer's mapping. Returns false if the blocks are not known to be in memory,
    /// or if a page failed. The system call that follows then says which side failed, and why.
    #[inline]
    fn read_mapped(&mut self, position: u8, run: Extent, offset: u64, into: Buffer<'_>) -> bool {
        let Some(blocks) = self.stack.layer_mut(position).mapped(run) else {
            return false;
        };
        let Ok(bytes) = blocks.offset(index(offset - run.start.offset())) else {
            return false;
        };
        guarded(|| into.copy_from(bytes)).is_ok()
    }

    /// Reads by system call. Returns false if the blocks should be fetched in the background first.
    fn read_file(
        &mut self,
        position: u8,
        run: Extent,
        offset: u64,
        into: Buffer<'_>,
        fetches: u8,
    ) -> io::Result<bool> {
        // Trying a cold block starts a read of its own, so the host's disk gets one call for each
        // request. While others are waiting, this block is likely to be cold too, and does better
        // to join their batch. A longer run is more likely part of a sequential read, whose blocks
        // have been read ahead.
        if fetches == 0 && run.blocks() == 1 && self.fetcher.has_waiters() {
            return Ok(false);
        }

        let layer = &mut self.stack.layers[usize::from(position)];
        if !read_unless_cold(&layer.file, into, offset, fetches)? {
            return Ok(false);
        }
        layer.windows.note_read(run, &mut self.stack.window_budget);

        Ok(true)
    }

    /// Fetches the blocks after `read`, if it is part of a sequential read.
    fn read_ahead(&mut self, read: Extent, was_cold: bool) {
        let Some(readahead) = &mut self.readahead else {
            return;
        };
        let Some(wanted) = readahead.observe(read, was_cold) else {
            return;
        };

        let mut rest = wanted.until(Block::at_or_after(self.stack.size_bytes));
        while !rest.is_empty() {
            let run = self.stack.first_run(rest);
            // An error can be skipped here. It comes up again if a request reads these blocks.
            if let Some(place) = run.place
                && let in_layer = place.extent(run.extent)
                && let Ok(true) = self.check_or_request_frames(place.position, in_layer)
            {
                self.fetcher.fetch(place.position, in_layer);
            }
            rest.start = run.extent.end;
        }
    }
}

/// Fills `into`, or returns false if that would mean waiting for the host's disk. A request that
/// has been parked [`MAX_FETCHES`] times does wait.
fn read_unless_cold(file: &File, into: Buffer<'_>, offset: u64, fetches: u8) -> io::Result<bool> {
    if fetches < MAX_FETCHES {
        match sys::read_cached(file, into, offset) {
            Ok(was_cached) => return Ok(was_cached),
            // Some filesystems cannot tell what is cached. After one fetch, the blocks likely are.
            Err(error) if error.kind() == io::ErrorKind::Unsupported && fetches == 0 => {
                return Ok(false);
            }
            // If the error is real, the plain read reports it too.
            Err(_) => {}
        }
    }
    sys::read(file, into, offset)?;
    Ok(true)
}

#[cold]
fn lost_in_failed_sync() -> Stop {
    Stop::Io(io::Error::other(
        "its blocks may have been lost when a sync failed",
    ))
}
