//! A position in a tar, which moves forward by whole records.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use snapblk_cache::Result;

use super::header::{RECORD_BYTES, damaged};

/// The record that ends a tar.
pub const END_MARKER: [u8; RECORD_BYTES] = [0; RECORD_BYTES];

pub struct Cursor {
    file: Arc<File>,
    length: u64,
    offset: u64,
}

impl Cursor {
    pub fn new(mut file: File) -> Result<Self> {
        let length = file.seek(SeekFrom::End(0))?;
        Ok(Self {
            file: Arc::new(file),
            length,
            offset: 0,
        })
    }

    pub fn file(&self) -> Arc<File> {
        Arc::clone(&self.file)
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    pub fn is_at_end_of_file(&self) -> bool {
        self.offset >= self.length
    }

    pub fn is_at_end_marker(&self) -> bool {
        let mut record = [0; RECORD_BYTES];
        self.file.read_exact_at(&mut record, self.offset).is_ok() && record == END_MARKER
    }

    /// Fills `buffer`, and moves past those bytes and their padding.
    pub fn read(&mut self, buffer: &mut [u8]) -> Result<()> {
        let start = self.offset;
        self.skip(buffer.len() as u64)?;
        self.file.read_exact_at(buffer, start)?;
        Ok(())
    }

    /// Moves past `bytes` and their padding.
    pub fn skip(&mut self, bytes: u64) -> Result<()> {
        let end = self.offset.saturating_add(bytes);
        if end > self.length {
            let length = self.length;
            return Err(damaged(format!("the tar is cut short at byte {length}")));
        }
        self.offset = end.next_multiple_of(RECORD_BYTES as u64);
        Ok(())
    }
}
