//! Two bits for each block, in pages that exist only where a block was set.
//!
//! A page is an array of little-endian 64-bit words, and each word describes 32 blocks:
//!
//! ```text
//!  bit    63    62    ...    3     2      1     0
//!        zero  data        zero  data   zero  data
//!         block 31           block 1      block 0
//! ```
//!
//! A block with neither bit is not in the layer, and no block has both. The two bits are adjacent,
//! so they change in one store and reach the disk in one sector. With separate bitmaps, a crash
//! could leave one changed without the other.

use zerocopy::little_endian::U64;
use zerocopy::{IntoBytes, transmute_ref};

use super::list::{Content, Extents};
use crate::model::block::{Block, Extent};
use crate::{Code, Result};

/// The length of one page of a map.
pub const PAGE_BYTES: usize = 4096;
/// The blocks that one page describes: 64 MiB of the disk.
pub const PAGE_BLOCKS: u32 = 16384;

const BITS_PER_BLOCK: u32 = 2;
const WORD_BLOCKS: u32 = u64::BITS / BITS_PER_BLOCK;
const PAGE_WORDS: u32 = PAGE_BLOCKS / WORD_BLOCKS;

// The bits of one block.
const ABSENT: u64 = 0b00;
const DATA: u64 = 0b01;
const ZERO: u64 = 0b10;
/// Multiplying a block's bits by this repeats them for every block of a word.
const EVERY_BLOCK: u64 = 0x5555_5555_5555_5555;

type Page = [u64; PAGE_WORDS as usize];
type StoredPage = [U64; PAGE_WORDS as usize];

/// What a layer that is still being written holds for each block.
#[derive(Debug, Default)]
pub struct BlockMap {
    pages: Vec<Option<Box<Page>>>,
}

/// A new value for one word of a map.
#[derive(Clone, Copy, Debug)]
pub struct Update {
    /// The word's number, counted across pages.
    pub word: u32,
    /// Its new bits.
    pub bits: u64,
    /// The block after the last one that the update sets.
    pub end: Block,
}

impl Update {
    /// The page that holds the word.
    #[inline]
    pub fn page(self) -> u32 {
        self.word / PAGE_WORDS
    }
}

impl BlockMap {
    /// What the first block of `within` holds, and the end of the run of blocks that hold the same.
    #[inline]
    pub fn run(&self, within: Extent) -> (Option<Content>, Block) {
        let first = within.start.0;
        let state = (self.word(first / WORD_BLOCKS) >> bit_position(first)) & (DATA | ZERO);

        let mut next = first + 1;
        while next < within.end.0 {
            if state == ABSENT && !self.has_page(next / PAGE_BLOCKS) {
                next = (next / PAGE_BLOCKS + 1) * PAGE_BLOCKS;
                continue;
            }
            // This compares all the remaining blocks of a word at once.
            let word = self.word(next / WORD_BLOCKS);
            let differing = (word ^ (state * EVERY_BLOCK)) >> bit_position(next);
            if differing != 0 {
                next += differing.trailing_zeros() / BITS_PER_BLOCK;
                break;
            }
            next = (next / WORD_BLOCKS + 1) * WORD_BLOCKS;
        }

        let content = match state {
            ABSENT => None,
            DATA => Some(Content::Data),
            _ => Some(Content::Zero),
        };
        (content, Block(next).min(within.end))
    }

    /// Every run in `within`.
    pub fn runs(&self, mut within: Extent) -> impl Iterator<Item = (Extent, Option<Content>)> + '_ {
        std::iter::from_fn(move || {
            if within.is_empty() {
                return None;
            }
            let (content, end) = self.run(within);
            let run = within.until(end);
            within.start = end;
            Some((run, content))
        })
    }

    /// Whether every block of `extent` holds data.
    #[inline]
    pub fn is_all_data(&self, extent: Extent) -> bool {
        let (content, end) = self.run(extent);
        content == Some(Content::Data) && end == extent.end
    }

    /// The update that sets as many of the first blocks of `extent` as lie in one word.
    #[inline]
    pub fn first_update(&self, extent: Extent, content: Content) -> Update {
        let first = extent.start.0;
        let word = first / WORD_BLOCKS;
        let blocks = extent.blocks().min(WORD_BLOCKS - first % WORD_BLOCKS);
        let mask = (u64::MAX >> (u64::BITS - blocks * BITS_PER_BLOCK)) << bit_position(first);
        let pattern = match content {
            Content::Data => DATA * EVERY_BLOCK,
            Content::Zero => ZERO * EVERY_BLOCK,
        };
        Update {
            word,
            bits: (self.word(word) & !mask) | (pattern & mask),
            end: extent.start + blocks,
        }
    }

    /// Stores one word.
    #[inline]
    pub fn apply(&mut self, update: Update) {
        let page = self.page_mut(update.page());
        page[(update.word % PAGE_WORDS) as usize] = update.bits;
    }

    /// Sets the blocks of `extent`.
    pub fn set(&mut self, mut extent: Extent, content: Content) {
        while !extent.is_empty() {
            let update = self.first_update(extent, content);
            self.apply(update);
            extent.start = update.end;
        }
    }

    /// Whether any block of the page was ever set.
    #[inline]
    pub fn has_page(&self, page: u32) -> bool {
        self.page(page).is_some()
    }

    /// Appends a page as it is stored.
    pub fn encode_page(&self, page: u32, out: &mut Vec<u8>) {
        match self.page(page) {
            Some(words) => out.extend_from_slice(words.map(U64::new).as_bytes()),
            None => out.extend_from_slice(&[0; PAGE_BYTES]),
        }
    }

    /// Replaces a page with a stored one.
    pub fn load_page(&mut self, page: u32, bytes: &[u8; PAGE_BYTES]) -> Result<()> {
        let stored: &StoredPage = transmute_ref!(bytes);
        let words = stored.map(U64::get);
        let has_both_bits = |word: &u64| word & (word >> 1) & EVERY_BLOCK != 0;
        if words.iter().any(has_both_bits) {
            return Err(Code::Corrupt.error("its block map calls a block both data and zero"));
        }
        *self.page_mut(page) = words;
        Ok(())
    }

    /// The numbers of the pages that exist, in order.
    pub fn page_numbers(&self) -> impl Iterator<Item = u32> + '_ {
        (0..)
            .zip(&self.pages)
            .filter(|(_, page)| page.is_some())
            .map(|(number, _)| number)
    }

    /// The map as an extent list.
    pub fn extents(&self) -> Extents {
        let mut extents = Extents::default();
        for page in self.page_numbers() {
            let page_blocks = Extent::new(Block(page * PAGE_BLOCKS), PAGE_BLOCKS);
            for (run, content) in self.runs(page_blocks) {
                if let Some(content) = content {
                    extents.push(run, content);
                }
            }
        }
        extents
    }

    #[inline]
    fn page(&self, page: u32) -> Option<&Page> {
        self.pages.get(page as usize)?.as_deref()
    }

    fn page_mut(&mut self, page: u32) -> &mut Page {
        let page = page as usize;
        if page >= self.pages.len() {
            self.pages.resize(page + 1, None);
        }
        self.pages[page].get_or_insert_with(|| Box::new([0; _]))
    }

    #[inline]
    fn word(&self, word: u32) -> u64 {
        match self.page(word / PAGE_WORDS) {
            Some(page) => page[(word % PAGE_WORDS) as usize],
            None => 0,
        }
    }
}

/// Where the bits of a block start within its word.
#[inline]
fn bit_position(block: u32) -> u32 {
    block % WORD_BLOCKS * BITS_PER_BLOCK
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const BLOCKS: u32 = 3 * PAGE_BLOCKS;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn runs_are_as_long_as_an_array_of_states_says(
            sets in vec((prop_oneof![0..200u32, PAGE_BLOCKS * 2 - 99..PAGE_BLOCKS * 2 + 99], 1..80u32, any::<bool>()), 0..30),
        ) {
            let (mut map, mut model) = (BlockMap::default(), vec![None; BLOCKS as usize]);
            for (start, blocks, zero) in sets {
                let content = if zero { Content::Zero } else { Content::Data };
                map.set(Extent::new(Block(start), blocks), content);
                model[start as usize..(start + blocks) as usize].fill(Some(content));
            }
            let expected: Vec<_> = model.chunk_by(|a, b| a == b).map(|run| (run.len(), run[0])).collect();
            let runs = map.runs(Extent::new(Block(0), BLOCKS));
            prop_assert_eq!(runs.map(|(run, content)| (run.blocks() as usize, content)).collect::<Vec<_>>(), expected);
        }
    }

    #[test]
    fn one_store_turns_a_data_block_into_a_zero_block() {
        let mut map = BlockMap::default();
        let block = Extent::new(Block(1), 1);
        map.set(block, Content::Data);
        assert_eq!(map.word(0), 0b0100);
        assert_eq!(map.first_update(block, Content::Zero).bits, 0b1000);
    }

    #[test]
    fn a_page_with_both_bits_of_a_block_set_is_refused() {
        let mut page = [0; PAGE_BYTES];
        page[0] = 0b0110;
        BlockMap::default().load_page(0, &page).unwrap();
        page[0] = 0b1100;
        assert_eq!(
            BlockMap::default().load_page(0, &page).unwrap_err().code,
            Code::Corrupt
        );
    }
}
