//! A disk that is read at any offset, and whose bytes are not trusted.

use std::ops::Range;

use snapblk_cache::Result;

pub trait Device {
    /// Reads `length` bytes at each of the offsets. They are asked for together, since they may have to be fetched.
    fn read_each(&mut self, offsets: &[u64], length: usize) -> Result<Vec<Vec<u8>>>;

    /// Says that these bytes will be read, so that they can be fetched together.
    fn prefetch(&mut self, ranges: &[Range<u64>]) -> Result<()>;

    /// Whether any of these bytes may be other than zero.
    fn has_data(&self, bytes: Range<u64>) -> bool;

    fn read(&mut self, offset: u64, length: usize) -> Result<Vec<u8>> {
        Ok(self.read_each(&[offset], length)?.swap_remove(0))
    }
}
