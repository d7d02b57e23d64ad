//! Token buckets for requests and bytes. A request that is over a limit stays in the guest's ring.

use std::time::{Duration, Instant};

use snapblk_cache::catalog::Limits;
use snapblk_cache::model::block::{BLOCK_BYTES, index};

/// How much of an allowance can be saved up: enough to make up for a timer that fires late.
const BURST: Duration = Duration::from_millis(25);
/// The shortest wait, so that a busy disk wakes for a few requests at a time.
const LEAST_WAIT: Duration = Duration::from_millis(1);

/// A bucket, kept as the time up to which its tokens are spent. That may lie ahead, after a large request.
#[derive(Debug)]
struct Bucket {
    per_second: f64,
    spent_until: Instant,
}

impl Bucket {
    fn tokens(&self, now: Instant) -> Option<f64> {
        Some(
            now.checked_duration_since(self.spent_until)?
                .min(BURST)
                .as_secs_f64()
                * self.per_second,
        )
    }

    fn spend(&mut self, tokens: u64, now: Instant) {
        let from = self.spent_until.max(now.checked_sub(BURST).unwrap_or(now));
        self.spent_until = from + Duration::from_secs_f64(tokens as f64 / self.per_second);
    }
}

#[derive(Debug)]
pub struct Limiter {
    limits: Limits,
    requests: Option<Bucket>,
    bytes: Option<Bucket>,
}

impl Limiter {
    /// Keeps `old` if its rates are these, since a new one has no debts. Returns `None` if there is no rate to keep to.
    pub fn update(old: Option<Self>, limits: Limits, now: Instant) -> Option<Self> {
        let bucket = |rate: Option<u64>| {
            Some(Bucket {
                per_second: rate.filter(|&rate| rate > 0)? as f64,
                spent_until: now,
            })
        };
        let new = Self {
            limits,
            requests: bucket(limits.requests_per_second),
            bytes: bucket(limits.bytes_per_second),
        };
        old.filter(|old| old.limits == limits)
            .or((new.requests.is_some() || new.bytes.is_some()).then_some(new))
    }

    /// How many requests may be taken now, or else when to ask again.
    #[expect(
        clippy::cast_possible_truncation,
        clippy::cast_sign_loss,
        reason = "a count of tokens, rounded down"
    )]
    pub fn allowance(&self, now: Instant) -> Result<usize, Instant> {
        let allowance = |bucket: &Option<Bucket>, each: usize| match bucket
            .as_ref()
            .map(|bucket| (bucket.tokens(now), bucket))
        {
            None => Ok(usize::MAX),
            Some((Some(tokens), _)) => Ok(index(tokens as u64) / each + 1),
            Some((None, bucket)) => Err(bucket.spent_until.max(now + LEAST_WAIT)),
        };
        Ok(allowance(&self.requests, 1)?.min(allowance(&self.bytes, BLOCK_BYTES)?))
    }

    pub fn spend(&mut self, requests: u64, bytes: u64, now: Instant) {
        self.requests
            .iter_mut()
            .for_each(|bucket| bucket.spend(requests, now));
        self.bytes
            .iter_mut()
            .for_each(|bucket| bucket.spend(bytes, now));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_that_always_has_more_gets_its_rate_to_within_a_percent_however_late_the_timer_is() {
        for (requests_per_second, bytes_per_second, each_bytes, expected) in [
            (Some(10), None, 4096, 10),
            (Some(100_000), None, 4096, 100_000),
            (None, Some(3 << 20), 1 << 20, 3),
            (Some(500), Some(1 << 20), 4096, 256),
        ] {
            let (started, mut rng, mut served) = (Instant::now(), fastrand::Rng::with_seed(1), 0);
            let limits = Limits {
                requests_per_second,
                bytes_per_second,
                ..Limits::default()
            };
            let (mut limiter, mut now) = (
                Limiter::update(None, limits, started).unwrap(),
                started + Duration::from_secs(5),
            );
            while now < started + Duration::from_secs(105) {
                match limiter
                    .allowance(now)
                    .map(|most| (most as u64).min(16).min((512 << 10) / each_bytes + 1))
                {
                    Ok(requests) => {
                        (served, ()) = (
                            served + requests,
                            limiter.spend(requests, requests * each_bytes, now),
                        )
                    }
                    Err(due) => now = due + Duration::from_micros(rng.u64(..10_000)),
                }
            }
            assert!(
                served.abs_diff(expected * 100) <= expected,
                "{served} for {limits:?}"
            );
        }
        assert!(Limiter::update(None, Limits::default(), Instant::now()).is_none());
    }
}
