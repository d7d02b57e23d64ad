//! Shortens a disk's stack, served or not, by merging a run of neighbouring layers into one.

mod merger;

use std::sync::atomic::{AtomicBool, Ordering};

use snapblk_cache::catalog::{Origin, Record};
use snapblk_cache::layer::merge;
use snapblk_cache::layer::stack::Stack;
use snapblk_cache::layer::{self, Layer, State};
use snapblk_cache::model::id::{LayerId, RecordId};
use snapblk_cache::model::persistence::Policy;
use snapblk_cache::space::residency::Residency;
use snapblk_cache::{Code, Result};
use snapblk_snapshotter::jobs::{BackgroundJob, FindLostFrames};

pub use self::merger::BackgroundMerger;
use super::apply::apply_record;
use super::host::Host;
use super::{background, layers, snapshotter, transfer};

/// Whether a disk would be due a merge if it had `added_layers` more.
pub fn is_due(disk: &Record, added_layers: usize) -> bool {
    merge::lowest_to_merge(disk.layers.len() + added_layers, disk.shared_layers).is_some()
}

/// Merges one run of layers, if the disk would be due a merge with `added_layers` more. The caller
/// holds the disk's edit lock.
pub fn shorten_now(host: &Host, disk: &mut Record, added_layers: usize) -> Result<()> {
    apply_record(host, disk)?;
    let Some(run) = due_run(host, disk, added_layers) else {
        return Ok(());
    };
    match merge_now(host, disk, &run) {
        Err(error) if error.code == Code::Corrupt && shed_lost_frames(host, disk)? => Ok(()),
        result => result,
    }
}

/// Whether hidden data is worth removing: older generations go, and so it is freed, or it counts against a cap.
pub fn gains_by_compaction(host: &Host, disk: RecordId, policy: Policy) -> Result<bool> {
    Ok(policy.keep.is_some() || host.catalog.limits(disk)?.max_bytes.is_some())
}

/// Merges all of a disk's own layers, if they hide enough data. The caller holds the disk's edit lock, and has sealed
/// those layers.
pub fn compact(host: &Host, disk: &mut Record) -> Result<()> {
    let own_layers = disk.own_layers().to_vec();
    let Some(stack) = Stack::open_begun(host.root(), &own_layers)? else {
        return Ok(());
    };
    let max_bytes = host.catalog.limits(disk.id)?.max_bytes;
    let is_due = merge::is_compaction_due(stack.data_bytes(), stack.hidden_bytes(), max_bytes);
    drop(stack);
    if is_due {
        merge_now(host, disk, &own_layers)
    } else {
        Ok(())
    }
}

/// Merges the layers whose hidden frames are neither here nor in a store any more with those that hide them, and
/// returns whether there were any. Until then, they can be read but not pushed. The caller holds the disk's edit lock.
pub fn shed_lost_frames(host: &Host, disk: &mut Record) -> Result<bool> {
    let layers = disk.fixed_layers().to_vec();
    let is_incomplete = |&id: &LayerId| layer::state(host.root(), id) == State::Incomplete;
    if !layers.iter().any(is_incomplete) || layers::why_ids_must_stay(host, disk)?.is_some() {
        return Ok(false);
    }
    let Some(start) = snapshotter::run(host, FindLostFrames { disk: disk.clone() })? else {
        return Ok(false);
    };
    merge_now(host, disk, &layers[start..])?;
    Ok(true)
}

/// Runs a merge that the caller can do without.
pub fn attempt(
    host: &Host,
    disk: &mut Record,
    merge: impl FnOnce(&mut Record) -> Result<()>,
) -> Result<()> {
    if let Err(error) = merge(disk) {
        tracing::info!("layers were not merged: {error}");
        // The record may have changed before the failure.
        *disk = host.catalog.reload(disk.id)?;
    }
    Ok(())
}

fn merge_now(host: &Host, disk: &mut Record, run: &[LayerId]) -> Result<()> {
    let never_stop = AtomicBool::new(false);
    layers::with_new_layer(host, |merged| {
        copy_run(host, run, merged, &never_stop)?;
        replace_run(host, disk.id, run, merged.id(), None)?;
        background::add(host, BackgroundJob::Hash(merged.id()));
        Ok(())
    })?;
    layers::delete_unused(host, run);
    *disk = host.catalog.reload(disk.id)?;
    Ok(())
}

fn due_run(host: &Host, disk: &Record, added_layers: usize) -> Option<Vec<LayerId>> {
    let lowest = merge::lowest_to_merge(disk.layers.len() + added_layers, disk.shared_layers)?;
    choose_run(host, disk.layers.get(lowest..)?)
}

/// Chooses the run among some neighbouring layers that is the best one to merge, if there is any. An
/// overlay is left out.
pub fn choose_run(host: &Host, layers: &[LayerId]) -> Option<Vec<LayerId>> {
    let candidates = below_overlays(host, layers);
    let run = merge::choose(&sizes_of(host, &candidates).ok()?)?;
    Some(candidates[run].to_vec())
}

fn below_overlays(host: &Host, layers: &[LayerId]) -> Vec<LayerId> {
    layers
        .iter()
        .copied()
        .take_while(|&id| layer::state(host.root(), id) != State::Open)
        .collect()
}

fn sizes_of(host: &Host, layers: &[LayerId]) -> Result<Vec<u64>> {
    let mut sizes = Vec::new();
    for &id in layers {
        let residency = Residency::of(&host.catalog, id, None)?;
        sizes.push(residency.resident_bytes + residency.missing_bytes);
    }
    Ok(sizes)
}

/// Copies a run of layers into `merged`, and seals that. Fails as soon as `stop` is set.
fn copy_run(host: &Host, run: &[LayerId], merged: &Layer, stop: &AtomicBool) -> Result<()> {
    let stack = transfer::open(host, run)?;
    let is_whole_stack = false;
    merge::merge(&stack, merged, is_whole_stack, |_copied_bytes| {
        if stop.load(Ordering::Relaxed) {
            return Err(Code::Failed.error("the server is stopping"));
        }
        Ok(())
    })?;

    layers::inherit_first_write(host, merged.id(), run)
}

/// Puts `merged` in the place of `run`, if the disk still has that. The caller holds the disk's
/// edit lock. `origin` is where `merged` has been uploaded already.
fn replace_run(
    host: &Host,
    disk: RecordId,
    run: &[LayerId],
    merged: LayerId,
    origin: Option<&Origin>,
) -> Result<()> {
    let mut disk = host.catalog.reload(disk)?;
    let mut windows = disk.layers.windows(run.len());
    let Some(start) = windows.position(|window| window == run) else {
        return Err(Code::Busy.error("the layers were replaced while they were being merged"));
    };
    let positions = start..start + run.len();
    disk.shared_layers = disk.shared_layers.after_merge(positions.clone());
    disk.replace_layers(|layers| {
        layers.splice(positions, [merged]);
    });

    host.catalog.edit(|edit| {
        edit.update(&disk)?;
        origin.map_or(Ok(()), |origin| edit.add_origin(origin))
    })?;
    apply_record(host, &disk)
}
