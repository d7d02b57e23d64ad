//! Shared mappings of files, seen as volatile bytes or as atomic words.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::marker::PhantomData;

use memmap2::{Advice, MmapOptions, MmapRaw};
use vm_memory::{AtomicInteger, VolatileSlice};

use super::sigbus;

/// A shared mapping of part of a file. Touch it only inside [`sigbus::guarded`].
///
/// Only one thread at a time can reach it: the type is not `Sync`, and its slices cannot leave
/// their thread. Volatile accesses from two threads would be a data race, and the second thread
/// would see the scratch page that stands in for a failed one.
///
/// ```compile_fail,E0277
/// fn share<T: Sync>() {}
/// share::<snapblk_cache::sys::mapping::Mapping>();
/// ```
#[derive(Debug)]
pub struct Mapping {
    raw: MmapRaw,
    not_sync: PhantomData<Cell<u8>>,
}

impl Mapping {
    /// Maps `bytes` of `file` from `offset`. The range may reach past the end of the file.
    pub fn new(file: &File, offset: u64, bytes: usize, writable: bool) -> io::Result<Self> {
        Ok(Self {
            raw: map(file, offset, bytes, writable)?,
            not_sync: PhantomData,
        })
    }

    /// Brings every page into memory, and keeps it there.
    pub fn lock_in_memory(&self) -> io::Result<()> {
        self.raw.lock()
    }

    /// The mapped bytes. A store through a mapping that is not writable kills the process.
    #[inline]
    pub fn slice(&self) -> VolatileSlice<'_> {
        // SAFETY: the range stays mapped for as long as `self` is borrowed, and is reached only
        // through volatile slices, on this thread.
        unsafe { VolatileSlice::new(self.raw.as_mut_ptr(), self.raw.len()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // If this is inside a guarded access, one of our pages may be aside. Put back later, it
        // would replace whatever has been mapped at its address by then.
        sigbus::put_all_back();
    }
}

/// A shared mapping of a file of atomic words, which any thread or process may use at any time.
///
/// A page that fails kills the process, so this is for memory files that cannot be truncated.
#[derive(Debug)]
pub struct AtomicMapping<Word> {
    raw: MmapRaw,
    word: PhantomData<Word>,
}

impl<Word: AtomicInteger> AtomicMapping<Word> {
    /// Maps the first `bytes` of `file` for reading and writing.
    pub fn new(file: &File, bytes: usize) -> io::Result<Self> {
        Ok(Self {
            raw: map(file, 0, bytes, true)?,
            word: PhantomData,
        })
    }

    /// The mapped words.
    #[inline]
    pub fn words(&self) -> &[Word] {
        let count = self.raw.len() / size_of::<Word>();
        // SAFETY: the range stays mapped and writable for as long as `self` is borrowed. It starts
        // at a page boundary, so it is aligned. Any bits are a valid atomic integer, which others
        // may change at any time, and this type gives no other kind of access.
        unsafe { std::slice::from_raw_parts(self.raw.as_mut_ptr().cast::<Word>(), count) }
    }
}

fn map(file: &File, offset: u64, bytes: usize, writable: bool) -> io::Result<MmapRaw> {
    sigbus::install();
    let mut options = MmapOptions::new();
    options.offset(offset).len(bytes);
    let raw = if writable {
        options.map_raw(file)?
    } else {
        options.map_raw_read_only(file)?
    };
    // With this advice, a fault brings in one small page. Reading around it would make a large
    // folio, and one store to that would allocate all of it on the disk.
    raw.advise(Advice::Random)?;
    Ok(raw)
}
