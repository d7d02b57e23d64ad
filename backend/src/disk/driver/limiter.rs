//! Token buckets for requests and bytes per second.
//!
//! A request that is over a limit is not taken: it stays in the guest's ring, or in the kernel.

use std::time::{Duration, Instant};

use snapblk_cache::catalog::Limits;
use snapblk_cache::model::block::{BLOCK_BYTES, index};

/// How much of an allowance can be saved up: enough to make up for a timer that fires late.
const BURST: Duration = Duration::from_millis(25);
/// The shortest wait, so that a busy disk wakes for a few requests at a time.
const SHORTEST_WAIT: Duration = Duration::from_millis(1);

/// What the limits allow at one moment.
#[derive(Clone, Copy, Debug)]
pub enum Allowance {
    /// At most this many new requests may be taken. It is never zero.
    Requests(usize),
    /// No request may be taken. Ask again at this time.
    WaitUntil(Instant),
}

impl Allowance {
    pub const UNLIMITED: Self = Self::Requests(usize::MAX);
}

#[derive(Debug)]
struct Bucket {
    tokens_per_second: f64,
    /// The time up to which the tokens are spent. After a large request, it lies in the future.
    spent_until: Instant,
}

impl Bucket {
    /// Returns `None` if the rate is no limit.
    fn new(rate: Option<u64>, now: Instant) -> Option<Self> {
        match rate {
            None | Some(0) => None,
            Some(rate) => Some(Self {
                tokens_per_second: rate as f64,
                spent_until: now,
            }),
        }
    }

    /// A bucket that is not in debt allows at least one request, however large.
    fn allowance(&self, tokens_per_request: usize, now: Instant) -> Allowance {
        let Some(saved) = now.checked_duration_since(self.spent_until) else {
            return Allowance::WaitUntil(self.spent_until.max(now + SHORTEST_WAIT));
        };

        #[expect(
            clippy::cast_possible_truncation,
            clippy::cast_sign_loss,
            reason = "a count of tokens, rounded down"
        )]
        let tokens = (saved.min(BURST).as_secs_f64() * self.tokens_per_second) as u64;
        Allowance::Requests(index(tokens) / tokens_per_request + 1)
    }

    fn spend(&mut self, tokens: u64, now: Instant) {
        let oldest_saving = now.checked_sub(BURST).unwrap_or(now);
        let cost = Duration::from_secs_f64(tokens as f64 / self.tokens_per_second);
        self.spent_until = self.spent_until.max(oldest_saving) + cost;
    }
}

#[derive(Debug)]
pub struct Limiter {
    limits: Limits,
    requests: Option<Bucket>,
    bytes: Option<Bucket>,
}

impl Limiter {
    /// Returns the limiter for `limits`, or `None` if they limit no rate.
    ///
    /// It keeps `old` if the limits are the same, since a new limiter would forgive its debts.
    pub fn update(old: Option<Self>, limits: Limits, now: Instant) -> Option<Self> {
        if old.as_ref().is_some_and(|old| old.limits == limits) {
            return old;
        }

        let requests = Bucket::new(limits.requests_per_second, now);
        let bytes = Bucket::new(limits.bytes_per_second, now);
        if requests.is_none() && bytes.is_none() {
            return None;
        }
        Some(Self {
            limits,
            requests,
            bytes,
        })
    }

    /// The size of a request is unknown until it is taken, so each is assumed to be one block.
    pub fn allowance(&self, now: Instant) -> Allowance {
        let mut most = usize::MAX;
        for (bucket, tokens_per_request) in [(&self.requests, 1), (&self.bytes, BLOCK_BYTES)] {
            let Some(bucket) = bucket else {
                continue;
            };
            match bucket.allowance(tokens_per_request, now) {
                Allowance::Requests(requests) => most = most.min(requests),
                wait @ Allowance::WaitUntil(_) => return wait,
            }
        }
        Allowance::Requests(most)
    }

    pub fn spend(&mut self, requests: u64, bytes: u64, now: Instant) {
        if let Some(bucket) = &mut self.requests {
            bucket.spend(requests, now);
        }
        if let Some(bucket) = &mut self.bytes {
            bucket.spend(bytes, now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many requests of this size a guest gets through in 100 seconds, after an idle start.
    fn requests_in_100_seconds(limits: Limits, request_bytes: u64) -> u64 {
        let mut random = fastrand::Rng::with_seed(1);
        let started = Instant::now();
        let mut limiter = Limiter::update(None, limits, started).unwrap();
        let largest_batch = ((512 << 10) / request_bytes + 1).min(16);

        let mut now = started + Duration::from_secs(5);
        let mut served = 0;
        while now < started + Duration::from_secs(105) {
            match limiter.allowance(now) {
                Allowance::Requests(most) => {
                    let requests = largest_batch.min(most as u64);
                    limiter.spend(requests, requests * request_bytes, now);
                    served += requests;
                }
                Allowance::WaitUntil(due) => {
                    let lateness = Duration::from_micros(random.u64(..10_000));
                    now = due + lateness;
                }
            }
        }
        served
    }

    #[test]
    fn a_guest_that_always_has_more_gets_its_rate_to_within_a_percent_however_late_the_timer_is() {
        for (requests_per_second, bytes_per_second, request_bytes, expected) in [
            (Some(10), None, 4096, 10),
            (Some(100_000), None, 4096, 100_000),
            (None, Some(3 << 20), 1 << 20, 3),
            (Some(500), Some(1 << 20), 4096, 256),
        ] {
            let limits = Limits {
                requests_per_second,
                bytes_per_second,
                ..Limits::default()
            };
            let served = requests_in_100_seconds(limits, request_bytes);
            assert!(
                served.abs_diff(expected * 100) <= expected,
                "{served} for {limits:?}"
            );
        }
        assert!(Limiter::update(None, Limits::default(), Instant::now()).is_none());
    }
}
