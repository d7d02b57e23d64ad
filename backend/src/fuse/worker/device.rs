//! The threads that drive a disk behind a FUSE file.
//!
//! The *FUSE* thread takes each request from the kernel, and makes the first attempt at it. The *wait*
//! thread goes on with those that were parked, and the *sync* thread runs slow flushes. They take turns
//! under one lock.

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
use crate::disk::driver::{Allowance, Driver, LoadTarget, Poller};
use crate::disk::{Blueprint, Disk, Flush, Outcome, Scope};
use crate::fuse::connection::{self, KernelConnection, Received};
use crate::fuse::file::OneFile;
use crate::fuse::inflight::{Inbox, Slots};
use crate::fuse::protocol::Message;
use crate::fuse::request::{Kind, Request};
use crate::fuse::users::Users;
use crate::io::Waker;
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
    /// Whether the FUSE thread waits for a free slot.
    needs_slot: bool,
}

/// What only the FUSE thread uses.
struct Intake {
    connection: KernelConnection,
    inbox: Inbox,
    poller: Poller,
}

pub struct Device {
    state: Mutex<State>,
    /// Wakes the FUSE thread if it waits for a free slot, or for a limit that may no longer apply.
    may_go_on: Condvar,
    /// Wakes the wait thread.
    waker: Arc<Waker>,
    notices: Notices,
    /// This waits here until the FUSE thread may start.
    intake: Mutex<Option<Intake>>,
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
        let mut disk = Disk::new(stack, &options, &waker).connected(meters, daemon.try_clone()?);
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
            intake: Mutex::new(Some(intake)),
        });

        device.spawn("sync", move |device| device.run_sync_thread(flushes))?;
        device.spawn("wait", move |device| device.run_wait_thread(&daemon))?;
        confine_calls(&options, &device.notices)?;
        Ok(device)
    }

    fn begin(device: &Arc<Device>) -> Result<()> {
        let intake = lock(&device.intake).take().expect("a device begins once");

        let mut state = lock(&device.state);
        // The last worker may have died just as the file grew.
        state.requests.answers.invalidate_attributes();
        state.inherit(&intake.inbox)?;
        drop(state);
        device.waker.wake();

        device.spawn("fuse", move |device| match device.run_fuse_thread(intake) {
            Ok(()) => device.notices.send(&Notice::Unmounted),
            Err(error) => device.notices.fail(error.into()),
        })?;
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

    /// Submits a new request, and says whether the wait thread has anything new to do.
    #[inline]
    fn submit(&mut self, request: Request, inbox: &Inbox, arrived: Instant) -> io::Result<bool> {
        if request.kind == Kind::Sync {
            self.writer_syncs = true;
            self.driver.disk().set_guest_can_flush(true);
        }
        self.driver.spend(1, request.moved_bytes(), arrived);

        let payload = inbox.payload(&request);
        let attempt = self
            .requests
            .submit(self.driver.disk(), request, payload, arrived)?;
        self.advance();

        let is_write = matches!(request.kind, Kind::Write | Kind::CutWrite | Kind::Zero);
        // The wait thread schedules the periodic flush, for a writer that does not sync.
        let needs_periodic_flush =
            is_write && !self.writer_syncs && self.driver.deadline().is_none();
        // The sync thread completes a sync by itself.
        let is_sync = matches!(request.kind, Kind::Sync | Kind::SyncByReader);
        let needs_retry = attempt == Attempt::Parked && !is_sync;
        Ok(needs_retry || needs_periodic_flush || self.driver.has_reads_to_start())
    }

    /// Resumes parked requests and starts the next flush. Says whether any request was resumed.
    #[inline]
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

    /// Takes requests until the file is unmounted. While they keep coming, it polls for the next.
    fn run_fuse_thread(&self, mut intake: Intake) -> io::Result<()> {
        self.wait_for_free_slot(lock(&self.state));
        loop {
            let received = intake.connection.receive(intake.inbox.message())?;
            let now = Instant::now();
            match received {
                Received::Message(message) => {
                    self.handle(message, &intake.inbox, now)?;
                    intake.poller.note_served(now, Instant::now());
                }
                Received::Nothing if intake.poller.should_sleep(now) => intake.connection.wait(),
                Received::Nothing => {}
                Received::Unmounted => return Ok(()),
            }
        }
    }

    /// Returns once the inbox is no longer needed, and a slot is free for the next request.
    #[inline]
    fn handle(&self, message: Message, inbox: &Inbox, mut now: Instant) -> io::Result<()> {
        let mut state = lock(&self.state);
        let Some(request) = state.answer_or_request(message)? else {
            return Ok(());
        };

        // While we wait here for a limit, further requests wait in the kernel.
        while let Allowance::WaitUntil(due) = state.driver.allowance(now) {
            let woken = self.may_go_on.wait_timeout(state, due - now);
            (state, _) = woken.expect("a panic ends the process");
            now = Instant::now();
        }

        let wait_thread_has_work = state.submit(request, inbox, now)?;
        if wait_thread_has_work {
            self.waker.wake();
        }
        self.wait_for_free_slot(state);
        Ok(())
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

    /// [`State::advance`], for any thread but the FUSE thread.
    fn advance(&self, state: &mut State) -> bool {
        let resumed = state.advance();
        if state.needs_slot {
            self.may_go_on.notify_all();
        }
        resumed
    }

    fn run_sync_thread(&self, flushes: Receiver<Flush>) {
        for flush in flushes {
            let flushed = flush.run();
            let mut state = lock(&self.state);
            state.driver.finish_flush(flushed);
            self.advance(&mut state);

            // A flush may have been held for space, and a periodic one may be needed again.
            if state.driver.deadline().is_some() || !state.writer_syncs {
                self.waker.wake();
            }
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
            state
                .driver
                .report_stall(|reason| self.notices.send(&Notice::Stalled(reason)));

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
        drop(old_stack);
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
