//! Finds out whether a persistent disk's base is safe in its store.

use snapblk_cache::catalog::{Entry, Record};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::model::persistence::{Persistence, PushState};
use snapblk_cache::space::safety::{Safety, Stored};
use snapblk_cache::{Result, layer};

use crate::engine::host::Host;
use crate::engine::{lookup, stack};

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

/// Where there is another copy of all that a disk holds.
pub enum SafeCopy {
    /// It is this generation of the disk's own name.
    Generation(Box<Entry>),
    /// It was that, but only the store can tell whether it will do.
    InDoubt,
    /// It is what the disk was created from, or what was saved of it after it had diverged.
    Elsewhere,
}

/// Finds a copy of what a served disk holds right now, by what this host knows. This neither seals nor asks the store.
pub fn find_safe_copy(
    host: &Host,
    disk: &Entry,
    persistence: &Persistence,
) -> Result<Option<SafeCopy>> {
    let id = disk.record.id;
    let _editing = Lock::edit(host.root(), id)?;
    let record = host.catalog.reload(id)?;
    if !stack::is_unwritten_now(host, &record)? {
        return Ok(None);
    }

    let fingerprint = record.fingerprint();
    if let Some(name) = &persistence.saved_as {
        let saved = newest_known(host, name)?;
        let is_saved = saved.is_some_and(|saved| saved.record.fingerprint() == fingerprint);
        return Ok(is_saved.then_some(SafeCopy::Elsewhere));
    }
    if !persistence.is_base(&fingerprint) {
        return Ok(None);
    }
    let Some(base) = generation(host, disk, persistence)? else {
        let is_new = persistence.snapshot.is_none();
        let is_safe = is_new && !has_only_copy(host, &record, persistence)?;
        return Ok(is_safe.then_some(SafeCopy::Elsewhere));
    };
    // Any host's `gc` may have removed a generation that has expired.
    if base.record.has_expired() || is_lacking(host, disk, &base)? {
        return Ok(Some(SafeCopy::InDoubt));
    }
    Ok(Some(SafeCopy::Generation(Box::new(base))))
}

fn newest_known(host: &Host, name: &Name) -> Result<Option<Entry>> {
    let numbers = host.catalog.generations_of_name(&host.store, name)?;
    let Some(number) = numbers.into_iter().max() else {
        return Ok(None);
    };
    let reference = Reference::Generation(name.clone(), number);
    host.catalog.find(&reference, &host.store)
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
    Ok(newest.record.id != base.record.id || is_lacking(host, disk, base)?)
}

/// Whether this host knows that the base lacks a layer, or the disk's present limits.
fn is_lacking(host: &Host, disk: &Entry, base: &Entry) -> Result<bool> {
    Ok(has_lost_layer(host, &base.record)? || host.catalog.has_unpushed_limits(disk.record.id)?)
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
