//! Which store to fetch a layer from. The catalog remembers each copy for as long as it has the layer, so the
//! object may have gone since.

use snapblk_cache::Result;
use snapblk_cache::catalog::{Origin, StoreAddress, StoredLayer};
use snapblk_cache::layer::Layer;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::space::safety::Safety;

use crate::parallel::{self, REQUEST_THREADS};
use crate::repository::objects;
use crate::transfer::work::Work;

/// A copy of each layer. Where there is a choice, it is the first that can be read, with the command's store first.
pub fn choose(work: &Work<'_>, ids: &[LayerId]) -> Result<Vec<Origin>> {
    let known = ids
        .iter()
        .map(|&id| all(work, id))
        .collect::<Result<Vec<_>>>()?;
    let stores = &work.stores;
    let is_readable = |Origin { store, object }: &&Origin| {
        stores
            .at(store)
            .and_then(|store| objects::is_readable(&*store, object))
            .unwrap_or(false)
    };
    let chosen = parallel::map(REQUEST_THREADS, &known, |(): &mut (), origins| {
        Ok(origins
            .iter()
            .find(|origin| origins.len() == 1 || is_readable(origin))
            .unwrap_or(&origins[0])
            .clone())
    })?;
    for (origin, _) in chosen
        .iter()
        .zip(&known)
        .filter(|(origin, known)| **origin != known[0])
    {
        // The daemon takes whichever comes first in a store.
        work.catalog.edit(|edit| edit.add_origin(origin))?;
    }
    Ok(chosen)
}

/// Every known copy of a layer, the likeliest first. Fails if there is none.
pub fn all(work: &Work<'_>, id: LayerId) -> Result<Vec<Origin>> {
    let origins = Safety::preferring(&work.catalog, id, &work.store_url)?.origins;
    if origins.is_empty() {
        Err(Layer::open(work.catalog.root(), id)?.lost())
    } else {
        Ok(origins)
    }
}

/// Groups objects by their stores.
pub fn by_store(origins: Vec<Origin>) -> Vec<(StoreAddress, Vec<StoredLayer>)> {
    let mut groups = Vec::<(StoreAddress, Vec<_>)>::new();
    for Origin { store, object } in origins {
        match groups.iter_mut().find(|group| group.0 == store) {
            Some(group) => group.1.push(object),
            None => groups.push((store, vec![object])),
        }
    }
    groups
}
