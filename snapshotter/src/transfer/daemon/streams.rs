//! The threads that fetch frames, and tell the workers that wait for them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use snapblk_cache::ipc::fill_protocol::{self, News};
use snapblk_cache::model::id::LayerId;
use snapblk_cache::{Code, Result};

use super::schedule::{Lane, Task};
use super::{Daemon, Target};
use crate::transfer::download::{Buffers, Object};

/// Background work yields the CPU to guests and their misses, but not so far that a guest who waits for it starves.
const BACKGROUND_NICENESS: i32 = 8;
/// Workers ask again at once, so a failed task keeps its frames this long.
const REST_AFTER_FAILURE: Duration = Duration::from_millis(500);
/// A thread keeps its buffers between tasks only for frames up to this length.
const KEPT_FRAME_BYTES: usize = 256 << 10;
const MAX_REASON_CHARS: usize = 1000;

pub fn run(daemon: &Daemon, lane: Lane) {
    if lane == Lane::Background {
        // On Linux this changes the calling thread alone.
        let _ = rustix::process::nice(BACKGROUND_NICENESS);
    }
    let mut buffers = Buffers::default();
    loop {
        let (task, target) = next(daemon, lane);
        if let Err(error) = fetch(daemon, &task, &target, &mut buffers) {
            let news = News::Stuck(error.message.chars().take(MAX_REASON_CHARS).collect());
            task.frames
                .clone()
                .for_each(|frame| tell(daemon, task.layer, frame, &news));
            if daemon.state().schedule.failures(task.layer) == 0 {
                tracing::warn!("{error}");
            }
            std::thread::sleep(REST_AFTER_FAILURE);
        }
        daemon.state().schedule.finish(&task, Instant::now());
        daemon.wake(Lane::Background);
        if target.index.frames.frame_bytes() > KEPT_FRAME_BYTES {
            buffers = Buffers::default();
        }
    }
}

fn next(daemon: &Daemon, lane: Lane) -> (Task, Arc<Target>) {
    let mut state = daemon.state();
    loop {
        let now = Instant::now();
        match state.schedule.take(lane, now) {
            Ok(task) => {
                daemon.wake(lane);
                let target = Arc::clone(&state.entries[&task.layer].target);
                return (task, target);
            }
            Err(next_look) => {
                let patience = next_look.map_or(Duration::MAX, |due| due - now);
                state = daemon.work[lane as usize]
                    .wait_timeout(state, patience)
                    .expect("a panic ends the process")
                    .0;
            }
        }
    }
}

fn fetch(
    daemon: &Daemon,
    task: &Task,
    Target {
        origin,
        index,
        fill,
    }: &Target,
    buffers: &mut Buffers,
) -> Result<()> {
    let arrived = |frame| tell(daemon, task.layer, frame, &News::Arrived);
    // A pull may be filling the layer too.
    let missing: Vec<usize> = fill.arrivals().missing(task.frames.clone())?.collect();
    task.frames
        .clone()
        .filter(|frame| !missing.contains(frame))
        .for_each(arrived);
    let Some((&first, &last)) = missing.first().zip(missing.last()) else {
        return Ok(());
    };
    let store = daemon.stores.at(&origin.store)?;
    let publish = |frame, blocks: &[u8]| fill.publish(frame, blocks).map(|()| arrived(frame));
    Object::Stored(&*store, &origin.object.key)
        .stream(index, first..last + 1, buffers, publish)
        .inspect_err(|error| {
            // Its keys may have expired, and new ones may be where they came from.
            if error.code == Code::Unavailable {
                daemon.stores.forget(&store);
            }
        })
}

fn tell(daemon: &Daemon, layer: LayerId, frame: usize, news: &News) {
    let mut state = daemon.state();
    if matches!(news, News::Arrived) {
        state.schedule.arrived(layer, frame);
    }
    let waiters = state
        .entries
        .get_mut(&layer)
        .and_then(|entry| entry.waiters.remove(&frame));
    drop(state);
    waiters
        .iter()
        .flatten()
        .for_each(|worker| _ = fill_protocol::send(worker, news));
}
