//! Schedules the retries of something that keeps failing.

use std::time::{Duration, Instant};

/// Each delay is twice the last one, up to a limit.
#[derive(Debug)]
pub struct Backoff {
    first_delay: Duration,
    longest_delay: Duration,
    last_delay: Duration,
    due: Option<Instant>,
}

impl Backoff {
    pub fn new(first_delay: Duration, longest_delay: Duration) -> Self {
        Self {
            first_delay,
            longest_delay,
            last_delay: Duration::ZERO,
            due: None,
        }
    }

    /// Schedules a retry after a failure, and returns its delay.
    pub fn schedule(&mut self, now: Instant) -> Duration {
        self.last_delay = (self.last_delay * 2).clamp(self.first_delay, self.longest_delay);
        self.due = Some(now + self.last_delay);
        self.last_delay
    }

    /// When the scheduled retry is due, if there is one.
    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    pub fn is_due(&self, now: Instant) -> bool {
        self.due.is_some_and(|due| due <= now)
    }

    /// Drops the scheduled retry. The next failure still doubles the delay.
    pub fn cancel(&mut self) {
        self.due = None;
    }

    /// Drops the scheduled retry, and starts again from the first delay.
    pub fn reset(&mut self) {
        self.due = None;
        self.last_delay = Duration::ZERO;
    }
}
