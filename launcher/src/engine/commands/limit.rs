//! `limit`: sets a disk's limits, served or not.

use snapblk_cache::catalog::{Entry, Kind, Limits};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::model::name::Reference;
use snapblk_cache::{Context, Result};

use crate::engine::host::Host;
use crate::engine::stack;

#[derive(Debug)]
pub struct Limited {
    pub entry: Entry,
    pub limits: Limits,
}

/// In `changes`, `None` leaves a limit as it is, and zero takes it away.
pub fn limit(host: &Host, disk: &Reference, changes: Limits) -> Result<Limited> {
    let limit = || {
        let entry = host.get(disk, Kind::Disk)?;
        let (id, _editing) = (entry.record.id, Lock::edit(host.root(), entry.record.id)?);
        let (old, change) = (host.catalog.limits(id)?, |new: Option<u64>, old| {
            new.or(old).filter(|&limit| limit > 0)
        });
        let limits = Limits {
            requests_per_second: change(changes.requests_per_second, old.requests_per_second),
            bytes_per_second: change(changes.bytes_per_second, old.bytes_per_second),
            max_overlay_bytes: change(changes.max_overlay_bytes, old.max_overlay_bytes),
        };
        if changes != Limits::default() {
            host.catalog.edit(|edit| edit.set_limits(id, limits))?;
            stack::settle(host, &host.catalog.reload(id)?)?;
        }
        Result::Ok(Limited { entry, limits })
    };
    limit().context(|| format!("cannot limit \"{disk}\""))
}
