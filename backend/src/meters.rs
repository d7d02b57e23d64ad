//! What a disk has done, in shared memory that its worker writes and its keeper reads.
//!
//! The keeper owns the memory, so the counts outlive each worker, and reading them never disturbs one.
//!
//! ```text
//!     0  counters, of 8 bytes each
//!  4096  the length of the trail
//!  4104  the trail: for each run that this VMM has read from a fixed layer, its first block and its length
//! ```

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::fs::{MemfdFlags, SealFlags};
use snapblk_cache::block::{Extent, index};
use snapblk_cache::hints::{Hints, MAX_EXTENTS};
use snapblk_cache::mapping::Mapping;
use vm_memory::VolatileMemory;

const TRAIL_LENGTH: usize = 512;
const TRAIL: usize = TRAIL_LENGTH + 1;
const BYTES: usize = (TRAIL + MAX_EXTENTS) * 8;

/// A view of the memory. The default one has none, and counts nothing.
#[derive(Clone, Debug, Default)]
pub struct Meters(Option<Arc<Mapping>>);

impl Meters {
    /// Makes the memory, sealed so that nobody can truncate it.
    pub(crate) fn create() -> io::Result<File> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(rustix::fs::memfd_create("snapblk-meters", flags)?);
        file.set_len(BYTES as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(file)
    }

    pub(crate) fn map(file: &File) -> io::Result<Self> {
        Mapping::new(file, 0, BYTES, true).map(|mapping| Self(Some(Arc::new(mapping))))
    }

    /// Adds a run to the trail, while that has room.
    pub(crate) fn note_read(&self, run: Extent) {
        let length = index(self.get(TRAIL_LENGTH));
        if length >= MAX_EXTENTS {
            return;
        }
        match length.checked_sub(1).map(|last| (last, split(self.get(TRAIL + last)))) {
            Some((last, (start, blocks))) if start.checked_add(blocks) == Some(run.start.0) => {
                self.set(TRAIL + last, join(start, blocks + run.blocks()));
            }
            _ => {
                self.set(TRAIL + length, join(run.start.0, run.blocks()));
                self.set(TRAIL_LENGTH, length as u64 + 1);
            }
        }
    }

    /// Empties the trail. There is no worker.
    pub(crate) fn restart_trail(&self) {
        self.set(TRAIL_LENGTH, 0);
    }

    /// What the latest VMM has read so far.
    pub fn trail(&self) -> Hints {
        Hints::new((0..index(self.get(TRAIL_LENGTH))).map(|at| split(self.get(TRAIL + at))))
    }

    #[inline]
    fn get(&self, word: usize) -> u64 {
        self.with(word, |word| word.load(Relaxed)).unwrap_or(0)
    }

    #[inline]
    fn set(&self, word: usize, value: u64) {
        self.with(word, |word| word.store(value, Relaxed));
    }

    #[inline]
    fn with<T>(&self, word: usize, act: impl FnOnce(&AtomicU64) -> T) -> Option<T> {
        self.0.as_ref()?.slice().get_atomic_ref(word * 8).ok().map(act)
    }
}

fn join(start: u32, blocks: u32) -> u64 {
    u64::from(start) | u64::from(blocks) << 32
}

#[expect(clippy::cast_possible_truncation, reason = "the word has two halves")]
fn split(word: u64) -> (u32, u32) {
    (word as u32, (word >> 32) as u32)
}
