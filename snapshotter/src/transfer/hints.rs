//! Sharing hints through the store. They only save time, so no failure here is anyone's.

use snapblk_cache::Result;
use snapblk_cache::catalog::{Catalog, Kind, Part, Record};
use snapblk_cache::host::root::Root;
use snapblk_cache::layer::hints::{Hints, MAX_BYTES, Subject};
use snapblk_cache::model::id::RecordId;

use crate::parallel;
use crate::store::{Store, Stores, keys};

/// Takes the store's hints for a snapshot, or for the one that a disk continues, where they beat this host's.
pub fn fetch(root: &Root, store: &dyn Store, record: &Record) {
    each_subject(record, |subject| {
        let known = Hints::load(root, subject).unwrap_or_default();
        get(store, subject)
            .filter(|hints| hints.improve_on(&known))
            .inspect(|hints| hints.save(root, subject));
    });
}

/// Gives the store this host's hints for a snapshot, where they beat its own.
pub fn offer(root: &Root, store: &dyn Store, snapshot: &Record) {
    each_subject(snapshot, |subject| {
        if let Some(hints) = Hints::load(root, subject)
            && hints.improve_on(&get(store, subject).unwrap_or_default())
        {
            let _ = store.put(&keys::hints(subject), &hints.encode());
        }
    });
}

/// Offers them to the first store that is known to have the snapshot.
pub fn share(catalog: &Catalog, stores: &Stores, snapshot: RecordId) -> Result<()> {
    let (record, generations) = (catalog.reload(snapshot)?, catalog.generations(snapshot)?);
    if let Some((&layer, known)) = record.all_layers().last().zip(generations.first())
        && let Some(origin) = catalog.origins(layer, &known.store)?.first()
    {
        offer(catalog.root(), &*stores.at(&origin.store)?, &record);
    }
    Ok(())
}

fn each_subject(record: &Record, act: impl Fn(Subject) + Sync) {
    let Some(id) = (if record.kind == Kind::Disk {
        record.parent
    } else {
        Some(record.id)
    }) else {
        return;
    };
    parallel::join(
        || act(id.into()),
        || {
            record
                .vm
                .iter()
                .for_each(|_| act(Subject(id, Part::Memory)))
        },
    );
}

fn get(store: &dyn Store, subject: Subject) -> Option<Hints> {
    Hints::decode(&store.get(&keys::hints(subject), MAX_BYTES).ok()??)
}
