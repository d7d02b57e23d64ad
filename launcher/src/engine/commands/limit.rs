//! `limit`: shows or sets a disk's limits, whether or not it is being served.

use snapblk_cache::catalog::{Entry, Kind, Limits};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::model::name::Reference;
use snapblk_cache::{Context, Result};

use crate::engine::apply::apply_record;
use crate::engine::host::Host;

#[derive(Debug)]
pub struct Limited {
    pub entry: Entry,
    pub limits: Limits,
}

/// In `changes`, `None` leaves a limit as it is, and zero takes it away.
pub fn limit(host: &Host, disk: &Reference, changes: Limits) -> Result<Limited> {
    try_limit(host, disk, changes).context(|| format!("cannot limit \"{disk}\""))
}

fn try_limit(host: &Host, disk: &Reference, changes: Limits) -> Result<Limited> {
    let entry = host.get(disk, Kind::Disk)?;
    let id = entry.record.id;
    let _editing = Lock::edit(host.root(), id)?;

    let old = host.catalog.limits(id)?;
    let limits = Limits {
        requests_per_second: changed(old.requests_per_second, changes.requests_per_second),
        bytes_per_second: changed(old.bytes_per_second, changes.bytes_per_second),
        max_overlay_bytes: changed(old.max_overlay_bytes, changes.max_overlay_bytes),
    };
    if changes != Limits::default() {
        host.catalog.edit(|edit| edit.set_limits(id, limits))?;
        let record = host.catalog.reload(id)?;
        apply_record(host, &record)?;
    }
    Ok(Limited { entry, limits })
}

fn changed(old: Option<u64>, change: Option<u64>) -> Option<u64> {
    change.or(old).filter(|&limit| limit > 0)
}
