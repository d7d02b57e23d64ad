//! Pull: brings all of a generation into the cache, and fetches again the layers that were evicted or lost.

use snapblk_cache::block::Block;
use snapblk_cache::catalog::{Edit, Entry, Origin, Record, StoredLayer};
use snapblk_cache::config::Config;
use snapblk_cache::id::LayerId;
use snapblk_cache::layer::{self, Contents, Layer, State};
use snapblk_cache::name::Reference;
use snapblk_cache::root::Root;
use snapblk_cache::{Code, Context, Result, evict};

use crate::download::{self, Download, Object};
use crate::job::Pulled;
use crate::manifest::Manifest;
use crate::parallel::{self, REQUEST_THREADS};
use crate::process::Work;
use crate::store::Store;
use crate::{names, origins};

pub fn pull(work: &mut Work<'_>, reference: &Reference) -> Result<Pulled> {
    let store = &*work.store()?;
    let (manifest, _) = names::find(store, reference)?;
    check_no_overlay(work.catalog.root(), &manifest)?;
    let mut lacking = Vec::new();
    for object in manifest.layers() {
        lacking.extend((!lock_and_check(work, object.id, true)?).then_some(object));
    }
    let downloaded_bytes = fetch(work, store, &lacking, Some(&manifest.entry().record));
    if downloaded_bytes.as_ref().is_err_and(|error| error.code == Code::Corrupt) {
        // A pull writes no hold, so its objects may have gone with their name.
        names::find(store, &Reference::Generation(manifest.name.clone(), manifest.generation))?;
    }
    let downloaded_bytes = downloaded_bytes?;
    work.progress.advance(0)?;
    let entry = work.catalog.edit(|edit| remember(edit, store, &manifest))?;
    Ok(Pulled {
        entry,
        store: store.address().url.clone(),
        downloaded_layers: lacking.len(),
        downloaded_bytes,
    })
}

/// Fails if a manifest names a layer that is being written here, and so cannot be the same.
pub fn check_no_overlay(root: &Root, manifest: &Manifest) -> Result<()> {
    let Some(layer) = manifest.layers().find(|layer| layer::state(root, layer.id) == State::Open) else {
        return Ok(());
    };
    Err(Code::Corrupt.error(format!(
        "its layer {} is a disk's overlay on this host; if this root is a copy of another host's, remove that disk",
        layer.id
    )))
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
    let mut lacking = Vec::new();
    for &id in ids {
        let can_refetch = origins::has_any(work, id)?;
        lacking.extend((!lock_and_check(work, id, can_refetch)?).then_some(id));
    }
    for (address, objects) in origins::by_store(origins::choose(work, &lacking)?) {
        fetch(work, &*work.stores.at(&address)?, &Vec::from_iter(&objects), None)?;
    }
    Ok(())
}

/// Keeps a layer from eviction until the job ends, and says whether it needs no download.
fn lock_and_check(work: &mut Work<'_>, id: LayerId, can_refetch: bool) -> Result<bool> {
    let layer = Layer::open(work.catalog.root(), id)?;
    let is_here = layer.state() == State::Open
        || usable(&layer, || Ok(can_refetch))?.map_or(Ok(false), |contents| contents.is_complete())?;
    layer.touch();
    work.locked.push(layer);
    Ok(is_here)
}

/// What a layer has, complete or not. A damaged copy of one that can be fetched again is thrown away.
pub fn usable(layer: &Layer, can_refetch: impl FnOnce() -> Result<bool>) -> Result<Option<Contents>> {
    match layer.begun() {
        Err(error) if error.code == Code::Corrupt && can_refetch()? => layer.discard().map(|()| None),
        other => other,
    }
}

/// Gets the indexes of some objects, and starts a fill for each whose layer is not sealed by then.
pub fn begin_all<'a>(
    root: &Root,
    store: &'a dyn Store,
    objects: &[&'a StoredLayer],
    of: Option<&Record>,
) -> Result<Vec<Download<'a>>> {
    let begun = parallel::map(REQUEST_THREADS, objects, |(): &mut (), &stored| {
        let (layer, object) = (Layer::open(root, stored.id)?, Object::Stored(store, &stored.key));
        let index = download::index_of(store, stored, Some(&layer))?;
        if of.is_some_and(|record| index.extents.end() > Block::at_or_after(record.size_with(stored.id))) {
            let fault = Code::Corrupt.error("it belongs to a larger disk than the manifest describes");
            return Err(fault).context(|| object.doing());
        }
        Ok(download::begin(layer, &index)?.ok().map(|fill| Download { object, index, fill }))
    })?;
    Ok(begun.into_iter().flatten().collect())
}

/// Returns the bytes downloaded.
///
/// After a failure, what has arrived is kept for the next try, unless the store is damaged or the disk full.
fn fetch(
    work: &mut Work<'_>,
    store: &dyn Store,
    objects: &[&StoredLayer],
    of: Option<&Record>,
) -> Result<u64> {
    let mut fetch = || {
        let downloads = begin_all(work.catalog.root(), store, objects, of)?;
        let missing = downloads.iter().map(|download| download.fill.arrivals().missing_bytes());
        let budget = Config::load(work.catalog.root())?.cache.max_bytes;
        // What was asked for by name is fetched even if it does not fit the budget.
        if let incoming @ 1.. = missing.sum::<std::io::Result<u64>>()? {
            evict::make_room(&work.catalog, budget, incoming)?;
        }
        let frame_bytes = download::download(&downloads, work.progress)?;
        work.unsynced.extend(downloads.into_iter().map(|download| download.fill));
        Result::Ok(frame_bytes + objects.iter().map(|object| object.index_bytes).sum::<u64>())
    };
    fetch().inspect_err(|error| {
        if matches!(error.code, Code::Corrupt | Code::NoSpace | Code::Unsupported) {
            work.litter.extend(objects.iter().map(|object| object.id));
        }
    })
}
