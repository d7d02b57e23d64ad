//! The loop that serves the queues. One thread at a time runs it.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use snapblk_cache::catalog::Limits;
use vhost_user_backend::{VringMutex, VringT};
use virtio_queue::QueueT;
use vm_memory::{GuestAddressSpace, GuestMemoryAtomic, GuestMemoryMmap};
use vmm_sys_util::timerfd::TimerFd;

use super::errand::Errand;
use super::notices::Notices;
use super::protocol::Notice;
use crate::disk::driver::limiter::Limiter;
use crate::disk::driver::poller::Poller;
use crate::disk::{Disk, Flush, Flushed, Op, Outcome, Scope, Ticket, Wakeup};
use crate::io::Waker;
use crate::metrics::{Count, Tally};
use crate::throttle::Throttle;
use crate::vhost::virtio::inflight::Record;
use crate::vhost::virtio::{Context, Layout, Queue};

/// The longest that the loop runs before it lets the event loop see other queues' kicks.
const SLICE: Duration = Duration::from_millis(2);
/// The tag of a flush that the keeper asked for. No queue's tags reach it.
const KEEPER_TAG: u32 = u32::MAX;

/// Which thread runs the loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Thread {
    /// The one that kicks wake. It never waits on the device.
    Queue,
    /// The one that syncs, for a moment after a flush.
    Syncer,
}

/// What every queue shares.
pub struct Shared {
    pub disk: Disk,
    pub memory: GuestMemoryAtomic<GuestMemoryMmap>,
    pub inflight: Record,
    pub serial: [u8; 20],
    pub log: Throttle,
}

impl Shared {
    #[inline]
    fn with<T>(&mut self, queue: u16, act: impl FnOnce(&mut Context<'_>) -> T) -> T {
        // Loaded after the offer was seen, so it has any region that the front end added before it.
        let memory = self.memory.memory();
        let marks = self.inflight.queue(queue);
        act(&mut Context {
            memory: &memory,
            marks,
            disk: &mut self.disk,
            serial: self.serial,
            log: &mut self.log,
        })
    }
}

pub struct Device {
    shared: Shared,
    /// The library's rings, which it shows us with the first event.
    vrings: Vec<VringMutex>,
    queues: Vec<Queue>,
    syncer: Sender<Flush>,
    wakeups: Vec<Wakeup>,
    errands: Receiver<Errand>,
    waker: Arc<Waker>,
    poller: Poller,
    limiter: Option<Limiter>,
    /// While a limit keeps new requests waiting, until when.
    limited_until: Option<Instant>,
    /// What this turn of the loop has completed.
    tally: Tally,
    timer: (TimerFd, Option<Instant>),
    flushing: Option<(Scope, Sender<Outcome>)>,
    stopping: Vec<(u16, Sender<()>)>,
    notices: Notices,
    reported_stall: Option<String>,
}

impl Device {
    pub fn new(
        shared: Shared,
        errands: Receiver<Errand>,
        syncer: Sender<Flush>,
        waker: Arc<Waker>,
        timer: TimerFd,
        poll: Duration,
        notices: Notices,
    ) -> Self {
        Self {
            shared,
            vrings: Vec::new(),
            queues: Vec::new(),
            syncer,
            wakeups: Vec::new(),
            errands,
            waker,
            poller: Poller::new(poll),
            limiter: None,
            limited_until: None,
            tally: Tally::default(),
            timer: (timer, None),
            flushing: None,
            stopping: Vec::new(),
            notices,
            reported_stall: None,
        }
    }

    pub fn set_limits(&mut self, limits: Limits) {
        (self.limiter, self.limited_until) = (
            Limiter::update(self.limiter.take(), limits, Instant::now()),
            None,
        );
        self.shared.disk.cap_overlay(limits.max_overlay_bytes);
    }

    pub fn meet(&mut self, vrings: &[VringMutex]) {
        if self.vrings.is_empty() {
            self.vrings = vrings.into();
        }
    }

    /// Notes that the timer has fired.
    pub fn timer_fired(&mut self) {
        let _ = self.timer.0.clear();
        self.timer.1 = None;
    }

    pub fn hear_daemon(&mut self) {
        self.shared.disk.hear_daemon(&mut self.wakeups);
    }

    /// Notes a queue's event, which may be a late one from before the queue was stopped.
    pub fn kicked(&mut self, index: u16) {
        if self.vrings[usize::from(index)]
            .get_ref()
            .get_queue()
            .ready()
        {
            self.start_queue(index);
        }
    }

    fn start_queue(&mut self, index: u16) {
        if self.queues.iter().all(|queue| queue.index != index) {
            let layout = layout(self.vrings[usize::from(index)].get_ref().get_queue());
            let queue = self.shared.with(index, |context| {
                Queue::start(index, layout, context, &mut self.wakeups)
            });
            self.queues.push(queue);
        }
    }

    pub fn finish_flush(&mut self, flushed: Flushed) {
        self.shared.disk.finish_flush(flushed, &mut self.wakeups);
    }

    /// Serves until there is nothing to do, or the slice is over. The syncer is given the next flush to run.
    pub fn run(&mut self, thread: Thread) -> Option<Flush> {
        for queue in &mut self.queues {
            let vring = self.vrings[usize::from(queue.index)].get_ref();
            queue.enabled = vring.is_enabled() && vring.get_queue().ready();
            queue.mute_kicks(&self.shared.memory.memory());
        }
        let started = Instant::now();
        let (mut now, mut own_flush) = (started, None);
        let has_more = loop {
            if self.waker.take() {
                self.run_errands();
            }
            let served = self.serve(now);
            // A read on the ring ends on the thread that started it, and the syncer may be in a sync by then.
            if thread == Thread::Syncer && self.shared.disk.has_reads_to_start() {
                self.shared
                    .disk
                    .meters()
                    .record(&mut self.tally, now.elapsed());
                break true;
            }
            self.shared.disk.poll(now, &mut self.wakeups);
            let resumed = self.resume();
            self.finish_stops();
            let began = std::mem::replace(&mut now, Instant::now());
            if served {
                self.shared
                    .disk
                    .meters()
                    .record(&mut self.tally, now - began);
                self.poller.worked(began, now);
            } else if resumed {
                self.poller.completed(now);
            }
            match self.shared.disk.start_flush() {
                Some(flush) if !flush.is_slow() => self.finish_flush(flush.run()),
                Some(flush) if thread == Thread::Syncer => {
                    own_flush = Some(flush);
                    break resumed || self.ask_for_kicks();
                }
                Some(flush) => self
                    .syncer
                    .send(flush)
                    .expect("the syncer lives as long as the process"),
                None if !served
                    && !resumed
                    && self.poller.gives_up(now)
                    && !self.ask_for_kicks() =>
                {
                    break false;
                }
                None => {}
            }
            if now - started >= SLICE {
                break true;
            }
        };
        if has_more {
            self.waker.wake();
        }
        self.report_stall();
        self.set_timer(now);
        own_flush
    }

    /// Serves one batch of each queue, and says whether any had requests.
    #[inline]
    fn serve(&mut self, now: Instant) -> bool {
        let (mut served, was_limited) = (false, self.limited_until.take().is_some());
        for queue in &mut self.queues {
            if queue.has_offers(self.shared.memory.memory().deref()) {
                match self
                    .limiter
                    .as_ref()
                    .map_or(Ok(usize::MAX), |limiter| limiter.allowance(now))
                {
                    Ok(most) => {
                        let queue_index = queue.index;
                        let serve = |context: &mut Context<'_>| {
                            queue.serve(context, most, now, &mut self.tally)
                        };
                        let (requests, bytes) = self.shared.with(queue_index, serve);
                        self.limiter
                            .iter_mut()
                            .for_each(|limiter| limiter.spend(requests, bytes, now));
                        served = true;
                    }
                    Err(due) => self.limited_until = Some(due),
                }
            }
            interrupt(queue, &self.vrings);
        }
        if self.limiter.is_some() && served {
            // The queues take turns at being first to the tokens.
            self.queues.rotate_left(1);
        }
        if self.limited_until.is_some() && !was_limited {
            self.shared.disk.meters().count(Count::LimitWaits);
        }
        served
    }

    /// Goes on with the parked requests that there is news of, and says whether there were any.
    #[inline]
    fn resume(&mut self) -> bool {
        if self.wakeups.is_empty() {
            return false;
        }
        for wakeup in self.wakeups.drain(..) {
            match wakeup {
                Wakeup::Done(KEEPER_TAG, outcome) => {
                    _ = self.flushing.take().map(|(_, reply)| reply.send(outcome))
                }
                Wakeup::Retry(
                    ticket @ Ticket {
                        tag: KEEPER_TAG, ..
                    },
                ) => {
                    self.flushing
                        .as_ref()
                        .map(|(scope, _)| self.shared.disk.submit(ticket, Op::Flush(*scope)));
                }
                Wakeup::Retry(Ticket { tag, .. }) | Wakeup::Done(tag, _) => {
                    if let Some(queue) = self
                        .queues
                        .iter_mut()
                        .find(|queue| u32::from(queue.index) == Queue::index_of(tag))
                    {
                        self.shared
                            .with(queue.index, |context| queue.resume(context, wakeup));
                    }
                }
            }
        }
        for queue in &mut self.queues {
            self.shared
                .with(queue.index, |context| queue.publish(context));
            interrupt(queue, &self.vrings);
        }
        true
    }

    fn run_errands(&mut self) {
        while let Ok(errand) = self.errands.try_recv() {
            match errand {
                Errand::Swap(blueprint, limits, reply) => {
                    self.set_limits(limits);
                    let _ = reply.send(self.shared.disk.swap(*blueprint));
                }
                Errand::Flush(scope, reply) => {
                    self.flushing = Some((scope, reply));
                    self.shared
                        .disk
                        .submit(Ticket::new(KEEPER_TAG), Op::Flush(scope));
                }
                Errand::StopQueue(index, reply) => {
                    // After a replay, the stop can overtake the event that starts the queue.
                    if self.vrings[usize::from(index)]
                        .get_ref()
                        .get_kick()
                        .is_some()
                    {
                        self.start_queue(index);
                    }
                    self.queues
                        .iter_mut()
                        .filter(|queue| queue.index == index)
                        .for_each(|queue| queue.enabled = false);
                    self.stopping.push((index, reply));
                }
                Errand::Flushed(flushed) => self.finish_flush(flushed),
                Errand::GuestFlushes(flushes) => self.shared.disk.set_guest_flushes(flushes),
            }
        }
    }

    #[inline]
    fn finish_stops(&mut self) {
        self.stopping.retain(|(index, reply)| {
            if let Some(at) = self.queues.iter().position(|queue| queue.index == *index) {
                if !self.queues[at].is_drained() {
                    return true;
                }
                self.vrings[usize::from(*index)]
                    .set_queue_next_avail(self.queues.swap_remove(at).next_available());
            }
            let _ = reply.send(());
            false
        });
    }

    /// Returns true if a request slipped in before the guest could see that we want a kick.
    fn ask_for_kicks(&self) -> bool {
        let memory = self.shared.memory.memory();
        // Under a limit, the timer wakes us for the requests that are there.
        self.limited_until.is_none() && self.queues.iter().any(|queue| queue.ask_for_kick(&memory))
    }

    fn report_stall(&mut self) {
        if self.shared.disk.stall() != self.reported_stall.as_deref() {
            if self.reported_stall.is_none() {
                self.shared.disk.meters().count(Count::Stalls);
            }
            self.reported_stall = self.shared.disk.stall().map(String::from);
            self.notices
                .send(&Notice::Stalled(self.reported_stall.clone()));
        }
    }

    fn set_timer(&mut self, now: Instant) {
        if let Some(due) = self
            .shared
            .disk
            .deadline()
            .into_iter()
            .chain(self.limited_until)
            .min()
            && self.timer.1.is_none_or(|armed| due < armed)
            && self
                .timer
                .0
                .reset((due - now).max(Duration::from_micros(1)), None)
                .is_ok()
        {
            self.timer.1 = Some(due);
        }
    }
}

#[inline]
fn interrupt(queue: &mut Queue, vrings: &[VringMutex]) {
    if queue.take_interrupt() {
        // A front end that has broken its own descriptor hears nothing, and harms nobody else.
        let _ = vrings[usize::from(queue.index)].signal_used_queue();
    }
}

fn layout(queue: &virtio_queue::Queue) -> Layout {
    Layout {
        size: queue.size(),
        descriptors: queue.desc_table(),
        available: queue.avail_ring(),
        used: queue.used_ring(),
        event_idx: queue.event_idx_enabled(),
    }
}
