//! A disk's counts at one moment, as `stats` shows them.

use serde::{Deserialize, Serialize};

/// Bucket `n` counts the requests that took up to `2^n` µs, and more than half that. The last has no bound.
pub(super) const BUCKETS: usize = 26;

/// The upper bound of a latency bucket.
pub fn bucket_seconds(bucket: usize) -> Option<f64> {
    (bucket < BUCKETS - 1).then(|| f64::from(1 << bucket) / 1e6)
}

/// What a disk has done in some time.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[expect(missing_docs, reason = "four fields are the classes of request")]
pub struct Readings {
    /// That time.
    pub seconds: f64,
    pub read: Requests,
    pub write: Requests,
    pub flush: Requests,
    pub other: Requests,
    /// Requests that failed.
    pub errors: u64,
    /// Times that it began to hold requests.
    pub stalls: u64,
    /// Requests that waited for the store.
    pub misses: u64,
    /// Times that it waited for a limit.
    pub limit_waits: u64,
}

/// The requests of one class that were completed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Requests {
    /// How many.
    pub requests: u64,
    /// The data that they moved.
    pub bytes: u64,
    /// The sum of the times from taking each to completing it.
    pub seconds: f64,
    /// How many fell into each latency bucket.
    pub buckets: Vec<u64>,
}

impl Readings {
    /// Each class, with its name.
    pub fn kinds(&self) -> [(&'static str, &Requests); 4] {
        [
            ("read", &self.read),
            ("write", &self.write),
            ("flush", &self.flush),
            ("other", &self.other),
        ]
    }

    /// What has happened since an earlier reading.
    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            seconds: self.seconds - earlier.seconds,
            read: self.read.since(&earlier.read),
            write: self.write.since(&earlier.write),
            flush: self.flush.since(&earlier.flush),
            other: self.other.since(&earlier.other),
            errors: self.errors.saturating_sub(earlier.errors),
            stalls: self.stalls.saturating_sub(earlier.stalls),
            misses: self.misses.saturating_sub(earlier.misses),
            limit_waits: self.limit_waits.saturating_sub(earlier.limit_waits),
        }
    }
}

impl Requests {
    /// The upper bound of the bucket that holds this share of the requests, or the lower bound of the last one.
    pub fn quantile_seconds(&self, share: f64) -> Option<f64> {
        let mut seen = 0.0;
        let is_enough = |&count: &u64| {
            seen += count as f64;
            seen > 0.0 && seen >= share * self.requests as f64
        };
        bucket_seconds(self.buckets.iter().position(is_enough)?.min(BUCKETS - 2))
    }

    fn since(&self, earlier: &Self) -> Self {
        let before = earlier.buckets.iter().chain(std::iter::repeat(&0));
        Self {
            requests: self.requests.saturating_sub(earlier.requests),
            bytes: self.bytes.saturating_sub(earlier.bytes),
            seconds: self.seconds - earlier.seconds,
            buckets: self
                .buckets
                .iter()
                .zip(before)
                .map(|(now, &before)| now.saturating_sub(before))
                .collect(),
        }
    }
}
