//! What a disk has done, in shared memory that its worker writes and its keeper reads.
//!
//! The keeper owns the memory, so the counts outlive each worker, and reading them never disturbs one.
//!
//! ```text
//!     0  for each class of request, 32 words: its latency buckets, its nanoseconds and its bytes
//!  1024  a word for each other count
//!  4096  the length of the trail
//!  4104  the trail: for each run that this VMM has read from a fixed layer, its first block and its length
//! ```

mod readings;

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use rustix::fs::{MemfdFlags, SealFlags};
use snapblk_cache::layer::hints::{Hints, MAX_EXTENTS};
use snapblk_cache::model::block::{Extent, index};
use snapblk_cache::sys::mapping::Mapping;
use vm_memory::VolatileMemory;

use self::readings::BUCKETS;
pub use self::readings::{Readings, Requests, bucket_seconds};

const NANOSECONDS: usize = BUCKETS;
const DATA_BYTES: usize = BUCKETS + 1;
const CLASS_WORDS: usize = 32;
const COUNTS: usize = 4 * CLASS_WORDS;
const TRAIL_LENGTH: usize = 512;
const TRAIL: usize = TRAIL_LENGTH + 1;
const BYTES: usize = (TRAIL + MAX_EXTENTS) * 8;

/// What a request is counted as.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Class {
    Read,
    Write,
    Flush,
    /// Discards, write-zeroes, and requests that make no sense.
    Other,
}

/// Something that is only counted.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Count {
    Errors,
    Stalls,
    Misses,
    LimitWaits,
}

/// The number and the bytes of the requests of each class that a batch has completed.
#[derive(Debug, Default)]
pub(crate) struct Tally([(u64, u64); 4]);

impl Tally {
    #[inline]
    pub fn add(&mut self, class: Class, bytes: u64) {
        let counted = &mut self.0[class as usize];
        *counted = (counted.0 + 1, counted.1 + bytes);
    }
}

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

    /// Counts requests that each took this long, and empties the tally.
    #[inline]
    pub(crate) fn record(&self, tally: &mut Tally, took: Duration) {
        let nanoseconds = u64::try_from(took.as_nanos()).unwrap_or(u64::MAX);
        let bucket =
            (nanoseconds.div_ceil(1000).next_power_of_two().ilog2() as usize).min(BUCKETS - 1);
        for (class, (requests, bytes)) in std::mem::take(tally)
            .0
            .into_iter()
            .enumerate()
            .filter(|class| class.1.0 > 0)
        {
            let words = class * CLASS_WORDS;
            self.add(words + bucket, requests);
            self.add(words + NANOSECONDS, requests.wrapping_mul(nanoseconds));
            self.add(words + DATA_BYTES, bytes);
        }
    }

    pub(crate) fn count(&self, count: Count) {
        self.add(COUNTS + count as usize, 1);
    }

    /// The counts, of a keeper that has run for this long.
    pub(crate) fn read(&self, time: Duration) -> Readings {
        let [read, write, flush, other] = [Class::Read, Class::Write, Class::Flush, Class::Other]
            .map(|class| {
                let word = |at| self.get(class as usize * CLASS_WORDS + at);
                let buckets = Vec::from_iter((0..BUCKETS).map(word));
                let requests = buckets
                    .iter()
                    .fold(0u64, |sum, &more| sum.saturating_add(more));
                Requests {
                    requests,
                    bytes: word(DATA_BYTES),
                    seconds: word(NANOSECONDS) as f64 / 1e9,
                    buckets,
                }
            });
        let [errors, stalls, misses, limit_waits] = [
            Count::Errors,
            Count::Stalls,
            Count::Misses,
            Count::LimitWaits,
        ]
        .map(|count| self.get(COUNTS + count as usize));
        Readings {
            seconds: time.as_secs_f64(),
            read,
            write,
            flush,
            other,
            errors,
            stalls,
            misses,
            limit_waits,
        }
    }

    /// Adds a run to the trail, while that has room.
    pub(crate) fn note_read(&self, run: Extent) {
        let length = index(self.get(TRAIL_LENGTH));
        if length >= MAX_EXTENTS {
            return;
        }
        match length
            .checked_sub(1)
            .map(|last| (last, split(self.get(TRAIL + last))))
        {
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

    /// One thread at a time writes, so this needs no atomic addition.
    #[inline]
    fn add(&self, word: usize, amount: u64) {
        self.with(word, |word| {
            word.store(word.load(Relaxed).wrapping_add(amount), Relaxed)
        });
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
        self.0
            .as_ref()?
            .slice()
            .get_atomic_ref(word * 8)
            .ok()
            .map(act)
    }
}

fn join(start: u32, blocks: u32) -> u64 {
    u64::from(start) | u64::from(blocks) << 32
}

#[expect(clippy::cast_possible_truncation, reason = "the word has two halves")]
fn split(word: u64) -> (u32, u32) {
    (word as u32, (word >> 32) as u32)
}
