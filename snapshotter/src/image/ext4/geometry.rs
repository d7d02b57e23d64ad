//! Where each block group keeps its own tables.
//!
//! ```text
//! | superblock? | descriptors? | block bitmap | inode bitmap | inode table | data … |
//! ```
//!
//! With `meta_bg`, each block of descriptors lies among the 128 groups that it describes. So the
//! filesystem can grow to any size, mounted or not, with no blocks set aside and none moved.

use snapblk_cache::model::block::{BLOCK_BYTES, Block, Extent};

use super::inode::INODE_BYTES;

/// A bitmap takes one block, and this limits both the blocks and the inodes of a group.
const BITMAP_BITS: u32 = 8 * BLOCK_BYTES as u32;
pub const BLOCKS_PER_GROUP: u32 = BITMAP_BITS;
pub const DESCRIPTOR_BYTES: usize = 32;
const DESCRIPTORS_PER_BLOCK: u32 = (BLOCK_BYTES / DESCRIPTOR_BYTES) as u32;
pub const INODES_PER_BLOCK: u32 = (BLOCK_BYTES / INODE_BYTES) as u32;

/// One for every 16 KiB. With this number, no table moves when the disk has another size.
const STANDARD_INODES_PER_GROUP: u32 = 8192;

#[derive(Clone, Copy)]
pub struct Geometry {
    pub blocks: u32,
    pub groups: u32,
    pub inodes_per_group: u32,
}

/// The blocks of one group.
pub struct Group {
    pub all: Extent,
    pub superblock: Option<Block>,
    pub descriptors: Option<DescriptorCopy>,
    pub block_bitmap: Block,
    pub inode_bitmap: Block,
    pub inode_table: Block,
    pub data: Extent,
}

/// A group's copy of one block of the table of descriptors.
pub struct DescriptorCopy {
    /// Where the copy lies on the disk.
    pub block: Block,
    /// Which block of the table it is.
    pub table_block: usize,
}

impl Geometry {
    /// Lays out a filesystem with about this many inodes, or with the most that it can have.
    /// Returns `None` if not even the tables fit.
    pub fn fitted(size_bytes: u64, inodes: u64) -> Option<Self> {
        Self::new(size_bytes, |groups| {
            inodes.div_ceil(groups.into()).min(BITMAP_BITS.into()) as u32
        })
    }

    /// The layout that filesystems of all sizes have in common. Returns `None` for one that is shorter
    /// than a group.
    pub fn standard(size_bytes: u64) -> Option<Self> {
        if Block::containing(size_bytes).0 < BLOCKS_PER_GROUP {
            return None;
        }
        Self::new(size_bytes, |_| STANDARD_INODES_PER_GROUP)
    }

    pub fn inodes(self) -> u64 {
        u64::from(self.groups) * u64::from(self.inodes_per_group)
    }

    fn new(size_bytes: u64, inodes_per_group: impl Fn(u32) -> u32) -> Option<Self> {
        let mut blocks = Block::containing(size_bytes).0;
        while blocks > 0 {
            let groups = blocks.div_ceil(BLOCKS_PER_GROUP);

            let geometry = Self {
                blocks,
                groups,
                inodes_per_group: inodes_per_group(groups).next_multiple_of(INODES_PER_BLOCK),
            };

            let last = geometry.group(groups - 1);
            if !last.data.is_empty() {
                return Some(geometry);
            }
            // The last group is too short for its own tables, so the filesystem ends before it.
            blocks = last.all.start.0;
        }
        None
    }

    pub fn group(self, number: u32) -> Group {
        let start = Block(number * BLOCKS_PER_GROUP);
        let all = Extent::new(start, BLOCKS_PER_GROUP).until(Block(self.blocks));

        let mut next = start;
        let mut superblock = None;
        if has_superblock(number) {
            superblock = Some(next);
            next = next + 1;
        }
        let mut descriptors = None;
        if has_descriptors(number) {
            descriptors = Some(DescriptorCopy {
                block: next,
                table_block: (number / DESCRIPTORS_PER_BLOCK) as usize,
            });
            next = next + 1;
        }

        let inode_table = next + 2;
        Group {
            all,
            superblock,
            descriptors,
            block_bitmap: next,
            inode_bitmap: next + 1,
            inode_table,
            data: all.starting_at(inode_table + self.inodes_per_group / INODES_PER_BLOCK),
        }
    }
}

/// With `sparse_super`, only group 0 and the powers of 3, 5 and 7 have a copy of the superblock.
pub fn has_superblock(group: u32) -> bool {
    let is_power_of = |base: u32| base.pow(group.ilog(base)) == group;
    group == 0 || is_power_of(3) || is_power_of(5) || is_power_of(7)
}

/// Of the groups that share a block of descriptors, the first, second and last have a copy of it.
fn has_descriptors(group: u32) -> bool {
    let position = group % DESCRIPTORS_PER_BLOCK;
    position == 0 || position == 1 || position == DESCRIPTORS_PER_BLOCK - 1
}
