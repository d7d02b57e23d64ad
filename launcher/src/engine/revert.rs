//! Replaces a disk's contents with those of a snapshot, in one transaction.

use snapblk_backend::owner::control::{self, Access, OwnerConnection, Vacancy};
use snapblk_cache::Result;
use snapblk_cache::catalog::{Entry, Record};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::name::Name;
use snapblk_cache::model::persistence::{BaseGeneration, Event};
use snapblk_cache::model::shared_layers::SharedLayers;

use super::apply::{apply_record, check_is_of_this_release};
use super::host::Host;
use super::restore::{self, Base};
use super::{background, layers, lookup};

/// What a disk is to be put on.
pub struct Target<'a> {
    pub base: &'a Base,
    /// Whether the store has just said that the snapshot is the newest generation of its name.
    pub is_newest: bool,
    /// The disk gets this size if the snapshot is smaller.
    pub min_size_bytes: u64,
}

/// Keeps every VMM away from a disk until it is dropped.
enum VmmExclusion {
    /// Nobody serves the disk, and nobody can start to.
    Stopped { _writer_lock: Lock },
    /// The disk's server accepts no VMM. It reloads the disk's record when this is dropped.
    Served { _vacancy: Vacancy },
}

impl VmmExclusion {
    /// Fails if a VMM is attached.
    fn take(host: &Host, disk: RecordId) -> Result<Self> {
        loop {
            match control::reach(host.root(), disk)? {
                Access::Stopped(lock) => return Ok(Self::Stopped { _writer_lock: lock }),
                Access::Served(server) => {
                    // There is no answer if the server has just exited, so we then look again.
                    if let Some(vacancy) = server.keep_vacant()? {
                        return Ok(Self::Served { _vacancy: vacancy });
                    }
                }
            }
        }
    }
}

/// Puts a disk on `target`, unless `should_revert` says not to. Returns the disk as it then is.
///
/// `should_revert` is called once no VMM can attach. It is given the disk's current record, and
/// whether the disk is stopped.
pub fn revert_if(
    host: &Host,
    disk: Entry,
    target: &Target<'_>,
    should_revert: impl FnOnce(&Record, bool) -> Result<bool>,
) -> Result<Entry> {
    let id = disk.record.id;
    let snapshot = &target.base.entry.record;
    // A server must be able to open the new stack, or it would go on serving the old one.
    restore::make_servable(host, snapshot)?;

    let _editing = Lock::edit(host.root(), id)?;
    let old = host.catalog.reload(id)?;
    host.catalog.check_overlay(&old)?;
    if snapshot.required_feature().is_some()
        && let Some(server) = OwnerConnection::connect(host.root(), id)?
    {
        check_is_of_this_release(server)?;
    }
    let exclusion = VmmExclusion::take(host, id)?;
    let is_stopped = matches!(exclusion, VmmExclusion::Stopped { .. });
    if !should_revert(&old, is_stopped)? {
        return Ok(Entry {
            record: old,
            ..disk
        });
    }

    let mut new = reverted_record(&old, target);
    layers::with_new_overlay(host, &mut new, |edit, new| {
        // If the snapshot still exists, nobody has deleted its layers.
        host.catalog.reload(snapshot.id)?;
        edit.update(new)?;
        let Some(event) = persistence_event(host, &disk.name, new, target, is_stopped)? else {
            return Ok(());
        };
        if let Event::CaughtUp { .. } = event
            && let Some(limits) = target.base.limits
        {
            edit.adopt_limits(id, limits)?;
        }
        edit.apply(id, event)
    })?;
    drop(exclusion);
    apply_record(host, &new)?;

    layers::delete_unused(host, &old.all_layers());
    target.base.count_hit_or_miss(host);
    background::release_holds(host);
    Ok(Entry {
        record: new,
        ..disk
    })
}

/// The disk's record with the snapshot's contents. It has no overlay yet.
fn reverted_record(disk: &Record, target: &Target<'_>) -> Record {
    let snapshot = &target.base.entry.record;
    let mut record = Record {
        size_bytes: snapshot.size_bytes.max(target.min_size_bytes),
        parent: Some(snapshot.id),
        layers: snapshot.layers.clone(),
        shared_layers: shared_layers_after(disk, target),
        vm: snapshot.vm.clone(),
        ..disk.clone()
    };
    record.details.image.clone_from(&snapshot.details.image);
    record
}

/// A disk that goes back to layers that it still has, or on to its name's newest generation, still owns its history.
/// On any other snapshot, it is a fork.
fn shared_layers_after(disk: &Record, target: &Target<'_>) -> SharedLayers {
    let snapshot = &target.base.entry.record;
    let is_own_checkpoint = disk.layers.starts_with(&snapshot.layers)
        && snapshot.layers.len() > disk.shared_layers.inherited;
    if is_own_checkpoint || target.is_newest {
        snapshot.shared_layers
    } else {
        snapshot.shared_layers.forked_at(snapshot.layers.len())
    }
}

/// What the revert means for the disk's persistence, if the disk is persistent.
///
/// On the newest generation of its own name, the disk has caught up. On any other snapshot, it has
/// changed, and owes a push.
fn persistence_event(
    host: &Host,
    name: &Name,
    reverted: &Record,
    target: &Target<'_>,
    is_stopped: bool,
) -> Result<Option<Event>> {
    let Some(persistence) = host.catalog.persistence(reverted.id)? else {
        return Ok(None);
    };
    let snapshot = &target.base.entry;
    let own_generation = lookup::generation_of(host, snapshot.record.id, &persistence.store, name)?;
    let mut generation = match own_generation {
        Some(generation) if target.is_newest => generation,
        _ => return Ok(Some(Event::Reverted)),
    };

    // The name may have used later numbers, for generations that have since been removed.
    if snapshot.name == *name {
        generation = generation.max(target.base.last_generation);
    }
    Ok(Some(Event::CaughtUp {
        base: BaseGeneration {
            generation,
            snapshot: snapshot.record.id,
            fingerprint: reverted.fingerprint(),
        },
        is_at_rest: is_stopped,
    }))
}
