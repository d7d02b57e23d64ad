//! One background read, and the limits on such reads.

use snapblk_cache::model::block::Extent;

/// The most blocks in one background read.
pub const MAX_READ_BLOCKS: u32 = 64;
/// The most background reads at a time.
pub const MAX_READS: u8 = 128;

/// A read whose only purpose is to bring blocks into the page cache.
#[derive(Clone, Copy, Debug)]
pub struct BackgroundRead {
    /// Names the read when it ends. It is below [`MAX_READS`], and no other read in flight has it.
    pub slot: u8,
    /// The file's position in the stack.
    pub position: u8,
    /// At most [`MAX_READ_BLOCKS`] blocks.
    pub extent: Extent,
}
