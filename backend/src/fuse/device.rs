//! The threads that drive a disk behind a FUSE file.
//!
//! The FUSE thread makes the first attempt at each request. The *wait* thread goes on with those that
//! were parked, and the *sync* thread runs slow flushes. They take turns under one lock.

use std::io;
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec};
use snapblk_cache::catalog::Limits;

use super::file::Contents;
use super::notices::{Notice, NoticeSender};
use super::parked::{Attempt, FileRequests};
use super::request::Request;
use crate::Options;
use crate::disk::driver::{Allowance, Driver, LoadTarget};
use crate::disk::{Blueprint, Disk, Flush, Outcome, Scope};
use crate::io::Waker;
use crate::metrics::Meters;

/// What the threads share while the device is open.
struct State {
    driver: Driver,
    requests: FileRequests,
    syncer: Sender<Flush>,
    /// Whether the file's user has asked for a sync. Until then, we cannot tell whether it ever will.
    user_syncs: bool,
}

impl State {
    /// Submits a new request, and says whether the wait thread has anything new to do.
    fn submit(&mut self, request: Request<'_>, arrived: Instant) -> bool {
        if matches!(request, Request::Sync { .. }) {
            self.user_syncs = true;
            self.driver.disk().set_guest_can_flush(true);
        }
        let is_write = matches!(request, Request::Write { .. } | Request::Zero { .. });

        let attempt = self.requests.submit(self.driver.disk(), request, arrived);
        self.advance();

        // The wait thread schedules the periodic flush, for a user that does not sync.
        let needs_periodic_flush = is_write && !self.user_syncs && self.driver.deadline().is_none();
        attempt == Attempt::Parked || self.driver.has_reads_to_start() || needs_periodic_flush
    }

    /// Resumes parked requests and starts the next flush. Says whether any request was resumed.
    fn advance(&mut self) -> bool {
        let progress = self.driver.advance(&mut self.requests);
        if let Some(flush) = progress.slow_flush {
            self.syncer
                .send(flush)
                .expect("the sync thread lives as long as its sender");
        }
        progress.resumed
    }
}

pub struct Device {
    /// `None` once the device is closed.
    state: Mutex<Option<State>>,
    /// Wakes the FUSE thread if it is waiting for a limit that may no longer apply.
    limits_changed: Condvar,
    size_bytes: AtomicU64,
    /// Wakes the wait thread.
    waker: Arc<Waker>,
    sync_thread: Mutex<Option<JoinHandle<()>>>,
}

impl Device {
    pub fn start(
        stack: Blueprint,
        limits: Limits,
        options: &Options,
        meters: Meters,
        daemon: UnixDatagram,
        notices: NoticeSender,
    ) -> io::Result<Arc<Self>> {
        let size_bytes = stack.size_bytes;
        let waker = Arc::new(Waker::new()?);
        let mut disk = Disk::new(stack, options, &waker).connected(meters, daemon.try_clone()?);
        disk.set_guest_can_flush(false);

        let (syncer, flushes) = mpsc::channel();
        let state = State {
            driver: Driver::new(disk, limits),
            requests: FileRequests::default(),
            syncer,
            user_syncs: false,
        };
        let device = Arc::new(Self {
            state: Mutex::new(Some(state)),
            limits_changed: Condvar::new(),
            size_bytes: AtomicU64::new(size_bytes),
            waker,
            sync_thread: Mutex::new(None),
        });

        let for_sync_thread = Arc::clone(&device);
        let sync_thread = thread::Builder::new()
            .name("sync".into())
            .spawn(move || for_sync_thread.run_sync_thread(flushes))?;
        *lock(&device.sync_thread) = Some(sync_thread);

        let for_wait_thread = Arc::clone(&device);
        thread::Builder::new()
            .name("wait".into())
            .spawn(move || for_wait_thread.run_wait_thread(&daemon, &notices))?;
        Ok(device)
    }

    /// Fails every request from now on, and returns when these threads touch the layers no more.
    pub fn close(&self) {
        // This fails the parked requests, and closes the sync thread's channel.
        *lock(&self.state) = None;
        self.limits_changed.notify_all();
        self.waker.wake();

        let sync_thread = lock(&self.sync_thread).take();
        if let Some(sync_thread) = sync_thread {
            sync_thread.join().expect("a panic ends the process");
        }
    }

    pub fn is_closed(&self) -> bool {
        lock(&self.state).is_none()
    }

    fn run_sync_thread(&self, flushes: Receiver<Flush>) {
        for flush in flushes {
            let flushed = flush.run();
            if let Some(state) = lock(&self.state).as_mut() {
                state.driver.finish_flush(flushed);
                state.advance();
            }
            self.waker.wake();
        }
    }

    /// Only this thread starts background reads, since one on the ring ends on the thread that started it.
    fn run_wait_thread(&self, daemon: &UnixDatagram, notices: &NoticeSender) {
        let mut deadline = None;
        loop {
            let daemon_has_messages = self.sleep(daemon, deadline);

            let mut guard = lock(&self.state);
            let Some(state) = guard.as_mut() else {
                return;
            };
            if daemon_has_messages {
                state.driver.receive_frame_replies();
            }
            state.driver.poll(Instant::now());
            let resumed = state.advance();
            state
                .driver
                .report_stall(|reason| notices.send(Notice::Stalled(reason)));

            // A request that was retried may have queued reads, which only another poll starts.
            deadline = if resumed {
                Some(Instant::now())
            } else {
                state.driver.deadline()
            };
        }
    }

    /// Sleeps until the waker fires, the daemon sends a message or the deadline comes. Says whether the
    /// daemon has sent anything.
    fn sleep(&self, daemon: &UnixDatagram, deadline: Option<Instant>) -> bool {
        let mut sources = [
            PollFd::new(&*self.waker, PollFlags::IN),
            PollFd::new(daemon, PollFlags::IN),
        ];
        let timeout = deadline.and_then(|due| Timespec::try_from(due - Instant::now()).ok());
        // A poll that fails only wakes us early.
        let _ = rustix::event::poll(&mut sources, timeout.as_ref());
        self.waker.acknowledge();

        let [_, daemon] = sources;
        daemon.revents().contains(PollFlags::IN)
    }
}

impl Contents for Device {
    fn size_bytes(&self) -> u64 {
        self.size_bytes.load(Ordering::Acquire)
    }

    /// While the FUSE thread waits here for a limit, further requests wait in the kernel.
    fn submit(&self, request: Request<'_>) {
        let mut guard = lock(&self.state);
        loop {
            // Once the device is closed, the request is dropped, and so answered with EIO.
            let Some(state) = guard.as_mut() else {
                return;
            };

            let now = Instant::now();
            if let Allowance::WaitUntil(due) = state.driver.allowance(now) {
                let woken = self.limits_changed.wait_timeout(guard, due - now);
                (guard, _) = woken.expect("a panic ends the process");
                continue;
            }

            state.driver.spend(1, request.data_bytes(), now);
            let wait_thread_has_work = state.submit(request, now);
            if wait_thread_has_work {
                self.waker.wake();
            }
            return;
        }
    }
}

impl LoadTarget for Device {
    fn swap(&self, stack: Blueprint, limits: Limits) {
        let size_bytes = stack.size_bytes;
        let mut guard = lock(&self.state);
        let Some(state) = guard.as_mut() else {
            return;
        };
        let old_stack = state.driver.swap(stack, limits);
        drop(guard);

        self.size_bytes.store(size_bytes, Ordering::Release);
        self.limits_changed.notify_all();
        self.waker.wake();
        // This is slow, so it happens outside the lock.
        drop(old_stack);
    }

    fn set_writes_paused(&self, is_paused: bool) {
        if let Some(state) = lock(&self.state).as_mut() {
            state.driver.set_writes_paused(is_paused);
        }
        self.waker.wake();
    }

    fn request_flush(&self, scope: Scope, reply: Sender<Outcome>) {
        if let Some(state) = lock(&self.state).as_mut() {
            state.driver.flush_for_owner(scope, reply);
            state.advance();
        }
        self.waker.wake();
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}
