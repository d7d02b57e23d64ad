//! Turns a disk's hints, which list blocks, into the frames to prefetch.

use std::sync::Arc;

use snapblk_cache::host::root::Root;
use snapblk_cache::layer::Layer;
use snapblk_cache::layer::hints::{Hints, RecordPart};
use snapblk_cache::layer::stack_map::StackMap;
use snapblk_cache::model::extents::Extents;
use snapblk_cache::model::id::LayerId;

use super::schedule::Lane;
use super::state::{Daemon, Target};

/// Queues the frames of `stack` that hold the blocks in the best hints among those of `record_parts`.
pub fn queue_hinted_frames(daemon: &Daemon, stack: &[LayerId], record_parts: &[RecordPart]) {
    let Some(hints) = best_hints(&daemon.root, record_parts) else {
        return;
    };
    let targets = targets_of(daemon, stack);
    let mut extents = Vec::new();
    for (&id, target) in stack.iter().zip(&targets) {
        extents.push(match target {
            Some(target) => target.index.extents.clone(),
            None => local_extents(&daemon.root, id),
        });
    }
    let map = StackMap::new(&extents);

    let mut state = daemon.state();
    for mut extent in hints.extents().iter().copied() {
        while !extent.is_empty() {
            let (position, end) = map.source(extent);
            if let Some(position) = position
                && let Some(target) = &targets[usize::from(position)]
            {
                for frame in target.index.frames.holding(extent.until(end)) {
                    state.schedule.hint(target.id(), frame);
                }
            }
            extent.start = end;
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

/// For each layer of the stack, its target if it is being filled.
fn targets_of(daemon: &Daemon, stack: &[LayerId]) -> Vec<Option<Arc<Target>>> {
    let state = daemon.state();
    let target_of = |id| Some(Arc::clone(&state.layers.get(id)?.target));
    stack.iter().map(target_of).collect()
}

/// A layer that cannot be read counts as empty. At worst, frames that it hides are prefetched.
fn local_extents(root: &Root, id: LayerId) -> Extents {
    match Layer::open(root, id).and_then(|layer| layer.contents()) {
        Ok(contents) => contents.extents,
        Err(_) => Extents::default(),
    }
}
