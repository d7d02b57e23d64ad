//! Drives a disk's requests to their end, for every front end: retries, flushes, limits and deadlines.
//!
//! A front end owns its threads and its way of taking requests. Around that, it does the following.
//!
//! 1. It asks [`Driver::allowance`] before it takes new requests, and submits them to the disk.
//! 2. It calls [`Driver::poll`] when the disk's waker fires, or [`Driver::deadline`] has come.
//! 3. It calls [`Driver::advance`] after either, which hands parked requests back to it.
//! 4. It runs any slow flush beside other requests, and returns the result to [`Driver::finish_flush`].
//!
//! The driver starts no thread and never waits, so the simulation runs it one step at a time.

mod limiter;
mod load;
mod loader;
mod poller;
mod reports;

use std::sync::mpsc::Sender;
use std::time::Instant;

use snapblk_cache::catalog::Limits;

pub use self::limiter::Allowance;
use self::limiter::Limiter;
pub use self::load::{Confirmation, LayerKind, Load, LoadTarget, Loaded, Writes};
pub use self::loader::Loader;
pub use self::poller::Poller;
pub use self::reports::Report;
use self::reports::Reports;
use crate::disk::{Blueprint, Disk, Flush, Flushed, Outcome, Scope, Stack, Ticket, Wakeup};
use crate::metrics::{Count, Meters};

/// The tag of the flush that the disk's owner has asked for. No front end may use it.
pub const OWNER_TAG: u32 = u32::MAX;

/// The requests that a front end has submitted, and that the disk has parked.
pub trait ParkedRequests {
    /// Submits a request again or completes it, as `wakeup` says.
    fn resume(&mut self, disk: &mut Disk, wakeup: Wakeup);

    /// Follows the last [`Self::resume`] of a batch, for a front end that publishes in batches.
    fn end_batch(&mut self, _disk: &mut Disk) {}
}

/// What [`Driver::advance`] has done.
#[must_use]
pub struct Progress {
    /// Whether any parked request was retried or completed.
    pub resumed: bool,
    /// A flush that has to wait for the host's disk. No other flush starts until it is finished.
    pub slow_flush: Option<Flush>,
}

/// A flush that the disk's owner waits for.
struct OwnerFlush {
    scope: Scope,
    reply: Sender<Outcome>,
}

/// A disk, and the state that paces its requests.
pub struct Driver {
    disk: Disk,
    /// News of parked requests that has yet to be acted on.
    wakeups: Vec<Wakeup>,
    owner_flush: Option<OwnerFlush>,
    limiter: Option<Limiter>,
    /// Whether the last allowance was a wait, so that each wait is counted once.
    is_over_limit: bool,
    reports: Reports,
}

impl Driver {
    pub fn new(disk: Disk, limits: Limits) -> Self {
        let mut driver = Self {
            reports: Reports::new(&disk),
            disk,
            wakeups: Vec::new(),
            owner_flush: None,
            limiter: None,
            is_over_limit: false,
        };
        driver.set_limits(limits);
        driver
    }

    /// The disk, to submit new requests to.
    #[inline]
    pub fn disk(&mut self) -> &mut Disk {
        &mut self.disk
    }

    #[inline]
    pub fn meters(&self) -> &Meters {
        self.disk.meters()
    }

    /// Swaps in a new stack and its limits at one instant. Returns the old stack, which is slow to close.
    pub fn swap(&mut self, stack: Blueprint, limits: Limits) -> Stack {
        self.set_limits(limits);
        self.disk.swap(stack, &mut self.wakeups)
    }

    /// Makes writes wait, or has the next [`Self::advance`] resume them.
    pub fn set_writes_paused(&mut self, is_paused: bool) {
        self.disk.set_writes_paused(is_paused, &mut self.wakeups);
    }

    /// Requests a flush for the disk's owner, which must wait for `reply` before it requests another.
    pub fn flush_for_owner(&mut self, scope: Scope, reply: Sender<Outcome>) {
        self.owner_flush = Some(OwnerFlush { scope, reply });
        self.disk.request_flush(Ticket::new(OWNER_TAG), scope);
    }

    /// Whether there is a limit on requests or bytes per second.
    #[inline]
    pub fn has_rate_limit(&self) -> bool {
        self.limiter.is_some()
    }

    /// How many new requests the limits allow now. Report the ones that are taken to [`Self::spend`].
    #[inline]
    pub fn allowance(&mut self, now: Instant) -> Allowance {
        let Some(limiter) = &self.limiter else {
            return Allowance::UNLIMITED;
        };
        let allowance = limiter.allowance(now);

        let was_over_limit = self.is_over_limit;
        self.is_over_limit = matches!(allowance, Allowance::WaitUntil(_));
        if self.is_over_limit && !was_over_limit {
            self.disk.meters().count(Count::LimitWaits);
        }
        allowance
    }

    /// Counts new requests against the limits, and what was read ahead for earlier ones and not used.
    #[inline]
    pub fn spend(&mut self, requests: u64, bytes: u64, now: Instant) {
        if let Some(limiter) = &mut self.limiter {
            limiter.spend(requests, bytes + self.disk.take_wasted_bytes(), now);
        }
    }

    /// Has the next [`Self::advance`] resume the requests that an earlier process left unfinished.
    pub fn replay(&mut self, unfinished: Vec<Wakeup>) {
        self.wakeups.extend(unfinished);
    }

    /// Takes the fill daemon's messages, which say that frames have arrived.
    pub fn receive_frame_replies(&mut self) {
        self.disk.receive_frame_replies(&mut self.wakeups);
    }

    /// Starts and reaps background reads, and notes the retries and the periodic flush that are due.
    ///
    /// A read on the ring ends on the thread that started it, so do not call this on a thread that
    /// may block in a sync while [`Self::has_reads_to_start`].
    #[inline]
    pub fn poll(&mut self, now: Instant) {
        self.disk.poll(now, &mut self.wakeups);
    }

    /// Whether the next [`Self::poll`] may start background reads.
    #[inline]
    pub fn has_reads_to_start(&self) -> bool {
        self.disk.has_reads_to_start()
    }

    /// When [`Self::poll`] must next be called, even if the waker does not fire.
    pub fn deadline(&self) -> Option<Instant> {
        self.disk.deadline()
    }

    /// Resumes every parked request that can go on, and starts the next flush. A flush that has
    /// nothing to sync is finished on the spot.
    #[inline]
    pub fn advance(&mut self, parked: &mut impl ParkedRequests) -> Progress {
        let mut resumed = false;
        loop {
            if !self.wakeups.is_empty() {
                self.resume(parked);
                resumed = true;
            }

            match self.disk.start_flush() {
                Some(flush) if !flush.is_slow() => self.finish_flush(flush.run()),
                slow_flush => {
                    return Progress {
                        resumed,
                        slow_flush,
                    };
                }
            }
        }
    }

    /// Takes back a flush that has been run. The next [`Self::advance`] completes its requests.
    pub fn finish_flush(&mut self, flushed: Flushed) {
        self.disk.finish_flush(flushed, &mut self.wakeups);
    }

    /// Whether [`Self::report`] has anything to report.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.reports.has_news(&self.disk)
    }

    /// Calls `report` with all that has happened since the last call, and that the disk's owner should know.
    #[inline]
    pub fn report(&mut self, report: impl FnMut(Report)) {
        self.reports.take(&mut self.disk, report);
    }

    fn set_limits(&mut self, limits: Limits) {
        self.limiter = Limiter::update(self.limiter.take(), limits, Instant::now());
        self.is_over_limit = false;
        // A new limit is not charged for the past.
        self.disk.take_wasted_bytes();
        self.disk.cap_overlay(limits);
    }

    fn resume(&mut self, parked: &mut impl ParkedRequests) {
        for wakeup in self.wakeups.drain(..) {
            match wakeup {
                Wakeup::Done(OWNER_TAG, outcome) => {
                    if let Some(flush) = self.owner_flush.take() {
                        // An owner that has stopped waiting needs no answer.
                        let _ = flush.reply.send(outcome);
                    }
                }
                Wakeup::Retry(ticket) if ticket.tag == OWNER_TAG => {
                    if let Some(flush) = &self.owner_flush {
                        self.disk.request_flush(ticket, flush.scope);
                    }
                }
                wakeup => parked.resume(&mut self.disk, wakeup),
            }
        }
        parked.end_batch(&mut self.disk);
    }
}
