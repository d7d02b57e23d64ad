//! Background reads on a few threads, for hosts that forbid io_uring.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::thread;

use super::{MAX_READS, Read, Waker};

const MAX_THREADS: usize = 16;

type Job = (Read, Arc<File>);

/// Threads are started as the number of reads in flight calls for them.
pub struct Pool {
    jobs: (SyncSender<Job>, Arc<Mutex<Receiver<Job>>>),
    ended: (SyncSender<u8>, Receiver<u8>),
    waker: Arc<Waker>,
    threads: usize,
    in_flight: usize,
}

impl Pool {
    pub fn new(waker: Arc<Waker>) -> Self {
        let (sender, receiver) = sync_channel(MAX_READS.into());
        let jobs = (sender, Arc::new(Mutex::new(receiver)));
        Self {
            jobs,
            ended: sync_channel(MAX_READS.into()),
            waker,
            threads: 0,
            in_flight: 0,
        }
    }

    pub fn start(&mut self, read: Read, file: &Arc<File>) -> bool {
        if self.in_flight >= self.threads && self.threads < MAX_THREADS {
            let (jobs, ended, waker) = (
                Arc::clone(&self.jobs.1),
                self.ended.0.clone(),
                Arc::clone(&self.waker),
            );
            let spawned = thread::Builder::new()
                .name("read".into())
                .spawn(move || work(&jobs, &ended, &waker));
            self.threads += usize::from(spawned.is_ok());
        }
        let started = self.threads > 0 && self.jobs.0.try_send((read, Arc::clone(file))).is_ok();
        self.in_flight += usize::from(started);
        started
    }

    pub fn poll(&mut self, mut ended: impl FnMut(u8)) {
        for slot in self.ended.1.try_iter() {
            self.in_flight -= 1;
            ended(slot);
        }
    }
}

fn work(jobs: &Mutex<Receiver<Job>>, ended: &SyncSender<u8>, waker: &Waker) {
    let mut sink = Vec::new();
    while let Some((read, file)) = jobs.lock().ok().and_then(|jobs| jobs.recv().ok()) {
        sink.resize(sink.len().max(read.extent.bytes()), 0);
        let _ = file.read_exact_at(&mut sink[..read.extent.bytes()], read.extent.start.offset());
        let _ = ended.send(read.slot);
        waker.wake();
    }
}
