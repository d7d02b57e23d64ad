//! Origins: the objects that a layer can be fetched from. This records them, and chooses between them.
//!
//! The catalog remembers each origin for as long as it has the layer, so the object may be gone by now.

use snapblk_cache::Result;
use snapblk_cache::catalog::{Catalog, Edit, Entry, Origin, StoreAddress, StoredLayer};
use snapblk_cache::layer::Layer;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::space::safety::Safety;

use super::work::Work;
use crate::parallel;
use crate::repository::manifest::Manifest;
use crate::repository::objects;
use crate::store::{Store, Stores};

/// The origin that is this object in this store.
pub fn in_store(store: &dyn Store, object: &StoredLayer) -> Origin {
    Origin {
        store: store.address().clone(),
        object: object.clone(),
    }
}

/// Adds a generation to the catalog, with the origin of each of its layers.
pub fn record_generation(edit: &Edit<'_>, store: &dyn Store, manifest: &Manifest) -> Result<Entry> {
    let url = &store.address().url;
    let record = manifest.entry().record;
    let entry = edit.add_generation(url, &manifest.name, manifest.generation, &record)?;
    for object in manifest.layers() {
        edit.add_origin(&in_store(store, object))?;
    }
    Ok(entry)
}

/// Chooses an origin for each layer: the first that can be read, with the command's store first.
pub fn choose(work: &Work<'_>, layers: &[LayerId]) -> Result<Vec<Origin>> {
    let mut candidates = Vec::new();
    for &id in layers {
        candidates.push(all(work, id)?);
    }

    let stores = &work.stores;
    let chosen = parallel::map_requests(&candidates, |origins| {
        Ok(first_readable(stores, origins).clone())
    })?;

    for (choice, origins) in chosen.iter().zip(&candidates) {
        if *choice != origins[0] {
            // The daemon takes whichever origin comes first in a store, and adding one again puts it there.
            work.catalog.edit(|edit| edit.add_origin(choice))?;
        }
    }
    Ok(chosen)
}

/// If there is only one origin, or none can be read, this returns the first. The download then reports what is wrong.
fn first_readable<'a>(stores: &Stores, origins: &'a [Origin]) -> &'a Origin {
    if origins.len() > 1
        && let Some(readable) = origins.iter().find(|origin| is_readable(stores, origin))
    {
        return readable;
    }
    &origins[0]
}

fn is_readable(stores: &Stores, origin: &Origin) -> bool {
    let Ok(store) = stores.at(&origin.store) else {
        return false;
    };
    objects::is_readable(&*store, &origin.object).unwrap_or(false)
}

/// Every known origin of a layer, the likeliest first. Fails if there is none.
pub fn all(work: &Work<'_>, id: LayerId) -> Result<Vec<Origin>> {
    let origins = Safety::preferring(&work.catalog, id, &work.store_url)?.origins;
    if origins.is_empty() {
        return Err(Layer::open(work.catalog.root(), id)?.missing_error());
    }
    Ok(origins)
}

/// Some objects in one store.
pub struct StoreGroup {
    pub address: StoreAddress,
    pub objects: Vec<StoredLayer>,
}

/// Groups the objects of some origins by their stores.
pub fn by_store(origins: Vec<Origin>) -> Vec<StoreGroup> {
    let mut groups: Vec<StoreGroup> = Vec::new();
    for Origin { store, object } in origins {
        match groups.iter_mut().find(|group| group.address == store) {
            Some(group) => group.objects.push(object),
            None => groups.push(StoreGroup {
                address: store,
                objects: vec![object],
            }),
        }
    }
    groups
}

/// The stored copy to fetch frames from. One that a hold protects comes first, since only that is sure to stay there.
pub fn held_or_best(
    catalog: &Catalog,
    id: LayerId,
    preferred_store: &str,
) -> Result<Option<Origin>> {
    let holds = catalog.holds()?;
    let preferred_store = match holds.iter().find(|hold| hold.protects(id)) {
        Some(hold) => &hold.store.url,
        None => preferred_store,
    };
    let safety = Safety::preferring(catalog, id, preferred_store)?;
    Ok(safety.origins.into_iter().next())
}
