//! Brings layers, or the frames of them that a job needs, into the cache.

use std::collections::BTreeSet;
use std::fs::File;
use std::slice;

use snapblk_cache::catalog::{Origin, Record, StoredLayer};
use snapblk_cache::host::root::Root;
use snapblk_cache::layer::stack::{FrameSets, Stack};
use snapblk_cache::layer::{Layer, State};
use snapblk_cache::model::block::{Block, Extent};
use snapblk_cache::model::extents::Extents;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::space::evict::{self, Evidence};
use snapblk_cache::{Code, Context, Result};

use super::download::{self, Download, Object};
use super::origins::{self, StoreGroup};
use super::work::Work;
use super::{eviction, identity, replace, verify};
use crate::store::Store;
use crate::{free_space, parallel};

/// Which frames of some layers to fetch.
#[derive(Clone, Copy)]
pub enum Wanted<'a> {
    /// All of them.
    Everything,
    /// Those that show in this stack.
    Shown(&'a [LayerId]),
    /// Those that hold these blocks of this stack.
    Blocks(&'a [LayerId], &'a [Extent]),
    /// Those that show in this record's disk, and all of its VM's.
    Record(&'a Record),
}

impl Wanted<'_> {
    /// Those that have not arrived. Each layer of the stack must be sealed or being filled.
    fn missing_frames(self, root: &Root, downloads: &[Download<'_>]) -> Result<FrameSets> {
        let open = |layers| {
            Stack::open_begun(root, layers)?
                .ok_or_else(|| Code::Busy.error("one of its layers is being replaced; try again"))
        };
        match self {
            Self::Everything => download::missing_frames(downloads),
            Self::Shown(layers) => open(layers)?.frames_to_fetch(),
            Self::Blocks(layers, extents) => open(layers)?.missing_frames(extents),
            Self::Record(record) => {
                let of_vm = record.vm_layers();
                let mut whole = download::missing_frames(downloads)?;
                whole.retain(|id, _| of_vm.contains(id));
                let mut frames = open(&record.layers)?.frames_to_fetch()?;
                frames.extend(whole);
                Ok(frames)
            }
        }
    }
}

/// Fetches all of those layers that are incomplete or damaged on this host.
pub fn fetch_missing(work: &mut Work<'_>, layers: &[LayerId]) -> Result<()> {
    fetch_wanted(work, layers, Wanted::Everything)
}

/// Opens a stack, after fetching these blocks of it. With `None`, it fetches every block that shows.
pub fn open_stack(
    work: &mut Work<'_>,
    layers: &[LayerId],
    extents: Option<&[Extent]>,
) -> Result<Stack> {
    let wanted = match extents {
        Some(extents) => Wanted::Blocks(layers, extents),
        None => Wanted::Shown(layers),
    };
    fetch_wanted(work, layers, wanted)?;
    let stack = Stack::open_begun(work.catalog.root(), layers)?;
    stack.ok_or_else(|| Code::Failed.error("one of its layers is still being written"))
}

/// Fetches the wanted frames that this host lacks, each from one of its layer's origins.
fn fetch_wanted(work: &mut Work<'_>, layers: &[LayerId], wanted: Wanted<'_>) -> Result<()> {
    let mut missing = Vec::new();
    for &id in layers {
        let is_here = lock_and_check(work, id, None)?;
        if !is_here {
            missing.push(id);
        }
    }
    if !matches!(wanted, Wanted::Everything) {
        // Only the extent lists of all the layers can tell which frames are needed.
        begin_lacking(work, &missing)?;
        let frames = wanted.missing_frames(work.catalog.root(), &[])?;
        missing.retain(|id| frames.contains_key(id));
    }

    let chosen = origins::choose(work, &missing)?;
    for StoreGroup { address, objects } in origins::by_store(chosen) {
        let store = work.stores.at(&address)?;
        match fetch_objects(work, &*store, &objects, wanted) {
            Ok(_) => {}
            Err(error) if error.code == Code::Corrupt => {
                for object in &objects {
                    fetch_from_any_origin(work, object.id, wanted)?;
                }
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Begins a fill for each of the layers that has none.
fn begin_lacking(work: &Work<'_>, layers: &[LayerId]) -> Result<()> {
    let root = work.catalog.root();
    let mut lacking = Vec::new();
    for &id in layers {
        if Layer::open(root, id)?.files()?.is_none() {
            lacking.push(id);
        }
    }
    for StoreGroup { address, objects } in origins::by_store(origins::choose(work, &lacking)?) {
        let store = &*work.stores.at(&address)?;
        let begun = begin_all(root, store, &objects, None);
        begun.map_err(|error| identity::explain(&work.catalog, store, error))?;
    }
    Ok(())
}

/// Tries each origin of a layer in turn. Each try goes on from what the last one has brought.
fn fetch_from_any_origin(work: &mut Work<'_>, id: LayerId, wanted: Wanted<'_>) -> Result<()> {
    let mut outcome = Ok(());
    for origin in origins::all(work, id)? {
        let store = work.stores.at(&origin.store)?;
        match fetch_objects(work, &*store, slice::from_ref(&origin.object), wanted) {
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

/// Downloads the wanted frames of some objects into their layers, and returns how many bytes that took.
///
/// After a failure, what has arrived is kept for the next try, unless the objects cannot be used or the disk is full.
pub fn fetch_objects(
    work: &mut Work<'_>,
    store: &dyn Store,
    objects: &[StoredLayer],
    wanted: Wanted<'_>,
) -> Result<u64> {
    let result = download_objects(work, store, objects, wanted);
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
    wanted: Wanted<'_>,
) -> Result<u64> {
    let record = match wanted {
        Wanted::Record(record) => Some(record),
        _ => None,
    };
    let downloads = begin_all(work.catalog.root(), store, objects, record)?;
    let frames = wanted.missing_frames(work.catalog.root(), &downloads)?;

    let mut incoming_bytes = 0;
    for download in &downloads {
        let count = frames
            .get(&download.fill.layer().id())
            .map_or(0, BTreeSet::len);
        incoming_bytes += (count * download.index.frames.frame_bytes()) as u64;
    }
    if incoming_bytes > 0 {
        make_room(work, incoming_bytes)?;
    }

    let frame_bytes = download::download_frames(&downloads, &frames, work.progress)?;
    for download in downloads {
        work.unsealed_fills.push(download.fill);
    }

    let index_bytes: u64 = objects.iter().map(|object| object.index_bytes).sum();
    Ok(frame_bytes + index_bytes)
}

/// Evicts for a download, and refuses one that the root's filesystem cannot hold.
fn make_room(work: &Work<'_>, incoming_bytes: u64) -> Result<()> {
    let root = work.catalog.root();
    let folder = File::open(root.path())?;

    // A download that no eviction could make fit must not empty the cache.
    let available_bytes = free_space::available_bytes(&folder)?;
    if incoming_bytes > available_bytes {
        let evictable = evict::prune(&work.catalog, 0, Evidence::DryRun)?;
        free_space::check_fits(incoming_bytes, available_bytes + evictable.freed_bytes)?;

        // This much has to go, even if that takes frames from disks.
        let cached_bytes = evictable.cached_bytes + evictable.freed_bytes;
        let max_bytes = cached_bytes.saturating_sub(incoming_bytes - available_bytes);
        eviction::prune(&work.catalog, &work.stores, max_bytes, work.progress)?;
    }

    // The user has asked for these layers, so they are fetched even if they do not fit the budget.
    let _fits_budget = eviction::make_room(&work.catalog, &work.stores, incoming_bytes)?;
    if incoming_bytes > free_space::available_bytes(&folder)? {
        // Some filesystems show freed blocks only after their next commit.
        rustix::fs::syncfs(&folder)?;
    }
    free_space::check_fits(incoming_bytes, free_space::available_bytes(&folder)?)
}

/// Gets the indexes of some objects, and starts a fill for each whose layer is not sealed by then.
///
/// With `record`, it refuses an object that does not fit its place in that record.
pub fn begin_all<'a>(
    root: &Root,
    store: &'a dyn Store,
    objects: &'a [StoredLayer],
    record: Option<&Record>,
) -> Result<Vec<Download<'a>>> {
    let downloads = parallel::map_requests(objects, |stored| begin(root, store, stored, record))?;
    Ok(downloads.into_iter().flatten().collect())
}

/// Returns `None` if the layer is sealed.
fn begin<'a>(
    root: &Root,
    store: &'a dyn Store,
    stored: &'a StoredLayer,
    record: Option<&Record>,
) -> Result<Option<Download<'a>>> {
    let layer = Layer::open(root, stored.id)?;
    let object = Object::Stored(store, &stored.key);
    let index = download::index_of(store, stored, Some(&layer))?;

    if let Some(record) = record {
        check_fits(record, stored.id, &index.extents).context(|| object.cannot_read())?;
    }

    let Some(fill) = download::begin(layer, &index)? else {
        return Ok(None);
    };
    if index.frames.count() == 0 {
        // A layer without data, such as one of references, is complete already.
        fill.seal()?;
        return Ok(None);
    }
    Ok(Some(Download {
        object,
        index,
        fill,
    }))
}

/// Fails unless a layer with these extents can stand where the record has it.
fn check_fits(record: &Record, id: LayerId, extents: &Extents) -> Result<()> {
    if let Some(size_bytes) = record.size_of_part_with(id)
        && extents.end() > Block::at_or_after(size_bytes)
    {
        return Err(Code::Corrupt.error("it belongs to a larger disk than the manifest describes"));
    }
    verify::check_kind(record, id, extents)
}
