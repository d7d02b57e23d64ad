//! Two bits for each block, in pages that exist only where a block was set.
//!
//! A block's data bit and zero bit are adjacent, so they change in one store and reach the disk in
//! one sector. With separate bitmaps, a crash could leave one changed without the other.

use crate::model::block::{Block, Extent};
use crate::model::extents::{Content, Extents};
use crate::{Code, Result};

/// The length of one page of a map.
pub const PAGE_BYTES: usize = 4096;
/// The blocks that one page describes: 64 MiB of the disk.
pub const PAGE_BLOCKS: u32 = 16384;

const WORD_BLOCKS: u32 = 32;
const PAGE_WORDS: usize = PAGE_BYTES / 8;
/// The data bit of every block in a word. The zero bit is the next higher one.
const DATA_BITS: u64 = 0x5555_5555_5555_5555;

type Page = [u64; PAGE_WORDS];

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
}

impl Update {
    /// The page that holds the word.
    pub fn page(self) -> u32 {
        self.word / (PAGE_BLOCKS / WORD_BLOCKS)
    }
}

impl BlockMap {
    /// What the first blocks of `within` hold, and where that stops being so.
    #[inline]
    pub fn run(&self, within: Extent) -> (Option<Content>, Block) {
        let mut at = within.start.0;
        let state = (self.word(at / WORD_BLOCKS) >> (at % WORD_BLOCKS * 2)) & 3;
        at += 1;
        while at < within.end.0 {
            if state == 0 && self.page(at / PAGE_BLOCKS).is_none() {
                at = (at / PAGE_BLOCKS + 1) * PAGE_BLOCKS;
                continue;
            }
            let differing =
                (self.word(at / WORD_BLOCKS) ^ (state * DATA_BITS)) >> (at % WORD_BLOCKS * 2);
            if differing != 0 {
                at += differing.trailing_zeros() / 2;
                break;
            }
            at = (at / WORD_BLOCKS + 1) * WORD_BLOCKS;
        }
        let content = match state {
            0 => None,
            1 => Some(Content::Data),
            _ => Some(Content::Zero),
        };
        (content, Block(at).min(within.end))
    }

    /// Every run in `within`.
    pub fn runs(&self, mut within: Extent) -> impl Iterator<Item = (Extent, Option<Content>)> + '_ {
        std::iter::from_fn(move || {
            let (content, end) = (!within.is_empty()).then(|| self.run(within))?;
            let run = within.until(end);
            within.start = end;
            Some((run, content))
        })
    }

    /// The update that sets the blocks of `extent` in its first word, and the block after those.
    #[inline]
    pub fn update(&self, extent: Extent, content: Content) -> (Update, Block) {
        let (word, first) = (extent.start.0 / WORD_BLOCKS, extent.start.0 % WORD_BLOCKS);
        let blocks = extent.blocks().min(WORD_BLOCKS - first);
        let mask = (u64::MAX >> (64 - blocks * 2)) << (first * 2);
        let pattern = if content == Content::Data {
            DATA_BITS
        } else {
            DATA_BITS << 1
        };
        (
            Update {
                word,
                bits: self.word(word) & !mask | pattern & mask,
            },
            extent.start + blocks,
        )
    }

    /// Stores one word.
    #[inline]
    pub fn apply(&mut self, update: Update) {
        self.page_mut(update.page())[update.word as usize % PAGE_WORDS] = update.bits;
    }

    /// Sets the blocks of `extent`.
    pub fn set(&mut self, mut extent: Extent, content: Content) {
        while !extent.is_empty() {
            let (update, end) = self.update(extent, content);
            self.apply(update);
            extent.start = end;
        }
    }

    /// Whether any block of the page was ever set.
    #[inline]
    pub fn has_page(&self, page: u32) -> bool {
        self.page(page).is_some()
    }

    /// Appends a page as it is stored.
    pub fn encode_page(&self, page: u32, out: &mut Vec<u8>) {
        out.extend(
            self.page(page)
                .unwrap_or(&[0; PAGE_WORDS])
                .iter()
                .flat_map(|word| word.to_le_bytes()),
        );
    }

    /// Replaces a page with a stored one.
    pub fn load_page(&mut self, page: u32, bytes: &[u8; PAGE_BYTES]) -> Result<()> {
        let words: Page = std::array::from_fn(|word| crate::model::format::u64_at(bytes, word * 8));
        if words.iter().any(|word| word & (word >> 1) & DATA_BITS != 0) {
            return Err(Code::Corrupt.error("its block map calls a block both data and zero"));
        }
        *self.page_mut(page) = words;
        Ok(())
    }

    /// The map as an extent list.
    pub fn extents(&self) -> Extents {
        let mut extents = Extents::default();
        for (page, _) in (0..).zip(&self.pages).filter(|(_, words)| words.is_some()) {
            for (extent, content) in self.runs(Extent::new(Block(page * PAGE_BLOCKS), PAGE_BLOCKS))
            {
                content.inspect(|&content| extents.push(extent, content));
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
        self.pages[page].get_or_insert_with(|| Box::new([0; PAGE_WORDS]))
    }

    #[inline]
    fn word(&self, word: u32) -> u64 {
        self.page(word / (PAGE_BLOCKS / WORD_BLOCKS))
            .map_or(0, |page| page[word as usize % PAGE_WORDS])
    }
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
        assert_eq!(map.update(block, Content::Zero).0.bits, 0b1000);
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
