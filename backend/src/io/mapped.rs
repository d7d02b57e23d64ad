//! Windows onto a layer's data file, and which of their blocks are known to be in memory.
//!
//! The knowledge comes from our own system calls, and can be stale. That costs a wait in a page
//! fault, never a wrong byte.

use std::fs::File;

use snapblk_cache::model::block::{BLOCK_BYTES, Block, Extent};
use snapblk_cache::sys::copy::StreamTarget;
use snapblk_cache::sys::mapping::Mapping;
use vm_memory::VolatileSlice;

/// 256 MiB.
const WINDOW_BLOCKS: u32 = 1 << 16;
/// 64 GiB of mappings, which cost at most 128 MiB of page tables. Past them, system calls do the work.
const MAX_WINDOWS: usize = 256;

/// How many more windows a disk may open.
#[derive(Debug)]
pub struct Budget(usize);

impl Budget {
    /// What is left beside the windows that are open.
    pub fn left<'a>(enabled: bool, open: impl Iterator<Item = &'a Windows>) -> Self {
        let open: usize = open.map(|windows| windows.0.iter().flatten().count()).sum();
        Self(if enabled {
            MAX_WINDOWS.saturating_sub(open)
        } else {
            0
        })
    }
}

#[derive(Debug)]
struct Bits([u64; WINDOW_BLOCKS as usize / 64]);

impl Bits {
    const NONE: Self = Self([0; _]);

    /// Each word that the blocks of one window touch, with their bits in it.
    #[inline]
    fn masks(extent: Extent) -> impl Iterator<Item = (usize, u64)> {
        let first = extent.start.0 % WINDOW_BLOCKS;
        let last = first + extent.blocks() - 1;
        (first / 64..last / 64 + 1).map(move |word| {
            let low = if word == first / 64 {
                u64::MAX << (first % 64)
            } else {
                u64::MAX
            };
            let high = if word == last / 64 {
                u64::MAX >> (63 - last % 64)
            } else {
                u64::MAX
            };
            (word as usize, low & high)
        })
    }

    #[inline]
    fn all(&self, extent: Extent) -> bool {
        Self::masks(extent)
            .all(|(word, mask)| self.0.get(word).is_some_and(|bits| bits & mask == mask))
    }

    fn set(&mut self, extent: Extent) {
        Self::masks(extent).for_each(|(word, mask)| self.0[word] |= mask);
    }
}

#[derive(Debug)]
struct Window {
    mapping: Option<Mapping>,
    /// Blocks that we have read or written.
    warm: Bits,
    /// Blocks that we have written since the flush numbered `flushes`.
    written: Bits,
    flushes: u64,
}

/// The windows of one file.
#[derive(Debug, Default)]
pub struct Windows(Vec<Option<Box<Window>>>);

impl Windows {
    /// The mapping of `extent`, if all of it is believed to be in memory.
    #[inline]
    pub fn readable(
        &mut self,
        file: &File,
        writable: bool,
        extent: Extent,
    ) -> Option<VolatileSlice<'_>> {
        let window = self
            .window(extent.start)
            .filter(|window| window.warm.all(extent))?;
        window.slice(file, writable, extent)
    }

    /// The mapping of `extent`, if all of it was written since the last flush.
    ///
    /// After a flush the first store to a page faults, which costs more than the system call, and
    /// dirties its whole folio. So only a block that is written again and again is worth mapping.
    #[inline]
    pub fn writable(
        &mut self,
        file: &File,
        extent: Extent,
        flushes: u64,
    ) -> Option<StreamTarget<'_>> {
        let window = self
            .window(extent.start)
            .filter(|window| window.flushes == flushes && window.written.all(extent))?;
        let offset = (extent.start.0 % WINDOW_BLOCKS) as usize * BLOCK_BYTES;
        StreamTarget::new(window.map(file, true, extent)?, offset, extent.bytes())
    }

    /// Notes that `extent` was just read by system call, or with `flushes`, written.
    pub fn touched(&mut self, mut extent: Extent, flushes: Option<u64>, budget: &mut Budget) {
        while !extent.is_empty() {
            let number = extent.start.0 / WINDOW_BLOCKS;
            let part = extent.until(Block((number + 1) * WINDOW_BLOCKS));
            extent.start = part.end;
            let Some(window) = self.open(number as usize, budget) else {
                continue;
            };
            window.warm.set(part);
            if let Some(flushes) = flushes {
                if window.flushes != flushes {
                    (window.written, window.flushes) = (Bits::NONE, flushes);
                }
                window.written.set(part);
            }
        }
    }

    /// Stops believing that anything is in memory.
    pub fn forget(&mut self) {
        self.0
            .iter_mut()
            .flatten()
            .for_each(|window| (window.warm, window.written) = (Bits::NONE, Bits::NONE));
    }

    #[inline]
    fn window(&mut self, block: Block) -> Option<&mut Window> {
        self.0
            .get_mut((block.0 / WINDOW_BLOCKS) as usize)?
            .as_deref_mut()
    }

    fn open(&mut self, number: usize, budget: &mut Budget) -> Option<&mut Window> {
        if self.0.get(number).is_none_or(Option::is_none) {
            budget.0 = budget.0.checked_sub(1)?;
            self.0.resize_with(self.0.len().max(number + 1), || None);
            self.0[number] = Some(Box::new(Window {
                mapping: None,
                warm: Bits::NONE,
                written: Bits::NONE,
                flushes: 0,
            }));
        }
        self.0[number].as_deref_mut()
    }
}

impl Window {
    #[inline]
    fn slice(&mut self, file: &File, writable: bool, extent: Extent) -> Option<VolatileSlice<'_>> {
        let offset = (extent.start.0 % WINDOW_BLOCKS) as usize * BLOCK_BYTES;
        let mapping = self.map(file, writable, extent)?;
        mapping.slice().subslice(offset, extent.bytes()).ok()
    }

    #[inline]
    fn map(&mut self, file: &File, writable: bool, extent: Extent) -> Option<&mut Mapping> {
        let inside = extent.start.0 % WINDOW_BLOCKS;
        if self.mapping.is_none() {
            let start = Block(extent.start.0 - inside).offset();
            self.mapping =
                Mapping::new(file, start, WINDOW_BLOCKS as usize * BLOCK_BYTES, writable).ok();
        }
        self.mapping.as_mut()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_touched_blocks_are_mapped_and_a_flush_ends_mapped_writes() {
        let file = tempfile::tempfile().unwrap();
        let (mut windows, mut budget) = (Windows::default(), Budget(1));
        let touched = Extent::new(Block(60), 70);
        windows.touched(touched, Some(0), &mut budget);
        assert!(windows.readable(&file, true, touched).is_some());
        assert!(
            windows
                .readable(&file, true, Extent::new(Block(59), 2))
                .is_none()
        );
        assert!(
            windows
                .readable(&file, true, Extent::new(Block(129), 2))
                .is_none()
        );
        assert!(windows.writable(&file, touched, 0).is_some());
        assert!(windows.writable(&file, touched, 1).is_none());

        let across = Extent::new(Block(WINDOW_BLOCKS - 1), 2);
        windows.touched(across, None, &mut budget);
        assert!(
            windows
                .readable(&file, true, across.until(Block(WINDOW_BLOCKS)))
                .is_some()
        );
        assert!(windows.readable(&file, true, across).is_none());
        assert!(
            windows
                .readable(&file, true, across.from(Block(WINDOW_BLOCKS)))
                .is_none(),
            "past the budget"
        );
    }
}
