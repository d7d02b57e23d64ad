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
/// Nor does any wait for the space that another has reserved so long ago, since that one may hang.
const STALLED_FETCH: Duration = Duration::from_secs(1);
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
    under_way: Vec<Fetch>,
    /// The length of the frames of every fetch that has ended.
    ended_bytes: u64,
    /// The root's total, as last read.
    evicted_bytes: u64,
    /// During a round: when it began, or last freed something.
    round_progressed_at: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Fetch {
    started_at: Instant,
    bytes: u64,
}

/// What a round has left, and the totals that this accounts for.
#[derive(Clone, Copy)]
struct Measurement {
    occupancy: Occupancy,
    ended_bytes: u64,
    evicted_bytes: u64,
}

impl Measurement {
    /// How far the cache may pass the size that eviction aims for.
    fn slack_bytes(self) -> u64 {
        MIN_SLACK_BYTES.max(self.occupancy.limit_bytes / SLACK_DIVISOR)
    }

    /// How far it has passed that size, once the totals have come to these.
    fn excess_bytes(self, fetched_bytes: u64, evicted_bytes: u64) -> u64 {
        let Occupancy {
            cached_bytes,
            limit_bytes,
        } = self.occupancy;
        let added_bytes = fetched_bytes - self.ended_bytes;
        let freed_bytes = evicted_bytes.saturating_sub(self.evicted_bytes);
        let estimate = (cached_bytes + added_bytes).saturating_sub(freed_bytes);
        // What a round could not evict must not keep guests from reading.
        estimate.saturating_sub(limit_bytes.max(cached_bytes))
    }
}

impl State {
    /// Fetches that are under way do not count, since no round could free their space.
    fn needs_round(&self) -> bool {
        self.measured.is_some_and(|measured| {
            measured.excess_bytes(self.ended_bytes, self.evicted_bytes) > measured.slack_bytes() / 4
        })
    }

    fn must_wait(&self) -> bool {
        let is_recent = |fetch: &&Fetch| fetch.started_at.elapsed() < STALLED_FETCH;
        let recent = self.under_way.iter().filter(is_recent);
        let fetched_bytes = self.ended_bytes + recent.map(|fetch| fetch.bytes).sum::<u64>();

        let is_full = self.measured.is_some_and(|measured| {
            measured.excess_bytes(fetched_bytes, self.evicted_bytes) > measured.slack_bytes()
        });
        let has_round_stalled = self
            .round_progressed_at
            .is_some_and(|time| time.elapsed() >= STALLED_ROUND);
        is_full && !has_round_stalled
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
    fetch: Fetch,
    /// The root's total when the fetch started.
    pub evicted_bytes: u64,
    /// The cache's limit at that time.
    pub limit_bytes: u64,
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let mut state = self.gauge.state();
        if let Some(at) = state
            .under_way
            .iter()
            .position(|&fetch| fetch == self.fetch)
        {
            state.under_way.swap_remove(at);
        }
        state.ended_bytes += self.fetch.bytes;
        if state.needs_round() {
            self.gauge.has_become_full.notify_one();
        }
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

        let fetch = Fetch {
            started_at: Instant::now(),
            bytes,
        };
        state.under_way.push(fetch);
        let measured = state.measured;
        Reservation {
            gauge: self,
            fetch,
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

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// A cache with a limit of 100 MiB, after a round that has left this much in it.
    fn measured(cached_mib: u64) -> State {
        State {
            measured: Some(Measurement {
                occupancy: Occupancy {
                    cached_bytes: cached_mib * MIB,
                    limit_bytes: 100 * MIB,
                },
                ended_bytes: 0,
                evicted_bytes: 0,
            }),
            ..State::default()
        }
    }

    #[test]
    fn fetches_wait_past_the_slack_until_a_round_has_freed_enough_or_has_stalled() {
        let mut state = measured(98);
        state.ended_bytes = 7 * MIB;
        assert!(state.needs_round() && state.must_wait());

        state.round_progressed_at = Some(Instant::now() - STALLED_ROUND);
        assert!(!state.must_wait());
        state.round_progressed_at = Some(Instant::now());
        assert!(state.must_wait());
        state.evicted_bytes = MIB;
        assert!(!state.must_wait());
    }

    #[test]
    fn neither_fetches_that_hang_nor_data_that_cannot_be_evicted_hold_anything_up() {
        let mut state = measured(100);
        state.under_way.push(Fetch {
            started_at: Instant::now(),
            bytes: 50 * MIB,
        });
        assert!(!state.needs_round() && state.must_wait());
        state.under_way[0].started_at -= STALLED_FETCH;
        assert!(!state.must_wait());

        let state = measured(500);
        assert!(!state.needs_round() && !state.must_wait());
    }
}
