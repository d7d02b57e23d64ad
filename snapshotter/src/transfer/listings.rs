//! Shares the listings of imported layers through the store, so that other hosts need not fetch what those hold.
//!
//! A listing only saves work, so a failure to write one fails nothing.

use snapblk_cache::Result;
use snapblk_cache::catalog::Record;
use snapblk_cache::host::root::Root;
use snapblk_cache::layer::Layer;
use snapblk_cache::model::id::{ImportKey, LayerId};

use super::derived;
use crate::parallel;
use crate::repository::listing;
use crate::store::{Store, keys};

/// The longest listing, as it is stored.
pub const MAX_STORED_BYTES: u64 = 64 << 20;

/// How many listings of one step are tried. Hosts with different donors make different ones.
const MAX_VARIANTS: usize = 4;

/// Gives the store the listings that it lacks of a snapshot's image.
pub fn offer(root: &Root, store: &dyn Store, snapshot: &Record) {
    let image_layers: Vec<LayerId> = snapshot
        .layers
        .iter()
        .copied()
        .take(snapshot.shared_layers.image)
        .collect();
    if let Err(error) = parallel::map_requests(&image_layers, |&id| offer_layer(root, store, id)) {
        tracing::warn!("other hosts will not share this image's layers when they import: {error}");
    }
}

fn offer_layer(root: &Root, store: &dyn Store, id: LayerId) -> Result<()> {
    // No other host would accept a layer whose ID it cannot check.
    let (Some(layer), Some(_)) = (Layer::open_sealed(root, id)?, derived::digest_of(root, id)?)
    else {
        return Ok(());
    };
    for step in layer.listing_keys()? {
        let key = keys::listing(step, id);
        if let Some(bytes) = layer.read_listing(step)
            && store.length(&key)? != Some(bytes.len() as u64)
        {
            store.put(&key, &bytes)?;
        }
    }
    Ok(())
}

/// The layers for which the store has a listing of this step.
pub fn layers_of(store: &dyn Store, step: ImportKey) -> Result<Vec<LayerId>> {
    let listed = listing::first(store, &keys::listings(step), MAX_VARIANTS)?;
    Ok(listed
        .iter()
        .filter_map(|object| keys::parse_listing(&object.key))
        .collect())
}

/// Reads a listing from the store, and checks nothing.
pub fn get(store: &dyn Store, step: ImportKey, layer: LayerId) -> Result<Option<Vec<u8>>> {
    store.get(&keys::listing(step, layer), MAX_STORED_BYTES)
}
