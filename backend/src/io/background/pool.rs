//! Background reads on a few threads, for hosts that forbid io_uring.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::thread;

use super::read::{BackgroundRead, MAX_READS};
use crate::io::waker::Waker;

const MAX_THREADS: usize = 16;

struct Job {
    read: BackgroundRead,
    file: Arc<File>,
}

/// A pool that starts a thread whenever all the others are busy, up to [`MAX_THREADS`].
pub struct Pool {
    jobs: SyncSender<Job>,
    /// Each new thread gets a copy of this.
    reader: ReaderThread,
    ended_slots: Receiver<u8>,
    threads: usize,
    in_flight: usize,
}

impl Pool {
    pub fn new(waker: Arc<Waker>) -> Self {
        let (job_sender, job_receiver) = sync_channel(MAX_READS.into());
        let (slot_sender, slot_receiver) = sync_channel(MAX_READS.into());
        Self {
            jobs: job_sender,
            reader: ReaderThread {
                jobs: Arc::new(Mutex::new(job_receiver)),
                ended_slots: slot_sender,
                waker,
            },
            ended_slots: slot_receiver,
            threads: 0,
            in_flight: 0,
        }
    }

    /// Queues a read, and says whether that worked.
    pub fn start(&mut self, read: BackgroundRead, file: &Arc<File>) -> bool {
        if self.in_flight >= self.threads && self.threads < MAX_THREADS {
            self.add_thread();
        }
        if self.threads == 0 {
            return false;
        }

        let file = Arc::clone(file);
        if self.jobs.try_send(Job { read, file }).is_err() {
            return false;
        }
        self.in_flight += 1;
        true
    }

    /// If no thread can be started, the pool makes do with those that it has.
    fn add_thread(&mut self) {
        let reader = self.reader.clone();
        let spawned = thread::Builder::new()
            .name("read".into())
            .spawn(move || reader.run());
        if spawned.is_ok() {
            self.threads += 1;
        }
    }

    /// Calls `on_end` with the slot of each read that has ended.
    pub fn poll(&mut self, mut on_end: impl FnMut(u8)) {
        for slot in self.ended_slots.try_iter() {
            self.in_flight -= 1;
            on_end(slot);
        }
    }
}

/// What one of the pool's threads needs.
#[derive(Clone)]
struct ReaderThread {
    jobs: Arc<Mutex<Receiver<Job>>>,
    ended_slots: SyncSender<u8>,
    waker: Arc<Waker>,
}

impl ReaderThread {
    /// Runs jobs until the pool is dropped.
    fn run(self) {
        let mut sink = Vec::new();
        while let Some(Job { read, file }) = self.next_job() {
            let bytes = read.extent.bytes();
            if sink.len() < bytes {
                sink.resize(bytes, 0);
            }
            // The request that waited reads again, and learns of any error then.
            let _ = file.read_exact_at(&mut sink[..bytes], read.extent.start.offset());

            // This fails only if the pool is gone, and then nobody waits for the read.
            let _ = self.ended_slots.send(read.slot);
            self.waker.wake();
        }
    }

    fn next_job(&self) -> Option<Job> {
        let jobs = self.jobs.lock().ok()?;
        jobs.recv().ok()
    }
}
