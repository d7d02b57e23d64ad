//! The record of requests in flight, in shared memory that outlives the worker.
//!
//! A request is marked when it is taken, marked again with its used index before that is published,
//! and cleared afterwards. So whenever the worker dies, the marks and the ring's used index tell
//! exactly which requests the guest still waits for. Their number tells how far the available ring
//! had been read.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::fs::{MemfdFlags, SealFlags};
use snapblk_cache::sys::mapping::AtomicMapping;
use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, IntoBytes, transmute};

use super::limits::{MAX_QUEUE_SIZE, MAX_QUEUES};

const MARKS_PER_QUEUE: usize = MAX_QUEUE_SIZE as usize;
/// The length of the record.
pub const RECORD_BYTES: usize = MAX_QUEUES as usize * MARKS_PER_QUEUE * size_of::<Mark>();

/// A request's first attempt runs in a batch, where it earns no strike. Counting that attempt, a
/// request with this many strikes has killed three workers.
const MAX_STRIKES: u8 = 2;

/// The state of the request whose chain starts at one descriptor.
///
/// ```text
///  byte
///     0  its index in the used ring, if it is completed
///     2  flags: taken, completed, running alone
///     3  strikes
/// ```
///
/// A mark is loaded and stored whole, as one atomic word, so a kill never leaves half of a change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes)]
#[repr(C)]
struct Mark {
    used_index: U16,
    flags: u8,
    /// How many workers have died while this request ran alone.
    strikes: u8,
}

const _: () = assert!(size_of::<Mark>() == size_of::<AtomicU32>());

impl Mark {
    const TAKEN: u8 = 1 << 0;
    const COMPLETED: u8 = 1 << 1;
    /// No other request is running, so if the worker dies now, this one is to blame.
    const ALONE: u8 = 1 << 2;

    /// The mark of a descriptor that starts no request in flight.
    const FREE: Self = Self {
        used_index: U16::ZERO,
        flags: 0,
        strikes: 0,
    };

    #[inline]
    fn taken(strikes: u8) -> Self {
        Self {
            used_index: U16::ZERO,
            flags: Self::TAKEN,
            strikes,
        }
    }

    #[inline]
    fn completed(used_index: u16) -> Self {
        Self {
            used_index: U16::new(used_index),
            flags: Self::TAKEN | Self::COMPLETED,
            strikes: 0,
        }
    }

    /// Whether the guest can see the completion, given the used index in the ring.
    fn is_published(self, queue_size: u16, used_index: u16) -> bool {
        // A completion that is not published lies less than one queue's length ahead of the index.
        let distance_ahead = self.used_index.get().wrapping_sub(used_index);
        self.flags & Self::COMPLETED != 0 && distance_ahead >= queue_size
    }

    #[inline]
    fn from_word(word: u32) -> Self {
        transmute!(word.to_le())
    }

    #[inline]
    fn to_word(self) -> u32 {
        u32::from_le(transmute!(self))
    }
}

/// Makes an empty record, with file seals so that nobody can truncate it under a worker.
pub fn create() -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(rustix::fs::memfd_create("snapblk-inflight", flags)?);
    file.set_len(RECORD_BYTES as u64)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// The whole record: for each of [`MAX_QUEUES`] queues in turn, [`MAX_QUEUE_SIZE`] marks.
pub struct Record {
    mapping: AtomicMapping<AtomicU32>,
}

impl Record {
    /// Maps a record that [`create`] made.
    pub fn map(file: &File) -> io::Result<Self> {
        let mapping = AtomicMapping::new(file, RECORD_BYTES)?;
        Ok(Self { mapping })
    }

    /// The marks of one queue, whose index is below [`MAX_QUEUES`].
    #[inline]
    pub fn queue(&self, index: u16) -> Marks<'_> {
        let first = usize::from(index) * MARKS_PER_QUEUE;
        Marks {
            words: &self.mapping.words()[first..first + MARKS_PER_QUEUE],
        }
    }
}

/// One queue's marks. A request is named by its head, the first descriptor of its chain.
#[derive(Clone, Copy)]
pub struct Marks<'a> {
    words: &'a [AtomicU32],
}

impl Marks<'_> {
    /// Marks a request as in flight. Returns false if it is in flight already.
    #[inline]
    pub fn take(self, head: u16) -> bool {
        if self.get(head).to_word() != Mark::FREE.to_word() {
            return false;
        }
        self.set(head, Mark::taken(0));
        true
    }

    /// Runs one request by itself, so that it gets a strike if the worker dies meanwhile. Returns
    /// `None`, without running it, if it has killed too many workers.
    pub fn run_alone<T>(self, head: u16, run: impl FnOnce() -> T) -> Option<T> {
        let mark = self.get(head);
        if mark.strikes >= MAX_STRIKES {
            return None;
        }
        let flags = mark.flags | Mark::ALONE;
        self.set(head, Mark { flags, ..mark });
        let result = run();
        self.set(head, mark);
        Some(result)
    }

    /// Records where a request's completion lies in the used ring. Call this before publishing it.
    #[inline]
    pub fn complete(self, head: u16, used_index: u16) {
        self.set(head, Mark::completed(used_index));
    }

    /// Marks a request as no longer in flight.
    #[inline]
    pub fn clear(self, head: u16) {
        self.set(head, Mark::FREE);
    }

    /// Returns the heads that were taken and not published, given the used index that the guest can
    /// see. A request that was running alone gets a strike.
    pub fn recover(self, queue_size: u16, used_index: u16) -> Vec<u16> {
        let mut unfinished = Vec::new();
        for head in 0..queue_size {
            let mark = self.get(head);
            if mark.is_published(queue_size, used_index) {
                self.clear(head);
            } else if mark != Mark::FREE {
                let was_alone = mark.flags & Mark::ALONE != 0;
                let strikes = mark.strikes.saturating_add(u8::from(was_alone));
                self.set(head, Mark::taken(strikes.min(MAX_STRIKES)));
                unfinished.push(head);
            }
        }
        unfinished
    }

    #[inline]
    fn get(self, head: u16) -> Mark {
        match self.words.get(usize::from(head)) {
            Some(word) => Mark::from_word(word.load(Ordering::Relaxed)),
            None => Mark::FREE,
        }
    }

    #[inline]
    fn set(self, head: u16, mark: Mark) {
        if let Some(word) = self.words.get(usize::from(head)) {
            word.store(mark.to_word(), Ordering::Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_was_not_published_is_replayed_even_where_the_index_wraps() {
        for used in [0u16, 1, 7, u16::MAX] {
            let record = Record::map(&create().unwrap()).unwrap();
            let marks = record.queue(3);
            assert!([1, 2, 3].into_iter().all(|head| marks.take(head)));
            assert!(!marks.take(2));
            marks.complete(1, used.wrapping_sub(1));
            marks.complete(2, used);
            assert_eq!(marks.recover(8, used), [2, 3]);
            assert_eq!(
                marks.recover(8, used),
                [2, 3],
                "recovery can be killed and repeated"
            );
            assert!(marks.take(1));
        }
    }

    #[test]
    fn a_mark_has_the_bits_that_released_workers_use() {
        assert_eq!(Mark::FREE.to_word(), 0);
        assert_eq!(Mark::taken(2).to_word(), (2 << 24) | (1 << 16));
        assert_eq!(Mark::completed(0x1234).to_word(), (3 << 16) | 0x1234);
        assert_eq!(Mark::from_word(1 << 18).flags, Mark::ALONE);
    }

    #[test]
    fn a_request_that_keeps_killing_workers_is_not_run_again() {
        let record = Record::map(&create().unwrap()).unwrap();
        let marks = record.queue(0);
        marks.take(0);
        marks.take(1);
        let mut deaths = 1;
        loop {
            assert_eq!(marks.recover(8, 0), [0, 1]);
            let Some(at_death) = marks.run_alone(0, || marks.get(0)) else {
                break;
            };
            marks.set(0, at_death);
            deaths += 1;
        }
        assert_eq!(deaths, 3);
        assert!(
            marks.run_alone(1, || ()).is_some(),
            "its neighbour is not blamed"
        );
    }
}
