//! Shares hints through the store: the blocks that a snapshot's guests read first, which a lazy restore fetches early.
//!
//! Hints only save time, so a failure to read or write them fails nothing.

use snapblk_cache::Result;
use snapblk_cache::catalog::{Catalog, Kind, Part, Record};
use snapblk_cache::host::root::Root;
use snapblk_cache::layer::hints::{Hints, MAX_BYTES, RecordPart};
use snapblk_cache::model::id::RecordId;

use crate::parallel;
use crate::store::{Store, Stores, keys};

/// Takes the store's hints for a snapshot, or for the one that a disk continues, where they are better than this host's.
pub fn fetch(root: &Root, store: &dyn Store, record: &Record) {
    for_each_part(record, |record_part| {
        let local = Hints::load(root, record_part).unwrap_or_default();
        if let Some(stored) = get(store, record_part)
            && stored.improve_on(&local)
        {
            stored.save(root, record_part);
        }
    });
}

/// Gives the store this host's hints for a snapshot, where they are better than the store's.
pub fn offer(root: &Root, store: &dyn Store, snapshot: &Record) {
    for_each_part(snapshot, |record_part| {
        let Some(local) = Hints::load(root, record_part) else {
            return;
        };
        let stored = get(store, record_part).unwrap_or_default();
        if local.improve_on(&stored) {
            // Other hosts only start more slowly without them.
            let _ = store.put(&keys::hints(record_part), &local.encode());
        }
    });
}

/// Like [`offer`], for a snapshot that is too new for the store to have any.
pub fn put(root: &Root, store: &dyn Store, snapshot: &Record) {
    for_each_part(snapshot, |record_part| {
        if let Some(local) = Hints::load(root, record_part) {
            let _ = store.put(&keys::hints(record_part), &local.encode());
        }
    });
}

/// Offers this host's hints for a snapshot to the first store that is known to have it.
pub fn share(catalog: &Catalog, stores: &Stores, snapshot: RecordId) -> Result<()> {
    let record = catalog.reload(snapshot)?;
    let generations = catalog.generations(snapshot)?;

    // A generation has only the store's URL. The origin of one of its layers has the whole address.
    if let Some(generation) = generations.first()
        && let Some(&layer) = record.all_layers().last()
        && let Some(origin) = catalog.origins(layer, &generation.store)?.first()
    {
        let store = stores.at(&origin.store)?;
        offer(catalog.root(), &*store, &record);
    }
    Ok(())
}

/// Runs `action` for the snapshot's disk, and at the same time for its memory, if it has any.
fn for_each_part(record: &Record, action: impl Fn(RecordPart) + Sync) {
    let snapshot = match record.kind {
        Kind::Disk => record.parent,
        Kind::Snapshot => Some(record.id),
    };
    let Some(snapshot) = snapshot else {
        return;
    };

    let on_disk = || action(RecordPart::from(snapshot));
    let on_memory = || {
        if record.vm.is_some() {
            action(RecordPart(snapshot, Part::Memory));
        }
    };
    parallel::join(on_disk, on_memory);
}

/// The store's hints, unless they are missing, damaged or out of reach.
fn get(store: &dyn Store, record_part: RecordPart) -> Option<Hints> {
    let Ok(Some(bytes)) = store.get(&keys::hints(record_part), MAX_BYTES) else {
        return None;
    };
    Hints::decode(&bytes)
}
