//! Shares the threads for misses among stores, so that a store which does not answer cannot take them all.

/// How many misses are fetched at a time, from all stores together.
pub const MISS_THREADS: usize = 48;

/// Whether a store that has `running` tasks may start another, while all stores together have `all_running`.
///
/// It may have twice as many as stay free. So one store gets 32 threads, and each further one that hangs takes two
/// thirds of the rest.
pub fn may_start(running: usize, all_running: usize) -> bool {
    let free = MISS_THREADS.saturating_sub(all_running);
    running < 2 * free
}
