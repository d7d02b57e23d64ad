//! One queue: takes requests in batches, runs them on the disk, and publishes their completions.

use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use snapblk_cache::sys::prefetch::Upcoming;
use snapblk_cache::sys::sigbus::{Fault, guarded};
use virtio_bindings::virtio_blk::VIRTIO_BLK_ID_BYTES;
use vm_memory::{GuestMemoryMmap, VolatileMemory};

use super::chain::Segments;
use super::execute::{Context, Status};
use super::inflight::Marks;
use super::limits::{MAX_QUEUE_SIZE, MAX_SEGMENTS};
use super::request::{Kind, Request};
use super::ring::{Layout, Ring};
use crate::disk::{Disk, Ticket, Wakeup};
use crate::metrics::{Class, Count, Tally};
use crate::throttle::Throttle;

/// Each batch can cost an interrupt. A batch takes half of the requests that wait, within these
/// bounds, so that the guest can refill the queue while we serve the other half.
const MIN_BATCH_REQUESTS: usize = 16;
const MAX_BATCH_REQUESTS: usize = 32;
/// A batch also ends once it has this much data.
const BATCH_BYTES: u64 = 512 << 10;

/// A request's tag is the index of its queue times this, plus its head.
const TAGS_PER_QUEUE: u32 = MAX_QUEUE_SIZE as u32;

const OUTSIDE_MEMORY: &str = "it does not lie in the guest's memory";

type Batch<'a> = ArrayVec<Request<'a>, MAX_BATCH_REQUESTS>;

/// A queue that has been started.
#[derive(Debug)]
pub struct Queue {
    pub index: u16,
    pub layout: Layout,
    /// Whether the VMM lets us take new requests.
    pub enabled: bool,
    /// Whether the guest has corrupted the ring. The queue then takes no requests until the VMM
    /// starts it again.
    is_broken: bool,
    /// The index of the next request to take.
    next_available: u16,
    /// The index of the next completion to write.
    next_used: u16,
    /// The heads that were completed since the last publication.
    unpublished: Vec<u16>,
    wants_interrupt: bool,
    /// For each head that is parked, when it was taken.
    taken_at: Vec<Instant>,
}

impl Queue {
    /// Starts where the last worker stopped, and adds what it left unfinished to `wakeups`.
    ///
    /// The base index that the VMM sent is of no use. After a reconnection some send the used
    /// index and others the available one, and requests complete out of order.
    pub fn start(
        index: u16,
        layout: Layout,
        context: &mut Context<'_>,
        wakeups: &mut Vec<Wakeup>,
    ) -> Self {
        let mut queue = Self {
            index,
            layout,
            enabled: false,
            is_broken: false,
            next_available: 0,
            next_used: 0,
            unpublished: Vec::new(),
            // The last worker may have published completions and died before it could say so.
            wants_interrupt: true,
            taken_at: vec![Instant::now(); layout.size.into()],
        };
        let Some(ring) = queue.ring_or_break(context) else {
            return queue;
        };
        let Ok(used_index) = guarded(|| ring.used_index()) else {
            queue.mark_broken(context.log, OUTSIDE_MEMORY);
            return queue;
        };

        // Every request that was taken is either published or unfinished.
        queue.next_used = used_index;
        queue.next_available = used_index;
        for head in context.marks.recover(layout.size, used_index) {
            queue.next_available = queue.next_available.wrapping_add(1);
            wakeups.push(Wakeup::Retry(queue.ticket(head)));
        }
        queue
    }

    /// The index of the queue whose request has this tag.
    pub fn index_of(tag: u32) -> u32 {
        tag / TAGS_PER_QUEUE
    }

    #[inline]
    fn ticket(&self, head: u16) -> Ticket {
        Ticket::new(u32::from(self.index) * TAGS_PER_QUEUE + u32::from(head))
    }

    pub fn next_available(&self) -> u16 {
        self.next_available
    }

    /// Whether the disk has no request of ours left, so that none can end after the queue has.
    pub fn is_drained(&self) -> bool {
        self.next_available == self.next_used
    }

    /// Whether the guest should be interrupted now. Each interrupt is reported once.
    #[inline]
    pub fn take_interrupt(&mut self) -> bool {
        std::mem::take(&mut self.wants_interrupt)
    }

    /// Whether [`Self::serve`] has anything to do.
    #[inline]
    pub fn has_available(&self, memory: &GuestMemoryMmap) -> bool {
        self.needs_serving(memory, |ring| ring.available_index() != self.next_available)
    }

    /// Tells the guest not to kick, because we are polling.
    pub fn mute_kicks(&self, memory: &GuestMemoryMmap) {
        if self.is_running()
            && let Some(ring) = Ring::new(memory, &self.layout)
        {
            // If the ring's memory has failed, the next look for requests finds that out.
            let _ = guarded(|| ring.mute_kicks());
        }
    }

    /// Asks the guest to kick, before we sleep. Returns true if a request slipped in first.
    pub fn ask_for_kick(&self, memory: &GuestMemoryMmap) -> bool {
        self.needs_serving(memory, |ring| ring.ask_for_kick(self.next_available))
    }

    /// Whether the queue runs and `has_request` says so. A ring that cannot be reached also needs
    /// serving, so that [`Self::serve`] finds that out and marks the queue as broken.
    #[inline]
    fn needs_serving(
        &self,
        memory: &GuestMemoryMmap,
        has_request: impl FnOnce(Ring<'_>) -> bool,
    ) -> bool {
        if !self.is_running() {
            return false;
        }
        let Some(ring) = Ring::new(memory, &self.layout) else {
            return true;
        };
        guarded(|| has_request(ring)).unwrap_or(true)
    }

    #[inline]
    fn is_running(&self) -> bool {
        self.enabled && !self.is_broken
    }

    /// Serves one batch of at most `max_requests` new requests, and returns their number and their
    /// bytes. Those that it completes go into `tally`, for the caller to time.
    #[inline]
    pub fn serve(
        &mut self,
        context: &mut Context<'_>,
        max_requests: usize,
        now: Instant,
        tally: &mut Tally,
    ) -> (u64, u64) {
        let Some(ring) = self.ring_or_break(context) else {
            return (0, 0);
        };

        // The requests that came before a corrupt entry are still served.
        let mut segments = Segments::new();
        let mut batch = Batch::new();
        let taken = self.take_batch(
            &ring,
            context.marks,
            max_requests,
            &mut segments,
            &mut batch,
        );
        if let Err(why) = taken {
            self.mark_broken(context.log, why);
        }

        prefetch_blocks(context.disk, &batch);
        for neighbours in batch.chunk_by(Request::is_followed_by) {
            let were_merged = context.try_merged(neighbours, &segments);
            if were_merged {
                for request in neighbours {
                    self.complete(&ring, context, request, Status::Ok, tally);
                }
                continue;
            }
            for request in neighbours {
                match context.run(self.ticket(request.head), request, &segments) {
                    Some(status) => self.complete(&ring, context, request, status, tally),
                    None => self.taken_at[usize::from(request.head)] = now,
                }
            }
        }
        self.publish(context);

        let bytes = batch.iter().map(|request| request.data_bytes).sum();
        (batch.len() as u64, bytes)
    }

    /// Moves available requests into `batch`, and marks each as in flight. Fails if the ring is
    /// corrupt.
    #[inline]
    fn take_batch<'a>(
        &mut self,
        ring: &Ring<'a>,
        marks: Marks<'_>,
        max_requests: usize,
        segments: &mut Segments<'a>,
        batch: &mut Batch<'a>,
    ) -> Result<(), &'static str> {
        let memory_is_gone = |_: Fault| "its memory is gone";
        let available_index = guarded(|| ring.available_index()).map_err(memory_is_gone)?;
        let waiting = available_index.wrapping_sub(self.next_available);
        if waiting > ring.size {
            return Err("its available index is corrupt");
        }

        let share = usize::from(waiting / 2).clamp(MIN_BATCH_REQUESTS, MAX_BATCH_REQUESTS);
        let max_requests = max_requests.min(share);
        let mut bytes = 0;
        while self.next_available != available_index
            && batch.len() < max_requests
            && bytes < BATCH_BYTES
            && segments.remaining_capacity() >= MAX_SEGMENTS
        {
            let head = guarded(|| ring.head(self.next_available)).map_err(memory_is_gone)?;
            let is_taken = head < ring.size && marks.take(head);
            if !is_taken {
                return Err("it offers a descriptor that is out of range or still in use");
            }
            self.next_available = self.next_available.wrapping_add(1);

            let request = Request::parse(ring, head, segments);
            bytes += request.data_bytes;
            batch.push(request);
        }
        Ok(())
    }

    /// Goes on with a parked request. Call [`Self::publish`] after the last one.
    ///
    /// The chain is read and checked afresh. A guest that has changed it gets what it now asks for,
    /// less the first bytes of a write that has already had a turn.
    pub fn resume(&mut self, context: &mut Context<'_>, wakeup: Wakeup) {
        let head = u16::try_from(wakeup.tag() % TAGS_PER_QUEUE).expect("a head has 16 bits");
        let Some(ring) = self.ring_or_break(context) else {
            // There is nowhere to complete it, so it is forgotten.
            context.marks.clear(head);
            self.next_used = self.next_used.wrapping_add(1);
            return;
        };

        let mut segments = Segments::new();
        let request = Request::parse(&ring, head, &mut segments);
        let status = match wakeup {
            Wakeup::Done(_, outcome) => Status::from(outcome),
            Wakeup::Retry(ticket) => match context.retry(ticket, &request, &segments) {
                Some(status) => status,
                // It is parked again.
                None => return,
            },
        };

        let mut tally = Tally::default();
        self.complete(&ring, context, &request, status, &mut tally);
        let took = match self.taken_at.get(usize::from(head)) {
            Some(taken_at) => taken_at.elapsed(),
            None => Duration::ZERO,
        };
        context.disk.meters().record(&mut tally, took);
    }

    /// Counts a request, and writes its status and its completion, without publishing that.
    #[inline]
    fn complete(
        &mut self,
        ring: &Ring<'_>,
        context: &Context<'_>,
        request: &Request<'_>,
        status: Status,
        tally: &mut Tally,
    ) {
        if status == Status::Ok {
            add_to_tally(request, tally);
        } else {
            context.disk.meters().count(Count::Errors);
        }

        let written_bytes = written_bytes(request, status);
        // If the status byte or the ring is gone, there is nobody left to tell.
        let _ = guarded(|| {
            if let Some(slice) = &request.status
                && let Ok(byte) = slice.get_ref::<u8>(0)
            {
                byte.store(status as u8);
            }
            ring.put_used(self.next_used, request.head, written_bytes);
        });

        // It is marked before it is published, so that the next worker can tell whether the guest
        // has seen it.
        context.marks.complete(request.head, self.next_used);
        self.next_used = self.next_used.wrapping_add(1);
        self.unpublished.push(request.head);
    }

    /// Shows the guest what has been completed.
    #[inline]
    pub fn publish(&mut self, context: &mut Context<'_>) {
        let Ok(count) = u16::try_from(self.unpublished.len()) else {
            return;
        };
        if count == 0 {
            return;
        }
        let Some(ring) = self.ring_or_break(context) else {
            return;
        };

        let first = self.next_used.wrapping_sub(count);
        // After a fault we cannot know what the guest wants, and a spare interrupt does no harm.
        let wants_interrupt = guarded(|| ring.publish(first, self.next_used)).unwrap_or(true);
        self.wants_interrupt |= wants_interrupt;

        for head in self.unpublished.drain(..) {
            context.marks.clear(head);
        }
    }

    /// Finds the ring in the guest's memory. If it is not there, the queue is broken.
    #[inline]
    fn ring_or_break<'a>(&mut self, context: &mut Context<'a>) -> Option<Ring<'a>> {
        let ring = Ring::new(context.memory, &self.layout);
        if ring.is_none() {
            self.mark_broken(context.log, OUTSIDE_MEMORY);
        }
        ring
    }

    #[cold]
    fn mark_broken(&mut self, log: &mut Throttle, why: &str) {
        log.warn(format_args!(
            "queue {} is stopped until the guest resets the device: {why}",
            self.index
        ));
        self.is_broken = true;
    }
}

/// Starts to load the block of each request, so that the batch waits for memory once.
#[inline]
fn prefetch_blocks(disk: &mut Disk, batch: &Batch<'_>) {
    let mut blocks = ArrayVec::<Upcoming, MAX_BATCH_REQUESTS>::new();
    // The first request runs at once, so prefetching would gain it nothing.
    for request in batch.iter().skip(1) {
        if let Kind::Read { offset } | Kind::Write { offset } = request.kind {
            blocks.push(disk.upcoming(offset, 1));
        }
    }
    // Each is likely to miss the TLB. The CPU overlaps those misses only if nothing comes between them.
    for block in blocks {
        block.prefetch_start();
    }
}

#[inline]
fn add_to_tally(request: &Request<'_>, tally: &mut Tally) {
    match request.kind {
        Kind::Read { .. } => tally.add(Class::Read, request.data_bytes),
        Kind::Write { .. } => tally.add(Class::Write, request.data_bytes),
        Kind::Flush => tally.add(Class::Flush, 0),
        _ => tally.add(Class::Other, 0),
    }
}

/// How many bytes of a request's buffers we have written, which its completion tells the guest.
#[inline]
fn written_bytes(request: &Request<'_>, status: Status) -> u32 {
    let data_bytes = match request.kind {
        Kind::Read { .. } if status == Status::Ok => request.data_bytes,
        Kind::GetId => request.data_bytes.min(VIRTIO_BLK_ID_BYTES.into()),
        _ => 0,
    };
    let status_bytes = u64::from(request.status.is_some());
    u32::try_from(data_bytes + status_bytes).unwrap_or(u32::MAX)
}
