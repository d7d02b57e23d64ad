//! A model of what a disk holds, which shows which writes have gone into it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};
use snapblk_cache::host::medium;
use snapblk_cache::model::block::{BLOCK_BYTES, Block};

/// Every write goes to this block, so only the right order of layers gives the latest one there.
const SHARED_BLOCK: u32 = 0;

/// Stands for the bytes of a block. Each write fills whole blocks with one byte, which is their tag. Any other
/// block has a hash.
pub type Tag = u64;

pub fn tag_of(block: &[u8]) -> Tag {
    if block == [block[0]; BLOCK_BYTES] {
        return block[0].into();
    }
    Tag::from_le_bytes(*blake3::hash(block).as_bytes().first_chunk().unwrap())
}

/// The blocks of a disk that are not zero.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Contents {
    /// The tag in each block, by the block's number.
    tags: BTreeMap<u32, Tag>,
}

impl Contents {
    /// A write goes to the shared block, and to a block that no other write touches.
    pub fn blocks_of_write(tag: u8) -> [u32; 2] {
        [SHARED_BLOCK, tag.into()]
    }

    pub fn of_image(image: &File) -> io::Result<Self> {
        let mut contents = Self::default();
        let mut bytes = [0; BLOCK_BYTES];
        for extent in medium::allocated(image, image.metadata()?.len())? {
            for block in extent.pieces(1) {
                image.read_exact_at(&mut bytes, block.start.offset())?;
                contents.set(block.start, tag_of(&bytes));
            }
        }
        Ok(contents)
    }

    /// These contents, after one more write.
    pub fn with_write(&self, tag: u8) -> Self {
        let mut contents = self.clone();
        for block in Self::blocks_of_write(tag) {
            contents.tags.insert(block, tag.into());
        }
        contents
    }

    /// Whether these contents have every write that went into `earlier`.
    pub fn continues(&self, earlier: &Self) -> bool {
        earlier
            .tags
            .iter()
            .all(|(block, tag)| *block == SHARED_BLOCK || self.tags.get(block) == Some(tag))
    }

    pub fn has(&self, write: u8) -> bool {
        self.tags.get(&write.into()) == Some(&write.into())
    }

    pub fn is_blank(&self) -> bool {
        self.tags.is_empty()
    }

    pub fn set(&mut self, block: Block, tag: Tag) {
        if tag != 0 {
            self.tags.insert(block.0, tag);
        }
    }
}
