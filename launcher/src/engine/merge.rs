//! Shortens a disk's stack, served or not, by merging a run of neighbouring layers into one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use snapblk_cache::catalog::Record;
use snapblk_cache::host::lock::Lock;
use snapblk_cache::layer::merge::{self, WANTED_LAYERS};
use snapblk_cache::layer::stack::Stack;
use snapblk_cache::layer::{self, Layer, State};
use snapblk_cache::model::id::{LayerId, RecordId};
use snapblk_cache::space::residency::Residency;
use snapblk_cache::space::safety;
use snapblk_cache::{Code, Result};
use snapblk_snapshotter::jobs::{BackgroundJob, FindLostFrames};

use super::apply::apply_record;
use super::host::{Host, HostConfig};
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

/// Merges all of a disk's own layers, if they hide more data than they show. So each byte that this
/// copies frees another. The caller holds the disk's edit lock, and has sealed those layers.
pub fn compact(host: &Host, disk: &mut Record) -> Result<()> {
    let own_layers = disk.own_layers().to_vec();
    let Some(stack) = Stack::open_begun(host.root(), &own_layers)? else {
        return Ok(());
    };
    let is_mostly_dead = stack.hidden_bytes() > stack.data_bytes();
    drop(stack);
    if is_mostly_dead {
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
        replace_run(host, disk.id, run, merged.id())
    })?;
    layers::delete_unused(host, run);
    *disk = host.catalog.reload(disk.id)?;
    Ok(())
}

/// Merges runs until the disk has few enough layers, or nothing more can be merged.
fn shorten_in_background(
    host_config: &HostConfig,
    disk: RecordId,
    stop: &AtomicBool,
) -> Result<()> {
    let host = &host_config.open()?;
    loop {
        let record = host.catalog.reload(disk)?;
        let Some(run) = due_run(host, &record, 0) else {
            return Ok(());
        };

        layers::with_new_layer(host, |merged| {
            // The copy runs without the edit lock, so that snapshots can be taken meanwhile.
            copy_run(host, &run, merged, stop)?;
            let _editing = Lock::edit(host.root(), disk)?;
            replace_run(host, disk, &run, merged.id())
        })?;
        layers::delete_unused(host, &run);
    }
}

fn due_run(host: &Host, disk: &Record, added_layers: usize) -> Option<Vec<LayerId>> {
    let lowest = merge::lowest_to_merge(disk.layers.len() + added_layers, disk.shared_layers)?;
    choose_run(host, disk.layers.get(lowest..)?)
}

/// Chooses the run among some neighbouring layers that is the best one to merge, if there is any. An
/// overlay is left out.
pub fn choose_run(host: &Host, layers: &[LayerId]) -> Option<Vec<LayerId>> {
    let candidates: Vec<LayerId> = layers
        .iter()
        .copied()
        .take_while(|&id| layer::state(host.root(), id) != State::Open)
        .collect();

    let mut sizes = Vec::new();
    for &id in &candidates {
        let residency = Residency::of(&host.catalog, id, None).ok()?;
        sizes.push(residency.resident_bytes + residency.missing_bytes);
    }
    let run = merge::choose(&sizes)?;
    Some(candidates[run].to_vec())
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

    if let Some(time) = safety::oldest_unpushed_write(&host.catalog, run)? {
        layer::note_first_write(host.root(), merged.id(), time);
    }
    Ok(())
}

/// Puts `merged` in the place of `run`, if the disk still has that. The caller holds the disk's
/// edit lock.
fn replace_run(host: &Host, disk: RecordId, run: &[LayerId], merged: LayerId) -> Result<()> {
    let mut disk = host.catalog.reload(disk)?;
    let mut windows = disk.layers.windows(run.len());
    let Some(start) = windows.position(|window| window == run) else {
        return Err(Code::Busy.error("the disk was reverted while its layers were being merged"));
    };
    let positions = start..start + run.len();
    disk.shared_layers = disk.shared_layers.after_merge(positions.clone());
    disk.replace_layers(|layers| {
        layers.splice(positions, [merged]);
    });

    host.catalog.edit(|edit| edit.update(&disk))?;
    background::add(host, BackgroundJob::Hash(merged));
    apply_record(host, &disk)
}

/// Merges on a thread of a server, for as long as its disk has too many layers. Dropping this
/// stops the thread, and waits for it.
pub struct BackgroundMerger {
    host_config: HostConfig,
    disk: RecordId,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl BackgroundMerger {
    pub fn new(host: &Host, disk: RecordId) -> Self {
        Self {
            host_config: host.host_config(),
            disk,
            stop: Arc::default(),
            thread: None,
        }
    }

    /// Starts to merge, if a snapshot may have left the disk with too many layers.
    pub fn start_if_too_deep(&mut self, layer_count: usize) {
        if layer_count < WANTED_LAYERS || self.is_running() {
            return;
        }

        let host_config = self.host_config.clone();
        let disk = self.disk;
        let stop = Arc::clone(&self.stop);
        let spawned = thread::Builder::new().name("merge".into()).spawn(move || {
            if let Err(error) = shorten_in_background(&host_config, disk, &stop) {
                tracing::info!("layers were not merged: {error}");
            }
        });
        // If no thread can be started, the next snapshot tries again.
        self.thread = spawned.ok();
    }

    fn is_running(&self) -> bool {
        self.thread
            .as_ref()
            .is_some_and(|thread| !thread.is_finished())
    }
}

impl Drop for BackgroundMerger {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        if let Some(thread) = self.thread.take() {
            // The thread logs its own failures.
            let _ = thread.join();
        }
    }
}
