//! Sharing hints through the store. They only save time, so no failure here is anyone's.

use snapblk_cache::Result;
use snapblk_cache::catalog::Catalog;
use snapblk_cache::hints::{Hints, MAX_BYTES};
use snapblk_cache::id::RecordId;
use snapblk_cache::root::Root;

use crate::store::{Store, Stores, keys};

/// Takes the store's hints for a snapshot, if they are better than this host's.
pub fn fetch(root: &Root, store: &dyn Store, snapshot: RecordId) {
    let known = Hints::load(root, snapshot).unwrap_or_default();
    get(store, snapshot).filter(|hints| hints.improve_on(&known)).inspect(|hints| hints.save(root, snapshot));
}

/// Gives the store this host's hints for a snapshot, if they are better than its own.
pub fn offer(root: &Root, store: &dyn Store, snapshot: RecordId) {
    let Some(hints) = Hints::load(root, snapshot) else { return };
    if hints.improve_on(&get(store, snapshot).unwrap_or_default()) {
        let _ = store.put(&keys::hints(snapshot), &hints.encode());
    }
}

/// Offers them to the first store that is known to have the snapshot.
pub fn share(catalog: &Catalog, stores: &Stores, snapshot: RecordId) -> Result<()> {
    let (record, generations) = (catalog.reload(snapshot)?, catalog.generations(snapshot)?);
    if let Some((&layer, known)) = record.layers.last().zip(generations.first())
        && let Some(origin) = catalog.origins(layer, &known.store)?.first()
    {
        offer(catalog.root(), &*stores.at(&origin.store)?, snapshot);
    }
    Ok(())
}

fn get(store: &dyn Store, snapshot: RecordId) -> Option<Hints> {
    Hints::decode(&store.get(&keys::hints(snapshot), MAX_BYTES).ok()??)
}
