//! A model of what a disk holds, which shows which writes have gone into it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use snapblk_cache::model::block::BLOCK_BYTES;

/// Every write goes to this block, so only the right order of layers gives the latest one there.
const SHARED_BLOCK: u32 = 0;

/// The blocks of a disk that are not zero. Each write fills whole blocks with one byte, its *tag*.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Contents {
    /// The tag in each block, by the block's number.
    tags: BTreeMap<u64, u8>,
}

impl Contents {
    /// A write goes to the shared block, and to a block that no other write touches.
    pub fn blocks_of_write(tag: u8) -> [u32; 2] {
        [SHARED_BLOCK, tag.into()]
    }

    pub fn of_image(image: &[u8]) -> Self {
        let mut contents = Self::default();
        contents.add_bytes(0, image);
        contents
    }

    /// These contents, after one more write.
    pub fn with_write(&self, tag: u8) -> Self {
        let mut contents = self.clone();
        for block in Self::blocks_of_write(tag) {
            contents.tags.insert(block.into(), tag);
        }
        contents
    }

    /// Whether these contents have every write that went into `earlier`.
    pub fn continues(&self, earlier: &Self) -> bool {
        earlier.tags.iter().all(|(block, tag)| {
            *block == u64::from(SHARED_BLOCK) || self.tags.get(block) == Some(tag)
        })
    }

    pub fn is_blank(&self) -> bool {
        self.tags.is_empty()
    }

    /// Puts a layer's contents on top of these.
    pub fn add_layer(&mut self, layer: &Self) {
        self.tags.extend(&layer.tags);
    }

    /// Adds whole blocks that were read at `offset`. Panics if one of them mixes two writes.
    pub fn add_bytes(&mut self, offset: u64, bytes: &[u8]) {
        let first_number = offset / BLOCK_BYTES as u64;
        for (number, block) in (first_number..).zip(bytes.chunks(BLOCK_BYTES)) {
            let tag = block[0];
            assert!(block == [tag; BLOCK_BYTES], "block {number} is torn");
            if tag != 0 {
                self.tags.insert(number, tag);
            }
        }
    }
}
