//! Pull: brings the layers of a generation into the cache, and fetches again those that were lost.

use std::sync::Arc;

use snapblk_cache::block::Block;
use snapblk_cache::catalog::{Edit, Entry, Origin, StoredLayer};
use snapblk_cache::id::LayerId;
use snapblk_cache::layer::{Fill, Layer, State};
use snapblk_cache::limits::MAX_DISK_BYTES;
use snapblk_cache::name::Reference;
use snapblk_cache::{Code, Context, Result};

use crate::download::{self, Download, Object};
use crate::job::Pulled;
use crate::manifest::{self, Manifest};
use crate::parallel::{self, REQUEST_THREADS};
use crate::process::Work;
use crate::store::{self, Store};

pub fn pull(work: &mut Work<'_>, reference: &Reference) -> Result<Pulled> {
    let store = store::open_current(work)?;
    let manifest = manifest::find(&*store, reference)?;
    // Those that are here stay locked until the record names them.
    let (mut here, mut lacking) = (Vec::new(), Vec::new());
    for object in manifest.layers() {
        let layer = Layer::open(work.catalog.root(), object.id)?;
        if is_usable(&layer, || true)? {
            here.push(layer);
        } else {
            lacking.push((layer, Arc::clone(&store), object.clone()));
        }
    }
    let downloaded_layers = lacking.len();
    let (downloaded_bytes, _locks) = fetch(work, lacking, manifest.entry().record.size_bytes)?;
    work.progress.advance(0)?;
    let entry = work.catalog.edit(|edit| remember(edit, &*store, &manifest))?;
    Ok(Pulled { entry, store: store.address().url.clone(), downloaded_layers, downloaded_bytes })
}

/// Notes a generation, and where each of its layers lies.
pub fn remember(edit: &Edit<'_>, store: &dyn Store, manifest: &Manifest) -> Result<Entry> {
    let entry = edit.add_generation(
        &store.address().url,
        &manifest.name,
        manifest.generation,
        &manifest.entry().record,
    )?;
    for object in manifest.layers() {
        edit.add_origin(&Origin { store: store.address().clone(), object: object.clone() })?;
    }
    Ok(entry)
}

/// Fetches those of the layers that are incomplete or damaged, each from where it came.
pub fn mend(work: &mut Work<'_>, ids: &[LayerId]) -> Result<()> {
    let (mut stores, mut lacking) = (Vec::<(_, Arc<dyn Store>)>::new(), Vec::new());
    for &id in ids {
        let layer = Layer::open(work.catalog.root(), id)?;
        let origin = work.catalog.origins(id, &work.store_url)?.into_iter().next();
        if layer.state() == State::Open || is_usable(&layer, || origin.is_some())? {
            continue;
        }
        let Origin { store: address, object } = origin.ok_or_else(|| layer.lost())?;
        let store = match stores.iter().find(|known| known.0 == address) {
            Some(known) => Arc::clone(&known.1),
            None => store::open(work, &address).inspect(|store| stores.push((address, Arc::clone(store))))?,
        };
        lacking.push((layer, store, object));
    }
    fetch(work, lacking, MAX_DISK_BYTES).map(drop)
}

/// A damaged copy of a layer that can be fetched again is thrown away.
fn is_usable(layer: &Layer, can_refetch: impl FnOnce() -> bool) -> Result<bool> {
    match layer.complete() {
        Err(error) if error.code == Code::Corrupt && can_refetch() => layer.discard().map(|()| false),
        other => other.map(|contents| contents.is_some()),
    }
}

/// Returns the bytes downloaded, and the locks of layers that another process finished meanwhile.
///
/// After a failure, what has arrived is kept for the next try, unless the store is damaged or the disk full.
fn fetch(
    work: &mut Work<'_>,
    mut lacking: Vec<(Layer, Arc<dyn Store>, StoredLayer)>,
    size_bytes: u64,
) -> Result<(u64, Vec<Layer>)> {
    // Fillers wait for each other, so all take their layers in the same order.
    lacking.sort_by_key(|(layer, ..)| layer.id());
    let (layers, places): (Vec<_>, Vec<_>) =
        lacking.into_iter().map(|(layer, store, object)| (layer, (store, object))).unzip();
    let ids: Vec<LayerId> = layers.iter().map(Layer::id).collect();
    let fetch = |work: &mut Work<'_>| {
        let indexes = parallel::map(REQUEST_THREADS, &places, |(): &mut (), (store, layer)| {
            let object = Object::Stored(&**store, &layer.key);
            let (index, hash) = object.index(layer.index_offset..layer.stored_bytes())?;
            let fault = if hash.to_hex().as_str() != layer.index_hash {
                "its index is not the one that the manifest names"
            } else if index.extents.end() > Block::at_or_after(size_bytes) {
                "it belongs to a larger disk than the manifest describes"
            } else {
                return Ok(index);
            };
            Err(Code::Corrupt.error(fault)).context(|| object.doing())
        })?;
        let (mut downloads, mut finished) = (Vec::new(), Vec::new());
        for ((layer, (store, object)), index) in layers.into_iter().zip(&places).zip(indexes) {
            match Fill::start(layer, &index.extents)? {
                Ok(fill) => {
                    downloads.push(Download { object: Object::Stored(&**store, &object.key), index, fill })
                }
                Err(sealed) => finished.push(sealed),
            }
        }
        let frame_bytes = download::download(&downloads, work.progress)?;
        work.unsynced.extend(downloads.into_iter().map(|download| download.fill));
        Result::Ok((frame_bytes + places.iter().map(|(_, object)| object.index_bytes).sum::<u64>(), finished))
    };
    fetch(work).inspect_err(|error| {
        work.litter.extend(
            ids.iter().filter(|_| matches!(error.code, Code::Corrupt | Code::NoSpace | Code::Unsupported)),
        )
    })
}
