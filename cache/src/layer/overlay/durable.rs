//! The durable copy of a block map, which flushes write and a power cut falls back to.
//!
//! ```text
//!     0  preamble
//!    64  the number of blocks
//!    72  the first epoch of mapped writes that has not ended: see the live map
//!  4096  the map's pages, with holes where there are none
//! ```

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::host::medium;
use crate::model::block::{Block, Extent};
use crate::model::extents::block_map::{BlockMap, PAGE_BLOCKS, PAGE_BYTES};
use crate::model::format::{self, PREAMBLE_BYTES};
use crate::model::limits::MAX_BLOCKS;
use crate::{Code, Result};

const EPOCH_AT: u64 = 72;
/// Changed pages this close together are written as one range, with the pages between them.
const MERGE_GAP_PAGES: u32 = 2;

/// A durable map file.
#[derive(Debug)]
pub struct DurableFile(pub File);

/// Ranges of map pages, each with its first page, as they were at one moment.
#[derive(Debug, Default)]
pub struct Pages(Vec<(u32, Vec<u8>)>);

impl Pages {
    /// Copies the pages in `changed`, which is sorted.
    pub fn capture(map: &BlockMap, changed: &[u32]) -> Self {
        let ranges = changed
            .chunk_by(|earlier, later| later - earlier <= MERGE_GAP_PAGES + 1)
            .map(|range| {
                let mut bytes = Vec::new();
                (range[0]..=range[range.len() - 1])
                    .for_each(|page| map.encode_page(page, &mut bytes));
                (range[0], bytes)
            });
        Self(ranges.collect())
    }

    /// Whether no page changed.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl DurableFile {
    /// Writes the header of an empty map for a layer that ends at `end`.
    pub fn format(&self, end: Block) -> io::Result<()> {
        medium::write(
            &self.0,
            &[&format::DURABLE_MAP.preamble()[..], &end.0.to_le_bytes()].concat(),
            0,
        )?;
        self.0.set_len(page_offset(end.0.div_ceil(PAGE_BLOCKS)))
    }

    /// Where the layer ends.
    pub fn end(&self) -> Result<Block> {
        let truncated = || Code::Corrupt.error("its block map is truncated");
        let (bytes, mut head) = (self.0.metadata()?.len(), [0; PREAMBLE_BYTES + 4]);
        if bytes < head.len() as u64 {
            return Err(truncated());
        }
        self.0.read_exact_at(&mut head, 0)?;
        let blocks = format::u32_at(format::DURABLE_MAP.after_preamble(&head)?, 0);
        if blocks > MAX_BLOCKS || bytes < page_offset(blocks.div_ceil(PAGE_BLOCKS)) {
            return Err(truncated());
        }
        Ok(Block(blocks))
    }

    /// Reads the map, and lists the pages that it has.
    pub fn load(&self) -> Result<(BlockMap, Vec<u32>)> {
        let (mut map, mut pages) = (BlockMap::default(), Vec::new());
        let allocated =
            medium::allocated(&self.0, page_offset(self.end()?.0.div_ceil(PAGE_BLOCKS)))?;
        // A page is as long as a block, and the header takes the first.
        for Extent { start, .. } in allocated
            .into_iter()
            .flat_map(|extent| extent.from(Block(1)).pieces(1))
        {
            let mut bytes = [0; PAGE_BYTES];
            self.0.read_exact_at(&mut bytes, start.offset())?;
            map.load_page(start.0 - 1, &bytes)?;
            pages.push(start.0 - 1);
        }
        Ok((map, pages))
    }

    /// The first epoch that has not ended.
    pub fn epoch(&self) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.0.read_exact_at(&mut bytes, EPOCH_AT)?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Ends every epoch before this one, without syncing.
    pub fn write_epoch(&self, epoch: u64) -> io::Result<()> {
        medium::write(&self.0, &epoch.to_le_bytes(), EPOCH_AT)
    }

    /// Writes captured pages, without syncing them.
    pub fn write(&self, pages: &Pages) -> io::Result<()> {
        pages
            .0
            .iter()
            .try_for_each(|(first, bytes)| medium::write(&self.0, bytes, page_offset(*first)))
    }
}

fn page_offset(page: u32) -> u64 {
    (u64::from(page) + 1) * PAGE_BYTES as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changed_pages_are_merged_across_gaps_of_up_to_8_kib() {
        let pages = Pages::capture(&BlockMap::default(), &[0, 3, 7, 8]);
        let ranges: Vec<_> = pages
            .0
            .iter()
            .map(|(first, bytes)| (*first, bytes.len() / PAGE_BYTES))
            .collect();
        assert_eq!(ranges, [(0, 4), (7, 2)]);
    }
}
