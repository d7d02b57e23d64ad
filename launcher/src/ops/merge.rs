//! Shortening a disk's stack, served or not, by merging neighbouring layers into one.

use snapblk_cache::Result;
use snapblk_cache::catalog::Record;
use snapblk_cache::id::LayerId;
use snapblk_cache::layer::{self, Layer};
use snapblk_cache::merge;

use super::{stack, transfer};
use crate::host::Host;

/// Merges one run of layers. The caller holds the disk's edit lock.
pub fn shorten_now(host: &Host, disk: &mut Record) -> Result<()> {
    stack::settle(host, disk)?;
    let Some(run) = choose(host, disk) else { return Ok(()) };
    let merged = copy(host, disk, &run)?;
    replace(host, disk, &run, merged)
}

/// The base is left out, since other disks share it, and so is the overlay.
fn choose(host: &Host, disk: &Record) -> Option<Vec<LayerId>> {
    let between = disk.layers.get(1..disk.layers.len() - 1)?;
    let sizes: Vec<u64> = between.iter().map(|&id| layer::allocated_bytes(host.root(), id)).collect();
    merge::choose(&sizes).map(|run| between[run].to_vec())
}

fn copy(host: &Host, disk: &Record, run: &[LayerId]) -> Result<Layer> {
    transfer::mend(host, &Record { layers: run.to_vec(), ..disk.clone() })?;
    merge::merge(host.root(), run, false, |_| Ok(()))
}

/// Puts the merged layer, which is durable, in the place of `run`, if the disk still has that.
fn replace(host: &Host, disk: &mut Record, run: &[LayerId], merged: Layer) -> Result<()> {
    if let Some(start) = disk.layers.windows(run.len()).position(|window| window == run) {
        disk.layers.splice(start..start + run.len(), [merged.id()]);
        host.catalog.edit(|edit| edit.update(disk))?;
        stack::settle(host, disk)?;
    }
    let litter = [run, &[merged.id()]].concat();
    drop(merged);
    stack::tidy(host, &litter);
    Ok(())
}
