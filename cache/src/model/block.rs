//! Blocks, and runs of them.

use std::ops::{Add, Sub};

/// The unit of copy-on-write.
pub const BLOCK_BYTES: usize = 4096;
/// The unit that a guest addresses.
pub const SECTOR_BYTES: u64 = 512;
/// The blocks of the largest disk: 8 TiB.
pub const MAX_BLOCKS: u32 = 1 << 31;

/// A block of zeroes.
pub static ZERO_BLOCK: [u8; BLOCK_BYTES] = [0; BLOCK_BYTES];

const _: () = assert!(usize::BITS == 64, "snapblk needs a 64-bit host");

/// Converts a file offset or length to a memory index. Nothing is lost on a 64-bit host.
#[expect(clippy::cast_possible_truncation, reason = "usize has 64 bits")]
#[inline]
pub const fn index(value: u64) -> usize {
    value as usize
}

/// The number of whole blocks in `bytes` of a disk.
#[expect(
    clippy::cast_possible_truncation,
    reason = "a disk has at most 2^31 blocks"
)]
#[inline]
pub const fn whole_blocks(bytes: usize) -> u32 {
    (bytes / BLOCK_BYTES) as u32
}

/// The number of a block on its disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Block(pub u32);

impl Block {
    /// The block that holds the byte at `offset`, which lies within a disk.
    #[inline]
    pub const fn containing(offset: u64) -> Self {
        Self(whole_blocks(index(offset)))
    }

    /// The first block that starts at `offset` or later. Given a disk's size, that is the block
    /// after the disk's last.
    #[inline]
    pub const fn at_or_after(offset: u64) -> Self {
        Self::containing(offset + BLOCK_BYTES as u64 - 1)
    }

    /// The byte at which the block starts, both on the disk and in a layer's data file.
    #[inline]
    pub const fn offset(self) -> u64 {
        self.0 as u64 * BLOCK_BYTES as u64
    }
}

impl Add<u32> for Block {
    type Output = Self;

    #[inline]
    fn add(self, blocks: u32) -> Self {
        Self(self.0 + blocks)
    }
}

impl Sub for Block {
    type Output = u32;

    #[inline]
    fn sub(self, earlier: Self) -> u32 {
        self.0 - earlier.0
    }
}

/// The blocks from `start` up to, but not including, `end`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    /// The first block.
    pub start: Block,
    /// The block after the last.
    pub end: Block,
}

impl Extent {
    /// Every block of the largest disk.
    pub const WHOLE_DISK: Self = Self {
        start: Block(0),
        end: Block(MAX_BLOCKS),
    };

    /// The extent that begins at `start` and is `blocks` blocks long.
    #[inline]
    pub fn new(start: Block, blocks: u32) -> Self {
        Self {
            start,
            end: start + blocks,
        }
    }

    /// Every block that the byte range touches.
    #[inline]
    pub fn covering(offset: u64, bytes: u64) -> Self {
        Self {
            start: Block::containing(offset),
            end: Block::at_or_after(offset + bytes),
        }
    }

    /// Its length in blocks.
    #[inline]
    pub fn blocks(self) -> u32 {
        self.end - self.start
    }

    /// Its length in bytes.
    #[inline]
    pub fn bytes(self) -> usize {
        self.blocks() as usize * BLOCK_BYTES
    }

    /// Whether it has no block.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.start >= self.end
    }

    /// Whether it holds `block`.
    #[inline]
    pub fn contains(self, block: Block) -> bool {
        self.start <= block && block < self.end
    }

    /// The part from `start` on.
    #[inline]
    pub fn starting_at(self, start: Block) -> Self {
        Self {
            start: start.max(self.start),
            end: self.end,
        }
    }

    /// The part before `end`.
    #[inline]
    pub fn until(self, end: Block) -> Self {
        Self {
            start: self.start,
            end: end.min(self.end),
        }
    }

    /// Cuts it into pieces of at most `max_blocks` blocks.
    pub fn pieces(self, max_blocks: u32) -> impl Iterator<Item = Self> {
        let starts = (self.start.0..self.end.0).step_by(max_blocks as usize);
        starts.map(move |start| {
            let start = Block(start);
            let blocks_left = self.end - start;
            Self::new(start, blocks_left.min(max_blocks))
        })
    }
}

/// Appends `extent` to a list, growing the last entry where the two touch.
pub fn append(list: &mut Vec<Extent>, extent: Extent) {
    match list.last_mut() {
        Some(last) if last.end == extent.start => last.end = extent.end,
        _ => list.push(extent),
    }
}

/// The blocks of `list` that `removed` lacks. Both are in order, without overlaps.
pub fn subtract(list: impl IntoIterator<Item = Extent>, removed: &[Extent]) -> Vec<Extent> {
    let mut left = Vec::new();
    for mut rest in list {
        let first = removed.partition_point(|hole| hole.end <= rest.start);
        for hole in removed[first..]
            .iter()
            .take_while(move |hole| hole.start < rest.end)
        {
            if rest.start < hole.start {
                append(&mut left, rest.until(hole.start));
            }
            rest = rest.starting_at(hole.end);
        }
        if !rest.is_empty() {
            append(&mut left, rest);
        }
    }
    left
}

/// The number of blocks in some extents.
pub fn count<'a>(list: impl IntoIterator<Item = &'a Extent>) -> u64 {
    list.into_iter()
        .map(|extent| u64::from(extent.blocks()))
        .sum()
}

/// The runs of blocks that are not all zeroes. `bytes` holds whole blocks, the first of which is
/// `start`.
pub fn nonzero_runs(start: Block, bytes: &[u8]) -> Vec<Extent> {
    let mut runs = Vec::new();
    for (number, block) in (start.0..).zip(bytes.chunks_exact(BLOCK_BYTES)) {
        if block != ZERO_BLOCK {
            append(&mut runs, Extent::new(Block(number), 1));
        }
    }
    runs
}
