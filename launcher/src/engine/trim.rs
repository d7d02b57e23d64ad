//! Leaves the blocks that ext4 has freed out of a disk's fixed layers, whether or not the disk is being served.

use snapblk_cache::catalog::Record;
use snapblk_cache::model::limits::MAX_LAYERS;
use snapblk_cache::{Code, Result};
use snapblk_snapshotter::jobs::{self, BackgroundJob, Trimmed};

use super::apply::apply_record;
use super::host::Host;
use super::{background, layers, snapshotter, stack};

/// Trims a disk that has just been sealed. The caller holds its edit lock.
///
/// A snapshot or a push is worth more than its trim, so a trim that cannot be made is only reported.
pub fn trim(host: &Host, disk: &mut Record) -> Result<Trimmed> {
    match try_trim(host, disk) {
        Ok(trimmed) => Ok(trimmed),
        Err(error) => {
            // The record may have changed before the failure.
            *disk = host.catalog.reload(disk.id)?;
            Ok(Trimmed {
                trimmed_bytes: 0,
                skipped: Some(error.message),
            })
        }
    }
}

fn try_trim(host: &Host, disk: &mut Record) -> Result<Trimmed> {
    check_may_trim(host, disk)?;

    let (made, layer_lock) = snapshotter::run_locking(host, jobs::Trim { disk: disk.clone() })?;
    let Some(new_layer) = made.layer else {
        return Ok(made.trimmed);
    };
    let end = disk.fixed_layers().len();
    let positions = end - made.replaced_layers..end;
    let replaced = disk.layers[positions.clone()].to_vec();
    layers::inherit_first_write(host, new_layer, &replaced)?;
    disk.replace_layers(|layers| {
        layers.splice(positions, [new_layer]);
    });

    let recorded = if disk.layers.len() > MAX_LAYERS {
        Err(Code::Busy.error("the disk's stack is full; trim it with the next snapshot"))
    } else {
        host.catalog.edit(|edit| edit.update(disk))
    };
    drop(layer_lock);
    if let Err(error) = recorded {
        layers::delete_unused(host, &[new_layer]);
        return Err(error);
    }

    background::add(host, BackgroundJob::Hash(new_layer));
    // A server that stays on the old layers serves the same files, and switches at its next reload.
    if apply_record(host, disk).is_ok() {
        layers::delete_unused(host, &replaced);
    }
    Ok(made.trimmed)
}

fn check_may_trim(host: &Host, disk: &Record) -> Result<()> {
    if let Some(reason) = layers::why_ids_must_stay(host, disk)? {
        return Err(Code::Busy.error(reason));
    }

    // A guest that has just mounted or thawed could have its new data in the snapshot, and not its superblock.
    if stack::is_mounted_with_writeback(host, disk)? {
        return Err(
            Code::Busy.error("it is mounted with --cache writeback, which reorders its writes")
        );
    }
    Ok(())
}
