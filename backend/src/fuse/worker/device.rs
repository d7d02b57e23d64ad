//! The threads that drive a disk behind a FUSE file.
//!
//! A *FUSE* thread takes each request from the kernel, and makes the first attempt at it. The *wait*
//! thread goes on with those that were parked, and the *sync* thread runs the slow flushes that start
//! later than their request. They take turns under one lock.
//!
//! A flush that can start at once is run by the FUSE thread itself. Handing it to another thread takes
//! two wake-ups, which on a fast disk cost half as much as the sync. So there are two FUSE threads. The
//! one that has the [`Intake`] takes requests, and the other takes over if any arrives during a flush.

use std::fs::File;
use std::io;
use std::os::unix::net::UnixDatagram;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec};
use snapblk_cache::Result;
use snapblk_cache::catalog::Limits;

use super::parked::{Attempt, FileRequests};
use super::standby::Standby;
use crate::disk::driver::{Allowance, Driver, LoadTarget, Poller};
use crate::disk::{Blueprint, Disk, Flush, Outcome, Scope};
use crate::fuse::connection::{self, KernelConnection, Received};
use crate::fuse::file::OneFile;
use crate::fuse::inflight::{Inbox, Slots};
use crate::fuse::protocol::Message;
use crate::fuse::request::{Kind, Request};
use crate::fuse::users::Users;
use crate::io::{Waker, WriteThread};
use crate::options::FileOptions;
use crate::worker::notices::Notices;
use crate::worker::protocol::Notice;
use crate::worker::{FrontEnd, Startup, confine_calls};

/// What a worker needs in order to serve a mounted file.
pub struct MountedFile {
    pub file: FileOptions,
    pub connection: KernelConnection,
    pub inflight: File,
}

/// What the threads share.
struct State {
    driver: Driver,
    file: OneFile,
    users: Users,
    requests: FileRequests,
    syncer: Sender<Flush>,
    /// Whether the file's writer has asked for a sync. Until then, we cannot tell whether it ever will.
    writer_syncs: bool,
    /// Whether the thread with the intake waits for a free slot.
    needs_slot: bool,
}

/// What a thread needs in order to take requests.
struct Intake {
    connection: KernelConnection,
    inbox: Inbox,
    poller: Poller,
}

pub struct Device {
    state: Mutex<State>,
    /// Wakes the thread with the intake if it waits for a free slot, or for a limit that may no longer apply.
    may_go_on: Condvar,
    /// Wakes the wait thread.
    waker: Arc<Waker>,
    notices: Notices,
    intake: Mutex<Intake>,
    standby: Standby,
}

/// What a new request leaves to do.
struct Submitted {
    wait_thread_has_work: bool,
    slow_flush: Option<Flush>,
}

impl FrontEnd for MountedFile {
    type Device = Device;

    fn start(self, startup: Startup, stack: Blueprint, limits: Limits) -> Result<Arc<Device>> {
        let Startup {
            options,
            meters,
            daemon,
            notices,
        } = startup;

        let inbox = Inbox::map(&self.inflight)?;
        let answers = self.connection.answers()?;
        if let Err(error) = inbox
            .lock_in_memory()
            .and_then(|()| answers.lock_in_memory())
        {
            notices.send(&Notice::Unconfined(format!(
                "cannot lock the worker's buffers in memory, so its death may fail a request: {error}; \
                 raise \"ulimit -l\" to 4096"
            )));
        }

        let file = OneFile::new(self.file, stack.size_bytes);
        let waker = Arc::new(Waker::new()?);
        let mut disk = Disk::new(stack, &options, &waker, WriteThread::spawn(&waker)?)
            .connected(meters, daemon.try_clone()?);
        disk.set_guest_can_flush(false);

        let (syncer, flushes) = mpsc::channel();
        let state = State {
            driver: Driver::new(disk, limits),
            file,
            users: Users::map(&self.inflight)?,
            requests: FileRequests::new(answers, Slots::map(self.inflight)?, notices.clone()),
            syncer,
            writer_syncs: false,
            needs_slot: false,
        };
        let standby = Standby::new(&self.connection)?;
        let intake = Intake {
            connection: self.connection,
            inbox,
            poller: Poller::new(options.poll),
        };
        let device = Arc::new(Device {
            state: Mutex::new(state),
            may_go_on: Condvar::new(),
            waker,
            notices,
            intake: Mutex::new(intake),
            standby,
        });

        device.spawn("sync", move |device| device.run_sync_thread(flushes))?;
        device.spawn("wait", move |device| device.run_wait_thread(&daemon))?;
        confine_calls(&options, &device.notices)?;
        Ok(device)
    }

    fn begin(device: &Arc<Device>) -> Result<()> {
        let intake = lock(&device.intake);
        let mut state = lock(&device.state);
        // The last worker may have died just as the file grew.
        state.requests.answers.invalidate_attributes();
        state.inherit(&intake.inbox)?;
        drop(state);
        drop(intake);
        device.waker.wake();

        for _ in 0..2 {
            device.spawn("fuse", Device::run_fuse_thread)?;
        }
        Ok(())
    }
}

impl State {
    /// Takes over what earlier workers have left unanswered.
    fn inherit(&mut self, inbox: &Inbox) -> io::Result<()> {
        self.requests.inherit_slots()?;

        let last = connection::parse(inbox.message());
        if self.requests.answers.is_awaited(last.unique)?
            && let Some(request) = self.answer_or_request(last)?
        {
            self.requests
                .inherit_inbox(request, inbox.payload(&request))?;
        }
        self.driver.replay(self.requests.inherited());
        Ok(())
    }

    /// Answers a message, unless it is a request for the disk.
    #[inline]
    fn answer_or_request(&mut self, message: Message) -> io::Result<Option<Request>> {
        self.users.note(&message);
        self.file.handle(message, &mut self.requests.answers)
    }

    #[inline]
    fn submit(
        &mut self,
        request: Request,
        inbox: &Inbox,
        arrived: Instant,
    ) -> io::Result<Submitted> {
        if request.kind == Kind::Sync {
            self.writer_syncs = true;
            self.driver.disk().set_guest_can_flush(true);
        }
        self.driver.spend(1, request.moved_bytes(), arrived);

        let payload = inbox.payload(&request);
        let attempt = self
            .requests
            .submit(self.driver.disk(), request, payload, arrived)?;
        let slow_flush = self.driver.advance(&mut self.requests).slow_flush;

        let is_write = matches!(request.kind, Kind::Write | Kind::CutWrite | Kind::Zero);
        // The wait thread schedules the periodic flush, for a writer that does not sync.
        let needs_periodic_flush =
            is_write && !self.writer_syncs && self.driver.deadline().is_none();
        // A sync needs no retry, since the thread that runs the flush answers it.
        let is_sync = matches!(request.kind, Kind::Sync | Kind::SyncByReader);
        let needs_retry = attempt == Attempt::Parked && !is_sync;
        let wait_thread_has_work = needs_retry
            || needs_periodic_flush
            || self.driver.has_news()
            || self.driver.has_reads_to_start();
        Ok(Submitted {
            wait_thread_has_work,
            slow_flush,
        })
    }

    /// Resumes parked requests and starts the next flush. Says whether any request was resumed.
    fn advance(&mut self) -> bool {
        let progress = self.driver.advance(&mut self.requests);
        if let Some(flush) = progress.slow_flush {
            self.syncer
                .send(flush)
                .expect("the sync thread lives as long as the process");
        }
        progress.resumed
    }
}

impl Device {
    fn spawn(
        self: &Arc<Self>,
        name: &str,
        run: impl FnOnce(&Self) + Send + 'static,
    ) -> io::Result<()> {
        let device = Arc::clone(self);
        thread::Builder::new()
            .name(name.into())
            .spawn(move || run(&device))?;
        Ok(())
    }

    /// Returns when the file is unmounted.
    fn run_fuse_thread(&self) {
        loop {
            let Ok(mut intake) = self.intake.try_lock() else {
                self.standby.wait();
                continue;
            };
            let flush = match self.take_requests(&mut intake) {
                Ok(Some(flush)) => flush,
                Ok(None) => return self.notices.send(&Notice::Unmounted),
                // We keep the intake, since the next worker must find the last request in the inbox.
                Err(error) => self.notices.fail(error.into()),
            };
            drop(intake);
            self.standby.watch_during(|| self.run_flush(flush));
        }
    }

    /// Takes requests until one starts a slow flush, or until the file is unmounted. While they keep
    /// coming, it polls for the next.
    fn take_requests(&self, intake: &mut Intake) -> io::Result<Option<Flush>> {
        // The request that started the last flush may have taken the last slot.
        self.wait_for_free_slot(lock(&self.state));
        intake.poller.note_resumed(Instant::now());
        loop {
            let received = intake.connection.receive(intake.inbox.message())?;
            let now = Instant::now();
            match received {
                Received::Message(message) => {
                    let slow_flush = self.handle(message, &intake.inbox, now)?;
                    intake.poller.note_served(now, Instant::now());
                    if slow_flush.is_some() {
                        return Ok(slow_flush);
                    }
                }
                Received::Nothing if intake.poller.should_sleep(now) => intake.connection.wait(),
                Received::Nothing => {}
                Received::Unmounted => return Ok(None),
            }
        }
    }

    /// Returns once the inbox is no longer needed. Unless there is a slow flush to run, it also waits
    /// until a slot is free for the next request.
    #[inline]
    fn handle(
        &self,
        message: Message,
        inbox: &Inbox,
        mut now: Instant,
    ) -> io::Result<Option<Flush>> {
        let mut state = lock(&self.state);
        let Some(request) = state.answer_or_request(message)? else {
            return Ok(None);
        };

        // While we wait here for a limit, further requests wait in the kernel.
        while let Allowance::WaitUntil(due) = state.driver.allowance(now) {
            let woken = self.may_go_on.wait_timeout(state, due - now);
            (state, _) = woken.expect("a panic ends the process");
            now = Instant::now();
        }

        let submitted = state.submit(request, inbox, now)?;
        if submitted.wait_thread_has_work {
            self.waker.wake();
        }
        if submitted.slow_flush.is_none() {
            self.wait_for_free_slot(state);
        }
        Ok(submitted.slow_flush)
    }

    #[inline]
    fn wait_for_free_slot(&self, mut state: MutexGuard<'_, State>) {
        while !state.requests.has_free_slot() {
            state.needs_slot = true;
            state = self
                .may_go_on
                .wait(state)
                .expect("a panic ends the process");
        }
        state.needs_slot = false;
    }

    /// [`State::advance`], for a thread that does not have the intake.
    fn advance(&self, state: &mut State) -> bool {
        let resumed = state.advance();
        if state.needs_slot {
            self.may_go_on.notify_all();
        }
        resumed
    }

    fn run_sync_thread(&self, flushes: Receiver<Flush>) {
        for flush in flushes {
            self.run_flush(flush);
        }
    }

    fn run_flush(&self, flush: Flush) {
        let flushed = flush.run();
        let mut state = lock(&self.state);
        state.driver.finish_flush(flushed);
        self.advance(&mut state);

        // A flush may have been held for space, and a periodic one may be needed again.
        if state.driver.deadline().is_some() || state.driver.has_news() || !state.writer_syncs {
            self.waker.wake();
        }
    }

    /// Only this thread starts background reads, since one on the ring ends on the thread that started it.
    fn run_wait_thread(&self, daemon: &UnixDatagram) {
        let mut deadline = None;
        loop {
            let daemon_has_messages = self.sleep(daemon, deadline);

            let mut state = lock(&self.state);
            if daemon_has_messages {
                state.driver.receive_frame_replies();
            }
            state.driver.poll(Instant::now());
            let resumed = self.advance(&mut state);
            state.driver.report(|report| self.notices.report(report));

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

impl LoadTarget for Device {
    fn swap(&self, stack: Blueprint, limits: Limits) {
        let mut state = lock(&self.state);
        state.file.size_bytes = stack.size_bytes;
        let old_stack = state.driver.swap(stack, limits);
        state.requests.answers.invalidate_attributes();
        drop(state);

        self.may_go_on.notify_all();
        self.waker.wake();
        // This is slow, so it happens outside the lock.
        old_stack.close();
    }

    fn set_writes_paused(&self, is_paused: bool) {
        lock(&self.state).driver.set_writes_paused(is_paused);
        self.waker.wake();
    }

    fn request_flush(&self, scope: Scope, reply: Sender<Outcome>) {
        let mut state = lock(&self.state);
        state.driver.flush_for_owner(scope, reply);
        self.advance(&mut state);
        self.waker.wake();
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}
