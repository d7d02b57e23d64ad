//! Maps a layer's data file in pieces, and tracks which blocks are known to be in memory.
//!
//! A *window* is one such piece. A copy through it is faster than a system call, but only if the
//! block is in memory. We know that from our own system calls, and the knowledge can be stale. That
//! costs a wait in a page fault. A frame that has been evicted from the file is another matter, which
//! the reader checks after each copy.

use std::fs::File;
use std::time::{Duration, Instant};

use snapblk_cache::model::block::{BLOCK_BYTES, Block, Extent};
use snapblk_cache::sys::copy::StreamTarget;
use snapblk_cache::sys::mapping::Mapping;
use vm_memory::VolatileSlice;

/// A window covers 256 MiB.
const WINDOW_BLOCKS: u32 = 1 << 16;
const WINDOW_BYTES: usize = WINDOW_BLOCKS as usize * BLOCK_BYTES;
/// One page of page tables maps 2 MiB, which is a *chunk*.
const CHUNK_BLOCKS: u32 = 512;
/// The budget counts the chunks that have been touched, so the sparse layers of a deep stack cost no more than their
/// data does. This is 128 MiB of page tables. Past it, system calls do the work.
const BUDGET_PAGES: usize = 1 << 15;
/// What a window itself takes of the budget.
const WINDOW_PAGES: usize = size_of::<Window>() / BLOCK_BYTES;
/// While the budget is spent, a window is closed if it has not been used for this long.
const SWEEP_PERIOD: Duration = Duration::from_secs(2);

const _: () = assert!(WINDOW_BLOCKS / CHUNK_BLOCKS == u128::BITS);

/// How many more pages a disk may spend on its mappings, across all its layers.
#[derive(Debug)]
pub struct WindowBudget {
    pages: usize,
    /// Whether it has fallen short since the last sweep.
    is_short: bool,
    swept_at: Option<Instant>,
}

impl WindowBudget {
    /// The budget of a disk that uses no mappings.
    pub const NONE: Self = Self::of(0);

    const fn of(pages: usize) -> Self {
        Self {
            pages,
            is_short: false,
            swept_at: None,
        }
    }

    /// The budget of a disk that has these windows open.
    pub fn remaining_after<'a>(files: impl Iterator<Item = &'a Windows>) -> Self {
        let open = files.flat_map(|file| file.windows.iter().flatten());
        Self::of(BUDGET_PAGES.saturating_sub(open.map(|window| window.pages()).sum()))
    }

    /// Whether it is time for [`Windows::close_idle`]. If so, it counts that as done.
    #[inline]
    pub fn is_sweep_due(&mut self, now: Instant) -> bool {
        let is_due = self.is_short
            && self
                .swept_at
                .is_none_or(|swept_at| now - swept_at >= SWEEP_PERIOD);
        if is_due {
            self.is_short = false;
            self.swept_at = Some(now);
        }
        is_due
    }

    fn try_spend(&mut self, pages: usize) -> bool {
        let has_enough = pages <= self.pages;
        if has_enough {
            self.pages -= pages;
        } else {
            self.is_short = true;
        }
        has_enough
    }
}

/// Windows that no layer has any more. Dropping them is slow.
#[derive(Debug, Default)]
pub struct ClosedWindows(Vec<Box<Window>>);

impl ClosedWindows {
    pub fn add(&mut self, other: Self) {
        self.0.extend(other.0);
    }
}

/// The windows of one file.
#[derive(Debug, Default)]
pub struct Windows {
    /// Entry `n` covers the blocks from `n * WINDOW_BLOCKS`.
    windows: Vec<Option<Box<Window>>>,
}

impl Windows {
    /// The mapping of `extent`, if it lies in one window and is believed to be in memory.
    ///
    /// Reads and writes share the mapping, so `is_writable` must be true for a file that is ever
    /// written.
    #[inline]
    pub fn readable(
        &mut self,
        file: &File,
        is_writable: bool,
        extent: Extent,
    ) -> Option<VolatileSlice<'_>> {
        let window = self.get(extent.start)?;
        if !window.resident.contains_all(extent) {
            return None;
        }
        let mapping = window.mapping(file, is_writable)?;
        let offset = offset_in_window(extent.start);
        mapping.slice().subslice(offset, extent.bytes()).ok()
    }

    /// The mapping of `extent`, if it lies in one window and was written since the last flush.
    ///
    /// After a flush, the first store to a page faults. That costs more than the system call, and
    /// dirties the page's whole folio. So only a block that is written again and again is worth
    /// writing through the mapping.
    #[inline]
    pub fn writable(
        &mut self,
        file: &File,
        extent: Extent,
        flush_count: u64,
    ) -> Option<StreamTarget<'_>> {
        let window = self.get(extent.start)?;
        if window.flush_count != flush_count || !window.written.contains_all(extent) {
            return None;
        }
        let mapping = window.mapping(file, true)?;
        StreamTarget::new(mapping, offset_in_window(extent.start), extent.bytes())
    }

    /// Notes that `extent` was just read by system call.
    pub fn note_read(&mut self, extent: Extent, budget: &mut WindowBudget) {
        self.for_each_window(extent, budget, |window, part| window.resident.insert(part));
    }

    /// Notes that `extent` was just written by system call, after `flush_count` flushes.
    pub fn note_written(&mut self, extent: Extent, flush_count: u64, budget: &mut WindowBudget) {
        self.for_each_window(extent, budget, |window, part| {
            window.resident.insert(part);
            if window.flush_count != flush_count {
                window.written = BlockSet::EMPTY;
                window.flush_count = flush_count;
            }
            window.written.insert(part);
        });
    }

    /// Stops believing that anything is in memory.
    pub fn forget_residency(&mut self) {
        for window in self.windows.iter_mut().flatten() {
            window.resident = BlockSet::EMPTY;
            window.written = BlockSet::EMPTY;
        }
    }

    /// Closes the windows that have not been used since the last call.
    pub fn close_idle(&mut self, closed: &mut ClosedWindows, budget: &mut WindowBudget) {
        for slot in &mut self.windows {
            if let Some(window) = slot.take_if(|window| !window.is_in_use) {
                budget.pages += window.pages();
                closed.0.push(window);
            } else if let Some(window) = slot {
                window.is_in_use = false;
            }
        }
    }

    /// Calls `visit` with each window that `extent` touches, and the part that lies in it. A part is
    /// skipped if the budget cannot pay for it.
    fn for_each_window(
        &mut self,
        mut extent: Extent,
        budget: &mut WindowBudget,
        visit: impl Fn(&mut Window, Extent),
    ) {
        while !extent.is_empty() {
            let number = extent.start.0 / WINDOW_BLOCKS;
            let part = extent.until(Block((number + 1) * WINDOW_BLOCKS));
            if self.get(part.start).is_none() {
                self.open(number, budget);
            }
            if let Some(window) = self.get(part.start)
                && window.pay_for(part, budget)
            {
                visit(window, part);
            }
            extent.start = part.end;
        }
    }

    /// The window that covers `block`, if it is open.
    #[inline]
    fn get(&mut self, block: Block) -> Option<&mut Window> {
        let number = block.0 / WINDOW_BLOCKS;
        self.windows.get_mut(number as usize)?.as_deref_mut()
    }

    /// Opens a window, if the budget allows.
    fn open(&mut self, number: u32, budget: &mut WindowBudget) {
        if !budget.try_spend(WINDOW_PAGES) {
            return;
        }

        let at = number as usize;
        if at >= self.windows.len() {
            self.windows.resize_with(at + 1, || None);
        }
        self.windows[at] = Some(Box::new(Window {
            start: Block(number * WINDOW_BLOCKS),
            mapping: None,
            chunks: 0,
            is_in_use: true,
            resident: BlockSet::EMPTY,
            written: BlockSet::EMPTY,
            flush_count: 0,
        }));
    }
}

#[derive(Debug)]
struct Window {
    start: Block,
    /// This is made on first use.
    mapping: Option<Mapping>,
    /// One bit for each chunk that the budget has paid for.
    chunks: u128,
    /// Whether it has been used since the last sweep.
    is_in_use: bool,
    /// The blocks that we have read or written.
    resident: BlockSet,
    /// The blocks that we have written while the disk's count of flushes was `flush_count`.
    written: BlockSet,
    flush_count: u64,
}

impl Window {
    /// What it has taken of the budget.
    fn pages(&self) -> usize {
        WINDOW_PAGES + self.chunks.count_ones() as usize
    }

    /// Pays for the chunks of these blocks, and says whether the budget had enough.
    fn pay_for(&mut self, extent: Extent, budget: &mut WindowBudget) -> bool {
        let first = extent.start.0 % WINDOW_BLOCKS / CHUNK_BLOCKS;
        let last = (extent.end.0 - 1) % WINDOW_BLOCKS / CHUNK_BLOCKS;
        let chunks = (u128::MAX << first) & (u128::MAX >> (u128::BITS - 1 - last));
        let is_paid = budget.try_spend((chunks & !self.chunks).count_ones() as usize);
        if is_paid {
            self.chunks |= chunks;
            self.is_in_use = true;
        }
        is_paid
    }

    /// Returns `None` if the file cannot be mapped. The caller then makes a system call.
    #[inline]
    fn mapping(&mut self, file: &File, is_writable: bool) -> Option<&mut Mapping> {
        self.is_in_use = true;
        if self.mapping.is_none() {
            self.mapping = Mapping::new(file, self.start.offset(), WINDOW_BYTES, is_writable).ok();
        }
        self.mapping.as_mut()
    }
}

#[inline]
fn offset_in_window(block: Block) -> usize {
    (block.0 % WINDOW_BLOCKS) as usize * BLOCK_BYTES
}

/// One bit for each block of a window.
#[derive(Debug)]
struct BlockSet {
    words: [u64; (WINDOW_BLOCKS / u64::BITS) as usize],
}

impl BlockSet {
    const EMPTY: Self = Self { words: [0; _] };

    /// Whether it has every block of `extent`, which starts in this window and may reach past it.
    #[inline]
    fn contains_all(&self, extent: Extent) -> bool {
        word_masks(extent).all(|(word, mask)| match self.words.get(word) {
            Some(bits) => bits & mask == mask,
            None => false,
        })
    }

    /// Adds the blocks of `extent`, which lies within this window.
    fn insert(&mut self, extent: Extent) {
        for (word, mask) in word_masks(extent) {
            self.words[word] |= mask;
        }
    }
}

/// Each word of a [`BlockSet`] that `extent` touches, with a mask of the extent's bits in it.
#[inline]
fn word_masks(extent: Extent) -> impl Iterator<Item = (usize, u64)> {
    let first = extent.start.0 % WINDOW_BLOCKS;
    let last = first + extent.blocks() - 1;
    let first_word = first / u64::BITS;
    let last_word = last / u64::BITS;

    (first_word..last_word + 1).map(move |word| {
        let mut mask = u64::MAX;
        if word == first_word {
            mask &= u64::MAX << (first % u64::BITS);
        }
        if word == last_word {
            mask &= u64::MAX >> (u64::BITS - 1 - last % u64::BITS);
        }
        (word as usize, mask)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_touched_blocks_are_mapped_and_a_flush_ends_mapped_writes() {
        let file = tempfile::tempfile().unwrap();
        let (mut windows, mut budget) = (Windows::default(), WindowBudget::of(WINDOW_PAGES + 2));
        let touched = Extent::new(Block(60), 70);
        windows.note_written(touched, 0, &mut budget);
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
        windows.note_read(across, &mut budget);
        assert!(
            windows
                .readable(&file, true, across.until(Block(WINDOW_BLOCKS)))
                .is_some()
        );
        assert!(windows.readable(&file, true, across).is_none());
        assert!(
            windows
                .readable(&file, true, across.starting_at(Block(WINDOW_BLOCKS)))
                .is_none(),
            "past the budget"
        );
    }

    #[test]
    fn sixteen_gibibytes_in_32_interleaved_layers_are_all_mapped() {
        let file = tempfile::tempfile().unwrap();
        let mut layers: [Windows; 32] = Default::default();
        let mut budget = WindowBudget::remaining_after(layers.iter());
        for mib in 0..16 << 10 {
            let windows = &mut layers[mib as usize % 32];
            let extent = Extent::new(Block(mib * 256), 256);
            windows.note_read(extent, &mut budget);
            assert!(
                windows.readable(&file, false, extent).is_some(),
                "MiB {mib}"
            );
        }
    }

    #[test]
    fn a_window_that_is_not_used_gives_its_budget_to_one_that_is_wanted() {
        let file = tempfile::tempfile().unwrap();
        let (mut windows, mut budget) =
            (Windows::default(), WindowBudget::of(2 * (WINDOW_PAGES + 1)));
        let [idle, busy, wanted] =
            [0, 1, 2].map(|number| Extent::new(Block(number * WINDOW_BLOCKS), 1));
        windows.note_read(idle, &mut budget);
        windows.note_read(busy, &mut budget);
        let start = Instant::now();
        assert!(!budget.is_sweep_due(start));

        for sweep in 0..2 {
            windows.note_read(wanted, &mut budget);
            assert!(windows.readable(&file, false, wanted).is_none());
            assert!(windows.readable(&file, false, busy).is_some());
            assert!(budget.is_sweep_due(start + SWEEP_PERIOD * sweep));
            windows.close_idle(&mut ClosedWindows::default(), &mut budget);
        }
        windows.note_read(wanted, &mut budget);
        let is_mapped =
            [idle, busy, wanted].map(|extent| windows.readable(&file, false, extent).is_some());
        assert_eq!(is_mapped, [false, true, true]);
    }
}
