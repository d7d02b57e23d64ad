//! A shared mapping of part of a file, seen as volatile memory.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;

use memmap2::{Advice, MmapOptions, MmapRaw};
use vm_memory::VolatileSlice;

/// A shared file mapping. Touch it only inside [`crate::sys::sigbus::guarded`].
#[derive(Debug)]
pub struct Mapping(MmapRaw);

impl Mapping {
    /// Maps `bytes` of `file` from `offset`. The range may reach past the end of the file.
    pub fn new(file: &File, offset: u64, bytes: usize, writable: bool) -> io::Result<Self> {
        crate::sys::sigbus::install();
        let mut options = MmapOptions::new();
        options.offset(offset).len(bytes);
        let raw = if writable {
            options.map_raw(file)
        } else {
            options.map_raw_read_only(file)
        }?;
        // A fault then brings in one small page. Reading around it would make a large folio, and one
        // store to that would allocate all of it on the disk.
        raw.advise(Advice::Random)?;
        Ok(Self(raw))
    }

    /// The mapped bytes. A store through a mapping that is not writable kills the process.
    #[inline]
    pub fn slice(&self) -> VolatileSlice<'_> {
        // SAFETY: the range stays mapped for as long as `self` is borrowed, and is reached only
        // through volatile slices.
        unsafe { VolatileSlice::new(self.0.as_mut_ptr(), self.0.len()) }
    }
}
