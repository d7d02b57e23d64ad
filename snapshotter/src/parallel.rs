//! Running jobs on a bounded number of threads.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::sync_channel;
use std::thread;

use snapblk_cache::Result;

/// Requests that wait on the network, and take little memory.
pub const REQUEST_THREADS: usize = 32;

/// The CPUs that we may use, up to the number whose buffers fit the memory that we promise.
pub fn cpus() -> usize {
    thread::available_parallelism()
        .map_or(1, usize::from)
        .min(16)
}

/// Runs two jobs side by side.
pub fn join<A: Send, B>(first: impl FnOnce() -> A + Send, second: impl FnOnce() -> B) -> (A, B) {
    thread::scope(|scope| {
        let (first, second) = (scope.spawn(first), second());
        (first.join().expect("no job panics"), second)
    })
}

/// Runs `job` on each item, and returns the results in order. After a failure no more jobs start.
/// Each thread has one `S` to keep its buffers in.
pub fn map<I: Sync, S: Default, T: Send>(
    threads: usize,
    items: &[I],
    job: impl Fn(&mut S, &I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let next = AtomicUsize::new(0);
    let work = || {
        let (mut state, mut done) = (S::default(), Vec::new());
        loop {
            let at = next.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(at) else {
                return Ok(done);
            };
            done.push((
                at,
                job(&mut state, item)
                    .inspect_err(|_| next.store(items.len(), Ordering::Relaxed))?,
            ));
        }
    };
    let results: Result<Vec<_>> = thread::scope(|scope| {
        let others: Vec<_> = (1..threads.min(items.len()))
            .map(|_| scope.spawn(work))
            .collect();
        [work()]
            .into_iter()
            .chain(
                others
                    .into_iter()
                    .map(|other| other.join().expect("no job panics")),
            )
            .collect()
    });
    let mut results: Vec<_> = results?.into_iter().flatten().collect();
    results.sort_unstable_by_key(|result| result.0);
    Ok(results.into_iter().map(|result| result.1).collect())
}

/// Runs `produce` on `0..count`, and hands the results to `consume` in order as they come.
/// Each thread runs at most two results ahead.
pub fn stream<S: Default, T: Send>(
    threads: usize,
    count: usize,
    produce: impl Fn(&mut S, usize) -> Result<T> + Sync,
    mut consume: impl FnMut(T) -> Result<()>,
) -> Result<()> {
    thread::scope(|scope| {
        let start = |first| {
            let ((sender, receiver), produce) = (sync_channel(1), &produce);
            scope.spawn(move || {
                let mut state = S::default();
                (first..count)
                    .step_by(threads)
                    .try_for_each(|at| sender.send(produce(&mut state, at)).ok())
            });
            receiver
        };
        let receivers: Vec<_> = (0..threads.min(count)).map(start).collect();
        receivers
            .iter()
            .cycle()
            .take(count)
            .try_for_each(|receiver| consume(receiver.recv().expect("no job panics")?))
    })
}
