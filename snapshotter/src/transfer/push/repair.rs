//! Writes a damaged object again under its own key, which repairs every generation that names it.

use snapblk_cache::Result;
use snapblk_cache::catalog::{Record, StoredLayer};

use super::presence::Presence;
use super::upload::{LayerSource, PendingUpload, Totals};
use crate::repository::marks::Mark;
use crate::store::Store;
use crate::transfer::work::Work;
use crate::transfer::{download, fetch, origins};

/// Repairs each damaged object that can be made again byte for byte, and counts those.
pub fn repair_damaged(
    work: &mut Work<'_>,
    store: &dyn Store,
    snapshot: &Record,
    presence: &[Presence],
) -> Result<Totals> {
    let mut repaired = Totals::default();
    for object in presence.iter().flat_map(|layer| &layer.damaged) {
        fetch::fetch_missing(work, &[object.id])?;
        let is_rewritten = rewrite(work, store, snapshot, object)?;
        if !is_rewritten {
            let url = store.url_of(&object.key);
            tracing::warn!(
                "{url} cannot be made again byte for byte; push each snapshot that uses it"
            );
            continue;
        }

        // The object keeps a mark, since a `gc` may have been about to delete it, and so no push may come to rely on
        // it. This push names a fresh copy either way. If the mark cannot be written, a later push only repeats the repair.
        let _ = Mark::InUse.write(store, &object.key);
        let origin = origins::in_store(store, object);
        work.catalog.edit(|edit| edit.note_sound(&origin))?;
        repaired.add(object);
    }
    Ok(repaired)
}

/// Returns false, and leaves the object alone, if it would not come out as the manifests describe it.
fn rewrite(
    work: &Work<'_>,
    store: &dyn Store,
    snapshot: &Record,
    object: &StoredLayer,
) -> Result<bool> {
    let source = LayerSource::open(work.catalog.root(), object.id)?;
    for size_bytes in possible_disk_sizes(work, store, snapshot, object, &source)? {
        work.progress.stage("repairing", source.data_bytes());
        let upload = PendingUpload::send(work, store, &object.key, &source, size_bytes)?;
        if upload.object() == object {
            upload.finish(work, store)?;
            return Ok(true);
        }
    }
    Ok(false)
}

/// The disk sizes that an object's index may have, the likeliest first.
///
/// An index has the size of whichever snapshot brought the layer to the store.
fn possible_disk_sizes(
    work: &Work<'_>,
    store: &dyn Store,
    snapshot: &Record,
    object: &StoredLayer,
    source: &LayerSource,
) -> Result<Vec<u64>> {
    let mut sizes = Vec::new();
    let mut add = |size_bytes| {
        if !sizes.contains(&size_bytes) {
            sizes.push(size_bytes);
        }
    };

    // The damage may have spared the index.
    if let Ok(index) = download::index_of(store, object, None) {
        add(index.size_bytes);
    }
    add(source.disk_size_in(snapshot));
    for id in work.catalog.snapshots_with(object.id)? {
        if let Some(other) = work.catalog.record(id)? {
            add(source.disk_size_in(&other));
        }
    }
    Ok(sizes)
}
