//! Pull: brings all of a generation into the cache, and fetches again the layers that were evicted or lost.

use snapblk_cache::catalog::{Edit, Entry, Origin, Record, StoredLayer};
use snapblk_cache::host::root::Root;
use snapblk_cache::layer::{Layer, State};
use snapblk_cache::model::block::Block;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::model::name::Reference;
use snapblk_cache::{Code, Context, Result};

use crate::jobs::Pulled;
use crate::parallel::{self, REQUEST_THREADS};
use crate::repository::manifest::Manifest;
use crate::repository::names;
use crate::store::Store;
use crate::transfer::download::{self, Download, Object};
use crate::transfer::identity;
use crate::transfer::work::Work;
use crate::transfer::{collision, eviction, origins, replace};

pub fn pull(work: &mut Work<'_>, reference: &Reference) -> Result<Pulled> {
    let store = &*work.store()?;
    let (manifest, _) =
        identity::confirm_beside(&work.catalog, store, || names::find(store, reference))?;
    collision::check(work, store, &manifest)?;
    let mut lacking = Vec::new();
    for object in manifest.layers() {
        let offered = Origin {
            store: store.address().clone(),
            object: object.clone(),
        };
        lacking.extend((!lock_and_check(work, object.id, Some(offered))?).then_some(object));
    }
    let downloaded_bytes = fetch(work, store, &lacking, Some(&manifest.entry().record));
    if downloaded_bytes
        .as_ref()
        .is_err_and(|error| error.code == Code::Corrupt)
    {
        // A pull writes no hold, so its objects may have gone with their name.
        names::find(
            store,
            &Reference::Generation(manifest.name.clone(), manifest.generation),
        )?;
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

/// Notes a generation, and where each of its layers lies.
pub fn remember(edit: &Edit<'_>, store: &dyn Store, manifest: &Manifest) -> Result<Entry> {
    let entry = edit.add_generation(
        &store.address().url,
        &manifest.name,
        manifest.generation,
        &manifest.entry().record,
    )?;
    for object in manifest.layers() {
        edit.add_origin(&Origin {
            store: store.address().clone(),
            object: object.clone(),
        })?;
    }
    Ok(entry)
}

/// Fetches those of the layers that are incomplete or damaged, each from where it came.
pub fn mend(work: &mut Work<'_>, ids: &[LayerId]) -> Result<()> {
    let mut lacking = Vec::new();
    for &id in ids {
        lacking.extend((!lock_and_check(work, id, None)?).then_some(id));
    }
    for (address, objects) in origins::by_store(origins::choose(work, &lacking)?) {
        match fetch(
            work,
            &*work.stores.at(&address)?,
            &Vec::from_iter(&objects),
            None,
        ) {
            Err(damage) if damage.code == Code::Corrupt => {
                objects
                    .iter()
                    .try_for_each(|object| fetch_from_any(work, object.id))?;
            }
            fetched => drop(fetched?),
        }
    }
    Ok(())
}

/// Tries each known copy of a layer in turn. Each goes on from what the last has brought.
fn fetch_from_any(work: &mut Work<'_>, id: LayerId) -> Result<()> {
    let mut result = Ok(());
    for Origin { store, object } in origins::all(work, id)? {
        result = fetch(work, &*work.stores.at(&store)?, &[&object], None).map(drop);
        if result.is_ok() {
            break;
        }
    }
    result
}

/// Keeps a layer from eviction until the job ends, and says whether it needs no download.
fn lock_and_check(work: &mut Work<'_>, id: LayerId, offered: Option<Origin>) -> Result<bool> {
    let layer = Layer::open(work.catalog.root(), id)?;
    let is_here = layer.state() == State::Open
        || replace::usable(work, &layer, offered)?
            .map_or(Ok(false), |contents| contents.is_complete())?;
    layer.touch();
    work.locked.push(layer);
    Ok(is_here)
}

/// Gets the indexes of some objects, and starts a fill for each whose layer is not sealed by then.
pub fn begin_all<'a>(
    root: &Root,
    store: &'a dyn Store,
    objects: &[&'a StoredLayer],
    of: Option<&Record>,
) -> Result<Vec<Download<'a>>> {
    let begun = parallel::map(REQUEST_THREADS, objects, |(): &mut (), &stored| {
        let (layer, object) = (
            Layer::open(root, stored.id)?,
            Object::Stored(store, &stored.key),
        );
        let index = download::index_of(store, stored, Some(&layer))?;
        if of.is_some_and(|record| {
            index.extents.end() > Block::at_or_after(record.size_with(stored.id))
        }) {
            let fault =
                Code::Corrupt.error("it belongs to a larger disk than the manifest describes");
            return Err(fault).context(|| object.doing());
        }
        Ok(download::begin(layer, &index)?.ok().map(|fill| Download {
            object,
            index,
            fill,
        }))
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
        let missing = downloads
            .iter()
            .map(|download| download.fill.arrivals().missing_bytes());
        // What was asked for by name is fetched even if it does not fit the budget.
        if let incoming @ 1.. = missing.sum::<std::io::Result<u64>>()? {
            eviction::make_room(&work.catalog, &work.stores, incoming)?;
        }
        let frame_bytes = download::download(&downloads, work.progress)?;
        work.unsynced
            .extend(downloads.into_iter().map(|download| download.fill));
        Result::Ok(frame_bytes + objects.iter().map(|object| object.index_bytes).sum::<u64>())
    };
    fetch().inspect_err(|error| {
        if matches!(
            error.code,
            Code::Corrupt | Code::NoSpace | Code::Unsupported
        ) {
            work.litter.extend(objects.iter().map(|object| object.id));
        }
    })
}
