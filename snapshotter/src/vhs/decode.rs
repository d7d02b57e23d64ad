//! Reading one frame of a VHS, which counts only once its hash has matched.

use snapblk_cache::{Code, Result};
use zstd::bulk::Decompressor;

use super::Index;

/// One thread's context and buffer.
#[derive(Default)]
pub struct Decoder {
    context: Decompressor<'static>,
    blocks: Vec<u8>,
}

impl Decoder {
    /// Returns the frame's blocks, packed. However it was made, it cannot grow past one frame's length.
    pub fn decode(&mut self, index: &Index, frame: usize, stored: &[u8]) -> Result<&[u8]> {
        let expected = index
            .frames
            .blocks_of(frame)
            .iter()
            .map(|extent| extent.bytes())
            .sum();
        self.blocks.resize(self.blocks.len().max(expected), 0);
        let blocks = &mut self.blocks[..expected];
        match self.context.decompress_to_buffer(stored, blocks) {
            Ok(bytes) if bytes == expected && blake3::hash(blocks) == index.hash_of(frame) => {
                Ok(blocks)
            }
            _ => Err(Code::Corrupt.error(format!("frame {frame} does not match its hash"))),
        }
    }
}
