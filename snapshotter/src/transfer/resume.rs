//! Makes a disk or a snapshot that this host knows ready to be served, when some of its layers are only in a store.

use std::os::fd::AsFd;

use snapblk_cache::catalog::{Catalog, Kind, Record, StoreAddress, StoredLayer};
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::name::Reference;
use snapblk_cache::space::residency;
use snapblk_cache::{Code, Result};

use super::origins::{self, StoreGroup};
use super::work::Work;
use super::{hints, hold, identity, lazy};
use crate::parallel;
use crate::repository::manifest::Manifest;
use crate::repository::names::{self, GenerationRef, Slot};
use crate::store::Store;

/// Writes the holds and begins the fills that a record's layers need.
///
/// A snapshot that is only a copy of a store's must still be in that store. A disk has data of its own, so it goes on
/// even without a hold. So does a snapshot that lacks only frames which it hides.
pub fn resume(work: &mut Work<'_>, record: &Record) -> Result<()> {
    let needs = lazy::lock_and_survey(work, &record.all_layers(), |_| None)?;

    let needs_store =
        record.kind == Kind::Snapshot && !residency::is_all_here(work.catalog.root(), record);
    let to_hold = origins::choose(work, &needs.hold)?;
    for StoreGroup { address, objects } in origins::by_store(to_hold) {
        if let Err(error) = hold_layers(work, record, &address, &objects, needs_store) {
            if needs_store {
                return Err(error);
            }
            tracing::warn!("going on without a hold, until the daemon can write one: {error}");
        }
    }

    let to_fill = origins::choose(work, &needs.fill)?;
    for StoreGroup { address, objects } in origins::by_store(to_fill) {
        let store = &*work.stores.at(&address)?;
        let root = work.catalog.root();
        let progress = work.progress;
        let (begun, ()) = parallel::join(
            || lazy::begin_fills(root, store, &objects, record, progress),
            || hints::fetch(root, store, record),
        );
        begun.map_err(|error| identity::explain(&work.catalog, store, error))?;
    }
    Ok(())
}

/// Writes a hold on some layers of a record, and then checks that the store still has the record's snapshot.
fn hold_layers(
    work: &mut Work<'_>,
    record: &Record,
    address: &StoreAddress,
    objects: &[StoredLayer],
    needs_store: bool,
) -> Result<()> {
    let store = &*work.stores.at(address)?;
    let url = &address.url;
    identity::confirm(&work.catalog, store)?;
    let layers = objects.iter().map(|object| object.id).collect();
    // A host that may not write to the store goes on without a hold.
    let hold = hold::write(&work.catalog, store, layers)?.ok();

    let snapshot = match record.kind {
        Kind::Disk => record.parent,
        Kind::Snapshot => Some(record.id),
    };
    let generations = match snapshot {
        Some(id) => known_generations(&work.catalog, id, url)?,
        None => Vec::new(),
    };
    let slots = parallel::map_requests(&generations, |generation| {
        names::slot(store, &generation.name, generation.number)
    })?;

    if let Some(manifest) = manifest_of(snapshot, &slots) {
        // The objects that it names are the ones that are sure to exist.
        work.catalog
            .edit(|edit| origins::record_generation(edit, store, manifest))?;
    } else if are_all_removed(&slots) {
        let outcome = if needs_store {
            forget_removed(&work.catalog, record.id, url, &generations)?;
            work.layers_to_sweep.extend(record.all_layers());
            Err(Code::NotFound.error(format!(
                "this host has only part of it, and it has been removed from {url}"
            )))
        } else {
            hold_what_is_left(work, store, objects)
        };
        if let Some(hold) = hold {
            hold.release(&work.catalog, store);
        }
        return outcome;
    }

    if let Some(hold) = hold {
        lazy::confirm_for_command(work, hold)?;
    }
    Ok(())
}

/// Some objects of a removed snapshot may have been collected already.
fn hold_what_is_left(
    work: &mut Work<'_>,
    store: &dyn Store,
    objects: &[StoredLayer],
) -> Result<()> {
    for lock in hold::keep_existing(&work.catalog, store, objects)?.unwrap_or_default() {
        work.pass_to_command(lock.as_fd())?;
    }
    Ok(())
}

/// The generations that this host knows a snapshot to be in the store at `url`.
fn known_generations(
    catalog: &Catalog,
    snapshot: RecordId,
    url: &str,
) -> Result<Vec<GenerationRef>> {
    let mut generations = Vec::new();
    for known in catalog.generations(snapshot)? {
        if known.store == url {
            generations.push(GenerationRef {
                name: known.name.parse()?,
                number: known.generation,
            });
        }
    }
    Ok(generations)
}

/// The first of the slots' manifests that is this snapshot's.
fn manifest_of(snapshot: Option<RecordId>, slots: &[Slot]) -> Option<&Manifest> {
    slots.iter().find_map(|slot| match slot {
        Slot::Live(manifest) if Some(manifest.id) == snapshot => Some(&**manifest),
        _ => None,
    })
}

/// Only a tombstone shows a removal. Where a manifest is merely missing, its objects may still be there.
fn are_all_removed(slots: &[Slot]) -> bool {
    !slots.is_empty() && slots.iter().all(|slot| matches!(slot, Slot::Removed))
}

/// Takes the removed generations of a snapshot out of the catalog.
fn forget_removed(
    catalog: &Catalog,
    snapshot: RecordId,
    url: &str,
    generations: &[GenerationRef],
) -> Result<()> {
    catalog.edit(|edit| {
        // A snapshot with a local name stays as it is, so that its owner hears why it no longer works.
        let entry = catalog.find(&Reference::Id(snapshot), "")?;
        let has_local_name = entry.is_some_and(|entry| entry.generation.is_none());
        if has_local_name {
            return Ok(());
        }
        for generation in generations {
            edit.forget_generation(url, &generation.name, generation.number)?;
        }
        Ok(())
    })
}
