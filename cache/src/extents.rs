//! A layer's extent list: which blocks it holds, and which of those are zero.

use crate::block::{BLOCK_BYTES, Block, Extent};
use crate::format::{self, u32_at};
use crate::limits::{MAX_BLOCKS, MAX_EXTENTS};
use crate::{Code, Result};

const ZERO_FLAG: u32 = 1 << 31;

/// The encoded length of one extent.
pub const ENTRY_BYTES: usize = 8;
/// The length of the longest extent file.
pub const MAX_FILE_BYTES: usize = format::PREAMBLE_BYTES + MAX_EXTENTS * ENTRY_BYTES + blake3::OUT_LEN;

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
            Some((last, same)) if last.end == extent.start && *same == content => last.end = extent.end,
            _ => self.0.push((extent, content)),
        }
    }

    /// Every extent.
    pub fn all(&self) -> &[(Extent, Content)] {
        &self.0
    }

    /// The extents with this content.
    pub fn of(&self, content: Content) -> impl DoubleEndedIterator<Item = Extent> + Clone + '_ {
        self.0.iter().filter(move |entry| entry.1 == content).map(|entry| entry.0)
    }

    /// The total length of the extents with this content.
    pub fn bytes(&self, content: Content) -> u64 {
        self.of(content).map(|extent| u64::from(extent.blocks()) * BLOCK_BYTES as u64).sum()
    }

    /// The block after the last one held.
    pub fn end(&self) -> Block {
        self.0.last().map_or(Block(0), |last| last.0.end)
    }

    /// The block after the last one that holds data: the least length of the data file.
    pub fn data_end(&self) -> Block {
        self.of(Content::Data).next_back().map_or(Block(0), |last| last.end)
    }

    /// Appends the entries: for each, its first block with the zero flag, then its length.
    pub fn encode_entries(&self, out: &mut Vec<u8>) -> Result<()> {
        if self.0.len() > MAX_EXTENTS {
            return Err(Code::Failed.error(format!("a layer holds at most {MAX_EXTENTS} separate extents")));
        }
        for &(extent, content) in &self.0 {
            let flag = if content == Content::Zero { ZERO_FLAG } else { 0 };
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
            let content = if word & ZERO_FLAG == 0 { Content::Data } else { Content::Zero };
            extents.push(Extent::new(start, blocks), content);
        }
        Ok(extents)
    }

    /// The contents of a layer's extent file: preamble, entries, and the BLAKE3 of both.
    pub fn to_file(&self) -> Result<Vec<u8>> {
        let mut bytes = format::EXTENTS.preamble().to_vec();
        self.encode_entries(&mut bytes)?;
        bytes.extend(blake3::hash(&bytes).as_bytes());
        Ok(bytes)
    }

    /// Reads what [`Self::to_file`] wrote.
    pub fn from_file(bytes: &[u8]) -> Result<Self> {
        match format::EXTENTS.after_preamble(bytes)?.split_last_chunk() {
            Some((entries, hash)) if blake3::hash(&bytes[..bytes.len() - blake3::OUT_LEN]) == *hash => {
                Self::decode_entries(entries)
            }
            _ => Err(Code::Corrupt.error("its extent list does not match its checksum")),
        }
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
    fn overlapping_empty_and_oversized_entries_are_refused() {
        for words in [&[0, 2, 1, 1][..], &[5, 0], &[1, MAX_BLOCKS], &[1, u32::MAX], &[1]] {
            let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
            assert_eq!(Extents::decode_entries(&bytes).unwrap_err().code, Code::Corrupt, "{words:?}");
        }
    }
}
