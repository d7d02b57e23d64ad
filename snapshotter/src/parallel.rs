//! Runs tasks on a bounded number of threads.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::sync_channel;
use std::thread;

use snapblk_cache::Result;

/// How many requests to a store run at a time. They wait on the network, and take little memory.
pub const REQUEST_THREADS: usize = 32;
/// Each thread that computes has buffers of its own. With more threads, those would exceed the memory that we promise.
const MAX_CPUS: usize = 16;

/// How many CPUs to use.
pub fn cpus() -> usize {
    let available = thread::available_parallelism().map_or(1, usize::from);
    available.min(MAX_CPUS)
}

/// Runs `first` on a new thread while `second` runs on this one, and returns both results.
pub fn join<A: Send, B>(first: impl FnOnce() -> A + Send, second: impl FnOnce() -> B) -> (A, B) {
    thread::scope(|scope| {
        let first_thread = scope.spawn(first);
        let second_result = second();
        let first_result = first_thread.join().expect("no task panics");
        (first_result, second_result)
    })
}

/// Runs `task` on each item, and returns the results in the order of the items. After a failure no more tasks start.
///
/// Each thread has one `S` to keep its buffers in.
pub fn map<'a, I: Sync, S: Default, T: Send>(
    threads: usize,
    items: &'a [I],
    task: impl Fn(&mut S, &'a I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let next_position = AtomicUsize::new(0);
    let take_items = || {
        let mut state = S::default();
        let mut outputs = Vec::new();
        loop {
            let position = next_position.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(position) else {
                return Ok(outputs);
            };
            match task(&mut state, item) {
                Ok(value) => outputs.push(Output { position, value }),
                Err(error) => {
                    // This leaves the other threads no item to take.
                    next_position.store(items.len(), Ordering::Relaxed);
                    return Err(error);
                }
            }
        }
    };

    let mut outputs = thread::scope(|scope| -> Result<Vec<Output<T>>> {
        // The calling thread counts as the first.
        let other_threads: Vec<_> = (1..threads.min(items.len()))
            .map(|_| scope.spawn(take_items))
            .collect();
        let mut outputs = take_items()?;
        for other in other_threads {
            outputs.extend(other.join().expect("no task panics")?);
        }
        Ok(outputs)
    })?;

    outputs.sort_unstable_by_key(|output| output.position);
    Ok(outputs.into_iter().map(|output| output.value).collect())
}

/// The result of a task, and the position of its item.
struct Output<T> {
    position: usize,
    value: T,
}

/// Like [`map`], for tasks that only make small requests to a store.
pub fn map_requests<'a, I: Sync, T: Send>(
    items: &'a [I],
    request: impl Fn(&'a I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    map(REQUEST_THREADS, items, |(): &mut (), item| request(item))
}

/// Runs `produce` on each position in `0..count`, and passes the results to `consume` in order as they come.
///
/// Of `n` threads, each produces every `n`th result, and runs at most two results ahead.
pub fn stream<S: Default, T: Send>(
    threads: usize,
    count: usize,
    produce: impl Fn(&mut S, usize) -> Result<T> + Sync,
    mut consume: impl FnMut(T) -> Result<()>,
) -> Result<()> {
    let produce = &produce;
    thread::scope(|scope| {
        let mut receivers = Vec::new();
        for first_position in 0..threads.min(count) {
            let (sender, receiver) = sync_channel(1);
            receivers.push(receiver);
            scope.spawn(move || {
                let mut state = S::default();
                for position in (first_position..count).step_by(threads) {
                    let result = produce(&mut state, position);
                    if sender.send(result).is_err() {
                        // The consumer has stopped at an error.
                        return;
                    }
                }
            });
        }

        for receiver in receivers.iter().cycle().take(count) {
            let value = receiver.recv().expect("no task panics")?;
            consume(value)?;
        }
        Ok(())
    })
}
