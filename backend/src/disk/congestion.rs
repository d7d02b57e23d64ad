//! Tells when the kernel is making writers wait, as it does when too many pages are dirty.
//!
//! The kernel gives no warning, and ext4 has no buffered write that fails instead of waiting. So the first slow
//! writes are the only sign.

use std::time::{Duration, Instant};

/// A write is slow if it takes this long for each [`SLOW_WRITE_BYTES`]. One that only copies takes far less.
const SLOW_WRITE: Duration = Duration::from_millis(2);
const SLOW_WRITE_BYTES: usize = 256 << 10;
/// A thread can also be slow because it has lost its CPU. So congestion begins only once slow writes add up to this.
const TOLERATED_WAIT: Duration = Duration::from_millis(20);
/// Slow writes are forgotten once there has been none for this long, or for this many bytes.
const CALM_PERIOD: Duration = Duration::from_secs(1);
const CALM_BYTES: usize = 16 << 20;

#[derive(Debug)]
pub struct Congestion {
    is_watched: bool,
    /// The sum of the recent slow writes.
    waited: Duration,
    /// When they are forgotten, if there have been any.
    calm_at: Option<Instant>,
    bytes_until_calm: usize,
}

impl Congestion {
    pub fn new(is_watched: bool) -> Self {
        Self {
            is_watched,
            waited: Duration::ZERO,
            calm_at: None,
            bytes_until_calm: 0,
        }
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.waited >= TOLERATED_WAIT
    }

    #[inline]
    pub fn note_write(&mut self, bytes: usize, took: Duration) {
        let parts = u32::try_from(bytes.div_ceil(SLOW_WRITE_BYTES)).unwrap_or(u32::MAX);
        if took >= SLOW_WRITE * parts && self.is_watched {
            self.waited += took;
            self.calm_at = Some(Instant::now() + CALM_PERIOD);
            self.bytes_until_calm = CALM_BYTES;
        } else if self.calm_at.is_some() {
            self.bytes_until_calm = self.bytes_until_calm.saturating_sub(bytes);
        }
    }

    #[inline]
    pub fn poll(&mut self, now: Instant) {
        if self
            .calm_at
            .is_some_and(|calm_at| calm_at <= now || self.bytes_until_calm == 0)
        {
            *self = Self::new(self.is_watched);
        }
    }

    /// Lets a test decide. Only congestion that is not watched stays as it is set.
    #[cfg(test)]
    pub fn set(&mut self, is_on: bool) {
        self.waited = if is_on {
            TOLERATED_WAIT
        } else {
            Duration::ZERO
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_begins_with_repeated_waits_and_ends_after_a_calm_time_or_calm_writes() {
        let mut congestion = Congestion::new(true);
        let congest = |congestion: &mut Congestion| {
            for _ in 0..4 {
                assert!(!congestion.is_on());
                congestion.note_write(4096, TOLERATED_WAIT / 4);
            }
            congestion.poll(Instant::now() - CALM_PERIOD);
            assert!(congestion.is_on());
        };
        congest(&mut congestion);
        congestion.poll(Instant::now() + CALM_PERIOD);
        congest(&mut congestion);
        congestion.note_write(CALM_BYTES, Duration::ZERO);
        congestion.poll(Instant::now());
        assert!(!congestion.is_on());
    }
}
