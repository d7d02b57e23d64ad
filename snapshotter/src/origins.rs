//! Which store to fetch a layer from. The catalog remembers each copy for as long as it has the layer, so the
//! object may have gone since.

use snapblk_cache::Result;
use snapblk_cache::catalog::{Origin, StoreAddress, StoredLayer};
use snapblk_cache::id::LayerId;
use snapblk_cache::layer::Layer;

use crate::parallel::{self, REQUEST_THREADS};
use crate::process::Work;
use crate::upload;

/// A copy of each layer. Where there is a choice, it is the first that still exists, with the command's store first.
pub fn choose(work: &Work<'_>, ids: &[LayerId]) -> Result<Vec<Origin>> {
    let known = |&id: &LayerId| match work.catalog.origins(id, &work.store_url)? {
        none if none.is_empty() => Err(Layer::open(work.catalog.root(), id)?.lost()),
        origins => Ok(origins),
    };
    let (known, stores) = (ids.iter().map(known).collect::<Result<Vec<_>>>()?, &work.stores);
    let exists = |Origin { store, object }: &&Origin| {
        stores.at(store).and_then(|store| upload::exists(&*store, object)).unwrap_or(false)
    };
    parallel::map(REQUEST_THREADS, &known, |(): &mut (), origins| {
        Ok(origins.iter().find(|origin| origins.len() == 1 || exists(origin)).unwrap_or(&origins[0]).clone())
    })
}

/// Whether any store is known to have had the layer.
pub fn has_any(work: &Work<'_>, id: LayerId) -> Result<bool> {
    Ok(!work.catalog.origins(id, &work.store_url)?.is_empty())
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
