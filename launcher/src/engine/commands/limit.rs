//! `limit`: shows or sets a disk's limits, whether or not it is being served.

use snapblk_backend::owner::control::OwnerConnection;
use snapblk_cache::catalog::{Entry, Kind, Limits, Record};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::model::name::Reference;
use snapblk_cache::model::persistence::{Event, PushState};
use snapblk_cache::{Context, Result};

use crate::engine::apply::{apply_record, check_is_of_this_release};
use crate::engine::host::Host;
use crate::engine::restore;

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
    let limits = old.changed_by(changes);
    if changes == Limits::default() {
        return Ok(Limited { entry, limits });
    }
    if changes.max_bytes.is_some_and(|bytes| bytes > 0)
        && let Some(server) = OwnerConnection::connect(host.root(), id)?
    {
        check_is_of_this_release(server)?;
    }

    host.catalog.edit(|edit| edit.set_limits(id, limits))?;
    let record = host.catalog.reload(id)?;
    apply_record(host, &record)?;
    if limits != old {
        owe_push(host, &record)?;
    }
    Ok(Limited { entry, limits })
}

/// Limits reach the next host with a generation, so a disk that is a copy of one now owes another.
fn owe_push(host: &Host, disk: &Record) -> Result<()> {
    let Some(persistence) = host.catalog.persistence(disk.id)? else {
        return Ok(());
    };
    if persistence.state != PushState::Clean || persistence.snapshot.is_none() {
        return Ok(());
    }
    host.catalog
        .edit(|edit| edit.apply(disk.id, Event::MayChange))?;
    // Such a disk needs a hold on what it lacks. If the store is away, `gc` writes that later.
    if let Err(error) = restore::make_servable(host, disk) {
        host.warn(error);
    }
    Ok(())
}
