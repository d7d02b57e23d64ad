//! Reads a range of a local file as the body of an object.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use snapblk_cache::Result;

use super::errors::truncated;
use super::interface::Body;

/// The bytes of a local file, from `offset` onwards.
pub struct FileBody {
    pub file: File,
    pub offset: u64,
}

impl Body for FileBody {
    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        // The offset may come from a damaged index, and the kernel takes only signed offsets.
        let end = self.offset.saturating_add(bytes.len() as u64);
        if i64::try_from(end).is_err() {
            return Err(truncated());
        }
        match self.file.read_exact_at(bytes, self.offset) {
            Ok(()) => {
                self.offset = end;
                Ok(())
            }
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(truncated()),
            Err(error) => Err(error.into()),
        }
    }
}
