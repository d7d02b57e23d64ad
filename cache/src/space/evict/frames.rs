//! Evicts cold frames from the layers that cannot go as a whole, because a record requires them or a server has them open.

use std::collections::BTreeMap;
use std::time::SystemTime;

use super::occupancy::Cached;
use super::order::{self, Candidate, Spared};
use super::round::{Evidence, FramesToEvict, Round, StoreCheck};
use crate::catalog::Catalog;
use crate::host::counters::{Counter, Totals};
use crate::host::root::Root;
use crate::layer::{self, EvictionLock, FrameHistory, History, Layer, State};
use crate::model::id::LayerId;
use crate::space::safety::{Need, Safety, Stored};
use crate::{Code, Result};

/// How much is checked and evicted at a time. Whoever opens the layer meanwhile waits for the punching.
const BATCH_BYTES: u64 = 32 << 20;

/// Which frames to evict.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    ReadOnce,
    Others,
}

/// Evicts the coldest frames of one stage, until the cache takes at most `max_bytes`.
pub(super) fn evict(
    round: &mut Round<'_, '_>,
    layers: &[Cached],
    stage: Stage,
    spared: Option<Spared>,
    max_bytes: u64,
) -> Result<()> {
    let mut candidates = Vec::new();
    for layer in layers {
        if layer.bytes > 0 && !round.done_with.contains(&layer.id) {
            candidates.extend(candidates_in(round.catalog, layer, stage)?);
        }
    }
    let ordered = match stage {
        Stage::ReadOnce => order::of_read_once(candidates, spared),
        Stage::Others => order::of_others(candidates, spared),
    };

    let mut rest = ordered.into_iter();
    loop {
        let batch = take_batch(round, &mut rest, max_bytes);
        if batch.is_empty() {
            return Ok(());
        }
        for (id, frames) in batch {
            match evict_from(round, id, &frames) {
                Ok(Outcome::Evicted) => {}
                Ok(Outcome::InUse) => {
                    round.done_with.insert(id);
                }
                Err(error) => round.keep_unconfirmed(id, error),
            }
        }
    }
}

/// The next frames to evict, by layer.
fn take_batch(
    round: &Round<'_, '_>,
    candidates: &mut impl Iterator<Item = Candidate>,
    max_bytes: u64,
) -> BTreeMap<LayerId, Vec<Candidate>> {
    let mut batch: BTreeMap<LayerId, Vec<Candidate>> = BTreeMap::new();
    let mut bytes_left = round.excess_over(max_bytes).min(BATCH_BYTES);
    while bytes_left > 0
        && let Some(candidate) = candidates.next()
    {
        if !round.done_with.contains(&candidate.layer) {
            let frames = batch.entry(candidate.layer).or_default();
            frames.push(candidate);
            bytes_left = bytes_left.saturating_sub(candidate.bytes);
        }
    }
    batch
}

fn candidates_in(catalog: &Catalog, cached: &Cached, stage: Stage) -> Result<Vec<Candidate>> {
    let history = History::read_all(catalog.root(), cached.id);
    if stage == Stage::ReadOnce && history.is_empty() {
        return Ok(Vec::new());
    }
    if !may_lose_frames(catalog, cached.id)? {
        return Ok(Vec::new());
    }
    // A layer that cannot be read is left for `verify` to report.
    let Ok(Some(present)) = Layer::open(catalog.root(), cached.id)?.present_frames() else {
        return Ok(Vec::new());
    };

    let mut candidates = Vec::new();
    for frame in present.numbers {
        let (its_stage, arrived) = match history.get(frame) {
            Some(&FrameHistory::ReadOnce(time)) => (Stage::ReadOnce, time),
            Some(&FrameHistory::Reused(time)) => (Stage::Others, time),
            _ => (Stage::Others, SystemTime::UNIX_EPOCH),
        };
        if its_stage == stage {
            candidates.push(Candidate {
                layer: cached.id,
                frame,
                bytes: present.layout.bytes_of(frame),
                arrived,
                layer_last_used: cached.last_used,
            });
        }
    }
    Ok(candidates)
}

/// Whether the catalog lets a layer lose frames.
pub(super) fn may_lose_frames(catalog: &Catalog, id: LayerId) -> Result<bool> {
    let root = catalog.root();
    if layer::state(root, id) == State::Open {
        return Ok(false);
    }
    let safety = Safety::of(catalog, id)?;
    if safety.stored == Stored::Nowhere || catalog.must_stay_whole(id)? {
        return Ok(false);
    }
    match safety.need {
        Need::Required => Ok(true),
        // No record would keep a new hold. But whoever reads such a layer from a store keeps one already.
        Need::Copy => {
            let is_held = catalog.holds()?.iter().any(|hold| hold.protects(id));
            Ok(is_held && layer::is_watched(&root.layer(id))?)
        }
        Need::Garbage | Need::Unknown => Ok(false),
    }
}

enum Outcome {
    Evicted,
    /// Something relies on all of the layer's frames.
    InUse,
}

fn evict_from(round: &mut Round<'_, '_>, id: LayerId, batch: &[Candidate]) -> Result<Outcome> {
    let freed_bytes = match &mut round.evidence {
        Evidence::DryRun => Some(batch.iter().map(|frame| frame.bytes).sum()),
        Evidence::Store(check) => {
            let mut numbers = Vec::from_iter(batch.iter().map(|candidate| candidate.frame));
            numbers.sort_unstable();
            layer::keeping_last_used(round.catalog.root(), id, || {
                check_and_punch(round.catalog, *check, id, &numbers)
            })?
        }
    };
    let Some(freed_bytes) = freed_bytes else {
        return Ok(Outcome::InUse);
    };
    round.report.evicted_frames += batch.len();
    round.count_freed(id, freed_bytes);
    Ok(Outcome::Evicted)
}

/// Returns the space that this has freed, or `None` if something relies on all of the layer's frames.
fn check_and_punch(
    catalog: &Catalog,
    check: &mut dyn StoreCheck,
    id: LayerId,
    numbers: &[usize],
) -> Result<Option<u64>> {
    let root = catalog.root();
    // The lock is released at once. Asking the store is slow, and a new disk would wait for the lock.
    let Some(lock) = EvictionLock::try_take(Layer::open(root, id)?)? else {
        return Ok(None);
    };
    let extents = lock.extents().clone();
    let layout = lock.arrivals().frames.clone();
    drop(lock);

    check.confirm_frames(&FramesToEvict {
        id,
        extents: &extents,
        layout: &layout,
        numbers,
    })?;

    let Some(lock) = EvictionLock::try_take(Layer::open(root, id)?)? else {
        return Ok(None);
    };
    if *lock.extents() != extents || lock.arrivals().frames != layout {
        return Err(Code::Busy.error("it was replaced while its copy was checked"));
    }
    // Whoever pins a layer holds its lock until the pin is recorded.
    if !may_lose_frames(catalog, id)? {
        return Ok(None);
    }
    punch(root, &lock, numbers).map(Some)
}

fn punch(root: &Root, lock: &EvictionLock, numbers: &[usize]) -> Result<u64> {
    let id = lock.layer().id();
    let bytes_before = layer::allocated_bytes(root, id);
    lock.evict(numbers)?;
    let freed_bytes = bytes_before.saturating_sub(layer::allocated_bytes(root, id));

    Counter::EvictedBytes.add(root, freed_bytes);
    let evicted = FrameHistory::Evicted(Totals::read(root).evicted_bytes);
    let history = History::of(lock.layer());
    for &frame in numbers {
        history.set(frame, evicted);
    }
    Ok(freed_bytes)
}
