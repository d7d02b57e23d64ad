//! The timer that wakes the queue thread for the device's next deadline.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use vmm_sys_util::timerfd::TimerFd;

/// A delay of zero would disarm the timer.
const SHORTEST_DELAY: Duration = Duration::from_micros(1);

/// Makes a system call only to move its deadline forward. Firing too early does no harm.
pub struct Timer {
    timer: TimerFd,
    armed_for: Option<Instant>,
}

impl Timer {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            timer: TimerFd::new()?,
            armed_for: None,
        })
    }

    /// Has the timer fire at `due` or earlier.
    pub fn fire_by(&mut self, due: Instant, now: Instant) {
        if self.armed_for.is_some_and(|armed_for| armed_for <= due) {
            return;
        }
        let delay = (due - now).max(SHORTEST_DELAY);
        // After a failure, the next call tries again.
        if self.timer.reset(delay, None).is_ok() {
            self.armed_for = Some(due);
        }
    }

    /// Notes that the timer has fired, so that its descriptor stops being readable.
    pub fn acknowledge(&mut self) {
        // If this fails, the event comes again, and so does this call.
        let _ = self.timer.clear();
        self.armed_for = None;
    }
}

impl AsRawFd for Timer {
    fn as_raw_fd(&self) -> RawFd {
        self.timer.as_raw_fd()
    }
}
