//! The record of requests in flight, in shared memory that outlives the worker.
//!
//! There is one word for each descriptor of each queue. A request is marked when it is taken, marked
//! again with its used index before that is published, and cleared afterwards. So whenever the worker
//! dies, the marks and the ring's used index tell exactly which requests the guest still waits for,
//! and their number tells how far the available ring had been read.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::fs::{MemfdFlags, SealFlags};
use snapblk_cache::sys::mapping::Mapping;
use vm_memory::{VolatileMemory, VolatileSlice};

use super::{MAX_QUEUE_SIZE, MAX_QUEUES};

const QUEUE_BYTES: usize = MAX_QUEUE_SIZE as usize * 4;
/// The length of the record.
pub const RECORD_BYTES: usize = MAX_QUEUES as usize * QUEUE_BYTES;

const TAKEN: u32 = 1 << 16;
/// The low 16 bits then hold its used index.
const COMPLETED: u32 = 1 << 17;
/// It is running by itself, so if the worker dies now, it is to blame.
const ALONE: u32 = 1 << 18;
const STRIKE: u32 = 1 << 24;
/// A request's first attempt runs in a batch and earns no strike. With that one, three workers have died.
const MAX_STRIKES: u32 = 2;

/// Makes an empty record, sealed so that nobody can truncate it under a worker.
pub fn create() -> io::Result<File> {
    let file = File::from(rustix::fs::memfd_create(
        "snapblk-inflight",
        MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
    )?);
    file.set_len(RECORD_BYTES as u64)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// The whole record.
pub struct Record(Mapping);

impl Record {
    pub fn map(file: &File) -> io::Result<Self> {
        Mapping::new(file, 0, RECORD_BYTES, true).map(Self)
    }

    #[inline]
    pub fn queue(&self, index: u16) -> Marks<'_> {
        Marks(
            self.0
                .slice()
                .subslice(usize::from(index) * QUEUE_BYTES, QUEUE_BYTES)
                .expect("the queue exists"),
        )
    }
}

/// One queue's marks, by the head of each chain.
#[derive(Clone, Copy)]
pub struct Marks<'a>(VolatileSlice<'a>);

impl Marks<'_> {
    /// Returns false if the head is in flight already.
    #[inline]
    pub fn take(self, head: u16) -> bool {
        let free = self.get(head) == 0;
        if free {
            self.set(head, TAKEN);
        }
        free
    }

    /// Runs one request by itself, unless it has killed too many workers.
    pub fn alone<T>(self, head: u16, run: impl FnOnce() -> T) -> Option<T> {
        let mark = self.get(head);
        (mark / STRIKE < MAX_STRIKES).then(|| {
            self.set(head, mark | ALONE);
            let result = run();
            self.set(head, mark);
            result
        })
    }

    #[inline]
    pub fn complete(self, head: u16, used_index: u16) {
        self.set(head, TAKEN | COMPLETED | u32::from(used_index));
    }

    #[inline]
    pub fn clear(self, head: u16) {
        self.set(head, 0);
    }

    /// The heads that were taken and not published, given the used index that the guest can see.
    pub fn recover(self, size: u16, used_index: u16) -> Vec<u16> {
        let mut heads = Vec::new();
        for head in 0..size {
            let mark = self.get(head);
            let [low, high, ..] = mark.to_le_bytes();
            let published = mark & COMPLETED != 0
                && u16::from_le_bytes([low, high]).wrapping_sub(used_index) >= size;
            if published {
                self.clear(head);
            } else if mark != 0 {
                let strikes = (mark / STRIKE + u32::from(mark & ALONE != 0)).min(MAX_STRIKES);
                self.set(head, TAKEN | (strikes * STRIKE));
                heads.push(head);
            }
        }
        heads
    }

    #[inline]
    fn get(self, head: u16) -> u32 {
        self.0
            .get_atomic_ref::<AtomicU32>(usize::from(head) * 4)
            .map_or(0, |mark| mark.load(Ordering::Relaxed))
    }

    #[inline]
    fn set(self, head: u16, mark: u32) {
        if let Ok(word) = self.0.get_atomic_ref::<AtomicU32>(usize::from(head) * 4) {
            word.store(mark, Ordering::Release);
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
    fn a_request_that_keeps_killing_workers_is_not_run_again() {
        let record = Record::map(&create().unwrap()).unwrap();
        let marks = record.queue(0);
        marks.take(0);
        marks.take(1);
        let mut deaths = 1;
        loop {
            assert_eq!(marks.recover(8, 0), [0, 1]);
            let Some(at_death) = marks.alone(0, || marks.get(0)) else {
                break;
            };
            marks.set(0, at_death);
            deaths += 1;
        }
        assert_eq!(deaths, 3);
        assert!(
            marks.alone(1, || ()).is_some(),
            "its neighbour is not blamed"
        );
    }
}
