//! The durable copy of a block map, which flushes write and a power cut falls back to.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::host::medium;
use crate::model::block::Block;
use crate::model::extents::block_map::{BlockMap, PAGE_BLOCKS, PAGE_BYTES};
use crate::model::format::{self, PREAMBLE_BYTES};
use crate::model::limits::MAX_BLOCKS;
use crate::{Code, Result};

/// Changed pages this close together are written as one range, with the pages between them.
const MERGE_GAP_PAGES: u32 = 2;

/// The start of the file.
///
/// ```text
///  byte
///     0  preamble
///    64  the number of blocks
///    72  the first epoch of mapped writes that has not ended
///  4096  the map's pages, with holes where there are none
/// ```
#[repr(C)]
struct Header {
    identity: Identity,
    _padding: [u8; 4],
    epoch: U64,
}

/// The part of the header that is written once.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Identity {
    preamble: [u8; PREAMBLE_BYTES],
    blocks: U32,
}

const EPOCH_AT: u64 = offset_of!(Header, epoch) as u64;
const _: () = assert!(EPOCH_AT == 72);

/// Consecutive pages of a map, as they were at one moment.
#[derive(Debug)]
pub struct PageRange {
    first_page: u32,
    bytes: Vec<u8>,
}

/// Copies the pages in `changed`, which is sorted.
pub fn capture_pages(map: &BlockMap, changed: &[u32]) -> Vec<PageRange> {
    let mut ranges = Vec::new();
    for nearby in changed.chunk_by(|earlier, later| later - earlier <= MERGE_GAP_PAGES + 1) {
        let first_page = nearby[0];
        let last_page = nearby[nearby.len() - 1];
        let mut bytes = Vec::new();
        for page in first_page..=last_page {
            map.encode_page(page, &mut bytes);
        }
        ranges.push(PageRange { first_page, bytes });
    }
    ranges
}

/// A durable map file.
#[derive(Debug)]
pub struct DurableFile {
    pub file: File,
}

impl DurableFile {
    /// Writes the header of an empty map for a layer that ends at `end`.
    pub fn format(&self, end: Block) -> io::Result<()> {
        let identity = Identity {
            preamble: format::DURABLE_MAP.preamble(),
            blocks: U32::new(end.0),
        };
        medium::write(&self.file, identity.as_bytes(), 0)?;
        self.file.set_len(file_bytes(end))
    }

    /// Where the layer ends.
    pub fn end(&self) -> Result<Block> {
        let truncated = || Code::Corrupt.error("its block map is truncated");
        let length = self.file.metadata()?.len();
        if length < size_of::<Identity>() as u64 {
            return Err(truncated());
        }

        let mut identity = Identity::new_zeroed();
        self.file.read_exact_at(identity.as_mut_bytes(), 0)?;
        format::DURABLE_MAP.after_preamble(&identity.preamble)?;

        let end = Block(identity.blocks.get());
        if end.0 > MAX_BLOCKS || length < file_bytes(end) {
            return Err(truncated());
        }
        Ok(end)
    }

    /// Reads the map.
    pub fn load(&self) -> Result<BlockMap> {
        let mut map = BlockMap::default();
        let end = self.end()?;
        for allocated in medium::allocated(&self.file, file_bytes(end))? {
            // A page is as long as a block, and the header takes the file's first block.
            for file_block in allocated.start.0.max(1)..allocated.end.0 {
                let page = file_block - 1;
                let mut bytes = [0; PAGE_BYTES];
                self.file.read_exact_at(&mut bytes, page_offset(page))?;
                map.load_page(page, &bytes)?;
            }
        }
        Ok(map)
    }

    /// The first epoch that has not ended.
    pub fn epoch(&self) -> io::Result<u64> {
        let mut epoch = U64::ZERO;
        self.file.read_exact_at(epoch.as_mut_bytes(), EPOCH_AT)?;
        Ok(epoch.get())
    }

    /// Ends every epoch before this one, without syncing.
    pub fn write_epoch(&self, epoch: u64) -> io::Result<()> {
        medium::write(&self.file, U64::new(epoch).as_bytes(), EPOCH_AT)
    }

    /// Writes captured pages, without syncing them.
    pub fn write_pages(&self, ranges: &[PageRange]) -> io::Result<()> {
        for range in ranges {
            medium::write(&self.file, &range.bytes, page_offset(range.first_page))?;
        }
        Ok(())
    }
}

fn page_offset(page: u32) -> u64 {
    (u64::from(page) + 1) * PAGE_BYTES as u64
}

/// The length of the file of a layer that ends at `end`.
fn file_bytes(end: Block) -> u64 {
    page_offset(end.0.div_ceil(PAGE_BLOCKS))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changed_pages_are_merged_across_gaps_of_up_to_8_kib() {
        let ranges: Vec<_> = capture_pages(&BlockMap::default(), &[0, 3, 7, 8])
            .iter()
            .map(|range| (range.first_page, range.bytes.len() / PAGE_BYTES))
            .collect();
        assert_eq!(ranges, [(0, 4), (7, 2)]);
    }
}
