//! Decompresses one frame of a VHS, and checks it against its hash.

use snapblk_cache::{Code, Result};
use zstd::bulk::Decompressor;

use super::index::Index;

/// The state and the buffer that one thread keeps from frame to frame.
#[derive(Default)]
pub struct Decoder {
    decompressor: Decompressor<'static>,
    buffer: Vec<u8>,
}

impl Decoder {
    /// Returns the frame's blocks, packed together. Whatever `stored` holds, it cannot make the
    /// buffer grow past the length that the index gives the frame.
    pub fn decode(&mut self, index: &Index, frame: usize, stored: &[u8]) -> Result<&[u8]> {
        let extents = index.frames.blocks_of(frame);
        let expected_bytes = extents.iter().map(|extent| extent.bytes()).sum();
        if self.buffer.len() < expected_bytes {
            self.buffer.resize(expected_bytes, 0);
        }

        let blocks = &mut self.buffer[..expected_bytes];
        let decompressed = self.decompressor.decompress_to_buffer(stored, blocks);
        let is_complete = decompressed.is_ok_and(|bytes| bytes == expected_bytes);
        if !is_complete || blake3::hash(blocks) != index.hash_of(frame) {
            return Err(Code::Corrupt.error(format!("frame {frame} does not match its hash")));
        }
        Ok(blocks)
    }
}
