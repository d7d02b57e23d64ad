//! The grace period, for which an object must have been unused before it goes.

use std::time::{Duration, SystemTime};

/// The store's clock may be ahead of ours, and no grace period at all must work even then.
pub fn has_grace_passed(since: SystemTime, grace: Duration) -> bool {
    grace.is_zero() || since.elapsed().is_ok_and(|age| age >= grace)
}
