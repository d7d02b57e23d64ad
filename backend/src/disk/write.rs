//! Writes to a disk's top overlay.
//!
//! A whole block goes to the overlay's data file, and a block of zeroes only to its map. For part
//! of a block, the rest is first read from whichever layer has it.
//!
//! A write goes in *steps*, each for a run of blocks that are treated alike. It can be parked after any step, and
//! its ticket then says where it goes on.

use std::io;
use std::ops::Range;
use std::time::Instant;

use snapblk_cache::layer::overlay::Overlay;
use snapblk_cache::model::block::{BLOCK_BYTES, Block, Extent, index};
use snapblk_cache::model::extents::Content;
use snapblk_cache::sys::sigbus::guarded;
use vm_memory::VolatileSlice;

use super::Disk;
use super::offload::EndedWrite;
use super::request::{Stop, Ticket, Wakeup, unbacked_buffer};
use super::stack::Top;
use crate::io::{BlockWrite, Buffer, Payload, sys};

/// The most blocks of data in one step: 1 MiB.
const MAX_STEP_BLOCKS: u32 = 256;

/// How some blocks have been written.
enum Way {
    /// In the map or through a mapping, which is quick.
    InMemory,
    SystemCall,
    /// They have only been copied, for the write thread.
    Later(BlockWrite),
}

impl Disk {
    /// Writes `bytes` at `offset`, less what the ticket has written already. They come from the payload, or are
    /// zeroes if there is none.
    #[inline]
    pub(super) fn write(
        &mut self,
        offset: u64,
        bytes: u64,
        mut from: Option<Payload<'_>>,
        ticket: &mut Ticket,
    ) -> Result<(), Stop> {
        // A guest can shorten its request between two attempts.
        let mut done = self.written_bytes(ticket).min(bytes);
        from = from.map(|from| from.after(index(done)));
        let mut slow_bytes = 0;
        self.offload.check_unlocked(offset + done, bytes - done)?;

        while done < bytes {
            if slow_bytes >= self.turn_bytes {
                ticket.note_written(done, self.swap_count);
                return Err(Stop::TurnIsOver);
            }
            let rest = offset + done..offset + bytes;
            let (step_bytes, way) = self.write_step(rest, from, ticket.fetches)?;
            from = from.map(|from| from.after(index(step_bytes)));
            done += step_bytes;
            match way {
                Way::InMemory => {}
                Way::SystemCall => slow_bytes += step_bytes,
                Way::Later(write) => {
                    ticket.note_written(done, self.swap_count);
                    return Err(Stop::Offloaded(Box::new(write)));
                }
            }
        }
        Ok(())
    }

    /// Writes the start of a range of the disk, and returns how many bytes that was.
    #[inline]
    fn write_step(
        &mut self,
        range: Range<u64>,
        from: Option<Payload<'_>>,
        fetches: u8,
    ) -> Result<(u64, Way), Stop> {
        let block = Block::containing(range.start);
        let whole_blocks = Extent {
            start: block,
            end: Block::containing(range.end),
        };

        if range.start != block.offset() || whole_blocks.is_empty() {
            let end = range.end.min((block + 1).offset());
            let in_block = index(range.start - block.offset())..index(end - block.offset());
            let way = self.write_partial_block(block, in_block, from, fetches)?;
            return Ok((end - range.start, way));
        }

        let (run, way) = match from {
            Some(from) => self.write_leading_run(whole_blocks, from)?,
            None => {
                self.zero_blocks(whole_blocks)?;
                (whole_blocks, Way::InMemory)
            }
        };
        Ok((run.bytes() as u64, way))
    }

    /// Zeroes the blocks that lie wholly within the range.
    pub(super) fn discard(&mut self, offset: u64, bytes: u64) -> Result<(), Stop> {
        self.offload.check_unlocked(offset, bytes)?;
        Ok(self.zero_blocks(Extent {
            start: Block::at_or_after(offset),
            end: Block::containing(offset + bytes),
        })?)
    }

    /// Reads the block, changes `range` within it, and writes it whole.
    #[inline(never)]
    fn write_partial_block(
        &mut self,
        block: Block,
        range: Range<usize>,
        from: Option<Payload<'_>>,
        fetches: u8,
    ) -> Result<Way, Stop> {
        let mut bytes = [0; BLOCK_BYTES];
        let segments = [VolatileSlice::from(bytes.as_mut_slice())];
        self.read(block.offset(), Buffer::new(&segments), fetches)?;

        let changed = &mut bytes[range];
        match from {
            Some(mut from) => {
                let part = from.take(changed.len());
                guarded(|| part.copy_to(changed.into())).map_err(unbacked_buffer)?;
            }
            None => changed.fill(0),
        }

        let extent = Extent::new(block, 1);
        let (_, way) =
            Payload::with_bytes(&bytes, |payload| self.write_leading_run(extent, payload))?;
        Ok(way)
    }

    /// Writes as many of the first blocks of `extent` as go the same way, and returns those. Firecracker's
    /// guests cannot send a discard, so writing a block of zeroes counts as one.
    #[inline]
    fn write_leading_run(
        &mut self,
        extent: Extent,
        mut from: Payload<'_>,
    ) -> Result<(Extent, Way), Stop> {
        let is_congested = self.congestion.is_on();
        let mut blocks = extent.blocks().min(MAX_STEP_BLOCKS);
        if blocks > 1
            && !is_congested
            && !self
                .stack
                .top()
                .overlay
                .blocks()
                .is_all_data(Extent::new(extent.start, 1))
        {
            // These will take a system call, so there is no need to look past this turn.
            blocks = blocks.min(self.turn_blocks());
        }
        let (content, blocks) = guarded(|| leading_run(from, blocks)).map_err(unbacked_buffer)?;
        let run = Extent::new(extent.start, blocks);
        let part = from.take(run.bytes());

        if content == Content::Zero {
            self.zero_blocks(run)?;
            return Ok((run, Way::InMemory));
        }
        // The kernel would also make a store to a mapping wait.
        if is_congested {
            return Ok((run, Way::Later(self.copy_for_later(run, part)?)));
        }
        if self.write_mapped(run, part)? {
            return Ok((run, Way::InMemory));
        }
        let run = Extent::new(run.start, blocks.min(self.turn_blocks()));
        self.write_file(run, part)?;
        Ok((run, Way::SystemCall))
    }

    #[inline]
    fn turn_blocks(&self) -> u32 {
        u32::try_from(self.turn_bytes / BLOCK_BYTES as u64).unwrap_or(u32::MAX)
    }

    /// Blocks that already read as zeroes are left alone, so empty space takes no room in the map.
    fn zero_blocks(&mut self, mut extent: Extent) -> io::Result<()> {
        while !extent.is_empty() {
            let run = self.stack.first_run(extent);
            if run.place.is_some() {
                let Top { overlay, layer, .. } = self.stack.top();
                overlay.set(run.extent, Content::Zero)?;
                self.written_overlay = Some(layer.id);
            }
            extent.start = run.extent.end;
        }
        Ok(())
    }

    /// Overwrites blocks through the overlay's mapping. Returns false if they are not worth
    /// mapping, or if a page failed. They must then be written by system call.
    #[inline]
    fn write_mapped(&mut self, run: Extent, mut from: Payload<'_>) -> io::Result<bool> {
        let Top {
            overlay,
            layer,
            flush_count,
            ..
        } = self.stack.top();
        if !overlay.blocks().is_all_data(run) {
            return Ok(false);
        }
        let Some(target) = layer.windows.writable(&layer.file, run, flush_count) else {
            return Ok(false);
        };

        target.stream(|stream| {
            for block in (run.start.0..run.end.0).map(Block) {
                let part = from.take(BLOCK_BYTES);
                stream.set_following(from.upcoming());
                let copied = overlay.store_block(block, stream, |slot| part.copy_to(slot))?;
                if copied.is_err() {
                    return Ok(false);
                }
            }
            Ok(true)
        })
    }

    /// Writes blocks by system call.
    fn write_file(&mut self, run: Extent, from: Payload<'_>) -> io::Result<()> {
        self.prepare_file(run)?;
        let began = Instant::now();
        sys::write_blocks(&self.stack.top().layer.file, from, run)?;
        self.congestion.note_write(run.bytes(), began.elapsed());
        self.note_written(run)
    }

    /// The write thread gets a copy, so that a parked request holds no reference to the guest's memory.
    #[cold]
    fn copy_for_later(&mut self, extent: Extent, from: Payload<'_>) -> Result<BlockWrite, Stop> {
        if !self.offload.has_room() {
            return Err(Stop::Locked);
        }
        let mut bytes = vec![0; extent.bytes()];
        guarded(|| from.copy_to(bytes.as_mut_slice().into())).map_err(unbacked_buffer)?;
        self.prepare_file(extent)?;
        Ok(BlockWrite { extent, bytes })
    }

    /// Takes a write back from the write thread. Returns `None` if its request is now held for space.
    pub(super) fn finish_offloaded(&mut self, write: EndedWrite) -> Option<Wakeup> {
        let EndedWrite {
            overlay,
            is_stale,
            extent,
            ticket,
            written,
        } = write;
        self.congestion.note_write(extent.bytes(), written.took);

        // A flush may have been captured since the write was queued.
        let marked_dirty = self
            .stack
            .find_overlay(overlay)
            .map_or(Ok(()), Overlay::begin_write);
        let mut result = marked_dirty.and(written.result);
        if result.is_ok() && !is_stale {
            result = self.note_written(extent);
        }

        match result {
            Ok(()) => Some(Wakeup::Retry(ticket)),
            Err(error) => {
                let outcome = self.park_or_fail(ticket, Stop::Io(error))?;
                Some(Wakeup::Done(ticket.tag, outcome))
            }
        }
    }

    /// Call this before blocks are written to the overlay's data file.
    #[inline]
    fn prepare_file(&mut self, run: Extent) -> io::Result<()> {
        let Top { overlay, layer, .. } = self.stack.top();
        if let Some(cap) = &mut self.cap
            && !overlay.blocks().is_all_data(run)
        {
            cap.reserve(
                &layer.file,
                run.bytes() as u64,
                self.offload.pending_bytes(),
            )?;
        }
        overlay.begin_write()
    }

    /// Call this once the blocks are in the data file. The data goes first: a bit that was set before its block
    /// would show a hole after a kill.
    #[inline]
    fn note_written(&mut self, run: Extent) -> io::Result<()> {
        let Top {
            overlay,
            layer,
            window_budget,
            flush_count,
        } = self.stack.top();
        if !overlay.blocks().is_all_data(run) {
            overlay.set(run, Content::Data)?;
            self.written_overlay = Some(layer.id);
        }
        layer.windows.note_written(run, flush_count, window_budget);
        Ok(())
    }
}

/// Whether the first block of `payload` is data or zeroes, and how many of its `blocks` in a row
/// are the same. Call this under a guard.
#[inline]
fn leading_run(mut payload: Payload<'_>, blocks: u32) -> (Content, u32) {
    let is_zero = payload.take(BLOCK_BYTES).is_zero_block();
    let mut same = 1;
    while same < blocks {
        let next = payload.take(BLOCK_BYTES);
        if next.is_zero_block() != is_zero {
            break;
        }
        same += 1;
    }

    let content = if is_zero {
        Content::Zero
    } else {
        Content::Data
    };
    (content, same)
}
