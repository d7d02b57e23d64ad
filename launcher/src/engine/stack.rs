//! Changing a disk's stack, whether or not it is being served. The caller holds the disk's edit lock.

use snapblk_backend::owner::control::{self, Access};
use snapblk_cache::catalog::{Edit, Entry, Record};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::host::root::RunFile;
use snapblk_cache::layer::{self, Layer, State};
use snapblk_cache::model::id::{LayerId, RecordId};
use snapblk_cache::model::limits::MAX_LAYERS;
use snapblk_cache::space::{renewal, sweep};
use snapblk_cache::{Code, Result};
use snapblk_snapshotter::jobs::BackgroundJob;

use super::{merge, snapshotter};
use crate::engine::host::Host;

/// Has `fill` make a new layer and name it in a record. If that fails, the layer is deleted.
pub fn with_new_layer<T>(host: &Host, fill: impl FnOnce(&Layer) -> Result<T>) -> Result<T> {
    let layer = Layer::create(host.root())?;
    let (id, filled) = (layer.id(), fill(&layer));
    drop(layer);
    filled.inspect_err(|_| tidy(host, &[id]))
}

/// Puts a new, durable overlay on top of `disk`, and has `record` store that in one transaction.
pub fn with_new_overlay<T>(
    host: &Host,
    disk: &mut Record,
    record: impl FnOnce(&Edit<'_>, &Record) -> Result<T>,
) -> Result<T> {
    with_new_layer(host, |overlay| {
        overlay.start_overlay(disk.end())?;
        disk.layers.push(overlay.id());
        host.catalog.edit(|edit| record(edit, disk))
    })
}

/// Swaps in an empty overlay of `size_bytes`, and seals the old one. Then `finish` gets the disk and the
/// length of the blocks that the old overlay held, in the transaction that stores the disk's final record.
pub fn swap_overlay<T>(
    host: &Host,
    disk: &mut Record,
    size_bytes: u64,
    finish: impl FnOnce(&Edit<'_>, &mut Record, u64) -> Result<T>,
) -> Result<T> {
    prepare_to_seal(host, disk)?;
    if disk.layers.len() >= MAX_LAYERS {
        merge::shorten_now(host, disk)?;
    }
    disk.size_bytes = size_bytes;
    with_new_overlay(host, disk, |edit, disk| {
        edit.leave_journal_unsynced();
        edit.update(disk)
    })?;
    settle(host, disk)?;

    let swapped_out = disk.layers[disk.layers.len() - 2];
    let changed_bytes = Layer::open(host.root(), swapped_out)?
        .contents()?
        .extents
        .changed_bytes();
    let empty = if changed_bytes == 0 {
        take_out_empty_layers(host, disk)?
    } else {
        Vec::new()
    };
    let finished = host.catalog.edit(|edit| {
        finish(edit, disk, changed_bytes).and_then(|value| edit.update(disk).map(|()| value))
    })?;
    if changed_bytes > 0 {
        snapshotter::run_in_background(host, BackgroundJob::Hash(swapped_out));
    } else if settle(host, disk).is_ok() {
        tidy(host, &empty);
    }
    Ok(finished)
}

/// Takes out the empty layers just below a disk's overlay: the one that was swapped out, and any that killed commands
/// have left. They would deepen the stack, and make a disk that nobody has written look changed.
fn take_out_empty_layers(host: &Host, disk: &mut Record) -> Result<Vec<LayerId>> {
    let mut empty = Vec::new();
    while let [.., below, _overlay] = disk.layers[..] {
        let Some(layer) = Layer::open_sealed(host.root(), below)? else {
            break;
        };
        let is_empty = layer
            .extents()
            .is_ok_and(|extents| extents.changed_bytes() == 0);
        if !is_empty || !host.catalog.snapshots_with(below)?.is_empty() {
            break;
        }
        empty.push(disk.layers.remove(disk.layers.len() - 2));
    }
    Ok(empty)
}

/// Sees to it that no copy of this root can seal other blocks under the ID of one of the disk's overlays.
pub fn prepare_to_seal(host: &Host, disk: &mut Record) -> Result<()> {
    host.catalog.check_overlay(disk)?;
    if renewal::was_left_served(host.root(), disk.id)
        && let Some(_writer_lock) =
            Lock::try_take(&host.root().run_file(disk.id, RunFile::WriterLock))?
    {
        *disk = renewal::renew_stopped_disk(&host.catalog, disk.id)?;
    }
    Ok(())
}

/// Gives a disk's overlays new IDs before it is served, and returns its record.
pub fn prepare_to_write(host: &Host, id: RecordId) -> Result<Record> {
    // The server that is about to start will say that the disk is taken.
    let Access::Stopped(_writer_lock) = control::reach(host.root(), id)? else {
        return host.catalog.reload(id);
    };
    match renewal::before_serving(&host.catalog, id) {
        // Its guest may be the one to free some space.
        Err(error) if error.code == Code::NoSpace => {
            tracing::warn!(
                "the overlay of disk {id} keeps its ID, so do not push that disk from a copy of this root: {error}"
            );
            host.catalog.reload(id)
        }
        renewed => renewed,
    }
}

/// Seals what a disk holds now, and returns the length of the blocks that had changed.
pub fn cut(host: &Host, disk: &mut Record) -> Result<u64> {
    swap_overlay(host, disk, disk.size_bytes, |_, _, changed_bytes| {
        Ok(changed_bytes)
    })
}

/// Makes the stored record the one in force: a keeper turns to it, and every layer but the top is sealed.
///
/// The record is synced before this, and a layer is sealed only once its writer has confirmed the
/// swap. So a crash at any step leaves at worst an empty overlay on top, which is harmless.
pub fn settle(host: &Host, disk: &Record) -> Result<()> {
    loop {
        match control::reach(host.root(), disk.id)? {
            Access::Served(keeper) => {
                if keeper.reload()?.is_some() {
                    return Ok(());
                }
            }
            Access::Stopped(_writer_lock) => {
                // The record may be that of a command that was killed before it could sync it.
                host.catalog.sync()?;
                let below_top = disk.fixed_layers().iter();
                for &id in below_top.filter(|&&id| layer::has_overlay_map(host.root(), id)) {
                    let layer = Layer::open(host.root(), id)?;
                    if layer.state() == State::Open {
                        layer.seal_overlay()?
                    } else {
                        layer.finish_seal()?
                    }
                }
                return Ok(());
            }
        }
    }
}

/// A disk's record as it stands, without its VM unless that can be resumed. It takes the edit lock itself.
pub fn without_stale_vm(host: &Host, disk: Entry) -> Result<Entry> {
    if disk.record.vm.is_none() {
        return Ok(disk);
    }
    let _editing = Lock::edit(host.root(), disk.record.id)?;
    let record = host.catalog.reload(disk.record.id)?;
    let is_unwritten = loop {
        match control::reach(host.root(), record.id)? {
            Access::Stopped(_writer_lock) => break is_unwritten(host, &record)?,
            Access::Served(keeper) => match keeper.is_unwritten()? {
                Some(answer) => break answer,
                None => continue,
            },
        }
    };
    let vm = record.current_vm().filter(|_| is_unwritten).cloned();
    Ok(Entry {
        record: Record { vm, ..record },
        ..disk
    })
}

/// Whether a disk's overlay is empty. The caller holds its writer lock.
pub fn is_unwritten(host: &Host, disk: &Record) -> Result<bool> {
    Layer::open(host.root(), disk.overlay())?
        .open_overlay()?
        .is_unwritten()
}

/// Deletes those of the layers that nothing needs. What cannot be deleted now is left for `gc`.
pub fn tidy(host: &Host, layers: &[LayerId]) {
    let _ = sweep::sweep(host.root(), &host.catalog, layers);
}
