//! Writes to a disk's top overlay.
//!
//! A whole block goes to the overlay's data file, and a block of zeroes only to its map. For part
//! of a block, the rest is first read from whichever layer has it.

use std::io;
use std::ops::Range;

use snapblk_cache::model::block::{BLOCK_BYTES, Block, Extent, index};
use snapblk_cache::model::extents::Content;
use snapblk_cache::sys::sigbus::guarded;
use vm_memory::VolatileSlice;

use super::Disk;
use super::request::{Stop, unbacked_buffer};
use super::stack::Top;
use crate::io::{Buffer, Payload, sys};

/// The most blocks in one system call: 64 KiB.
///
/// A write makes page-cache folios as large as itself, and on ext4 each later write or fault in a
/// folio walks all of it. Compared with 256 KiB, this size makes 4 KiB overwrites during writeback
/// three times as fast, and large first writes 15% slower.
const FOLIO_BLOCKS: u32 = 16;

impl Disk {
    /// Writes `bytes` at `offset`. They come from the payload, or are zeroes if there is none.
    #[inline]
    pub(super) fn write(
        &mut self,
        mut offset: u64,
        bytes: u64,
        mut from: Option<Payload<'_>>,
        fetches: u8,
    ) -> Result<(), Stop> {
        let end = offset + bytes;
        while offset < end {
            let block = Block::containing(offset);
            let whole_blocks = Extent {
                start: block,
                end: Block::containing(end),
            };

            if offset == block.offset() && !whole_blocks.is_empty() {
                match &mut from {
                    Some(from) => {
                        let part = from.take(whole_blocks.bytes());
                        self.write_blocks(whole_blocks, part)?;
                    }
                    None => self.zero_blocks(whole_blocks)?,
                }
                offset = whole_blocks.end.offset();
            } else {
                let part_end = end.min((block + 1).offset());
                let range = index(offset - block.offset())..index(part_end - block.offset());
                let part = from.as_mut().map(|from| from.take(range.len()));
                self.write_partial_block(block, range, part, fetches)?;
                offset = part_end;
            }
        }
        Ok(())
    }

    /// Zeroes the blocks that lie wholly within the range.
    pub(super) fn discard(&mut self, offset: u64, bytes: u64) -> io::Result<()> {
        self.zero_blocks(Extent {
            start: Block::at_or_after(offset),
            end: Block::containing(offset + bytes),
        })
    }

    /// Reads the block, changes `range` within it, and writes it whole.
    #[inline(never)]
    fn write_partial_block(
        &mut self,
        block: Block,
        range: Range<usize>,
        from: Option<Payload<'_>>,
        fetches: u8,
    ) -> Result<(), Stop> {
        let mut bytes = [0; BLOCK_BYTES];
        let segments = [VolatileSlice::from(bytes.as_mut_slice())];
        self.read(block.offset(), Buffer::new(&segments), fetches)?;

        let changed = &mut bytes[range];
        match from {
            Some(from) => guarded(|| from.copy_to(changed.into())).map_err(unbacked_buffer)?,
            None => changed.fill(0),
        }

        let extent = Extent::new(block, 1);
        Payload::with_bytes(&bytes, |payload| self.write_blocks(extent, payload))?;
        Ok(())
    }

    /// Writes whole blocks. Firecracker's guests cannot send a discard, so writing a block of
    /// zeroes counts as one.
    #[inline]
    fn write_blocks(&mut self, mut extent: Extent, mut from: Payload<'_>) -> io::Result<()> {
        while !extent.is_empty() {
            let (content, blocks) =
                guarded(|| leading_run(from, extent.blocks())).map_err(unbacked_buffer)?;
            let run = Extent::new(extent.start, blocks);
            let part = from.take(run.bytes());

            match content {
                Content::Zero => self.zero_blocks(run)?,
                Content::Data => {
                    let was_mapped = self.write_mapped(run, part)?;
                    if !was_mapped {
                        self.write_file(run, part)?;
                    }
                }
            }
            extent.start = run.end;
        }
        Ok(())
    }

    /// Blocks that already read as zeroes are left alone, so empty space takes no room in the map.
    fn zero_blocks(&mut self, mut extent: Extent) -> io::Result<()> {
        while !extent.is_empty() {
            let run = self.stack.first_run(extent);
            if run.place.is_some() {
                self.stack.top().overlay.set(run.extent, Content::Zero)?;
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
                let copied = overlay.store_block(block, stream, |slot| part.copy_to(slot))?;
                if copied.is_err() {
                    return Ok(false);
                }
            }
            Ok(true)
        })
    }

    /// Writes blocks by system call.
    fn write_file(&mut self, run: Extent, mut from: Payload<'_>) -> io::Result<()> {
        let Top {
            overlay,
            layer,
            window_budget,
            flush_count,
        } = self.stack.top();
        let has_new_blocks = !overlay.blocks().is_all_data(run);
        if has_new_blocks && let Some(cap) = &mut self.cap {
            cap.reserve(&layer.file, run.bytes() as u64)?;
        }

        overlay.begin_write()?;
        // The data goes first: a bit that was set before its block would show a hole after a kill.
        for piece in run.pieces(FOLIO_BLOCKS) {
            let part = from.take(piece.bytes());
            sys::write(&layer.file, part, piece.start.offset())?;
        }
        if has_new_blocks {
            overlay.set(run, Content::Data)?;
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
