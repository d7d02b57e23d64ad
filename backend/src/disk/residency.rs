//! Notices when the kernel evicts blocks that we believe to be in memory.
//!
//! A copy from an evicted block waits for the host's disk in a page fault, and every other request
//! waits with it. The kernel sends no notice of an eviction, but it counts those faults.

use std::time::{Duration, Instant};

use crate::io::sys;

const CHECK_PERIOD: Duration = Duration::from_millis(2);
/// This many major faults mean that the kernel is evicting our blocks. A few have other causes.
const EVICTION_FAULTS: i64 = 8;

/// Watches the process's count of major faults.
#[derive(Debug)]
pub struct ResidencyWatch {
    checked_at: Instant,
    /// The count when evictions were last reported.
    reported_faults: i64,
}

impl ResidencyWatch {
    pub fn new() -> Self {
        Self {
            checked_at: Instant::now(),
            reported_faults: sys::major_faults(),
        }
    }

    /// Whether blocks were evicted since this last returned true. It asks the kernel at most once
    /// in each [`CHECK_PERIOD`].
    #[inline]
    pub fn detect_evictions(&mut self, now: Instant) -> bool {
        if now < self.checked_at + CHECK_PERIOD {
            return false;
        }
        self.checked_at = now;

        let faults = sys::major_faults();
        if faults - self.reported_faults < EVICTION_FAULTS {
            return false;
        }
        self.reported_faults = faults;
        true
    }
}
