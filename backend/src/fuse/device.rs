//! A disk behind a FUSE file. The FUSE thread attempts each request, and two more go on with those that must wait.

use std::collections::HashMap;
use std::io;
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec};
use snapblk_cache::catalog::Limits;

use super::file::{Contents, Request};
use crate::Options;
use crate::disk::driver::limiter::Limiter;
use crate::disk::{Blueprint, Disk, Flush, Op, Outcome, Scope, Ticket, Wakeup};
use crate::io::{Buffer, Payload, Waker};
use crate::metrics::{Class, Count, Meters, Tally};

struct Core {
    disk: Disk,
    /// Each with the time of its arrival.
    parked: HashMap<u32, (Request<'static>, Instant)>,
    last_tag: u32,
    /// Where a read is put together.
    buffer: Vec<u8>,
    syncer: Sender<Flush>,
    /// Whether anyone has asked for a sync. Until then we cannot tell whether anyone ever will.
    has_synced: bool,
}

pub struct Device {
    /// `None` once it is closed.
    core: Mutex<Option<Core>>,
    size_bytes: AtomicU64,
    limiter: Mutex<Option<Limiter>>,
    waker: Arc<Waker>,
    syncer: Mutex<Option<JoinHandle<()>>>,
}

impl Device {
    pub fn start(
        blueprint: Blueprint,
        options: &Options,
        meters: Meters,
        daemon: UnixDatagram,
    ) -> io::Result<Arc<Self>> {
        let (waker, size_bytes, (syncer, flushes)) = (
            Arc::new(Waker::new()?),
            blueprint.size_bytes,
            mpsc::channel(),
        );
        let mut disk = Disk::new(blueprint, options, &waker).connected(meters, daemon.try_clone()?);
        disk.set_guest_flushes(false);
        let core = Core {
            disk,
            parked: HashMap::new(),
            last_tag: 0,
            buffer: Vec::new(),
            syncer,
            has_synced: false,
        };
        let (core, (limiter, syncer)) = (Mutex::new(Some(core)), Default::default());
        let device = Arc::new(Self {
            core,
            size_bytes: size_bytes.into(),
            limiter,
            waker,
            syncer,
        });
        let (syncing, waiting) = (Arc::clone(&device), Arc::clone(&device));
        let sync = move || flushes.iter().for_each(|flush| syncing.sync(flush));
        *lock(&device.syncer) = Some(thread::Builder::new().name("sync".into()).spawn(sync)?);
        thread::Builder::new()
            .name("wait".into())
            .spawn(move || waiting.wait(&daemon))?;
        Ok(device)
    }

    /// Swaps the stack between two requests.
    pub fn swap(&self, blueprint: Blueprint) {
        let size_bytes = blueprint.size_bytes;
        let old = lock(&self.core)
            .as_mut()
            .map(|core| core.disk.swap(blueprint));
        self.size_bytes.store(size_bytes, Ordering::Release);
        self.waker.wake();
        drop(old);
    }

    pub fn set_limits(&self, limits: Limits) {
        let limiter = &mut *lock(&self.limiter);
        *limiter = Limiter::update(limiter.take(), limits, Instant::now());
        lock(&self.core)
            .iter_mut()
            .for_each(|core| core.disk.cap_overlay(limits.max_overlay_bytes));
    }

    /// Has the overlays that were swapped out synced, and then calls `done`.
    pub fn settle(&self, done: impl FnOnce(Outcome) + Send + 'static) {
        self.submit(Request::Sync(Scope::SwappedOut, Box::new(done)));
    }

    /// Why requests are being held, if any are.
    pub fn stall(&self) -> Option<String> {
        lock(&self.core).as_ref()?.disk.stall().map(String::from)
    }

    /// Fails every request from now on, and returns when nothing here touches the layers any more.
    pub fn close(&self) {
        lock(&self.core).take();
        self.waker.wake();
        lock(&self.syncer).take().map(JoinHandle::join);
    }

    fn submit(&self, request: Request<'_>) {
        // A request that is dropped is answered with EIO.
        let Some(core) = &mut *lock(&self.core) else {
            return;
        };
        core.last_tag = core.last_tag.wrapping_add(1);
        if matches!(request, Request::Sync(Scope::Everything, _)) {
            core.has_synced = true;
            core.disk.set_guest_flushes(true);
        }
        let may_need_timer =
            matches!(request, Request::Write { .. } | Request::Zero { .. }) && !core.has_synced;
        let is_parked = core.attempt(Ticket::new(core.last_tag), request, Instant::now());
        core.resume(Vec::new());
        if is_parked
            || core.disk.has_reads_to_start()
            || may_need_timer && core.disk.deadline().is_none()
        {
            self.waker.wake();
        }
    }

    fn sync(&self, flush: Flush) {
        let (flushed, mut wakeups) = (flush.run(), Vec::new());
        if let Some(core) = &mut *lock(&self.core) {
            core.disk.finish_flush(flushed, &mut wakeups);
            core.resume(wakeups);
        }
        self.waker.wake();
    }

    /// Only this thread starts background reads, since one on the ring ends on the thread that started it.
    fn wait(&self, daemon: &UnixDatagram) {
        let (mut deadline, mut was_stalled) = (None::<Instant>, false);
        loop {
            let mut sources = [
                PollFd::new(&*self.waker, PollFlags::IN),
                PollFd::new(daemon, PollFlags::IN),
            ];
            let patience = deadline.and_then(|due| Timespec::try_from(due - Instant::now()).ok());
            let _ = rustix::event::poll(&mut sources, patience.as_ref());
            self.waker.acknowledge();
            let (Some(core), mut wakeups) = (&mut *lock(&self.core), Vec::new()) else {
                return;
            };
            if sources[1].revents().contains(PollFlags::IN) {
                core.disk.hear_daemon(&mut wakeups);
            }
            core.disk.poll(Instant::now(), &mut wakeups);
            let has_retried = !wakeups.is_empty();
            core.resume(wakeups);
            if core.disk.stall().is_some() && !was_stalled {
                core.disk.meters().count(Count::Stalls);
            }
            was_stalled = core.disk.stall().is_some();
            deadline = if has_retried {
                Some(Instant::now())
            } else {
                core.disk.deadline()
            };
        }
    }

    /// While this thread sleeps, further requests wait in the kernel.
    fn keep_to_limits(&self, bytes: u64) {
        loop {
            let now = Instant::now();
            let due = match &mut *lock(&self.limiter) {
                None => return,
                Some(limiter) => match limiter.allowance(now) {
                    Ok(_) => return limiter.spend(1, bytes, now),
                    Err(due) => due,
                },
            };
            lock(&self.core)
                .iter()
                .for_each(|core| core.disk.meters().count(Count::LimitWaits));
            thread::sleep(due - now);
        }
    }
}

impl Contents for Device {
    fn size_bytes(&self) -> u64 {
        self.size_bytes.load(Ordering::Acquire)
    }

    fn ask(&self, request: Request<'_>) {
        self.keep_to_limits(weigh(&request).1);
        self.submit(request);
    }
}

impl Core {
    /// Says whether the request was parked.
    fn attempt(&mut self, ticket: Ticket, request: Request<'_>, arrived: Instant) -> bool {
        if let Request::Read { offset, bytes, .. } = request
            && let Some(mapped) = self.disk.lend(offset, bytes)
            && let Request::Read { reply, .. } = request
        {
            super::sys::reply_from_mapping(reply, mapped);
            self.count(Class::Read, bytes as u64, arrived);
            return false;
        }
        let outcome = match request {
            Request::Read { offset, bytes, .. } => {
                self.buffer.resize(self.buffer.len().max(bytes), 0);
                let into = [self.buffer[..bytes].as_mut().into()];
                self.disk.submit(
                    ticket,
                    Op::Read {
                        offset,
                        into: Buffer::new(&into),
                    },
                )
            }
            Request::Write {
                offset, ref data, ..
            } => Payload::with_bytes(data, |from| {
                self.disk.submit(ticket, Op::Write { offset, from })
            }),
            Request::Zero { offset, bytes, .. } => {
                self.disk.submit(ticket, Op::WriteZeroes { offset, bytes })
            }
            Request::Sync(scope, _) => self.disk.submit(ticket, Op::Flush(scope)),
        };
        let is_parked = outcome.is_none();
        match outcome {
            Some(outcome) => self.finish(request, outcome, arrived),
            None => drop(
                self.parked
                    .insert(ticket.tag, (request.into_owned(), arrived)),
            ),
        }
        is_parked
    }

    /// Goes on with the requests that there is news of, and starts the next flush.
    fn resume(&mut self, mut wakeups: Vec<Wakeup>) {
        loop {
            for wakeup in wakeups.drain(..) {
                let (Wakeup::Retry(Ticket { tag, .. }) | Wakeup::Done(tag, _)) = wakeup;
                let Some((request, arrived)) = self.parked.remove(&tag) else {
                    continue;
                };
                match wakeup {
                    Wakeup::Retry(ticket) => drop(self.attempt(ticket, request, arrived)),
                    Wakeup::Done(_, outcome) => self.finish(request, outcome, arrived),
                }
            }
            match self.disk.start_flush() {
                Some(flush) if !flush.is_slow() => {
                    self.disk.finish_flush(flush.run(), &mut wakeups)
                }
                Some(flush) => {
                    return self
                        .syncer
                        .send(flush)
                        .expect("the syncer lives as long as its sender");
                }
                None => return,
            }
        }
    }

    fn finish(&self, request: Request<'_>, outcome: Outcome, arrived: Instant) {
        match (&request, weigh(&request), &outcome) {
            (Request::Sync(Scope::SwappedOut, _), ..) => {}
            (_, (class, bytes), Ok(())) => self.count(class, bytes, arrived),
            (.., Err(_)) => self.disk.meters().count(Count::Errors),
        }
        request.answer(outcome, &self.buffer);
    }

    fn count(&self, class: Class, bytes: u64, arrived: Instant) {
        let mut tally = Tally::default();
        tally.add(class, bytes);
        self.disk.meters().record(&mut tally, arrived.elapsed());
    }
}

/// What a request counts as, and the bytes that it moves.
fn weigh(request: &Request<'_>) -> (Class, u64) {
    match request {
        Request::Read { bytes, .. } => (Class::Read, *bytes as u64),
        Request::Write { data, .. } => (Class::Write, data.len() as u64),
        Request::Zero { .. } => (Class::Other, 0),
        Request::Sync(..) => (Class::Flush, 0),
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}
