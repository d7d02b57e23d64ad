//! The loop of the thread that owns the disk and its queues.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use vhost_user_backend::{VringMutex, VringT};
use virtio_queue::QueueT;
use vm_memory::{GuestAddressSpace, GuestMemoryAtomic, GuestMemoryMmap};
use vmm_sys_util::timerfd::TimerFd;

use super::Notices;
use super::poller::Poller;
use super::protocol::Notice;
use crate::disk::{Blueprint, Disk, Op, Outcome, Scope, Stack, Ticket, Wakeup};
use crate::io::Waker;
use crate::throttle::Throttle;
use crate::virtio::inflight::Record;
use crate::virtio::{Context, Layout, Queue};

/// The longest that the loop runs before it lets the event loop see other queues' kicks.
const SLICE: Duration = Duration::from_millis(2);
/// The tag of a flush that the keeper asked for. No queue's tags reach it.
const KEEPER_TAG: u32 = u32::MAX;

/// What other threads ask of this one.
pub enum Errand {
    Swap(Box<Blueprint>, Sender<Stack>),
    /// One at a time.
    Flush(Scope, Sender<Outcome>),
    /// Finish a queue's requests, and tell the front end's ring how far it was read.
    StopQueue(u16, Sender<()>),
    GuestFlushes(bool),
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
    queues: Vec<Queue>,
    wakeups: Vec<Wakeup>,
    errands: Receiver<Errand>,
    waker: Arc<Waker>,
    poller: Poller,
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
        waker: Arc<Waker>,
        timer: TimerFd,
        poll: Duration,
        notices: Notices,
    ) -> Self {
        Self {
            shared,
            queues: Vec::new(),
            wakeups: Vec::new(),
            errands,
            waker,
            poller: Poller::new(poll),
            timer: (timer, None),
            flushing: None,
            stopping: Vec::new(),
            notices,
            reported_stall: None,
        }
    }

    /// Notes that the timer has fired.
    pub fn timer_fired(&mut self) {
        let _ = self.timer.0.clear();
        self.timer.1 = None;
    }

    /// Notes a queue's event, which may be a late one from before the queue was stopped.
    pub fn kicked(&mut self, index: u16, vrings: &[VringMutex]) {
        if vrings[usize::from(index)].get_ref().get_queue().ready() {
            self.start_queue(index, vrings);
        }
    }

    fn start_queue(&mut self, index: u16, vrings: &[VringMutex]) {
        if self.queues.iter().all(|queue| queue.index != index) {
            let layout = layout(vrings[usize::from(index)].get_ref().get_queue());
            let queue =
                self.shared.with(index, |context| Queue::start(index, layout, context, &mut self.wakeups));
            self.queues.push(queue);
        }
    }

    /// Serves until there is nothing to do, or the slice is over.
    pub fn run(&mut self, vrings: &[VringMutex]) {
        for queue in &mut self.queues {
            let vring = vrings[usize::from(queue.index)].get_ref();
            queue.enabled = vring.is_enabled() && vring.get_queue().ready();
            queue.mute_kicks(&self.shared.memory.memory());
        }
        let started = Instant::now();
        let mut now = started;
        loop {
            let worked = self.step(now, vrings);
            let began = std::mem::replace(&mut now, Instant::now());
            if worked {
                self.poller.worked(began, now);
            } else if self.poller.gives_up(now) && !self.ask_for_kicks() {
                break;
            }
            if now - started >= SLICE {
                self.waker.wake();
                break;
            }
        }
        self.report_stall();
        self.set_timer(now);
    }

    #[inline]
    fn step(&mut self, now: Instant, vrings: &[VringMutex]) -> bool {
        if self.waker.take() {
            self.run_errands(vrings);
        }
        let mut worked = false;
        for queue in &mut self.queues {
            if queue.has_offers(self.shared.memory.memory().deref()) {
                self.shared.with(queue.index, |context| queue.serve(context));
                worked = true;
            }
            interrupt(queue, vrings);
        }
        self.shared.disk.poll(now, &mut self.wakeups);
        if !self.wakeups.is_empty() {
            self.resume(vrings);
            worked = true;
        }
        if !self.stopping.is_empty() {
            self.finish_stops(vrings);
        }
        worked
    }

    fn resume(&mut self, vrings: &[VringMutex]) {
        for wakeup in self.wakeups.drain(..) {
            match wakeup {
                Wakeup::Done(KEEPER_TAG, outcome) => {
                    _ = self.flushing.take().map(|(_, reply)| reply.send(outcome))
                }
                Wakeup::Retry(ticket @ Ticket { tag: KEEPER_TAG, .. }) => {
                    self.flushing
                        .as_ref()
                        .map(|(scope, _)| self.shared.disk.submit(ticket, Op::Flush(*scope)));
                }
                Wakeup::Retry(Ticket { tag, .. }) | Wakeup::Done(tag, _) => {
                    if let Some(queue) =
                        self.queues.iter_mut().find(|queue| u32::from(queue.index) == Queue::index_of(tag))
                    {
                        self.shared.with(queue.index, |context| queue.resume(context, wakeup));
                    }
                }
            }
        }
        for queue in &mut self.queues {
            self.shared.with(queue.index, |context| queue.publish(context));
            interrupt(queue, vrings);
        }
    }

    fn run_errands(&mut self, vrings: &[VringMutex]) {
        while let Ok(errand) = self.errands.try_recv() {
            match errand {
                Errand::Swap(blueprint, reply) => _ = reply.send(self.shared.disk.swap(*blueprint)),
                Errand::Flush(scope, reply) => {
                    self.flushing = Some((scope, reply));
                    self.shared.disk.submit(Ticket::new(KEEPER_TAG), Op::Flush(scope));
                }
                Errand::StopQueue(index, reply) => {
                    // After a replay, the stop can overtake the event that starts the queue.
                    if vrings[usize::from(index)].get_ref().get_kick().is_some() {
                        self.start_queue(index, vrings);
                    }
                    self.queues
                        .iter_mut()
                        .filter(|queue| queue.index == index)
                        .for_each(|queue| queue.enabled = false);
                    self.stopping.push((index, reply));
                }
                Errand::GuestFlushes(flushes) => self.shared.disk.set_guest_flushes(flushes),
            }
        }
    }

    fn finish_stops(&mut self, vrings: &[VringMutex]) {
        self.stopping.retain(|(index, reply)| {
            if let Some(at) = self.queues.iter().position(|queue| queue.index == *index) {
                if !self.queues[at].is_drained() {
                    return true;
                }
                vrings[usize::from(*index)]
                    .set_queue_next_avail(self.queues.swap_remove(at).next_available());
            }
            let _ = reply.send(());
            false
        });
    }

    /// Returns true if a request slipped in before the guest could see that we want a kick.
    fn ask_for_kicks(&self) -> bool {
        let memory = self.shared.memory.memory();
        self.queues.iter().any(|queue| queue.ask_for_kick(&memory))
    }

    fn report_stall(&mut self) {
        if self.shared.disk.stall() != self.reported_stall.as_deref() {
            self.reported_stall = self.shared.disk.stall().map(String::from);
            self.notices.send(&Notice::Stalled(self.reported_stall.clone()));
        }
    }

    fn set_timer(&mut self, now: Instant) {
        if let Some(due) = self.shared.disk.deadline()
            && self.timer.1.is_none_or(|armed| due < armed)
            && self.timer.0.reset((due - now).max(Duration::from_micros(1)), None).is_ok()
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
