//! Attempts a mounted file's requests on the disk, and keeps those that must wait.

use std::io;
use std::time::Instant;

use snapblk_cache::model::block::index;
use vm_memory::VolatileSlice;

use crate::disk::driver::ParkedRequests;
use crate::disk::{Disk, Op, Outcome, Scope, Ticket, Wakeup};
use crate::fuse::connection::Answers;
use crate::fuse::inflight::{SLOTS, Slots};
use crate::fuse::request::{Kind, Request};
use crate::io::{Buffer, Payload};
use crate::metrics::{Count, Tally};
use crate::worker::notices::Notices;

/// A request's first attempt earns no strike. Counting that attempt, a request with this many strikes
/// has killed three workers.
const MAX_STRIKES: u64 = 2;
/// More than this would not stay in a CPU's own cache.
const MAX_PREFETCH_BYTES: u64 = 256 << 10;

/// What has become of an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attempt {
    Answered,
    Parked,
}

struct ParkedRequest {
    request: Request,
    payload: Vec<u8>,
    arrived: Instant,
    /// Whether an earlier worker has left it, and this one has yet to attempt it.
    is_inherited: bool,
}

/// The file's requests that have not been answered yet. A request's tag is the number of its slot.
pub struct FileRequests {
    pub answers: Answers,
    slots: Slots,
    /// By slot.
    parked: Vec<Option<ParkedRequest>>,
    free_slots: Vec<u32>,
    /// The end of the last read that was answered at once.
    read_end: u64,
    notices: Notices,
}

impl FileRequests {
    /// There is no free slot until [`Self::inherit_slots`] has run.
    pub fn new(answers: Answers, slots: Slots, notices: Notices) -> Self {
        Self {
            answers,
            slots,
            parked: (0..SLOTS).map(|_| None).collect(),
            free_slots: Vec::new(),
            read_end: 0,
            notices,
        }
    }

    /// Whether another request could be parked. Take none from the kernel otherwise.
    #[inline]
    pub fn has_free_slot(&self) -> bool {
        !self.free_slots.is_empty()
    }

    /// Makes the first attempt at a request.
    #[inline]
    pub fn submit(
        &mut self,
        disk: &mut Disk,
        request: Request,
        payload: VolatileSlice<'_>,
        arrived: Instant,
    ) -> io::Result<Attempt> {
        let slot = *self.free_slots.last().expect("there was a free slot");
        let segments = [payload];
        let from = Buffer::new(&segments).into();

        let Some(outcome) = self.attempt(disk, Ticket::new(slot), &request, from) else {
            self.park(request, payload, arrived, false)?;
            return Ok(Attempt::Parked);
        };
        self.answer(disk, &request, &outcome, arrived)?;
        if request.kind == Kind::Read {
            self.prefetch_next_read(disk, &request);
        }
        Ok(Attempt::Answered)
    }

    /// While a sequential reader wakes up, this loads what it will ask for into the CPU's cache.
    #[inline]
    fn prefetch_next_read(&mut self, disk: &mut Disk, read: &Request) {
        let is_sequential = read.offset == self.read_end;
        self.read_end = read.offset + read.bytes;
        if is_sequential {
            let bytes = read.bytes.min(MAX_PREFETCH_BYTES);
            disk.upcoming(self.read_end, bytes).prefetch_all();
        }
    }

    /// Takes over the requests that earlier workers have parked, and that still wait for an answer.
    pub fn inherit_slots(&mut self) -> io::Result<()> {
        for slot in (0..SLOTS).rev() {
            match self.slots.load(slot) {
                Some(request) if self.answers.is_awaited(request.unique)? => {
                    self.parked[slot as usize] = Some(ParkedRequest {
                        request,
                        payload: self.slots.load_payload(slot, &request)?,
                        arrived: Instant::now(),
                        is_inherited: true,
                    });
                }
                _ => self.free_slots.push(slot),
            }
        }
        Ok(())
    }

    /// Takes over the request that an earlier worker has read last, and has not answered.
    pub fn inherit_inbox(
        &mut self,
        request: Request,
        payload: VolatileSlice<'_>,
    ) -> io::Result<()> {
        let mut parked = self.parked.iter().flatten();
        if parked.any(|parked| parked.request.unique == request.unique) {
            return Ok(());
        }
        self.park(request, payload, Instant::now(), true)
    }

    /// The wakeups that have the inherited requests attempted.
    pub fn inherited(&self) -> Vec<Wakeup> {
        (0..SLOTS)
            .filter(|&slot| self.parked[slot as usize].is_some())
            .map(|slot| Wakeup::Retry(Ticket::new(slot)))
            .collect()
    }

    /// Copies a request out of the inbox, into the next free slot.
    fn park(
        &mut self,
        request: Request,
        inbox_payload: VolatileSlice<'_>,
        arrived: Instant,
        is_inherited: bool,
    ) -> io::Result<()> {
        let slot = self.free_slots.pop().expect("there was a free slot");
        let mut payload = vec![0; inbox_payload.len()];
        inbox_payload.copy_to(&mut payload);

        self.slots.store(slot, &request, &payload)?;
        self.parked[slot as usize] = Some(ParkedRequest {
            request,
            payload,
            arrived,
            is_inherited,
        });
        Ok(())
    }

    /// Returns `None` if the disk has parked the request.
    #[inline]
    fn attempt(
        &mut self,
        disk: &mut Disk,
        ticket: Ticket,
        request: &Request,
        from: Payload<'_>,
    ) -> Option<Outcome> {
        let Request { offset, bytes, .. } = *request;
        match request.kind {
            Kind::Read => {
                let segments = [self.answers.prepare(index(bytes)).into()];
                let into = Buffer::new(&segments);
                disk.submit(ticket, Op::Read { offset, into })
            }
            Kind::Write | Kind::CutWrite => disk.submit(ticket, Op::Write { offset, from }),
            Kind::Zero => disk.submit(ticket, Op::WriteZeroes { offset, bytes }),
            Kind::Sync | Kind::SyncByReader => disk.submit(ticket, Op::Flush(Scope::Everything)),
        }
    }

    fn retry(
        &mut self,
        disk: &mut Disk,
        ticket: Ticket,
        parked: &ParkedRequest,
    ) -> Option<Outcome> {
        // An inherited request may be what has killed the last worker.
        if parked.is_inherited && self.slots.add_strike(ticket.tag) >= MAX_STRIKES {
            let error = io::Error::other("it has killed three workers");
            tracing::error!("failing a request: {error}");
            return Some(Err(error.into()));
        }
        let outcome = Payload::with_bytes(&parked.payload, |from| {
            self.attempt(disk, ticket, &parked.request, from)
        });
        self.slots.clear_strikes(ticket.tag);
        outcome
    }

    #[inline]
    fn answer(
        &mut self,
        disk: &Disk,
        request: &Request,
        outcome: &Outcome,
        arrived: Instant,
    ) -> io::Result<()> {
        match outcome {
            Ok(()) => {
                let mut tally = Tally::default();
                tally.add(request.class(), request.moved_bytes());
                disk.meters().record(&mut tally, arrived.elapsed());
                request.answer(Ok(()), &mut self.answers)
            }
            Err(error) => {
                disk.meters().count(Count::Errors);
                request.answer(Err(error), &mut self.answers)
            }
        }
    }
}

impl ParkedRequests for FileRequests {
    fn resume(&mut self, disk: &mut Disk, wakeup: Wakeup) {
        let slot = wakeup.tag();
        let Some(mut parked) = self.parked[slot as usize].take() else {
            return;
        };
        let outcome = match wakeup {
            Wakeup::Retry(ticket) => self.retry(disk, ticket, &parked),
            Wakeup::Done(_, outcome) => Some(outcome),
        };
        let Some(outcome) = outcome else {
            parked.is_inherited = false;
            self.parked[slot as usize] = Some(parked);
            return;
        };

        if let Err(error) = self.answer(disk, &parked.request, &outcome, parked.arrived) {
            // The next worker finds the request in its slot.
            self.notices.fail(error.into());
        }
        if !parked.payload.is_empty() {
            self.slots.free_payload(slot);
        }
        self.free_slots.push(slot);
    }
}
