//! Brings whole layers into the cache: for a pull, and for any job that needs a layer which was evicted or lost.

use std::slice;

use snapblk_cache::catalog::{Origin, Record, StoredLayer};
use snapblk_cache::host::root::Root;
use snapblk_cache::layer::{Layer, State};
use snapblk_cache::model::block::Block;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::{Code, Context, Result};

use super::download::{self, Download, Object};
use super::origins::{self, StoreGroup};
use super::work::Work;
use super::{eviction, identity, replace};
use crate::parallel;
use crate::store::Store;

/// Fetches those of the layers that are incomplete or damaged on this host, each from one of its origins.
pub fn fetch_missing(work: &mut Work<'_>, layers: &[LayerId]) -> Result<()> {
    let mut missing = Vec::new();
    for &id in layers {
        let is_here = lock_and_check(work, id, None)?;
        if !is_here {
            missing.push(id);
        }
    }

    let chosen = origins::choose(work, &missing)?;
    for StoreGroup { address, objects } in origins::by_store(chosen) {
        let store = work.stores.at(&address)?;
        match fetch_objects(work, &*store, &objects, None) {
            Ok(_) => {}
            Err(error) if error.code == Code::Corrupt => {
                for object in &objects {
                    fetch_from_any_origin(work, object.id)?;
                }
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Tries each origin of a layer in turn. Each try goes on from what the last one has brought.
fn fetch_from_any_origin(work: &mut Work<'_>, id: LayerId) -> Result<()> {
    let mut outcome = Ok(());
    for origin in origins::all(work, id)? {
        let store = work.stores.at(&origin.store)?;
        match fetch_objects(work, &*store, slice::from_ref(&origin.object), None) {
            Ok(_) => return Ok(()),
            Err(error) => outcome = Err(identity::explain(&work.catalog, &*store, error)),
        }
    }
    outcome
}

/// Keeps a layer from eviction until the job ends, and returns whether all of it is on this host.
///
/// `new_origin` is a copy that the catalog may not know of yet, from which the layer can be repaired.
pub fn lock_and_check(
    work: &mut Work<'_>,
    id: LayerId,
    new_origin: Option<Origin>,
) -> Result<bool> {
    let layer = Layer::open(work.catalog.root(), id)?;
    let is_overlay = layer.state() == State::Open;
    let is_here = if is_overlay {
        true
    } else {
        match replace::open_repaired(work, &layer, new_origin)? {
            Some(contents) => contents.is_complete()?,
            None => false,
        }
    };
    layer.touch();
    work.locked_layers.push(layer);
    Ok(is_here)
}

/// Downloads some objects into their layers, and returns how many bytes that took. `record` is as for [`begin_all`].
///
/// After a failure, what has arrived is kept for the next try, unless the objects cannot be used or the disk is full.
pub fn fetch_objects(
    work: &mut Work<'_>,
    store: &dyn Store,
    objects: &[StoredLayer],
    record: Option<&Record>,
) -> Result<u64> {
    let result = download_objects(work, store, objects, record);
    if let Err(error) = &result
        && let Code::Corrupt | Code::NoSpace | Code::Unsupported = error.code
    {
        work.layers_to_sweep
            .extend(objects.iter().map(|object| object.id));
    }
    result
}

fn download_objects(
    work: &mut Work<'_>,
    store: &dyn Store,
    objects: &[StoredLayer],
    record: Option<&Record>,
) -> Result<u64> {
    let downloads = begin_all(work.catalog.root(), store, objects, record)?;

    let mut incoming_bytes = 0;
    for download in &downloads {
        incoming_bytes += download.fill.arrivals().missing_bytes()?;
    }
    if incoming_bytes > 0 {
        // The user has asked for these layers, so they are fetched even if they do not fit the budget.
        let _fits = eviction::make_room(&work.catalog, &work.stores, incoming_bytes)?;
    }

    let frame_bytes = download::download(&downloads, work.progress)?;
    for download in downloads {
        work.unsealed_fills.push(download.fill);
    }

    let index_bytes: u64 = objects.iter().map(|object| object.index_bytes).sum();
    Ok(frame_bytes + index_bytes)
}

/// Gets the indexes of some objects, and starts a fill for each whose layer is not sealed by then.
///
/// With `record`, it refuses an object that has blocks beyond the end of its part of that record.
pub fn begin_all<'a>(
    root: &Root,
    store: &'a dyn Store,
    objects: &'a [StoredLayer],
    record: Option<&Record>,
) -> Result<Vec<Download<'a>>> {
    let downloads = parallel::map_requests(objects, |stored| begin(root, store, stored, record))?;
    Ok(downloads.into_iter().flatten().collect())
}

/// Returns `None` if the layer is sealed already.
fn begin<'a>(
    root: &Root,
    store: &'a dyn Store,
    stored: &'a StoredLayer,
    record: Option<&Record>,
) -> Result<Option<Download<'a>>> {
    let layer = Layer::open(root, stored.id)?;
    let object = Object::Stored(store, &stored.key);
    let index = download::index_of(store, stored, Some(&layer))?;

    if let Some(record) = record
        && index.extents.end() > Block::at_or_after(record.size_of_part_with(stored.id))
    {
        let error = Code::Corrupt.error("it belongs to a larger disk than the manifest describes");
        return Err(error).context(|| object.cannot_read());
    }

    let Some(fill) = download::begin(layer, &index)? else {
        return Ok(None);
    };
    Ok(Some(Download {
        object,
        index,
        fill,
    }))
}
