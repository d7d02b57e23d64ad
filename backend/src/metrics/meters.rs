//! A disk's counters, in shared memory that its device writes and its owner reads.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix::fs::{MemfdFlags, SealFlags};
use snapblk_cache::layer::hints::{Hints, MAX_EXTENTS};
use snapblk_cache::model::block::{Extent, index};
use snapblk_cache::sys::mapping::AtomicMapping;

use super::readings::{BUCKETS, Readings, Requests};

const CLASSES: usize = 4;

// Positions within the words of one class. Its latency buckets come first.
const NANOSECONDS_WORD: usize = BUCKETS;
const DATA_BYTES_WORD: usize = BUCKETS + 1;
const WORDS_PER_CLASS: usize = 32;

// Positions within the whole memory, in words.
const FIRST_COUNT_WORD: usize = CLASSES * WORDS_PER_CLASS;
const LEASE_WORD: usize = 256;
const TRAIL_LENGTH_WORD: usize = 512;
const FIRST_TRAIL_WORD: usize = TRAIL_LENGTH_WORD + 1;

const MEMORY_BYTES: usize = (FIRST_TRAIL_WORD + MAX_EXTENTS) * size_of::<u64>();

/// What a request is counted as.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Class {
    Read,
    Write,
    Flush,
    /// Discards, write-zeroes, and requests for the serial number.
    Other,
}

/// An event that is counted, but not timed. [`Readings`] describes each.
///
/// A keeper shares these words with the workers of later releases, so add new variants at the end.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Count {
    Errors,
    Stalls,
    Misses,
    LimitWaits,
}

/// The requests that one batch has completed, by class.
#[derive(Debug, Default)]
pub(crate) struct Tally {
    classes: [ClassTally; CLASSES],
}

#[derive(Debug, Default)]
struct ClassTally {
    requests: u64,
    bytes: u64,
}

impl Tally {
    /// Adds one request that moved this many bytes.
    #[inline]
    pub fn add(&mut self, class: Class, bytes: u64) {
        let tally = &mut self.classes[class as usize];
        tally.requests += 1;
        tally.bytes += bytes;
    }
}

/// A view of a disk's counters. The default view has no memory, and counts nothing.
///
/// The keeper owns the memory, so the counts outlive each worker, and reading them never disturbs
/// one. The memory is an array of 64-bit words, each of which is read and written atomically:
///
/// ```text
///  byte
///     0  32 words for each class of request: its latency buckets, its nanoseconds and its bytes
///  1024  one word for each `Count`
///  2048  the deadline of the disk's lease, which only the keeper writes
///  4096  the length of the trail
///  4104  the trail, with one word for each run
/// ```
///
/// The trail lists, in order, the runs of blocks that the current VMM has read from fixed layers.
#[derive(Clone, Debug, Default)]
pub struct Meters {
    memory: Option<Arc<AtomicMapping<AtomicU64>>>,
}

impl Meters {
    /// Makes the memory, with file seals so that nobody can truncate it.
    pub fn create() -> io::Result<File> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(rustix::fs::memfd_create("snapblk-meters", flags)?);
        file.set_len(MEMORY_BYTES as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(file)
    }

    /// Maps the memory that [`Self::create`] made.
    pub fn map(file: &File) -> io::Result<Self> {
        let memory = AtomicMapping::new(file, MEMORY_BYTES)?;
        Ok(Self {
            memory: Some(Arc::new(memory)),
        })
    }

    /// Counts the requests in `tally` as having each taken this long, and empties the tally.
    #[inline]
    pub(crate) fn record(&self, tally: &mut Tally, took: Duration) {
        let nanoseconds = u64::try_from(took.as_nanos()).unwrap_or(u64::MAX);
        let bucket = latency_bucket(nanoseconds);
        let tally = std::mem::take(tally);
        for (class, completed) in tally.classes.into_iter().enumerate() {
            if completed.requests == 0 {
                continue;
            }
            let first_word = class * WORDS_PER_CLASS;
            let total_nanoseconds = completed.requests.wrapping_mul(nanoseconds);
            self.add(first_word + bucket, completed.requests);
            self.add(first_word + NANOSECONDS_WORD, total_nanoseconds);
            self.add(first_word + DATA_BYTES_WORD, completed.bytes);
        }
    }

    /// Counts one event.
    pub(crate) fn count(&self, count: Count) {
        self.add(FIRST_COUNT_WORD + count as usize, 1);
    }

    /// Reads all the counters of a server that has run for `uptime`.
    pub(crate) fn read(&self, uptime: Duration) -> Readings {
        Readings {
            seconds: uptime.as_secs_f64(),
            read: self.read_class(Class::Read),
            write: self.read_class(Class::Write),
            flush: self.read_class(Class::Flush),
            other: self.read_class(Class::Other),
            errors: self.read_count(Count::Errors),
            stalls: self.read_count(Count::Stalls),
            misses: self.read_count(Count::Misses),
            limit_waits: self.read_count(Count::LimitWaits),
        }
    }

    fn read_class(&self, class: Class) -> Requests {
        let first_word = class as usize * WORDS_PER_CLASS;
        let buckets: Vec<u64> = (0..BUCKETS)
            .map(|bucket| self.get(first_word + bucket))
            .collect();
        Requests {
            requests: buckets.iter().copied().fold(0, u64::saturating_add),
            bytes: self.get(first_word + DATA_BYTES_WORD),
            seconds: self.get(first_word + NANOSECONDS_WORD) as f64 / 1e9,
            buckets,
        }
    }

    #[inline]
    pub(crate) fn read_count(&self, count: Count) -> u64 {
        self.get(FIRST_COUNT_WORD + count as usize)
    }

    #[inline]
    pub(crate) fn lease_word(&self) -> u64 {
        self.get(LEASE_WORD)
    }

    pub(crate) fn set_lease_word(&self, value: u64) {
        self.set(LEASE_WORD, value);
    }

    /// Adds a run to the trail, unless the trail is full. A run that continues the last joins it.
    pub(crate) fn add_to_trail(&self, run: Extent) {
        let length = index(self.get(TRAIL_LENGTH_WORD));
        if length >= MAX_EXTENTS {
            return;
        }
        if let Some(last_position) = length.checked_sub(1) {
            let mut last = self.trail_run(last_position);
            if last.start.checked_add(last.blocks) == Some(run.start.0) {
                last.blocks += run.blocks();
                self.set(FIRST_TRAIL_WORD + last_position, last.to_word());
                return;
            }
        }
        let new = TrailRun {
            start: run.start.0,
            blocks: run.blocks(),
        };
        self.set(FIRST_TRAIL_WORD + length, new.to_word());
        self.set(TRAIL_LENGTH_WORD, length as u64 + 1);
    }

    /// Empties the trail. Call this only while no worker runs.
    pub(crate) fn restart_trail(&self) {
        self.set(TRAIL_LENGTH_WORD, 0);
    }

    /// What the latest VMM has read so far.
    pub fn trail(&self) -> Hints {
        let length = index(self.get(TRAIL_LENGTH_WORD));
        let runs = (0..length).map(|position| self.trail_run(position));
        Hints::new(runs.map(|run| (run.start, run.blocks)))
    }

    fn trail_run(&self, position: usize) -> TrailRun {
        TrailRun::from_word(self.get(FIRST_TRAIL_WORD + position))
    }

    /// One thread at a time writes, so this needs no atomic addition.
    #[inline]
    fn add(&self, position: usize, amount: u64) {
        if let Some(word) = self.word(position) {
            let sum = word.load(Ordering::Relaxed).wrapping_add(amount);
            word.store(sum, Ordering::Relaxed);
        }
    }

    #[inline]
    fn get(&self, position: usize) -> u64 {
        self.word(position)
            .map_or(0, |word| word.load(Ordering::Relaxed))
    }

    #[inline]
    fn set(&self, position: usize, value: u64) {
        if let Some(word) = self.word(position) {
            word.store(value, Ordering::Relaxed);
        }
    }

    #[inline]
    fn word(&self, position: usize) -> Option<&AtomicU64> {
        self.memory.as_ref()?.words().get(position)
    }
}

#[inline]
fn latency_bucket(nanoseconds: u64) -> usize {
    let microseconds = nanoseconds.div_ceil(1000);
    let bucket = microseconds.next_power_of_two().ilog2() as usize;
    bucket.min(BUCKETS - 1)
}

/// One run of the trail. Its word has the first block in the low half, and the length in the high.
struct TrailRun {
    start: u32,
    blocks: u32,
}

impl TrailRun {
    #[expect(clippy::cast_possible_truncation, reason = "the word has two halves")]
    fn from_word(word: u64) -> Self {
        Self {
            start: word as u32,
            blocks: (word >> 32) as u32,
        }
    }

    fn to_word(&self) -> u64 {
        u64::from(self.start) | (u64::from(self.blocks) << 32)
    }
}
