//! Estimates how full the cache is between two rounds of eviction, and makes fetches wait when they outrun it.

use std::sync::{Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use snapblk_cache::host::counters::Totals;
use snapblk_cache::host::root::Root;
use snapblk_cache::space::evict::Occupancy;

/// While eviction catches up, the cache may pass its limit by one part in this many.
const SLACK_DIVISOR: u64 = 25;
const MIN_SLACK_BYTES: u64 = 2 << 20;
/// No fetch waits for a round that has freed nothing for this long. It may be waiting for another store.
const STALLED_ROUND: Duration = Duration::from_secs(5);
/// Any process may be the one that evicts, so a fetch that waits looks at the root's total this often.
const POLL_PERIOD: Duration = Duration::from_millis(5);

const NO_POISON: &str = "a panic ends the process";

pub struct Gauge {
    root: Root,
    state: Mutex<State>,
    has_become_full: Condvar,
}

#[derive(Default)]
struct State {
    /// While there is none, nothing waits.
    measured: Option<Measurement>,
    /// The length of the frames of every fetch that has started, and of those that have ended.
    started_bytes: u64,
    ended_bytes: u64,
    /// The root's total, as last read.
    evicted_bytes: u64,
    /// During a round: when it began, or last freed something.
    round_progressed_at: Option<Instant>,
}

/// What a round has left, and the totals that this accounts for.
#[derive(Clone, Copy)]
struct Measurement {
    occupancy: Occupancy,
    ended_bytes: u64,
    evicted_bytes: u64,
}

impl State {
    /// By how much the cache is larger than eviction can make it, and by how much it may be.
    fn excess_and_slack(&self) -> Option<(u64, u64)> {
        let measured = self.measured?;
        let Occupancy {
            cached_bytes,
            limit_bytes,
        } = measured.occupancy;
        let added_bytes = self.started_bytes - measured.ended_bytes;
        let freed_bytes = self.evicted_bytes.saturating_sub(measured.evicted_bytes);
        let estimate = (cached_bytes + added_bytes).saturating_sub(freed_bytes);

        // What a round could not evict must not keep guests from reading.
        let excess = estimate.saturating_sub(limit_bytes.max(cached_bytes));
        Some((excess, MIN_SLACK_BYTES.max(limit_bytes / SLACK_DIVISOR)))
    }

    fn needs_round(&self) -> bool {
        self.excess_and_slack()
            .is_some_and(|(excess, slack)| excess > slack / 4)
    }

    fn must_wait(&self) -> bool {
        let is_stalled = self
            .round_progressed_at
            .is_some_and(|time| time.elapsed() > STALLED_ROUND);
        let is_full = self
            .excess_and_slack()
            .is_some_and(|(excess, slack)| excess > slack);
        is_full && !is_stalled
    }

    fn read_evicted_bytes(&mut self, root: &Root) {
        let evicted_bytes = Totals::read(root).evicted_bytes;
        if evicted_bytes != self.evicted_bytes && self.round_progressed_at.is_some() {
            self.round_progressed_at = Some(Instant::now());
        }
        self.evicted_bytes = evicted_bytes;
    }
}

/// Counts a fetch as under way until it is dropped.
pub struct Reservation<'a> {
    gauge: &'a Gauge,
    bytes: u64,
    /// The root's total when the fetch started.
    pub evicted_bytes: u64,
    /// The cache's limit at that time.
    pub limit_bytes: u64,
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.gauge.state().ended_bytes += self.bytes;
    }
}

impl Gauge {
    pub fn new(root: Root) -> Self {
        Self {
            root,
            state: Mutex::default(),
            has_become_full: Condvar::new(),
        }
    }

    /// Waits until the cache has room, and counts `bytes` as taken.
    pub fn reserve(&self, bytes: u64) -> Reservation<'_> {
        let mut state = self.state();
        state.read_evicted_bytes(&self.root);
        while state.must_wait() {
            drop(state);
            thread::sleep(POLL_PERIOD);
            state = self.state();
            state.read_evicted_bytes(&self.root);
        }

        state.started_bytes += bytes;
        if state.needs_round() {
            self.has_become_full.notify_one();
        }
        let measured = state.measured;
        Reservation {
            gauge: self,
            bytes,
            evicted_bytes: state.evicted_bytes,
            limit_bytes: measured.map_or(0, |measured| measured.occupancy.limit_bytes),
        }
    }

    /// Returns true as soon as it is time for a round, or false after `timeout`.
    pub fn wait_until_full(&self, timeout: Duration) -> bool {
        let waited = self
            .has_become_full
            .wait_timeout_while(self.state(), timeout, |state| !state.needs_round());
        let (state, _timed_out) = waited.expect(NO_POISON);
        state.needs_round()
    }

    /// Runs a round, which says how full it has left the cache if it can tell.
    pub fn run_round(&self, round: impl FnOnce() -> Option<Occupancy>) {
        let mut state = self.state();
        state.round_progressed_at = Some(Instant::now());
        let ended_bytes = state.ended_bytes;
        drop(state);

        let occupancy = round();

        let mut state = self.state();
        state.round_progressed_at = None;
        state.read_evicted_bytes(&self.root);
        let evicted_bytes = state.evicted_bytes;
        state.measured = occupancy.map(|occupancy| Measurement {
            occupancy,
            ended_bytes,
            evicted_bytes,
        });
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect(NO_POISON)
    }
}
