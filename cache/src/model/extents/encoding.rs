//! An extent list as it is stored, in a layer's extent file and in the index of a VHS.
//!
//! ```text
//!  byte
//!     0  preamble
//!    64  one `Entry` for each extent, or references, or the pages of a block map
//!   -32  the BLAKE3 hash of all that comes before
//! ```
//!
//! The extent file of a layer with more than [`MAX_EXTENTS`] holds a block map, and requires the
//! feature `block-map`. The map of the largest disk is exactly as long as the longest list. So
//! every layer fits, and a release that lacks the feature gets as far as refusing it by name.

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::block_map::{BlockMap, PAGE_BLOCKS, PAGE_BYTES};
use super::list::{Content, Extents};
use super::references::{self, REFERENCE_BYTES};
use crate::model::block::{Block, Extent};
use crate::model::format;
use crate::model::limits::{MAX_BLOCKS, MAX_EXTENTS};
use crate::{Code, Result};

/// The encoded length of one extent.
pub const ENTRY_BYTES: usize = size_of::<Entry>();
/// The length of the longest extent file.
pub const MAX_FILE_BYTES: usize =
    format::PREAMBLE_BYTES + MAX_EXTENTS * ENTRY_BYTES + blake3::OUT_LEN;

const MAP_FEATURE: &str = "block-map";
const MAX_MAP_BYTES: usize = (MAX_BLOCKS / PAGE_BLOCKS) as usize * PAGE_BYTES;
const _: () = assert!(MAX_MAP_BYTES <= MAX_EXTENTS * ENTRY_BYTES);

/// One stored extent.
///
/// ```text
///  byte
///     0  its first block, with the top bit set if it is zero
///     4  its length in blocks
/// ```
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Entry {
    start_and_flag: U32,
    blocks: U32,
}

impl Entry {
    /// A disk has at most 2³¹ blocks, so no block's number has this bit.
    const ZERO_FLAG: u32 = 1 << 31;

    fn new(extent: Extent, content: Content) -> Self {
        let flag = match content {
            Content::Data => 0,
            Content::Zero => Self::ZERO_FLAG,
        };
        Self {
            start_and_flag: U32::new(extent.start.0 | flag),
            blocks: U32::new(extent.blocks()),
        }
    }

    fn start(&self) -> Block {
        Block(self.start_and_flag.get() & !Self::ZERO_FLAG)
    }

    fn content(&self) -> Content {
        if self.start_and_flag.get() & Self::ZERO_FLAG == 0 {
            Content::Data
        } else {
            Content::Zero
        }
    }
}

/// What the entries of a stored list are. The preamble before the list says so.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListKind {
    /// Extents of data and of zeroes.
    Blocks,
    /// References, which require the feature [`format::REFERENCES`].
    References,
}

impl ListKind {
    /// Reads the preamble that opens `bytes`. A newer format is refused by name.
    pub fn after_preamble(format: format::Binary, bytes: &[u8]) -> Result<Self> {
        if bytes.starts_with(&Self::References.preamble(format)) {
            return Ok(Self::References);
        }
        format.after_preamble(bytes)?;
        Ok(Self::Blocks)
    }

    /// The preamble that goes before such a list.
    pub fn preamble(self, format: format::Binary) -> [u8; format::PREAMBLE_BYTES] {
        match self {
            Self::Blocks => format.preamble(),
            Self::References => format.preamble_requiring(format::REFERENCES),
        }
    }

    /// The encoded length of one entry.
    pub fn entry_bytes(self) -> usize {
        match self {
            Self::Blocks => ENTRY_BYTES,
            Self::References => REFERENCE_BYTES,
        }
    }
}

impl Extents {
    /// What its entries are.
    pub fn kind(&self) -> ListKind {
        if self.references().is_empty() {
            ListKind::Blocks
        } else {
            ListKind::References
        }
    }

    /// The number of its entries.
    pub fn entry_count(&self) -> usize {
        self.all().len() + self.references().len()
    }

    /// Appends its entries.
    pub fn encode_entries(&self, out: &mut Vec<u8>) -> Result<()> {
        self.check_listable()?;
        for &(extent, content) in self.all() {
            out.extend_from_slice(Entry::new(extent, content).as_bytes());
        }
        references::encode(self.references(), out);
        Ok(())
    }

    /// Reads what [`Self::encode_entries`] wrote, trusting none of it.
    pub fn decode_entries(kind: ListKind, bytes: &[u8]) -> Result<Self> {
        match kind {
            ListKind::Blocks => Self::decode_blocks(bytes),
            ListKind::References => Ok(Self::of_references(references::decode(bytes)?)),
        }
    }

    fn decode_blocks(bytes: &[u8]) -> Result<Self> {
        let entries = match <[Entry]>::ref_from_bytes(bytes) {
            Ok(entries) if entries.len() <= MAX_EXTENTS => entries,
            _ => return Err(Code::Corrupt.error("its extent list has an impossible length")),
        };

        let mut extents = Self::with_capacity(entries.len());
        for entry in entries {
            let start = entry.start();
            let blocks = entry.blocks.get();
            if start < extents.end() || blocks == 0 || blocks > MAX_BLOCKS - start.0 {
                return Err(Code::Corrupt.error("its extent list is out of order or out of range"));
            }
            extents.push(Extent::new(start, blocks), entry.content());
        }
        Ok(extents)
    }

    /// The contents of a layer's extent file.
    pub fn to_file(&self) -> Result<Vec<u8>> {
        if self.all().len() > MAX_EXTENTS {
            return Ok(self.to_map_file());
        }
        let mut bytes = self.kind().preamble(format::EXTENTS).to_vec();
        self.encode_entries(&mut bytes)?;
        append_hash(&mut bytes);
        Ok(bytes)
    }

    fn to_map_file(&self) -> Vec<u8> {
        let mut map = BlockMap::default();
        for &(extent, content) in self.all() {
            map.set(extent, content);
        }

        let mut bytes = format::EXTENTS.preamble_requiring(MAP_FEATURE).to_vec();
        for page in 0..self.end().0.div_ceil(PAGE_BLOCKS) {
            map.encode_page(page, &mut bytes);
        }
        append_hash(&mut bytes);
        bytes
    }

    /// Reads what [`Self::to_file`] wrote.
    pub fn from_file(bytes: &[u8]) -> Result<Self> {
        if bytes.starts_with(&format::EXTENTS.preamble_requiring(MAP_FEATURE)) {
            return Self::decode_map(verified_body(bytes)?);
        }
        // The preamble goes first, so that a newer format is refused by name and not as damaged.
        let kind = ListKind::after_preamble(format::EXTENTS, bytes)?;
        Self::decode_entries(kind, verified_body(bytes)?)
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

fn append_hash(file: &mut Vec<u8>) {
    let hash = blake3::hash(file);
    file.extend_from_slice(hash.as_bytes());
}

/// What lies between the preamble and the hash of an extent file, if the hash matches.
fn verified_body(file: &[u8]) -> Result<&[u8]> {
    if let Some((hashed, hash)) = file.split_last_chunk::<{ blake3::OUT_LEN }>()
        && let Some(body) = hashed.get(format::PREAMBLE_BYTES..)
        && blake3::hash(hashed) == *hash
    {
        return Ok(body);
    }
    Err(Code::Corrupt.error("its extent list does not match its checksum"))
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
                Extents::decode_entries(ListKind::Blocks, &bytes)
                    .unwrap_err()
                    .code,
                Code::Corrupt,
                "{words:?}"
            );
        }
    }
}
