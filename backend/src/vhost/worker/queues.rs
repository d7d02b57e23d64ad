//! The guest's queues: starts and stops them, and moves requests between them and the driver.

use std::sync::mpsc::Sender;
use std::time::Instant;

use vhost_user_backend::{VringMutex, VringT};
use virtio_bindings::virtio_blk::VIRTIO_BLK_ID_BYTES;
use virtio_queue::QueueT;
use vm_memory::{GuestAddressSpace, GuestMemoryAtomic, GuestMemoryMmap};

use crate::disk::driver::{Allowance, Driver, ParkedRequests};
use crate::disk::{Disk, Wakeup};
use crate::metrics::Tally;
use crate::throttle::Throttle;
use crate::vhost::virtio::inflight::Record;
use crate::vhost::virtio::{Context, Layout, Queue};

/// What every queue needs of the guest.
pub struct Guest {
    pub memory: GuestMemoryAtomic<GuestMemoryMmap>,
    pub inflight: Record,
    pub serial: [u8; VIRTIO_BLK_ID_BYTES as usize],
    pub is_write_through: bool,
    pub log: Throttle,
}

impl Guest {
    #[inline]
    fn with_context<T>(
        &mut self,
        queue_index: u16,
        disk: &mut Disk,
        act: impl FnOnce(&mut Context<'_>) -> T,
    ) -> T {
        // This is loaded after the offer was seen, so it has any region that the VMM added before it.
        let memory = self.memory.memory();
        act(&mut Context {
            memory: &memory,
            marks: self.inflight.queue(queue_index),
            disk,
            serial: self.serial,
            is_write_through: self.is_write_through,
            log: &mut self.log,
        })
    }
}

/// A queue that takes no new requests, and is stopped once its last one has ended.
struct PendingStop {
    index: u16,
    reply: Sender<()>,
}

pub struct Queues {
    guest: Guest,
    /// The library's rings, by index. It shows them to us with the first event.
    vrings: Vec<VringMutex>,
    /// The queues that have been started, in the order in which they are served.
    started: Vec<Queue>,
    pending_stops: Vec<PendingStop>,
    /// While a limit keeps offered requests waiting, the time at which to look again.
    limited_until: Option<Instant>,
}

impl Queues {
    pub fn new(guest: Guest) -> Self {
        Self {
            guest,
            vrings: Vec::new(),
            started: Vec::new(),
            pending_stops: Vec::new(),
            limited_until: None,
        }
    }

    /// Keeps the library's rings, which never change, the first time that it shows them.
    pub fn set_vrings(&mut self, vrings: &[VringMutex]) {
        if self.vrings.is_empty() {
            self.vrings = vrings.into();
        }
    }

    pub fn set_write_through(&mut self, is_on: bool) {
        self.guest.is_write_through = is_on;
    }

    pub fn limited_until(&self) -> Option<Instant> {
        self.limited_until
    }

    /// Starts a queue at its first kick. A late kick from before the queue was stopped is ignored.
    pub fn kicked(&mut self, index: u16, driver: &mut Driver) {
        let is_ready = self.vring(index).get_ref().get_queue().ready();
        if is_ready {
            self.start(index, driver);
        }
    }

    /// Takes no more requests from a queue, and replies once those that were taken have ended.
    pub fn begin_stop(&mut self, index: u16, reply: Sender<()>, driver: &mut Driver) {
        // After a replay, the stop can overtake the event that starts the queue.
        let has_kick = self.vring(index).get_ref().get_kick().is_some();
        if has_kick {
            self.start(index, driver);
        }

        if let Some(queue) = self.started.iter_mut().find(|queue| queue.index == index) {
            queue.enabled = false;
        }
        self.pending_stops.push(PendingStop { index, reply });
    }

    /// Stops the queues that were waiting for their last request to end.
    #[inline]
    pub fn finish_stops(&mut self) {
        let mut position = 0;
        while let Some(stop) = self.pending_stops.get(position) {
            if self.stop_if_drained(stop.index) {
                let stop = self.pending_stops.remove(position);
                // The thread that asked waits for as long as the process lives.
                let _ = stop.reply.send(());
            } else {
                position += 1;
            }
        }
    }

    /// Finds out which queues the VMM has enabled, and tells the guest that it need not kick them.
    pub fn begin_polling(&mut self) {
        for queue in &mut self.started {
            let vring = self.vrings[usize::from(queue.index)].get_ref();
            queue.enabled = vring.is_enabled() && vring.get_queue().ready();
            queue.mute_kicks(&self.guest.memory.memory());
        }
    }

    /// Prepares for sleep. Returns true if a request slipped in before the guest could see that we
    /// want a kick.
    pub fn ask_for_kicks(&self) -> bool {
        if self.limited_until.is_some() {
            // The timer wakes us for the requests that are there already.
            return false;
        }
        let memory = self.guest.memory.memory();
        self.started.iter().any(|queue| queue.ask_for_kick(&memory))
    }

    /// Serves one batch of each queue, and says whether any had requests. Those that complete are
    /// added to `tally`.
    #[inline]
    pub fn serve(&mut self, driver: &mut Driver, now: Instant, tally: &mut Tally) -> bool {
        let mut served = false;
        self.limited_until = None;

        for queue in &mut self.started {
            if queue.has_available(&self.guest.memory.memory()) {
                match driver.allowance(now) {
                    Allowance::Requests(most) => {
                        let (requests, bytes) =
                            self.guest
                                .with_context(queue.index, driver.disk(), |context| {
                                    queue.serve(context, most, now, tally)
                                });
                        driver.spend(requests, bytes, now);
                        served = true;
                    }
                    Allowance::WaitUntil(due) => self.limited_until = Some(due),
                }
            }
            interrupt_if_wanted(queue, &self.vrings);
        }

        if served && driver.has_rate_limit() {
            // The queues take turns at being first to the tokens.
            self.started.rotate_left(1);
        }
        served
    }

    fn vring(&self, index: u16) -> &VringMutex {
        &self.vrings[usize::from(index)]
    }

    fn start(&mut self, index: u16, driver: &mut Driver) {
        if self.started.iter().any(|queue| queue.index == index) {
            return;
        }

        let layout = layout_of(self.vring(index).get_ref().get_queue());
        let mut unfinished = Vec::new();
        let queue = self.guest.with_context(index, driver.disk(), |context| {
            Queue::start(index, layout, context, &mut unfinished)
        });
        self.started.push(queue);
        driver.replay(unfinished);
    }

    /// Says whether the queue is stopped now.
    fn stop_if_drained(&mut self, index: u16) -> bool {
        let Some(position) = self.started.iter().position(|queue| queue.index == index) else {
            return true;
        };
        if !self.started[position].is_drained() {
            return false;
        }

        let queue = self.started.swap_remove(position);
        self.vring(index)
            .set_queue_next_avail(queue.next_available());
        true
    }
}

impl ParkedRequests for Queues {
    #[inline]
    fn resume(&mut self, disk: &mut Disk, wakeup: Wakeup) {
        let index = Queue::index_of(wakeup.tag());
        let mut queues = self.started.iter_mut();
        if let Some(queue) = queues.find(|queue| u32::from(queue.index) == index) {
            self.guest
                .with_context(queue.index, disk, |context| queue.resume(context, wakeup));
        }
    }

    #[inline]
    fn end_batch(&mut self, disk: &mut Disk) {
        for queue in &mut self.started {
            self.guest
                .with_context(queue.index, disk, |context| queue.publish(context));
            interrupt_if_wanted(queue, &self.vrings);
        }
    }
}

#[inline]
fn interrupt_if_wanted(queue: &mut Queue, vrings: &[VringMutex]) {
    if queue.take_interrupt() {
        // A VMM that has broken its own descriptor gets no interrupt, and harms nobody else.
        let _ = vrings[usize::from(queue.index)].signal_used_queue();
    }
}

fn layout_of(queue: &virtio_queue::Queue) -> Layout {
    Layout {
        size: queue.size(),
        descriptors: queue.desc_table(),
        available: queue.avail_ring(),
        used: queue.used_ring(),
        event_idx: queue.event_idx_enabled(),
    }
}
