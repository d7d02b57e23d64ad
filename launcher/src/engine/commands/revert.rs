//! `revert`: puts a disk back to a snapshot.

use snapblk_cache::catalog::{Entry, Kind};
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::{Context, Result};

use crate::engine::host::Host;
use crate::engine::lookup;
use crate::engine::restore::Base;
use crate::engine::revert::{Target, revert_if};

pub fn revert(host: &Host, disk: &Reference, snapshot: &Reference) -> Result<Entry> {
    try_revert(host, disk, snapshot).context(|| format!("cannot revert \"{disk}\""))
}

fn try_revert(host: &Host, disk: &Reference, snapshot: &Reference) -> Result<Entry> {
    let disk = host.get(disk, Kind::Disk)?;
    let base = Base::find(host, snapshot)?;
    let is_newest = matches!(snapshot, Reference::Latest(_))
        || is_newest_generation(host, &disk, base.entry.record.id)?;

    let target = Target {
        base: &base,
        is_newest,
        min_size_bytes: 0,
    };
    revert_if(host, disk, &target, |_record, _is_stopped| Ok(true))
}

/// Whether the disk is persistent, and its store says that `snapshot` is its newest generation.
fn is_newest_generation(host: &Host, disk: &Entry, snapshot: RecordId) -> Result<bool> {
    let Some(persistence) = host.catalog.persistence(disk.record.id)? else {
        return Ok(false);
    };
    if lookup::generation_of(host, snapshot, &persistence.store, &disk.name)?.is_none() {
        return Ok(false);
    }
    match newest_in(host, &persistence.store, &disk.name) {
        Ok(Some(newest)) => Ok(newest.record.id == snapshot),
        // A revert must work without the store. The disk then simply owes a push.
        Ok(None) | Err(_) => Ok(false),
    }
}

fn newest_in(host: &Host, store: &str, name: &Name) -> Result<Option<Entry>> {
    let host = host.at_store(store)?;
    Ok(lookup::name_status(&host, name)?.newest)
}
