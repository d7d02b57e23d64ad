//! The threads that fetch frames, and tell the workers that wait for them.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use snapblk_cache::ipc::fill_protocol::FrameReply;
use snapblk_cache::layer::FrameHistory;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::space::evict;
use snapblk_cache::{Code, Error, Result};

use super::gauge::Reservation;
use super::schedule::{Cause, Lane, Next, Task};
use super::state::{Daemon, Target, notify};
use crate::transfer::download::{Buffers, Object};

/// Background work yields the CPU to guests and their misses, but not so far that a guest who waits for it starves.
const BACKGROUND_NICENESS: i32 = 8;
/// Workers ask again at once, so a failed task keeps its claim on its frames for this long.
const DELAY_AFTER_FAILURE: Duration = Duration::from_millis(500);
/// A thread keeps its buffers between tasks only for frames up to this length.
const KEPT_FRAME_BYTES: usize = 256 << 10;
/// The reason for a failure must fit into one datagram.
const MAX_REASON_CHARS: usize = 1000;

/// Runs one lane's tasks for ever.
pub fn run(daemon: &Daemon, lane: Lane) {
    if lane == Lane::Background {
        // On Linux this changes the calling thread alone. If it fails, the thread only runs sooner than it need.
        let _ = rustix::process::nice(BACKGROUND_NICENESS);
    }
    let mut buffers = Buffers::default();
    loop {
        let (task, target) = wait_for_task(daemon, lane);
        if let Err(error) = fetch(daemon, &task, &target, &mut buffers) {
            report_failure(daemon, &task, &error);
            std::thread::sleep(DELAY_AFTER_FAILURE);
        }
        daemon.state().schedule.finish(&task, Instant::now());
        daemon.wake(Lane::Background);

        if target.index.frames.frame_bytes() > KEPT_FRAME_BYTES {
            buffers = Buffers::default();
        }
    }
}

fn wait_for_task(daemon: &Daemon, lane: Lane) -> (Task, Arc<Target>) {
    let mut state = daemon.state();
    loop {
        let now = Instant::now();
        let timeout = match state.schedule.take(lane, now) {
            Next::Run(task) => {
                daemon.wake(lane);
                let target = Arc::clone(&state.layers[&task.layer].target);
                return (task, target);
            }
            Next::WaitUntil(time) => time - now,
            Next::Wait => Duration::MAX,
        };
        state = daemon.wait(lane, state, timeout);
    }
}

fn fetch(daemon: &Daemon, task: &Task, target: &Target, buffers: &mut Buffers) -> Result<()> {
    // A pull may be filling the layer too, so some of the frames may be here already.
    let missing: Vec<usize> = target
        .fill
        .arrivals()
        .missing(task.frames.clone())?
        .collect();
    for frame in task.frames.clone() {
        if !missing.contains(&frame) {
            announce(daemon, task.layer, frame, &FrameReply::Arrived);
        }
    }
    let (Some(&first), Some(&last)) = (missing.first(), missing.last()) else {
        return Ok(());
    };

    let store = daemon.stores.at(&target.origin.store)?;
    let object = Object::Stored(&*store, &target.origin.object.key);
    let frame_bytes = target.index.frames.frame_bytes();
    let room = daemon.gauge.reserve((missing.len() * frame_bytes) as u64);
    let is_admitted = is_admitted(daemon, task.layer);
    let publish = |frame, blocks: &[u8]| {
        if missing.contains(&frame) {
            note_history(target, frame, task.cause, is_admitted, &room);
        }
        target.fill.publish(frame, blocks)?;
        announce(daemon, task.layer, frame, &FrameReply::Arrived);
        Ok(())
    };
    let result = object.stream(&target.index, first..last + 1, buffers, publish);
    if let Err(error) = &result
        && error.code == Code::Unavailable
    {
        // The credentials may have expired. Opening the store again reads the current ones.
        daemon.stores.forget(&store);
    }
    result
}

/// Whether the cache has room for all that the layer's disks need of it.
fn is_admitted(daemon: &Daemon, id: LayerId) -> bool {
    let state = daemon.state();
    state.layers.get(&id).is_some_and(|layer| layer.has_room)
}

/// Records why a frame is fetched, which decides how soon it is evicted.
fn note_history(
    target: &Target,
    frame: usize,
    cause: Cause,
    is_admitted: bool,
    room: &Reservation<'_>,
) {
    let history = match cause {
        Cause::Bulk => return,
        Cause::Hint => FrameHistory::Reused(SystemTime::now()),
        Cause::Miss if is_admitted => FrameHistory::Reused(SystemTime::now()),
        Cause::Miss => {
            let before = target.history.get(frame);
            evict::history_of_miss(before, room.evicted_bytes, room.limit_bytes)
        }
    };
    target.history.set(frame, history);
}

fn report_failure(daemon: &Daemon, task: &Task, error: &Error) {
    let reply = FrameReply::Stuck(error.message.chars().take(MAX_REASON_CHARS).collect());
    for frame in task.frames.clone() {
        announce(daemon, task.layer, frame, &reply);
    }
    // Only the first failure in a row is logged.
    if daemon.state().schedule.failures(task.layer) == 0 {
        tracing::warn!("{error}");
    }
}

/// Tells the schedule and the waiting workers what became of a frame.
fn announce(daemon: &Daemon, id: LayerId, frame: usize, reply: &FrameReply) {
    let mut state = daemon.state();
    let has_arrived = matches!(reply, FrameReply::Arrived);
    if has_arrived {
        state.schedule.arrived(id, frame);
    }
    let Some(layer) = state.layers.get_mut(&id) else {
        return;
    };
    layer.has_unsynced_frames |= has_arrived;
    let waiters = layer.waiters.remove(&frame).unwrap_or_default();
    drop(state);

    for worker in waiters {
        notify(&worker, reply);
    }
}
