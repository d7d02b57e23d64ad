//! Turns a disk's hints, which list blocks, into the frames to prefetch.

use snapblk_cache::host::root::Root;
use snapblk_cache::layer::hints::{Hints, RecordPart};
use snapblk_cache::layer::stack::Stack;

use super::schedule::Lane;
use super::state::Daemon;

/// Queues the frames of `stack` that hold the blocks in the best hints among those of `record_parts`.
pub fn queue_hinted_frames(daemon: &Daemon, stack: &Stack, record_parts: &[RecordPart]) {
    let Some(hints) = best_hints(&daemon.root, record_parts) else {
        return;
    };
    let mut state = daemon.state();
    for &extent in hints.extents() {
        for (layer, frames) in stack.frames_of(extent) {
            for frame in frames {
                state.schedule.hint(layer, frame);
            }
        }
    }
    daemon.wake(Lane::Background);
}

/// In a near tie, the earlier part wins.
fn best_hints(root: &Root, record_parts: &[RecordPart]) -> Option<Hints> {
    let mut best: Option<Hints> = None;
    for &record_part in record_parts {
        if let Some(hints) = Hints::load(root, record_part)
            && best.as_ref().is_none_or(|best| hints.improve_on(best))
        {
            best = Some(hints);
        }
    }
    best
}
