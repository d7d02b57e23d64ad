//! Decides how long to look for more requests before sleeping.

use std::time::{Duration, Instant};

/// Waking takes time too, so a gap of a few windows might have fitted in one had we stayed awake.
const NEAR_MISS_WINDOWS: u32 = 2;

/// Polls while requests keep coming soon after each other, and less and less once they don't.
#[derive(Debug)]
pub struct Poller {
    longest: Duration,
    window: Duration,
    last_work: Instant,
    slept: bool,
}

impl Poller {
    pub fn new(longest: Duration) -> Self {
        Self {
            longest,
            window: longest,
            last_work: Instant::now(),
            slept: false,
        }
    }

    /// Notes new requests that were found at `began`, and served by `ended`.
    #[inline]
    pub fn worked(&mut self, began: Instant, ended: Instant) {
        let missed = std::mem::take(&mut self.slept)
            && began - self.last_work > self.longest * NEAR_MISS_WINDOWS;
        self.window = if missed {
            self.window / 2
        } else {
            self.longest
        };
        self.last_work = ended;
    }

    /// Notes that parked requests have ended. Their wait says nothing of how soon the guest sends more.
    #[inline]
    pub fn completed(&mut self, now: Instant) {
        self.last_work = now;
    }

    /// Whether it is time to sleep.
    #[inline]
    pub fn gives_up(&mut self, now: Instant) -> bool {
        let done = now - self.last_work >= self.window;
        self.slept |= done;
        done
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn polling_fades_for_rare_requests_and_returns_for_frequent_ones() {
        let micros = Duration::from_micros;
        let (mut poller, mut now) = (Poller::new(micros(50)), Instant::now());
        for _ in 0..10 {
            assert!(poller.gives_up(now + micros(500)));
            now += micros(1000);
            poller.worked(now, now);
        }
        assert!(poller.gives_up(now + micros(1)));
        now += micros(40);
        poller.worked(now, now);
        assert!(!poller.gives_up(now + micros(40)));
    }
}
