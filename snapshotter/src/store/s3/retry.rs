//! How long a request may take, and how it is retried.

use std::time::Duration;

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long to wait for the start of an answer. The SDK would wait for ever.
pub const READ_TIMEOUT: Duration = Duration::from_secs(20);
/// How often a request is tried.
pub const ATTEMPTS: u32 = 5;
pub const FIRST_BACKOFF: Duration = Duration::from_millis(100);

/// Sleeps for a random time, whose limit doubles with each earlier retry.
pub fn back_off(earlier_retries: u32) {
    let limit = FIRST_BACKOFF * (1 << earlier_retries);
    std::thread::sleep(limit.mul_f64(fastrand::f64()));
}
