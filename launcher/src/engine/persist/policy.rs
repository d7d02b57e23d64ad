//! Converts times to the unit in which a persistence policy keeps them.

use std::time::Duration;

/// A time that is too long to count becomes the longest that can be.
pub fn milliseconds(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}
