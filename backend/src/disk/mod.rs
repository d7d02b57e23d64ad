//! A disk: requests in, completions out, with no knowledge of virtio or FUSE.
//!
//! One thread at a time has the disk, and every attempt at a request runs on it without waiting. An
//! attempt that would have to wait stops, and the request is *parked*. The caller submits the whole
//! request again when a [`Wakeup`] tells it to.
//!
//! So writes to one block take turns, the stack can be swapped between any two attempts, and a parked
//! request holds no reference to the guest's memory.
//!
//! | A request that waits for              | is parked in |
//! | ------------------------------------- | ------------ |
//! | blocks that are not in memory         | [`fetch`]    |
//! | free space, a frame or the lease      | [`hold`]     |
//! | a sync                                | [`flush`]    |
//! | the end of a pause of all writes      | [`pause`]    |
//! | the write thread                      | [`offload`]  |
//! | its next turn at a long write         | the disk     |

mod cap;
mod congestion;
pub mod driver;
mod fetch;
mod flush;
mod hold;
mod misses;
mod offload;
mod pause;
mod read;
mod readahead;
mod request;
mod residency;
mod stack;
#[cfg(test)]
mod tests;
mod write;
#[cfg(test)]
mod write_tests;

use std::collections::VecDeque;
use std::io;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::time::{Duration, Instant};

use snapblk_cache::catalog::Limits;
use snapblk_cache::model::block::Block;
use snapblk_cache::model::error::is_out_of_space;
use snapblk_cache::model::id::LayerId;

use self::cap::Cap;
use self::congestion::Congestion;
use self::fetch::Fetcher;
use self::flush::Flusher;
pub use self::flush::{Flush, Flushed};
use self::hold::{Cause, HeldRequests};
use self::misses::Misses;
use self::offload::Offload;
use self::pause::WritePause;
use self::readahead::Readahead;
use self::request::Stop;
pub use self::request::{Op, Outcome, Scope, Ticket, Wakeup};
use self::residency::ResidencyWatch;
pub use self::stack::{Blueprint, Member, Stack};
use crate::io::{BackgroundReader, Waker, WriteThread};
use crate::lease::{Lapse, LeaseDeadline};
use crate::metrics::{Count, Meters};
use crate::throttle::Throttle;
use crate::{Optimization, Options};

/// How often the writes of a guest that cannot flush are synced.
const AUTO_FLUSH_PERIOD: Duration = Duration::from_secs(3);

/// A stack of layers, and the requests that are parked on it.
pub struct Disk {
    stack: Stack,
    read_only: bool,
    /// Only a leased disk has one.
    lease: Option<LeaseDeadline>,
    pause: WritePause,
    /// How much a write may write by system call before others have their turn.
    turn_bytes: u64,
    /// The long writes that wait for their next turn, oldest first.
    long_writes: VecDeque<Ticket>,
    congestion: Congestion,
    offload: Offload,
    /// How often the top overlay has changed.
    swap_count: u64,
    fetcher: Fetcher,
    readahead: Option<Readahead>,
    flusher: Flusher,
    held: HeldRequests,
    misses: Misses,
    meters: Meters,
    cap: Option<Cap>,
    guest_can_flush: bool,
    /// When the next flush that nobody asked for is due.
    auto_flush_due: Option<Instant>,
    residency: ResidencyWatch,
    /// The last overlay that a request has changed.
    written_overlay: Option<LayerId>,
    last_failure: Option<Arc<io::Error>>,
    log: Throttle,
}

impl Disk {
    /// Makes a disk that signals `waker` whenever [`Self::poll`] has a request to wake.
    pub fn new(
        blueprint: Blueprint,
        options: &Options,
        waker: &Arc<Waker>,
        write_thread: WriteThread,
    ) -> Self {
        let pause = WritePause::new(blueprint.pauses_writes);
        let mut stack = Stack::empty(options.uses(Optimization::Mapped));
        stack.replace(blueprint);
        Self {
            stack,
            read_only: options.read_only,
            lease: options
                .is_leased
                .then(|| LeaseDeadline::beside(&Meters::default())),
            pause,
            turn_bytes: u64::MAX,
            long_writes: VecDeque::new(),
            congestion: Congestion::new(options.uses(Optimization::WriteThread)),
            offload: Offload::new(write_thread),
            swap_count: 0,
            fetcher: Fetcher::new(BackgroundReader::new(options, waker)),
            readahead: options
                .uses(Optimization::Readahead)
                .then(Readahead::default),
            flusher: Flusher::default(),
            held: HeldRequests::new(options.io_deadline),
            misses: Misses::default(),
            meters: Meters::default(),
            cap: None,
            guest_can_flush: true,
            auto_flush_due: None,
            residency: ResidencyWatch::new(),
            written_overlay: None,
            last_failure: None,
            log: Throttle::default(),
        }
    }

    /// Makes the disk keep its counts in `meters`, and ask `daemon` for missing frames.
    pub fn connected(self, meters: Meters, daemon: UnixDatagram) -> Self {
        Self {
            lease: self.lease.map(|_| LeaseDeadline::beside(&meters)),
            meters,
            misses: Misses::new(daemon),
            ..self
        }
    }

    /// Makes a long write let other requests go on each time that it has written this many blocks by system call.
    pub fn taking_turns(self, blocks: u32) -> Self {
        Self {
            turn_bytes: Block(blocks).offset(),
            ..self
        }
    }

    #[cfg(test)]
    pub fn set_congested(&mut self, is_congested: bool) {
        self.congestion.set(is_congested);
    }

    /// How many of its first bytes a write need not write again. On a new overlay, it starts from its beginning.
    #[inline]
    pub fn written_bytes(&self, ticket: &Ticket) -> u64 {
        if ticket.swap_count == self.swap_count {
            ticket.written_bytes
        } else {
            0
        }
    }

    #[inline]
    pub fn meters(&self) -> &Meters {
        &self.meters
    }

    /// Holds the writes that would take the overlay past its cap. Call it again for each new overlay.
    pub fn cap_overlay(&mut self, limits: Limits) {
        self.cap = Cap::of(limits);
    }

    /// Takes the fill daemon's messages, and adds the requests that may now go on to `wakeups`.
    pub fn receive_frame_replies(&mut self, wakeups: &mut Vec<Wakeup>) {
        let has_replies = self.misses.receive_replies();
        if has_replies {
            self.held.wake_all(wakeups);
        }
    }

    /// Says whether the guest can ask for flushes. If not, its writes are synced every few seconds.
    pub fn set_guest_can_flush(&mut self, guest_can_flush: bool) {
        self.guest_can_flush = guest_can_flush;
    }

    /// Swaps in a new stack. Returns what is left of the old one, which is slow to close.
    pub fn swap(&mut self, blueprint: Blueprint, wakeups: &mut Vec<Wakeup>) -> Stack {
        self.set_writes_paused(blueprint.pauses_writes, wakeups);
        self.fetcher.restart();
        let old_top = self.stack.top_id();
        let old_stack = self.stack.replace(blueprint);
        if self.stack.top_id() != old_top {
            self.offload.restart(wakeups);
            self.swap_count += 1;
        }
        old_stack
    }

    /// Parks every write from now on, or adds those that were parked so to `wakeups`.
    pub fn set_writes_paused(&mut self, is_paused: bool, wakeups: &mut Vec<Wakeup>) {
        if is_paused {
            self.pause.begin();
        } else {
            self.pause.end(wakeups);
        }
    }

    /// Attempts a request. `None` means that it is parked, and that a [`Wakeup`] will follow.
    #[inline]
    pub fn submit(&mut self, mut ticket: Ticket, op: Op<'_>) -> Option<Outcome> {
        if let Op::Flush(scope) = op {
            // A guest that saw its flush complete would believe that it still has the disk.
            if let Err(lapse) = self.check_lease() {
                return self.park_or_fail(ticket, Stop::NoLease(lapse));
            }
            self.request_flush(ticket, scope);
            return None;
        }
        match self.attempt(op, &mut ticket) {
            Ok(()) => Some(Ok(())),
            Err(stop) => self.park_or_fail(ticket, stop),
        }
    }

    /// Parks a flush that needs no lease, since no guest has asked for it.
    #[inline]
    pub fn request_flush(&mut self, ticket: Ticket, scope: Scope) {
        self.flusher.request(Some(ticket), scope);
    }

    /// Attempts the reads or the writes of several neighbouring requests as one, and says whether
    /// that worked. If it did not, submit each request by itself.
    #[inline]
    pub fn try_merged(&mut self, op: Op<'_>) -> bool {
        // Such a write would be parked, and only a request of its own can be.
        if let Op::Write { from, .. } = op
            && (self.congestion.is_on() || from.len() as u64 > self.turn_bytes)
        {
            return false;
        }
        self.attempt(op, &mut Ticket::new(0)).is_ok()
    }

    /// Starts the work that parked requests wait for, and adds those that can go on to `wakeups`.
    #[inline]
    pub fn poll(&mut self, now: Instant, wakeups: &mut Vec<Wakeup>) {
        self.fetcher.poll(&self.stack, wakeups);
        self.congestion.poll(now);
        if let Some(closed) = self.stack.close_idle_windows(now) {
            self.offload.unmap(closed);
        }
        self.poll_offload(wakeups);
        wakeups.extend(self.long_writes.pop_front().map(Wakeup::Retry));

        if self.held.is_retry_due(now) {
            self.held.retry(now, wakeups);
            self.misses.forget_requests();
        }

        // A flush that was planned while the guest could not flush must still run. Otherwise its
        // deadline would wake the caller again and again.
        if !self.guest_can_flush || self.auto_flush_due.is_some() {
            self.poll_auto_flush(now);
        }

        if self.residency.detect_evictions(now) {
            self.stack.forget_residency();
        }
    }

    /// A flush for the caller to run, on any thread, and hand back to [`Self::finish_flush`].
    #[inline]
    pub fn start_flush(&mut self) -> Option<Flush> {
        if self.offload.is_writing_swapped_out() {
            return None;
        }
        self.flusher.start(&mut self.stack)
    }

    /// Ends a flush, and adds the requests that ended with it to `wakeups`.
    pub fn finish_flush(&mut self, flushed: Flushed, wakeups: &mut Vec<Wakeup>) {
        let (tickets, flush_outcome) = self.flusher.finish(&mut self.stack, flushed);
        if self.stack.has_ready_holes() {
            self.offload.look_for_holes();
        }

        // With no request to fail, nothing else would log the error.
        if tickets.is_empty()
            && let Err(error) = &flush_outcome
        {
            self.log.warn(format_args!("cannot sync the disk: {error}"));
        }

        for ticket in tickets {
            let outcome = match &flush_outcome {
                Ok(()) => Some(Ok(())),
                Err(error) => self.hold_for_space_or_fail(ticket, Arc::clone(error)),
            };
            if let Some(outcome) = outcome {
                wakeups.push(Wakeup::Done(ticket.tag, outcome));
            }
        }
    }

    /// Whether the next [`Self::poll`] may start background reads.
    #[inline]
    pub fn has_reads_to_start(&self) -> bool {
        self.fetcher.has_queued()
    }

    /// When [`Self::poll`] must next be called, even if nothing signals the waker.
    pub fn deadline(&self) -> Option<Instant> {
        if self.offload.has_job_to_start() || !self.long_writes.is_empty() {
            return Some(Instant::now());
        }
        let deadlines = [self.held.next_retry(), self.auto_flush_due];
        deadlines.into_iter().flatten().min()
    }

    /// How much readahead has read in vain since the last call.
    #[inline]
    pub fn take_wasted_bytes(&mut self) -> u64 {
        self.readahead
            .as_mut()
            .map_or(0, Readahead::take_wasted_bytes)
    }

    /// Why requests are being held, during a stall.
    pub fn stall(&self) -> Option<&str> {
        self.held.stall_reason()
    }

    /// The last overlay that a request has changed.
    #[inline]
    pub fn written_overlay(&self) -> Option<LayerId> {
        self.written_overlay
    }

    /// Why the last request has failed, if any has since the last call.
    pub fn take_last_failure(&mut self) -> Option<Arc<io::Error>> {
        self.last_failure.take()
    }

    /// Runs a request as far as it can go now.
    #[inline]
    fn attempt(&mut self, op: Op<'_>, ticket: &mut Ticket) -> Result<(), Stop> {
        match op {
            Op::Read { offset, into } => {
                self.check_range(offset, into.len() as u64)?;
                self.offload.check_unlocked(offset, into.len() as u64)?;
                self.read(offset, into, ticket.fetches)
            }
            Op::Write { offset, from } => {
                let bytes = from.len() as u64;
                self.check_writable(offset, bytes)?;
                self.write(offset, bytes, Some(from), ticket)
            }
            Op::WriteZeroes { offset, bytes } => {
                self.check_writable(offset, bytes)?;
                self.write(offset, bytes, None, ticket)
            }
            Op::Discard { offset, bytes } => {
                self.check_writable(offset, bytes)?;
                self.discard(offset, bytes)
            }
            Op::Flush(_) => Err(invalid("a flush cannot be merged")),
        }
    }

    #[inline]
    fn check_range(&self, offset: u64, bytes: u64) -> Result<(), Stop> {
        match offset.checked_add(bytes) {
            Some(end) if end <= self.stack.size_bytes => Ok(()),
            _ => Err(invalid("the request reaches past the end of the disk")),
        }
    }

    #[inline]
    fn check_writable(&self, offset: u64, bytes: u64) -> Result<(), Stop> {
        self.check_range(offset, bytes)?;
        if self.read_only {
            return Err(invalid("the disk is served read-only"));
        }
        if self.pause.is_on() {
            return Err(Stop::Paused);
        }
        self.check_lease().map_err(Stop::NoLease)
    }

    #[inline]
    fn check_lease(&self) -> Result<(), Lapse> {
        self.lease.as_ref().map_or(Ok(()), LeaseDeadline::check)
    }

    /// Deals with an attempt that has stopped. Returns `None` if the request is now parked.
    #[cold]
    fn park_or_fail(&mut self, mut ticket: Ticket, stop: Stop) -> Option<Outcome> {
        match stop {
            Stop::Cold { position, block } => {
                ticket.fetches += 1;
                self.fetcher.park(ticket, position, block);
                None
            }
            Stop::Paused => {
                self.pause.park(ticket);
                None
            }
            Stop::TurnIsOver => {
                self.long_writes.push_back(ticket);
                None
            }
            Stop::Offloaded(write) => {
                self.offload.queue(*write, ticket);
                None
            }
            Stop::Locked => {
                self.offload.park(ticket);
                None
            }
            Stop::NoLease(lapse) => {
                if self.held.hold(ticket, &Cause::NoLease(lapse)) {
                    return None;
                }
                Some(self.fail(Arc::new(io::Error::other(lapse.to_string()))))
            }
            Stop::Missing(layer) => self.hold_for_frame_or_fail(ticket, layer),
            Stop::Io(error) => {
                // Only a flush can free the space of the blocks that the guest has zeroed.
                if needs_space(&error) && self.stack.has_unflushed_holes() {
                    self.flusher.request(None, Scope::Everything);
                }
                self.hold_for_space_or_fail(ticket, Arc::new(error))
            }
        }
    }

    fn hold_for_frame_or_fail(&mut self, ticket: Ticket, layer: LayerId) -> Option<Outcome> {
        if ticket.held_since.is_none() {
            self.meters.count(Count::Misses);
        }
        let cause = Cause::MissingFrame {
            layer,
            daemon_error: self.misses.daemon_error(),
        };
        if self.held.hold(ticket, &cause) {
            return None;
        }
        let error = io::Error::other(cause.to_string());
        Some(self.fail(Arc::new(error)))
    }

    /// One EIO can abort the guest's journal for good. So when space runs out, the request is held,
    /// and the operator has time to make room.
    fn hold_for_space_or_fail(&mut self, ticket: Ticket, error: Arc<io::Error>) -> Option<Outcome> {
        if needs_space(&error) && self.held.hold(ticket, &Cause::NoSpace(&error)) {
            return None;
        }
        Some(self.fail(error))
    }

    fn fail(&mut self, error: Arc<io::Error>) -> Outcome {
        self.log.warn(format_args!("a request failed: {error}"));
        self.last_failure = Some(Arc::clone(&error));
        Err(error)
    }

    #[inline]
    fn poll_offload(&mut self, wakeups: &mut Vec<Wakeup>) {
        // The requests that a job's end wakes get their attempt before another job locks any block.
        if let Some(writes) = self.offload.finish_job(wakeups) {
            for write in writes {
                wakeups.extend(self.finish_offloaded(write));
            }
        } else if self.offload.has_job_to_start() {
            self.offload.start_job(&mut self.stack);
        }
    }

    /// Plans a flush once something is written, and asks for it when its time has come.
    fn poll_auto_flush(&mut self, now: Instant) {
        match self.auto_flush_due {
            None if self.stack.is_dirty() => self.auto_flush_due = Some(now + AUTO_FLUSH_PERIOD),
            Some(due) if due <= now => {
                self.auto_flush_due = None;
                self.flusher.request(None, Scope::Everything);
            }
            _ => {}
        }
    }
}

fn needs_space(error: &io::Error) -> bool {
    let is_over_cap = error.kind() == io::ErrorKind::FileTooLarge;
    is_over_cap || is_out_of_space(error)
}

#[cold]
fn invalid(why: &'static str) -> Stop {
    Stop::Io(io::Error::new(io::ErrorKind::InvalidInput, why))
}
