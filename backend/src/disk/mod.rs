//! A disk: requests in, completions out, with no knowledge of virtio.
//!
//! One thread at a time has the disk, and every attempt at a request runs on it from start to end without
//! waiting. An attempt that would have to wait (for a cold block, a missing frame or free space) stops
//! and is parked, and the caller submits the whole request again when told to. So no write is ever in
//! flight: writes to one block take turns by construction, the stack can be swapped between any two
//! attempts, and a parked request holds no reference to the guest's memory.

mod cap;
pub mod driver;
mod fetch;
mod flush;
mod hold;
mod misses;
mod read;
mod readahead;
mod stack;
#[cfg(test)]
mod tests;
mod write;

use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::time::{Duration, Instant};

use snapblk_cache::model::block::Block;
use snapblk_cache::model::error::is_out_of_space;
use snapblk_cache::model::id::LayerId;

use self::cap::Cap;
use self::fetch::Fetcher;
use self::flush::Flusher;
pub use self::flush::{Flush, Flushed, Scope};
use self::hold::{Cause, Holds};
use self::misses::Misses;
use self::readahead::Readahead;
pub use self::stack::{Blueprint, Member, Stack};
use crate::io::{Buffer, Engine, Payload, Waker, sys};
use crate::metrics::{Count, Meters};
use crate::throttle::Throttle;
use crate::{Options, Way};

/// How often a guest that cannot flush gets its writes synced.
const UNASKED_FLUSH_PERIOD: Duration = Duration::from_secs(3);
/// How often to ask whether the blocks that we believe to be in memory still are.
const RESIDENCY_CHECK_PERIOD: Duration = Duration::from_millis(2);
/// So many major faults mean that the kernel is evicting them. A few have other causes.
const EVICTION_FAULTS: i64 = 8;

/// What a request asks for. Offsets and lengths are in bytes.
#[derive(Clone, Copy, Debug)]
pub enum Op<'a> {
    Read {
        offset: u64,
        into: Buffer<'a>,
    },
    Write {
        offset: u64,
        from: Payload<'a>,
    },
    WriteZeroes {
        offset: u64,
        bytes: u64,
    },
    /// Zeroes the whole blocks in the range, and leaves its edges alone.
    Discard {
        offset: u64,
        bytes: u64,
    },
    Flush(Scope),
}

/// A request's identity and history across its attempts.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    /// The caller's name for the request.
    pub tag: u32,
    /// How often it has waited for cold blocks.
    fetches: u8,
    /// When it first had to wait for space or for the store.
    held_since: Option<Instant>,
}

impl Ticket {
    #[inline]
    pub fn new(tag: u32) -> Self {
        Self {
            tag,
            fetches: 0,
            held_since: None,
        }
    }
}

/// How a request ended.
pub type Outcome = Result<(), Arc<std::io::Error>>;

/// News of a parked request.
#[derive(Debug)]
pub enum Wakeup {
    /// Submit it again, with this ticket.
    Retry(Ticket),
    /// It has ended.
    Done(u32, Outcome),
}

/// Why an attempt stopped.
#[derive(Debug)]
enum Stop {
    /// This block of the layer at this position is being read in the background.
    Cold(u8, Block),
    /// A frame of this layer has not arrived from the store.
    Missing(LayerId),
    Io(std::io::Error),
}

impl From<std::io::Error> for Stop {
    fn from(error: std::io::Error) -> Self {
        Self::Io(error)
    }
}

pub struct Disk {
    stack: Stack,
    read_only: bool,
    fetcher: Fetcher,
    readahead: Option<Readahead>,
    flusher: Flusher,
    holds: Holds,
    misses: Misses,
    meters: Meters,
    cap: Option<Cap>,
    /// When the next flush that nobody asked for is due.
    unasked_flush: Option<Instant>,
    guest_flushes: bool,
    residency_checked: (Instant, i64),
    log: Throttle,
}

impl Disk {
    /// `waker` is signalled whenever [`Self::poll`] has news.
    pub fn new(blueprint: Blueprint, options: &Options, waker: &Arc<Waker>) -> Self {
        let mut stack = Stack::empty(options.uses(Way::Mapped));
        stack.replace(blueprint);
        Self {
            stack,
            read_only: options.read_only,
            fetcher: Fetcher::new(Engine::new(options, waker)),
            readahead: options.uses(Way::Readahead).then(Readahead::default),
            flusher: Flusher::default(),
            holds: Holds::new(options.io_deadline),
            misses: Misses::default(),
            meters: Meters::default(),
            cap: None,
            unasked_flush: None,
            guest_flushes: true,
            residency_checked: (Instant::now(), sys::major_faults()),
            log: Throttle::default(),
        }
    }

    /// Has it keep count in `meters`, and ask for missing frames on `daemon`.
    pub fn connected(self, meters: Meters, daemon: UnixDatagram) -> Self {
        Self {
            meters,
            misses: Misses::to(daemon),
            ..self
        }
    }

    #[inline]
    pub fn meters(&self) -> &Meters {
        &self.meters
    }

    /// Holds the writes that would take the overlay past this size. Call it again with each new overlay.
    pub fn cap_overlay(&mut self, max_bytes: Option<u64>) {
        self.cap = max_bytes.map(Cap::new);
    }

    /// Takes what the fill daemon has said, and adds the requests that may now go on to `wakeups`.
    pub fn hear_daemon(&mut self, wakeups: &mut Vec<Wakeup>) {
        if self.misses.hear() {
            self.holds.wake(wakeups);
        }
    }

    /// Says whether the guest can ask for flushes. If not, its writes are synced every few seconds.
    pub fn set_guest_flushes(&mut self, guest_flushes: bool) {
        self.guest_flushes = guest_flushes;
    }

    /// Swaps in a new stack. Returns what is left of the old one, which is slow to drop.
    pub fn swap(&mut self, blueprint: Blueprint) -> Stack {
        self.fetcher.restart();
        self.stack.replace(blueprint)
    }

    /// Attempts a request. `None` means that it is parked, and [`Self::poll`] will have news of it.
    #[inline]
    pub fn submit(&mut self, ticket: Ticket, op: Op<'_>) -> Option<Outcome> {
        if let Op::Flush(scope) = op {
            self.flusher.request(Some(ticket), scope);
            return None;
        }
        match self.attempt(op, ticket.fetches) {
            Ok(()) => Some(Ok(())),
            Err(stop) => self.park(ticket, stop),
        }
    }

    /// Attempts the reads or the writes of several neighbours as one, and says whether that worked.
    /// If not, submit each by itself.
    #[inline]
    pub fn try_merged(&mut self, op: Op<'_>) -> bool {
        self.attempt(op, 0).is_ok()
    }

    /// Starts the work that parked requests wait for, and adds the news of them to `wakeups`.
    #[inline]
    pub fn poll(&mut self, now: Instant, wakeups: &mut Vec<Wakeup>) {
        self.fetcher.poll(&self.stack, wakeups);
        if self.holds.poll(now, wakeups) {
            self.misses.forget();
        }
        // A flush that was planned before the guest could ask for any must run too: left as it is, its
        // deadline would wake the caller again and again.
        if !self.guest_flushes || self.unasked_flush.is_some() {
            self.flush_unasked(now);
        }
        if now >= self.residency_checked.0 + RESIDENCY_CHECK_PERIOD {
            self.check_residency(now);
        }
    }

    /// A flush for the caller to run, on any thread, and hand back to [`Self::finish_flush`].
    #[inline]
    pub fn start_flush(&mut self) -> Option<Flush> {
        self.flusher.start(&mut self.stack)
    }

    /// Adds the news of the requests that waited for a flush to `wakeups`.
    pub fn finish_flush(&mut self, flushed: Flushed, wakeups: &mut Vec<Wakeup>) {
        let (tickets, outcome) = self.flusher.finish(&mut self.stack, flushed);
        if let (Err(error), []) = (&outcome, &tickets[..]) {
            self.log.warn(format_args!("cannot sync the disk: {error}"));
        }
        for ticket in tickets {
            let outcome = outcome
                .clone()
                .map_or_else(|error| self.hold_or_fail(ticket, error), |()| Some(Ok(())));
            wakeups.extend(outcome.map(|outcome| Wakeup::Done(ticket.tag, outcome)));
        }
    }

    /// Whether the next [`Self::poll`] may start background reads.
    #[inline]
    pub fn has_reads_to_start(&self) -> bool {
        self.fetcher.has_queued()
    }

    /// When [`Self::poll`] must next be called, even if nothing signals the waker.
    pub fn deadline(&self) -> Option<Instant> {
        self.holds
            .next_retry()
            .into_iter()
            .chain(self.unasked_flush)
            .min()
    }

    /// Why requests are being held, if any are.
    pub fn stall(&self) -> Option<&str> {
        self.holds.reason()
    }

    #[inline]
    fn attempt(&mut self, op: Op<'_>, fetches: u8) -> Result<(), Stop> {
        let (offset, bytes) = match op {
            Op::Read { offset, into } => (offset, into.len() as u64),
            Op::Write { offset, from } => (offset, from.len() as u64),
            Op::WriteZeroes { offset, bytes } | Op::Discard { offset, bytes } => (offset, bytes),
            Op::Flush(_) => return Err(refuse("a flush cannot be merged")),
        };
        if offset
            .checked_add(bytes)
            .is_none_or(|end| end > self.stack.size_bytes)
        {
            return Err(refuse("the request reaches past the end of the disk"));
        }
        match op {
            Op::Read { into, .. } => self.read(offset, into, fetches),
            _ if self.read_only => Err(refuse("the disk is served read-only")),
            Op::Write { from, .. } => self.write(offset, bytes, Some(from), fetches),
            Op::WriteZeroes { .. } => self.write(offset, bytes, None, fetches),
            _ => self.discard(offset, bytes),
        }
    }

    #[cold]
    fn park(&mut self, mut ticket: Ticket, stop: Stop) -> Option<Outcome> {
        match stop {
            Stop::Cold(layer, block) => {
                ticket.fetches += 1;
                self.fetcher.wait(ticket, layer, block);
                None
            }
            Stop::Missing(layer) => {
                if ticket.held_since.is_none() {
                    self.meters.count(Count::Misses);
                }
                let cause = Cause::Missing(layer, self.misses.trouble());
                if self.holds.hold(ticket, &cause) {
                    return None;
                }
                let error = std::io::Error::other(cause.to_string());
                self.fail(error.into())
            }
            Stop::Io(error) => self.hold_or_fail(ticket, error.into()),
        }
    }

    /// One EIO can abort the guest's journal for good, so a full disk is given time to be mended.
    fn hold_or_fail(&mut self, ticket: Ticket, error: Arc<std::io::Error>) -> Option<Outcome> {
        let held = (is_out_of_space(&error) || error.kind() == std::io::ErrorKind::FileTooLarge)
            && self.holds.hold(ticket, &Cause::Full(&error));
        if held { None } else { self.fail(error) }
    }

    fn fail(&mut self, error: Arc<std::io::Error>) -> Option<Outcome> {
        self.log.warn(format_args!("a request failed: {error}"));
        Some(Err(error))
    }

    fn flush_unasked(&mut self, now: Instant) {
        match self.unasked_flush {
            None if self.stack.is_dirty() => self.unasked_flush = Some(now + UNASKED_FLUSH_PERIOD),
            Some(due) if due <= now => {
                self.unasked_flush = None;
                self.flusher.request(None, Scope::Everything);
            }
            _ => {}
        }
    }

    fn check_residency(&mut self, now: Instant) {
        let (faults, (checked, faults_when_forgotten)) =
            (sys::major_faults(), &mut self.residency_checked);
        *checked = now;
        if faults - *faults_when_forgotten >= EVICTION_FAULTS {
            *faults_when_forgotten = faults;
            self.stack.forget_residency();
        }
    }
}

#[cold]
fn refuse(why: &'static str) -> Stop {
    Stop::Io(std::io::Error::new(std::io::ErrorKind::InvalidInput, why))
}
