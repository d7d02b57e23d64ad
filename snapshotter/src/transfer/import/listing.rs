//! A listing: what one step of an import has read, and where it has put each file.
//!
//! With it, a later import repeats the step without its image layers, and finds files in the step's layer.
//!
//! ```text
//!  0  preamble
//! 64  the listing in the `postcard` encoding, as one zstd frame with a checksum
//! ```

use std::cmp::Reverse;
use std::fmt;
use std::io::{Read, Write};
use std::marker::PhantomData;

use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use snapblk_cache::model::block::{self, Block, Extent};
use snapblk_cache::model::format;
use snapblk_cache::model::id::{ImportKey, LayerId};
use snapblk_cache::model::limits::{MAX_BLOCKS, MAX_IMAGE_LAYERS};
use snapblk_cache::{Code, Error, Result};

use crate::image::entry_log::EntryLog;
use crate::transfer::listings::MAX_STORED_BYTES;

/// The longest listing before compression.
const MAX_BYTES: u64 = 128 << 20;
/// The most files in a listing. An empty one takes far more room in memory than in the listing.
const MAX_FILES: usize = 1 << 20;
/// How many of a layer's files the catalog can find it by.
const INDEXED_FILES: usize = 256;

/// The order of the fields is part of the format.
#[derive(Serialize, Deserialize)]
pub struct Listing {
    pub key: ImportKey,
    /// The layer that the step has made. A step that has changed nothing has the layer of the step before.
    pub layer: LayerId,
    /// The other layers that have some of its files.
    #[serde(deserialize_with = "at_most::<MAX_IMAGE_LAYERS, _, _>")]
    pub donors: Vec<LayerId>,
    /// The entries of each of its image layers, or none if they were too many. The step cannot be repeated then.
    #[serde(deserialize_with = "at_most::<MAX_FILES, _, _>")]
    pub tars: Vec<EntryLog>,
    /// Its new files that have data, in the order in which the filesystem has placed them.
    #[serde(deserialize_with = "at_most::<MAX_FILES, _, _>")]
    pub files: Vec<ListedFile>,
}

#[derive(Serialize, Deserialize)]
pub struct ListedFile {
    pub fingerprint: u64,
    /// The blocks of the file that are not zero.
    pub runs: Vec<Run>,
    /// The index of the donor that has their data, if the step's own layer does not.
    pub donor: Option<usize>,
    /// Where that data lies in its layer.
    pub stored: Vec<Run>,
}

/// An extent, as a listing has it.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "(u32, u32)", into = "(u32, u32)")]
pub struct Run(pub Extent);

impl From<Run> for (u32, u32) {
    fn from(Run(extent): Run) -> Self {
        (extent.start.0, extent.blocks())
    }
}

impl TryFrom<(u32, u32)> for Run {
    type Error = Error;

    fn try_from((start, blocks): (u32, u32)) -> Result<Self> {
        if blocks == 0 || blocks > MAX_BLOCKS.saturating_sub(start) {
            return Err(damaged());
        }
        Ok(Self(Extent::new(Block(start), blocks)))
    }
}

impl ListedFile {
    pub fn blocks(&self) -> u64 {
        block::count(self.stored.iter().map(|Run(extent)| extent))
    }

    fn is_possible(&self, donor_count: usize) -> bool {
        self.donor.is_none_or(|donor| donor < donor_count)
            && self
                .runs
                .is_sorted_by(|Run(earlier), Run(later)| earlier.end <= later.start)
            && block::count(self.runs.iter().map(|Run(extent)| extent)) == self.blocks()
    }
}

impl Listing {
    /// The files whose data is in its own layer.
    pub fn own_files(&self) -> impl Iterator<Item = &ListedFile> {
        self.files
            .iter()
            .filter(|file| file.donor.is_none() && !file.stored.is_empty())
    }

    /// The fingerprints of the largest of those.
    pub fn largest_files(&self) -> Vec<u64> {
        let mut files: Vec<&ListedFile> = self.own_files().collect();
        files.sort_by_key(|file| Reverse(file.blocks()));
        files
            .iter()
            .take(INDEXED_FILES)
            .map(|file| file.fingerprint)
            .collect()
    }

    /// Returns `None` if it is too long to be read again.
    pub fn encode(&self) -> Result<Option<Vec<u8>>> {
        let plain = postcard::to_stdvec(self).expect("a vector takes any listing");
        if self.files.len() > MAX_FILES || plain.len() as u64 > MAX_BYTES {
            return Ok(None);
        }
        let mut encoder = zstd::Encoder::new(
            format::LISTING.preamble().to_vec(),
            zstd::DEFAULT_COMPRESSION_LEVEL,
        )?;
        encoder.include_checksum(true)?;
        encoder.write_all(&plain)?;
        let bytes = encoder.finish()?;
        Ok((bytes.len() as u64 <= MAX_STORED_BYTES).then_some(bytes))
    }

    /// Reads what [`Self::encode`] wrote, trusting none of it.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let mut plain = Vec::new();
        let decoder = zstd::Decoder::new(format::LISTING.after_preamble(bytes)?)?;
        decoder
            .take(MAX_BYTES)
            .read_to_end(&mut plain)
            .map_err(|_| damaged())?;

        Self::parse(&plain)
    }

    /// Reads a listing that has been decompressed.
    pub fn parse(plain: &[u8]) -> Result<Self> {
        let listing: Self = postcard::from_bytes(plain).map_err(|_| damaged())?;
        let donor_count = listing.donors.len();
        if !listing
            .files
            .iter()
            .all(|file| file.is_possible(donor_count))
        {
            return Err(damaged());
        }
        Ok(listing)
    }
}

/// Reads a list, and fails before it has more than `LIMIT` items.
fn at_most<'de, const LIMIT: usize, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> std::result::Result<Vec<T>, D::Error> {
    struct Bounded<const LIMIT: usize, T>(PhantomData<T>);

    impl<'de, const LIMIT: usize, T: Deserialize<'de>> Visitor<'de> for Bounded<LIMIT, T> {
        type Value = Vec<T>;

        fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
            write!(formatter, "at most {LIMIT} items")
        }

        fn visit_seq<A: SeqAccess<'de>>(
            self,
            mut list: A,
        ) -> std::result::Result<Vec<T>, A::Error> {
            let mut items = Vec::new();
            while let Some(item) = list.next_element()? {
                if items.len() == LIMIT {
                    return Err(de::Error::invalid_length(LIMIT + 1, &self));
                }
                items.push(item);
            }
            Ok(items)
        }
    }

    deserializer.deserialize_seq(Bounded::<LIMIT, T>(PhantomData))
}

pub fn damaged() -> Error {
    Code::Corrupt.error("the listing of an earlier import does not fit its layer")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_with_too_many_files_is_neither_written_nor_read() {
        let empty_file = || ListedFile {
            fingerprint: 0,
            runs: Vec::new(),
            donor: None,
            stored: Vec::new(),
        };
        let listing = Listing {
            key: ImportKey::from_bytes([1; 16]),
            layer: LayerId::from_bytes([2; 16]),
            donors: Vec::new(),
            tars: Vec::new(),
            files: std::iter::repeat_with(empty_file)
                .take(MAX_FILES + 1)
                .collect(),
        };
        assert!(listing.encode().unwrap().is_none());
        assert!(Listing::parse(&postcard::to_stdvec(&listing).unwrap()).is_err());
    }
}
