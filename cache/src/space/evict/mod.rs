//! Keeps the cache within its budget, by deleting layers and frames of which a store has a copy.
//!
//! A round of eviction goes through three stages, and stops once it has freed enough:
//!
//! 1. Frames that were read only once, so that a scan displaces nothing but itself.
//! 2. Whole layers that nothing is using.
//! 3. The other frames of the layers that are in use.

mod frames;
mod layers;
mod occupancy;
mod order;
mod round;

use self::frames::Stage;
pub use self::occupancy::{Cached, Occupancy, budget_bytes, cached};
pub use self::order::history_of_miss;
use self::round::Round;
pub use self::round::{Evicted, Evidence, FramesToEvict, StoreCheck, Unconfirmed};
use crate::Result;
use crate::catalog::Catalog;
use crate::host::config::Budget;
use crate::model::id::LayerId;
use crate::space::safety::{Need, Safety};

/// Frames are evicted until one part in this many of the limit is free, so that each round has enough to do.
const FREED_DIVISOR: u64 = 50;

/// Evicts until `incoming_bytes` more would fit both the budget and the filesystem. Returns whether
/// they then fit.
///
/// Frames are evicted only for what is here already, so data that may never be read displaces none that a disk uses.
pub fn make_room(
    catalog: &Catalog,
    budget: Budget,
    incoming_bytes: u64,
    evidence: Evidence<'_>,
) -> Result<bool> {
    if occupancy::surely_fits(catalog.root(), budget, incoming_bytes)? {
        return Ok(true);
    }
    let after = enforce_budget(catalog, budget, incoming_bytes, evidence)?;
    Ok(after.cached_bytes.saturating_add(incoming_bytes) <= after.limit_bytes)
}

/// Like [`make_room`], but says how full the cache then is. That leaves out whatever has arrived in the meantime.
pub fn enforce_budget(
    catalog: &Catalog,
    budget: Budget,
    incoming_bytes: u64,
    evidence: Evidence<'_>,
) -> Result<Occupancy> {
    let layers = cached(catalog.root())?;
    let limit_bytes = Occupancy::of(catalog.root(), budget, &layers)?.limit_bytes;
    let goal = Goal {
        limit_bytes,
        after_frames_bytes: limit_bytes - limit_bytes / FREED_DIVISOR,
        after_layers_bytes: limit_bytes.saturating_sub(incoming_bytes),
        spares_new_frames: true,
    };
    Ok(Occupancy {
        cached_bytes: run(catalog, &layers, &goal, evidence)?.cached_bytes,
        limit_bytes,
    })
}

/// Evicts until the layers take at most `max_bytes`.
pub fn prune(catalog: &Catalog, max_bytes: u64, evidence: Evidence<'_>) -> Result<Evicted> {
    let goal = Goal {
        limit_bytes: max_bytes,
        after_frames_bytes: max_bytes,
        after_layers_bytes: max_bytes,
        spares_new_frames: false,
    };
    run(catalog, &cached(catalog.root())?, &goal, evidence)
}

/// Whether the catalog lets eviction free a layer's space, as a whole or frame by frame.
pub fn is_evictable(catalog: &Catalog, id: LayerId) -> Result<bool> {
    let may_go_whole = matches!(Safety::of(catalog, id)?.need, Need::Copy | Need::Garbage);
    Ok(may_go_whole || frames::may_lose_frames(catalog, id)?)
}

/// How far a round goes.
struct Goal {
    /// No frame is evicted unless the cache is larger than this.
    limit_bytes: u64,
    /// The size at which a stage that evicts frames stops.
    after_frames_bytes: u64,
    /// The size at which the stage that evicts layers stops.
    after_layers_bytes: u64,
    /// Whether to keep the frames that have just arrived, which a guest may be about to read.
    spares_new_frames: bool,
}

fn run(
    catalog: &Catalog,
    layers: &[Cached],
    goal: &Goal,
    evidence: Evidence<'_>,
) -> Result<Evicted> {
    let mut round = Round::new(catalog, evidence, occupancy::total_bytes(layers));
    if round.excess_over(goal.after_layers_bytes) > 0 {
        // Nothing may be deleted while the catalog disagrees with the layers.
        catalog.check_overlays()?;
    }

    let spared = goal
        .spares_new_frames
        .then(|| order::Spared::now(goal.limit_bytes));
    let evict_frames = |round: &mut Round<'_, '_>, stage| {
        if round.excess_over(goal.limit_bytes) == 0 {
            return Ok(());
        }
        frames::evict(round, layers, stage, spared, goal.after_frames_bytes)
    };
    evict_frames(&mut round, Stage::ReadOnce)?;
    layers::evict(&mut round, layers, goal.after_layers_bytes)?;
    evict_frames(&mut round, Stage::Others)?;
    if !round.is_dry_run() {
        round.record_events()?;
    }
    Ok(round.report)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::host::root::Root;
    use crate::layer::Layer;

    #[test]
    fn the_largest_size_fits_no_budget() {
        let folder = tempfile::tempdir().unwrap();
        let root = Root::open(folder.path()).unwrap();
        let catalog = Catalog::open(&root).unwrap();
        // An open layer stays, so its size is added to the incoming one.
        let layer = Layer::create(&root).unwrap();
        fs::write(layer.data_path(), [1; 4096]).unwrap();

        for budget in [Budget::Bytes(u64::MAX), Budget::Percent(100)] {
            assert!(!make_room(&catalog, budget, u64::MAX, Evidence::DryRun).unwrap());
        }
    }
}
