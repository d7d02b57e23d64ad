//! Where each block group keeps its own tables.
//!
//! ```text
//! | superblock? | descriptors? | block bitmap | inode bitmap | inode table | data … |
//! ```
//!
//! With `meta_bg`, each block of descriptors lies among the 128 groups that it describes. So the
//! filesystem grows to any size, mounted or not, with no blocks set aside and none moved.

use snapblk_cache::model::block::{BLOCK_BYTES, Block, Extent};

use super::inode::INODE_BYTES;

/// As many as one block of a bitmap has bits.
pub const GROUP_BLOCKS: u32 = 8 * BLOCK_BYTES as u32;
pub const DESCRIPTOR_BYTES: usize = 32;
const DESCRIPTORS_PER_BLOCK: u32 = (BLOCK_BYTES / DESCRIPTOR_BYTES) as u32;
const INODES_PER_BLOCK: u32 = (BLOCK_BYTES / INODE_BYTES) as u32;

#[derive(Clone, Copy)]
pub struct Geometry {
    pub blocks: u32,
    pub groups: u32,
    pub group_inodes: u32,
}

/// The blocks of one group.
pub struct Group {
    pub all: Extent,
    pub superblock: Option<Block>,
    /// Where it keeps a block of descriptors, and which of those blocks that is.
    pub descriptors: Option<(Block, usize)>,
    pub block_bitmap: Block,
    pub inode_bitmap: Block,
    pub inode_table: Block,
    pub data: Extent,
}

impl Geometry {
    /// With about this many inodes, or the most that there can be. `None` if not even the tables fit.
    pub fn new(size_bytes: u64, inodes: u64) -> Option<Self> {
        let mut blocks = Block::containing(size_bytes).0;
        while blocks > 0 {
            let groups = blocks.div_ceil(GROUP_BLOCKS);
            let share = inodes.div_ceil(groups.into()).min(GROUP_BLOCKS.into()) as u32;
            let geometry = Self {
                blocks,
                groups,
                group_inodes: share.next_multiple_of(INODES_PER_BLOCK),
            };
            let last = geometry.group(groups - 1);
            if !last.data.is_empty() {
                return Some(geometry);
            }
            blocks = last.all.start.0;
        }
        None
    }

    pub fn group(self, number: u32) -> Group {
        let start = Block(number * GROUP_BLOCKS);
        let all = Extent::new(start, GROUP_BLOCKS).until(Block(self.blocks));
        let has_superblock = number == 0
            || [3u32, 5, 7]
                .iter()
                .any(|base| base.pow(number.ilog(*base)) == number);
        let has_descriptors =
            [0, 1, DESCRIPTORS_PER_BLOCK - 1].contains(&(number % DESCRIPTORS_PER_BLOCK));
        let descriptors = start + u32::from(has_superblock);
        let block_bitmap = descriptors + u32::from(has_descriptors);
        let inode_table = block_bitmap + 2;
        Group {
            all,
            superblock: has_superblock.then_some(start),
            descriptors: has_descriptors
                .then_some((descriptors, (number / DESCRIPTORS_PER_BLOCK) as usize)),
            block_bitmap,
            inode_bitmap: block_bitmap + 1,
            inode_table,
            data: all.from(inode_table + self.group_inodes / INODES_PER_BLOCK),
        }
    }
}
