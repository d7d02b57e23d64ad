//! Decides how long to look for more requests before sleeping.

use std::time::{Duration, Instant};

/// Waking takes time too, so a gap of a few windows might have fitted in one had we stayed awake.
const NEAR_MISS_WINDOWS: u32 = 2;

/// Polls while requests keep coming soon after each other, and less and less once they don't.
#[derive(Debug)]
pub struct Poller {
    longest_window: Duration,
    /// How long to poll after the last work.
    window: Duration,
    last_work: Instant,
    /// Whether the window has run out since the last new request.
    has_slept: bool,
}

impl Poller {
    pub fn new(longest_window: Duration) -> Self {
        Self {
            longest_window,
            window: longest_window,
            last_work: Instant::now(),
            has_slept: false,
        }
    }

    /// Notes new requests that were found at `began`, and served by `ended`.
    #[inline]
    pub fn note_served(&mut self, began: Instant, ended: Instant) {
        let polling_was_wasted =
            self.has_slept && began - self.last_work > self.longest_window * NEAR_MISS_WINDOWS;
        self.window = if polling_was_wasted {
            self.window / 2
        } else {
            self.longest_window
        };
        self.has_slept = false;
        self.last_work = ended;
    }

    /// Notes that parked requests were resumed. Their wait says nothing about how soon the guest
    /// sends more, so the window stays as it is.
    #[inline]
    pub fn note_resumed(&mut self, now: Instant) {
        self.last_work = now;
    }

    /// Whether it is time to sleep.
    #[inline]
    pub fn should_sleep(&mut self, now: Instant) -> bool {
        let window_is_over = now - self.last_work >= self.window;
        self.has_slept |= window_is_over;
        window_is_over
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn polling_fades_for_rare_requests_and_returns_for_frequent_ones() {
        let micros = Duration::from_micros;
        let mut poller = Poller::new(micros(50));
        let mut now = Instant::now();
        for _ in 0..10 {
            assert!(poller.should_sleep(now + micros(500)));
            now += micros(1000);
            poller.note_served(now, now);
        }
        assert!(poller.should_sleep(now + micros(1)));

        now += micros(40);
        poller.note_served(now, now);
        assert!(!poller.should_sleep(now + micros(40)));
    }
}
