//! Writing: whole blocks go to the overlay, zero blocks only to its map, and partial ones are copied up.

use std::io;

use snapblk_cache::model::block::{BLOCK_BYTES, Block, Extent, index};
use snapblk_cache::model::extents::Content;
use snapblk_cache::sys::sigbus::guarded;
use vm_memory::VolatileSlice;

use super::read::guest_memory;
use super::{Disk, Stop};
use crate::io::{Buffer, Payload, sys};

/// A write makes page-cache folios as large as itself, and on ext4 each later write or fault in a folio walks all of it.
/// At 64 KiB, 4 KiB overwrites during writeback are three times as fast as at 256 KiB, and large first writes 15% slower.
const FOLIO_BLOCKS: u32 = 16;

impl Disk {
    /// Writes `bytes` from a buffer, or without one, zeroes.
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
            let start = Block::containing(offset);
            let whole = Extent {
                start,
                end: Block::containing(end),
            };
            let is_whole = offset == start.offset() && !whole.is_empty();
            let stop = if is_whole {
                whole.end.offset()
            } else {
                (start + 1).offset().min(end)
            };
            let part = from.as_mut().map(|from| from.take(index(stop - offset)));
            match part {
                Some(part) if is_whole => self.write_blocks(whole, part)?,
                None if is_whole => self.zero_blocks(whole)?,
                _ => self.patch(
                    start,
                    index(offset - start.offset())..index(stop - start.offset()),
                    part,
                    fetches,
                )?,
            }
            offset = stop;
        }
        Ok(())
    }

    pub(super) fn discard(&mut self, offset: u64, bytes: u64) -> Result<(), Stop> {
        Ok(self.zero_blocks(Extent {
            start: Block::at_or_after(offset),
            end: Block::containing(offset + bytes),
        })?)
    }

    /// Reads the block, changes part of it, and writes it whole.
    #[inline(never)]
    fn patch(
        &mut self,
        block: Block,
        range: std::ops::Range<usize>,
        from: Option<Payload<'_>>,
        fetches: u8,
    ) -> Result<(), Stop> {
        let mut bytes = [0; BLOCK_BYTES];
        self.read(
            block.offset(),
            Buffer::new(&[VolatileSlice::from(&mut bytes[..])]),
            fetches,
        )?;
        match from {
            Some(from) => {
                guarded(|| from.copy_to((&mut bytes[range]).into())).map_err(guest_memory)?
            }
            None => bytes[range].fill(0),
        }
        Payload::with_bytes(&bytes, |patched| {
            self.write_blocks(Extent::new(block, 1), patched)
        })?;
        Ok(())
    }

    /// Firecracker's guests cannot send discard, so a written block of zeroes counts as one.
    #[inline]
    fn write_blocks(&mut self, mut extent: Extent, mut from: Payload<'_>) -> io::Result<()> {
        while !extent.is_empty() {
            let (zero, blocks) = guarded(|| {
                let mut rest = from;
                let zero = rest.take(BLOCK_BYTES).is_zero_block();
                let differing =
                    (1..extent.blocks()).find(|_| rest.take(BLOCK_BYTES).is_zero_block() != zero);
                (zero, differing.unwrap_or(extent.blocks()))
            })
            .map_err(guest_memory)?;
            let run = Extent::new(extent.start, blocks);
            let part = from.take(run.bytes());
            if zero {
                self.zero_blocks(run)?;
            } else if !self.store_mapped(run, part)? {
                self.write_file(run, part)?;
            }
            extent.start = run.end;
        }
        Ok(())
    }

    /// Blocks that already read as zeroes are left alone, so empty space costs no map.
    fn zero_blocks(&mut self, mut extent: Extent) -> io::Result<()> {
        while !extent.is_empty() {
            let (layer, end) = self.stack.plan(extent);
            if layer.is_some() {
                self.stack.top().0.set(extent.until(end), Content::Zero)?;
            }
            extent.start = end;
        }
        Ok(())
    }

    /// Returns false if the blocks are not worth mapping, or a page failed.
    #[inline]
    fn store_mapped(&mut self, run: Extent, mut from: Payload<'_>) -> io::Result<bool> {
        let flushes = self.stack.flushes;
        let (overlay, source, _) = self.stack.top();
        if overlay.blocks().run(run) != (Some(Content::Data), run.end) {
            return Ok(false);
        }
        let Some(target) = source.windows.writable(&source.file, run, flushes) else {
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

    /// The data goes first: a bit that was set before its block would show a hole after a kill.
    fn write_file(&mut self, run: Extent, mut from: Payload<'_>) -> io::Result<()> {
        let flushes = self.stack.flushes;
        let (overlay, source, budget) = self.stack.top();
        let is_first = overlay.blocks().run(run) != (Some(Content::Data), run.end);
        if let Some(cap) = self.cap.as_mut().filter(|_| is_first) {
            cap.take(&source.file, run.bytes() as u64)?;
        }
        overlay.mark_dirty();
        for piece in run.pieces(FOLIO_BLOCKS) {
            sys::write(&source.file, from.take(piece.bytes()), piece.start.offset())?;
        }
        if is_first {
            overlay.set(run, Content::Data)?;
        }
        source.windows.touched(run, Some(flushes), budget);
        Ok(())
    }
}
