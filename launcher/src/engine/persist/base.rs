//! Finds out whether a persistent disk's base is safe in its store.

use snapblk_cache::catalog::{Entry, Record};
use snapblk_cache::model::name::Reference;
use snapblk_cache::model::persistence::{Persistence, PushState};
use snapblk_cache::space::safety::{Safety, Stored};
use snapblk_cache::{Result, layer};

use crate::engine::host::Host;
use crate::engine::lookup;

/// Whether a record is a persistent disk that must be pushed, supposing that nobody serves it.
pub fn owes_push(host: &Host, disk: &Record) -> Result<bool> {
    let Some(persistence) = host.catalog.persistence(disk.id)? else {
        return Ok(false);
    };
    match persistence.state {
        PushState::Owed => Ok(true),
        PushState::Clean => has_only_copy(host, disk, &persistence),
        PushState::Diverged => Ok(false),
    }
}

/// Whether the disk has the only copy of its base. That happens when it was created from a snapshot
/// which was never pushed, and which has since been removed.
pub fn has_only_copy(host: &Host, disk: &Record, persistence: &Persistence) -> Result<bool> {
    if persistence.snapshot.is_some() {
        return Ok(false);
    }

    let disk = host.catalog.reload(disk.id)?;
    for id in host.catalog.exclusive_layers(disk.id)? {
        if id == disk.overlay() {
            continue;
        }
        let has_data = layer::allocated_bytes(host.root(), id) > 0;
        if has_data && Safety::of(&host.catalog, id)?.stored == Stored::Nowhere {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The generation of the disk's own name that is its base, unless the store is known to have lost
/// it.
pub fn generation(host: &Host, disk: &Entry, persistence: &Persistence) -> Result<Option<Entry>> {
    let Some(snapshot) = persistence.snapshot else {
        return Ok(None);
    };
    let store = &persistence.store;
    let Some(number) = lookup::generation_of(host, snapshot, store, &disk.name)? else {
        return Ok(None);
    };
    let reference = Reference::Generation(disk.name.clone(), number);
    host.catalog.find(&reference, store)
}

/// Whether the store has a later generation of the base's name.
pub fn is_superseded(host: &Host, base: &Entry) -> Result<bool> {
    let newest = lookup::name_status(host, &base.name)?.newest;
    Ok(newest.is_some_and(|newest| newest.generation > base.generation))
}

/// Whether a disk that holds only this generation must be pushed all the same.
///
/// It must if another host has removed the name, or an object is damaged, since this host may then have the last copy.
/// It also must for new limits. But once a later generation has taken the base's place, it has nothing to add.
pub fn needs_push(host: &Host, disk: &Entry, base: &Entry) -> Result<bool> {
    let Some(newest) = lookup::name_status(host, &base.name)?.newest else {
        return Ok(true);
    };
    if newest.generation > base.generation {
        return Ok(false);
    }
    Ok(newest.record.id != base.record.id
        || has_lost_layer(host, &base.record)?
        || host.catalog.has_unpushed_limits(disk.record.id)?)
}

/// Whether this host knows that no store has one of a snapshot's layers.
fn has_lost_layer(host: &Host, snapshot: &Record) -> Result<bool> {
    for id in snapshot.all_layers() {
        if Safety::preferring(&host.catalog, id, &host.store)?.stored == Stored::Nowhere {
            return Ok(true);
        }
    }
    Ok(false)
}
