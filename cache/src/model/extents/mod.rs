//! A layer's extent list: which blocks it holds, and which of those are zero.
//!
//! Its file has 8 bytes for each extent. A layer with more than [`MAX_EXTENTS`] has a map there instead, with two
//! bits for each block as in an overlay, and requires the feature `block-map`. The map of the largest disk is
//! exactly as long as the longest list, so every layer fits, and a release that lacks the feature gets as far as
//! refusing it by name.

pub mod block_map;

use crate::model::block::{BLOCK_BYTES, Block, Extent};
use crate::model::extents::block_map::{BlockMap, PAGE_BLOCKS, PAGE_BYTES};
use crate::model::format::{self, u32_at};
use crate::model::limits::{MAX_BLOCKS, MAX_EXTENTS};
use crate::{Code, Result};

const ZERO_FLAG: u32 = 1 << 31;
const MAP_FEATURE: &str = "block-map";
const MAX_MAP_BYTES: usize = (MAX_BLOCKS / PAGE_BLOCKS) as usize * PAGE_BYTES;
const _: () = assert!(MAX_MAP_BYTES <= MAX_EXTENTS * ENTRY_BYTES);

/// The encoded length of one extent.
pub const ENTRY_BYTES: usize = 8;
/// The length of the longest extent file.
pub const MAX_FILE_BYTES: usize =
    format::PREAMBLE_BYTES + MAX_EXTENTS * ENTRY_BYTES + blake3::OUT_LEN;

/// What a layer holds for a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// The bytes in its data file.
    Data,
    /// Zeroes, which hide whatever lies below and take no space.
    Zero,
}

/// Extents in disk order, none overlapping another.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Extents(Vec<(Extent, Content)>);

impl Extents {
    /// Adds an extent that lies after all the others.
    pub fn push(&mut self, extent: Extent, content: Content) {
        debug_assert!(!extent.is_empty() && self.end() <= extent.start);
        match self.0.last_mut() {
            Some((last, same)) if last.end == extent.start && *same == content => {
                last.end = extent.end
            }
            _ => self.0.push((extent, content)),
        }
    }

    /// Every extent.
    pub fn all(&self) -> &[(Extent, Content)] {
        &self.0
    }

    /// The extents with this content.
    pub fn of(&self, content: Content) -> impl DoubleEndedIterator<Item = Extent> + Clone + '_ {
        self.0
            .iter()
            .filter(move |entry| entry.1 == content)
            .map(|entry| entry.0)
    }

    /// The total length of the extents with this content.
    pub fn bytes(&self, content: Content) -> u64 {
        self.of(content)
            .map(|extent| u64::from(extent.blocks()) * BLOCK_BYTES as u64)
            .sum()
    }

    /// The length of all its blocks, written or zeroed.
    pub fn changed_bytes(&self) -> u64 {
        self.bytes(Content::Data) + self.bytes(Content::Zero)
    }

    /// The block after the last one held.
    pub fn end(&self) -> Block {
        self.0.last().map_or(Block(0), |last| last.0.end)
    }

    /// The block after the last one that holds data: the least length of the data file.
    pub fn data_end(&self) -> Block {
        self.of(Content::Data)
            .next_back()
            .map_or(Block(0), |last| last.end)
    }

    /// Fails if there are more extents than a VHS can list.
    pub fn check_listable(&self) -> Result<()> {
        if self.0.len() <= MAX_EXTENTS {
            return Ok(());
        }
        Err(Code::Failed.error(format!(
            "the layer has {} separate extents, and a VHS holds at most {MAX_EXTENTS}; \
             \"snapblk flatten\" makes a copy of the snapshot that can be pushed",
            self.0.len()
        )))
    }

    /// Counts the shortest gaps as data, until at most `most` extents are left, which must be at least one.
    ///
    /// Every extent must be data, and the gaps must read as zeroes: this is for a stack with nothing below it.
    pub fn bridge_gaps(&mut self, most: usize) {
        let mut longest_gap = 1;
        while self.0.len() > most {
            let mut excess = self.0.len() - most;
            self.0.dedup_by(|(later, _), (earlier, _)| {
                let is_bridged = excess > 0 && later.start.0 - earlier.end.0 <= longest_gap;
                if is_bridged {
                    earlier.end = later.end;
                    excess -= 1;
                }
                is_bridged
            });
            longest_gap = longest_gap.saturating_mul(2);
        }
    }

    /// Appends the entries: for each, its first block with the zero flag, then its length.
    pub fn encode_entries(&self, out: &mut Vec<u8>) -> Result<()> {
        self.check_listable()?;
        for &(extent, content) in &self.0 {
            let flag = if content == Content::Zero {
                ZERO_FLAG
            } else {
                0
            };
            out.extend((extent.start.0 | flag).to_le_bytes());
            out.extend(extent.blocks().to_le_bytes());
        }
        Ok(())
    }

    /// Reads what [`Self::encode_entries`] wrote, trusting none of it.
    pub fn decode_entries(bytes: &[u8]) -> Result<Self> {
        let damaged = |why| Code::Corrupt.error(format!("its extent list {why}"));
        if !bytes.len().is_multiple_of(ENTRY_BYTES) || bytes.len() / ENTRY_BYTES > MAX_EXTENTS {
            return Err(damaged("has an impossible length"));
        }
        let mut extents = Self(Vec::with_capacity(bytes.len() / ENTRY_BYTES));
        for entry in bytes.chunks_exact(ENTRY_BYTES) {
            let (word, blocks) = (u32_at(entry, 0), u32_at(entry, 4));
            let start = Block(word & !ZERO_FLAG);
            if start < extents.end() || blocks == 0 || blocks > MAX_BLOCKS - start.0 {
                return Err(damaged("is out of order or out of range"));
            }
            let content = if word & ZERO_FLAG == 0 {
                Content::Data
            } else {
                Content::Zero
            };
            extents.push(Extent::new(start, blocks), content);
        }
        Ok(extents)
    }

    /// The contents of a layer's extent file: preamble, entries or map, and the BLAKE3 of both.
    pub fn to_file(&self) -> Result<Vec<u8>> {
        if self.0.len() > MAX_EXTENTS {
            return Ok(self.to_map_file());
        }
        let mut bytes = format::EXTENTS.preamble().to_vec();
        self.encode_entries(&mut bytes)?;
        bytes.extend(blake3::hash(&bytes).as_bytes());
        Ok(bytes)
    }

    fn to_map_file(&self) -> Vec<u8> {
        let mut map = BlockMap::default();
        for &(extent, content) in &self.0 {
            map.set(extent, content);
        }
        let mut bytes = format::EXTENTS.preamble_requiring(MAP_FEATURE).to_vec();
        for page in 0..self.end().0.div_ceil(PAGE_BLOCKS) {
            map.encode_page(page, &mut bytes);
        }
        bytes.extend(blake3::hash(&bytes).as_bytes());
        bytes
    }

    /// Reads what [`Self::to_file`] wrote.
    pub fn from_file(bytes: &[u8]) -> Result<Self> {
        let after_map_preamble =
            bytes.strip_prefix(&format::EXTENTS.preamble_requiring(MAP_FEATURE));
        let rest = match after_map_preamble {
            Some(rest) => rest,
            None => format::EXTENTS.after_preamble(bytes)?,
        };
        let body = match rest.split_last_chunk() {
            Some((body, hash))
                if blake3::hash(&bytes[..bytes.len() - blake3::OUT_LEN]) == *hash =>
            {
                body
            }
            _ => return Err(Code::Corrupt.error("its extent list does not match its checksum")),
        };
        if after_map_preamble.is_some() {
            Self::decode_map(body)
        } else {
            Self::decode_entries(body)
        }
    }

    fn decode_map(bytes: &[u8]) -> Result<Self> {
        let (pages, rest) = bytes.as_chunks::<PAGE_BYTES>();
        if !rest.is_empty() || bytes.len() > MAX_MAP_BYTES {
            return Err(Code::Corrupt.error("its block map has an impossible length"));
        }
        let mut map = BlockMap::default();
        for (number, page) in (0..).zip(pages) {
            if *page != [0; PAGE_BYTES] {
                map.load_page(number, page)?;
            }
        }
        Ok(map.extents())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Extents {
        let mut extents = Extents::default();
        extents.push(Extent::new(Block(0), 2), Content::Data);
        extents.push(Extent::new(Block(2), 1), Content::Data);
        extents.push(Extent::new(Block(3), 4), Content::Zero);
        extents.push(Extent::new(Block(MAX_BLOCKS - 1), 1), Content::Zero);
        extents
    }

    #[test]
    fn only_touching_extents_with_the_same_content_are_joined() {
        assert_eq!(sample().all().len(), 3);
        assert_eq!(sample().bytes(Content::Data), 3 * 4096);
        assert_eq!(sample().data_end(), Block(3));
    }

    #[test]
    fn any_changed_or_missing_byte_of_the_file_is_caught() {
        let bytes = sample().to_file().unwrap();
        assert_eq!(Extents::from_file(&bytes).unwrap(), sample());
        for at in 0..bytes.len() {
            let mut changed = bytes.clone();
            changed[at] ^= 1;
            assert!(Extents::from_file(&changed).is_err(), "byte {at}");
            assert!(Extents::from_file(&bytes[..at]).is_err(), "length {at}");
        }
    }

    #[test]
    fn a_map_reads_back_as_its_list_and_a_reader_of_lists_refuses_it_by_name() {
        let mut extents = Extents::default();
        extents.push(Extent::new(Block(1), 40), Content::Data);
        extents.push(Extent::new(Block(41), PAGE_BLOCKS), Content::Zero);
        extents.push(Extent::new(Block(4 * PAGE_BLOCKS - 1), 1), Content::Data);
        let mut bytes = extents.to_map_file();
        assert_eq!(Extents::from_file(&bytes).unwrap(), extents);

        let refusal = format::EXTENTS.after_preamble(&bytes).unwrap_err();
        assert_eq!(refusal.code, Code::Unsupported);
        assert!(refusal.message.contains("\"block-map\""), "{refusal}");

        bytes[format::PREAMBLE_BYTES] ^= 1;
        assert_eq!(Extents::from_file(&bytes).unwrap_err().code, Code::Corrupt);
    }

    #[test]
    fn the_shortest_gaps_are_bridged_and_no_more_than_need_be() {
        let bridged = |most| {
            let mut extents = Extents::default();
            for start in [0, 100, 102, 110, 112, MAX_BLOCKS - 1] {
                extents.push(Extent::new(Block(start), 1), Content::Data);
            }
            extents.bridge_gaps(most);
            Vec::from_iter(
                extents
                    .of(Content::Data)
                    .map(|extent| (extent.start.0, extent.end.0)),
            )
        };
        let last = (MAX_BLOCKS - 1, MAX_BLOCKS);
        assert_eq!(bridged(6).len(), 6);
        assert_eq!(
            bridged(5),
            [(0, 1), (100, 103), (110, 111), (112, 113), last]
        );
        assert_eq!(bridged(3), [(0, 1), (100, 113), last]);
        assert_eq!(bridged(1), [(0, MAX_BLOCKS)]);
    }

    #[test]
    fn overlapping_empty_and_oversized_entries_are_refused() {
        for words in [
            &[0, 2, 1, 1][..],
            &[5, 0],
            &[1, MAX_BLOCKS],
            &[1, u32::MAX],
            &[1],
        ] {
            let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
            assert_eq!(
                Extents::decode_entries(&bytes).unwrap_err().code,
                Code::Corrupt,
                "{words:?}"
            );
        }
    }
}
