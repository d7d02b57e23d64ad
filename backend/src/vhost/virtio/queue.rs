//! One queue: takes requests in batches, runs them on the disk, and publishes their completions.

use std::time::Instant;

use arrayvec::ArrayVec;
use snapblk_cache::sys::sigbus::guarded;
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_ID_BYTES, VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP,
};
use vm_memory::{GuestMemoryMmap, VolatileMemory, VolatileSlice};

use super::MAX_QUEUE_SIZE;
use super::inflight::Marks;
use super::request::{self, Kind, MAX_SEGMENTS, Request, Segments};
use super::ring::{Layout, Ring};
use crate::disk::{Disk, Op, Scope, Ticket, Wakeup};
use crate::io::Buffer;
use crate::metrics::{Class, Count, Tally};
use crate::throttle::Throttle;

/// Completions are published at least this often, so that the guest can refill the queue meanwhile.
const BATCH_REQUESTS: usize = 16;
/// A batch also ends once it has this much data.
const BATCH_BYTES: u64 = 512 << 10;

/// What a queue needs in order to run requests.
pub struct Context<'a> {
    pub memory: &'a GuestMemoryMmap,
    pub marks: Marks<'a>,
    pub disk: &'a mut Disk,
    pub serial: [u8; VIRTIO_BLK_ID_BYTES as usize],
    pub log: &'a mut Throttle,
}

/// A queue that has been started.
#[derive(Debug)]
pub struct Queue {
    pub index: u16,
    pub layout: Layout,
    /// Whether the front end lets us take new requests.
    pub enabled: bool,
    /// Whether the guest has corrupted the ring, which stops the queue until the front end restarts it.
    broken: bool,
    next_available: u16,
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
    /// The base that the front end sent is of no use: after a reconnection some send the used index
    /// and others the available one, and requests complete out of order.
    pub fn start(
        index: u16,
        layout: Layout,
        context: &mut Context<'_>,
        wakeups: &mut Vec<Wakeup>,
    ) -> Self {
        let used =
            Ring::new(context.memory, &layout).and_then(|ring| guarded(|| ring.used_index()).ok());
        let mut queue = Self {
            index,
            layout,
            enabled: false,
            broken: false,
            next_available: used.unwrap_or(0),
            next_used: used.unwrap_or(0),
            unpublished: Vec::new(),
            // The last worker may have published completions and died before it could say so.
            wants_interrupt: true,
            taken_at: vec![Instant::now(); layout.size.into()],
        };
        match used {
            None => queue.break_down(context.log, "it does not lie in the guest's memory"),
            Some(used) => {
                for head in context.marks.recover(layout.size, used) {
                    queue.next_available = queue.next_available.wrapping_add(1);
                    wakeups.push(Wakeup::Retry(queue.ticket(head)));
                }
            }
        }
        queue
    }

    /// The queue that a ticket of one of ours belongs to.
    pub fn index_of(tag: u32) -> u32 {
        tag / u32::from(MAX_QUEUE_SIZE)
    }

    pub fn next_available(&self) -> u16 {
        self.next_available
    }

    /// Whether the disk has no request of ours left, so that none can end after the queue has.
    pub fn is_drained(&self) -> bool {
        self.next_available == self.next_used
    }

    /// Whether the guest should be interrupted now.
    #[inline]
    pub fn take_interrupt(&mut self) -> bool {
        std::mem::take(&mut self.wants_interrupt)
    }

    /// Whether [`Self::serve`] has anything to do.
    #[inline]
    pub fn has_offers(&self, memory: &GuestMemoryMmap) -> bool {
        self.watch(memory, |ring| ring.available_index() != self.next_available)
    }

    pub fn mute_kicks(&self, memory: &GuestMemoryMmap) {
        self.watch(memory, |ring| (ring.mute_kicks(), false).1);
    }

    /// Prepares for sleep. Returns true if a request slipped in first.
    pub fn ask_for_kick(&self, memory: &GuestMemoryMmap) -> bool {
        self.watch(memory, |ring| ring.ask_for_kick(self.next_available))
    }

    /// A ring that cannot be reached answers true, so that `serve` finds out and stops the queue.
    #[inline]
    fn watch(&self, memory: &GuestMemoryMmap, look: impl FnOnce(Ring<'_>) -> bool) -> bool {
        let watched = self.enabled && !self.broken;
        watched
            && Ring::new(memory, &self.layout)
                .is_none_or(|ring| guarded(|| look(ring)).unwrap_or(true))
    }

    /// Serves one batch of at most `most` new requests, and returns their number and their bytes. Those that it
    /// completes go into `tally`, for the caller to time.
    #[inline]
    pub fn serve(
        &mut self,
        context: &mut Context<'_>,
        most: usize,
        now: Instant,
        tally: &mut Tally,
    ) -> (u64, u64) {
        let Some(ring) = self.ring(context) else {
            return (0, 0);
        };
        let (mut segments, mut batch) = (
            Segments::new(),
            ArrayVec::<Request<'_>, BATCH_REQUESTS>::new(),
        );
        if let Err(why) = self.take_batch(
            &ring,
            context.marks,
            most.min(BATCH_REQUESTS),
            &mut segments,
            &mut batch,
        ) {
            self.break_down(context.log, why);
        }
        for request in batch.iter().skip(1) {
            if let Kind::Read { offset } | Kind::Write { offset } = request.kind {
                context.disk.prefetch(offset);
            }
        }
        for neighbours in batch.chunk_by(is_followed_by) {
            if let [first, .., last] = neighbours
                && let Some(op) = op(
                    first.kind,
                    &segments[first.segments.start..last.segments.end],
                )
                && context.disk.try_merged(op)
            {
                neighbours.iter().for_each(|request| {
                    self.complete(&ring, context, request, VIRTIO_BLK_S_OK, tally)
                });
                continue;
            }
            for request in neighbours {
                match run(context, self.ticket(request.head), request, &segments) {
                    Some(status) => self.complete(&ring, context, request, status, tally),
                    None => self.taken_at[usize::from(request.head)] = now,
                }
            }
        }
        self.publish(context);
        (
            batch.len() as u64,
            batch.iter().map(|request| request.data_bytes).sum(),
        )
    }

    /// Goes on with a parked request. Call [`Self::publish`] after the last one.
    ///
    /// The chain is read and checked afresh. A guest that has changed it gets what it now asks for.
    pub fn resume(&mut self, context: &mut Context<'_>, wakeup: Wakeup) {
        let (Wakeup::Retry(Ticket { tag, .. }) | Wakeup::Done(tag, _)) = wakeup;
        let head = u16::try_from(tag % u32::from(MAX_QUEUE_SIZE)).unwrap_or(0);
        let Some(ring) = self.ring(context) else {
            // There is nowhere to complete it, so it is forgotten.
            context.marks.clear(head);
            self.next_used = self.next_used.wrapping_add(1);
            return;
        };
        let (mut segments, marks) = (Segments::new(), context.marks);
        let request = parse(&ring, head, &mut segments);
        let status = match wakeup {
            Wakeup::Done(_, outcome) => Some(if outcome.is_ok() {
                VIRTIO_BLK_S_OK
            } else {
                VIRTIO_BLK_S_IOERR
            }),
            Wakeup::Retry(ticket) => marks
                .run_alone(head, || run(context, ticket, &request, &segments))
                .unwrap_or_else(|| {
                    context.log.warn(format_args!(
                        "failing a request that has killed three workers: {:?}",
                        request.kind
                    ));
                    Some(VIRTIO_BLK_S_IOERR)
                }),
        };
        if let Some(status) = status {
            let mut tally = Tally::default();
            self.complete(&ring, context, &request, status, &mut tally);
            let took = self.taken_at.get(usize::from(head)).map(Instant::elapsed);
            context
                .disk
                .meters()
                .record(&mut tally, took.unwrap_or_default());
        }
    }

    /// Shows the guest what has been completed.
    #[inline]
    pub fn publish(&mut self, context: &mut Context<'_>) {
        let Ok(count @ 1..) = u16::try_from(self.unpublished.len()) else {
            return;
        };
        let Some(ring) = self.ring(context) else {
            return;
        };
        let old = self.next_used.wrapping_sub(count);
        self.wants_interrupt |= guarded(|| ring.publish(old, self.next_used)).unwrap_or(true);
        self.unpublished
            .drain(..)
            .for_each(|head| context.marks.clear(head));
    }

    #[inline]
    fn take_batch<'a>(
        &mut self,
        ring: &Ring<'a>,
        marks: Marks<'_>,
        most: usize,
        segments: &mut Segments<'a>,
        batch: &mut ArrayVec<Request<'a>, BATCH_REQUESTS>,
    ) -> Result<(), &'static str> {
        let gone = |_| "its memory is gone";
        let offered = guarded(|| ring.available_index()).map_err(gone)?;
        if offered.wrapping_sub(self.next_available) > ring.size {
            return Err("its available index is corrupt");
        }
        let mut bytes = 0;
        while self.next_available != offered
            && batch.len() < most
            && bytes < BATCH_BYTES
            && segments.remaining_capacity() >= MAX_SEGMENTS
        {
            let head = guarded(|| ring.head(self.next_available)).map_err(gone)?;
            if head >= ring.size || !marks.take(head) {
                return Err("it offers a descriptor that is out of range or still in use");
            }
            self.next_available = self.next_available.wrapping_add(1);
            let request = parse(ring, head, segments);
            bytes += request.data_bytes;
            batch.push(request);
        }
        Ok(())
    }

    #[inline]
    fn complete(
        &mut self,
        ring: &Ring<'_>,
        context: &Context<'_>,
        request: &Request<'_>,
        status: u32,
        tally: &mut Tally,
    ) {
        match request.kind {
            _ if status != VIRTIO_BLK_S_OK => context.disk.meters().count(Count::Errors),
            Kind::Read { .. } => tally.add(Class::Read, request.data_bytes),
            Kind::Write { .. } => tally.add(Class::Write, request.data_bytes),
            Kind::Flush => tally.add(Class::Flush, 0),
            _ => tally.add(Class::Other, 0),
        }
        let data_bytes = match request.kind {
            Kind::Read { .. } if status == VIRTIO_BLK_S_OK => request.data_bytes,
            Kind::GetId => request.data_bytes.min(VIRTIO_BLK_ID_BYTES.into()),
            _ => 0,
        };
        let written =
            u32::try_from(data_bytes + u64::from(request.status.is_some())).unwrap_or(u32::MAX);
        // If the status byte or the ring is gone, there is nobody left to tell.
        let _ = guarded(|| {
            if let Some(Ok(byte)) = request.status.as_ref().map(|byte| byte.get_ref::<u8>(0)) {
                byte.store(status.to_le_bytes()[0]);
            }
            ring.put_used(self.next_used, request.head, written);
        });
        // Marked before it is published, so that the next worker can tell whether the guest has seen it.
        context.marks.complete(request.head, self.next_used);
        self.next_used = self.next_used.wrapping_add(1);
        self.unpublished.push(request.head);
    }

    #[inline]
    fn ring<'a>(&mut self, context: &mut Context<'a>) -> Option<Ring<'a>> {
        let ring = Ring::new(context.memory, &self.layout);
        if ring.is_none() {
            self.break_down(context.log, "it does not lie in the guest's memory");
        }
        ring
    }

    #[inline]
    fn ticket(&self, head: u16) -> Ticket {
        Ticket::new(u32::from(self.index) * u32::from(MAX_QUEUE_SIZE) + u32::from(head))
    }

    #[cold]
    fn break_down(&mut self, log: &mut Throttle, why: &str) {
        log.warn(format_args!(
            "queue {} is stopped until the guest resets the device: {why}",
            self.index
        ));
        self.broken = true;
    }
}

#[inline]
fn parse<'a>(ring: &Ring<'a>, head: u16, segments: &mut Segments<'a>) -> Request<'a> {
    match guarded(|| request::parse(ring, head, segments)) {
        Ok(request) => request,
        Err(_) => unbacked(ring, head, segments),
    }
}

/// A header or a table is not backed by memory. The status byte may still be, but a descriptor that was
/// read from a failed page is all zeroes, and so names no byte that could be written by mistake.
#[cold]
fn unbacked<'a>(ring: &Ring<'a>, head: u16, segments: &mut Segments<'a>) -> Request<'a> {
    let (mut status, mut scratch) = (None, Segments::new());
    let _ = guarded(|| status = request::parse(ring, head, &mut scratch).status);
    let kind = Kind::Malformed("part of it is not backed by memory");
    Request {
        head,
        kind,
        segments: segments.len()..segments.len(),
        data_bytes: 0,
        status,
    }
}

/// Whether `later` starts where `earlier` ends, and goes the same way. Firecracker's guests send one
/// segment a request, so a large transfer arrives as many such neighbours.
#[inline]
fn is_followed_by(earlier: &Request<'_>, later: &Request<'_>) -> bool {
    match (earlier.kind, later.kind) {
        (Kind::Read { offset }, Kind::Read { offset: next })
        | (Kind::Write { offset }, Kind::Write { offset: next }) => {
            offset.checked_add(earlier.data_bytes) == Some(next)
        }
        _ => false,
    }
}

#[inline]
fn op<'a>(kind: Kind, data: &'a [VolatileSlice<'a>]) -> Option<Op<'a>> {
    match kind {
        Kind::Read { offset } => Some(Op::Read {
            offset,
            into: Buffer::new(data),
        }),
        Kind::Write { offset } => Some(Op::Write {
            offset,
            from: Buffer::new(data).into(),
        }),
        Kind::Discard { offset, bytes } => Some(Op::Discard { offset, bytes }),
        Kind::WriteZeroes { offset, bytes } => Some(Op::WriteZeroes { offset, bytes }),
        Kind::Flush => Some(Op::Flush(Scope::Everything)),
        Kind::GetId | Kind::Unsupported | Kind::Malformed(_) => None,
    }
}

/// Returns the request's status, or `None` if the disk has parked it.
#[inline]
fn run(
    context: &mut Context<'_>,
    ticket: Ticket,
    request: &Request<'_>,
    segments: &Segments<'_>,
) -> Option<u32> {
    let data = &segments[request.segments.clone()];
    let succeeded = match (op(request.kind, data), request.kind) {
        (Some(op), _) => context.disk.submit(ticket, op)?.is_ok(),
        (None, Kind::GetId) => {
            let target = Buffer::new(data).take(context.serial.len());
            guarded(|| target.copy_from(context.serial.as_mut_slice().into())).is_ok()
        }
        (None, Kind::Malformed(why)) => {
            context
                .log
                .warn(format_args!("the guest sent a bad request: {why}"));
            false
        }
        (None, _) => return Some(VIRTIO_BLK_S_UNSUPP),
    };
    Some(if succeeded {
        VIRTIO_BLK_S_OK
    } else {
        VIRTIO_BLK_S_IOERR
    })
}
