//! A disk's counts at one moment, as `stats` shows them.

use serde::{Deserialize, Serialize};

/// The number of latency buckets. Bucket `n` counts the requests that took up to `2^n` µs, and more
/// than half that. The last bucket has no upper bound.
pub(super) const BUCKETS: usize = 26;

/// The upper bound of a latency bucket, or `None` for the last one.
pub fn bucket_seconds(bucket: usize) -> Option<f64> {
    if bucket >= BUCKETS - 1 {
        return None;
    }
    let microseconds = 1u32 << bucket;
    Some(f64::from(microseconds) / 1e6)
}

/// What a disk has done in some period.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Readings {
    /// The length of the period.
    pub seconds: f64,
    /// Reads that succeeded.
    pub read: Requests,
    /// Writes that succeeded.
    pub write: Requests,
    /// Flushes that succeeded.
    pub flush: Requests,
    /// Other requests that succeeded, such as discards.
    pub other: Requests,
    /// Requests that failed.
    pub errors: u64,
    /// How often the disk began to hold requests.
    pub stalls: u64,
    /// Requests that waited for the store.
    pub misses: u64,
    /// How often the disk waited for a rate limit.
    pub limit_waits: u64,
}

/// The requests of one class that were completed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Requests {
    /// How many there were.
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
    /// A latency that this share of the requests stayed within: the upper bound of a bucket. For the
    /// last bucket, which has none, it is the lower bound. Returns `None` if there were no requests.
    pub fn quantile_seconds(&self, share: f64) -> Option<f64> {
        let wanted = share * self.requests as f64;
        let mut seen = 0.0;
        for (bucket, &count) in self.buckets.iter().enumerate() {
            seen += count as f64;
            if seen > 0.0 && seen >= wanted {
                return bucket_seconds(bucket.min(BUCKETS - 2));
            }
        }
        None
    }

    fn since(&self, earlier: &Self) -> Self {
        let mut buckets = self.buckets.clone();
        for (count, &earlier_count) in buckets.iter_mut().zip(&earlier.buckets) {
            *count = count.saturating_sub(earlier_count);
        }
        Self {
            requests: self.requests.saturating_sub(earlier.requests),
            bytes: self.bytes.saturating_sub(earlier.bytes),
            seconds: self.seconds - earlier.seconds,
            buckets,
        }
    }
}
