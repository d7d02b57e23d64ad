//! Gets a store a copy of each layer of a snapshot, uploading only those that it cannot be relied on to have.

use snapblk_cache::block::SECTOR_BYTES;
use snapblk_cache::catalog::{Origin, Record, StoredLayer};
use snapblk_cache::counters::Counter;
use snapblk_cache::id::LayerId;
use snapblk_cache::layer::Layer;
use snapblk_cache::stack::Stack;
use snapblk_cache::{Context, Result};

use crate::manifest::Manifest;
use crate::parallel::{self, REQUEST_THREADS};
use crate::process::Work;
use crate::store::{Store, keys};
use crate::{pull, verify, vhs};

/// For each layer, the objects that may hold it. What the catalog remembers is only a hint.
pub fn candidates(
    work: &Work<'_>,
    store: &dyn Store,
    snapshot: &Record,
    earlier: Option<&Manifest>,
) -> Result<Vec<Vec<StoredLayer>>> {
    let candidates_of = |&id: &LayerId| {
        let named = earlier.into_iter().flat_map(Manifest::layers).filter(|layer| layer.id == id).cloned();
        let known = work.catalog.origins(id, &store.address().url)?.into_iter().map(|origin| origin.object);
        let mut candidates: Vec<_> = named.chain(known).collect();
        candidates.dedup();
        Ok(candidates)
    };
    snapshot.all_layers().iter().map(candidates_of).collect()
}

/// For each layer, an object that will stay. The caller has written its hold.
///
/// A `gc` that has marked an object may have looked at the holds already, so a marked one is never used. The
/// mark is asked for first, since `gc` removes it only after the object.
pub fn present(store: &dyn Store, candidates: &[Vec<StoredLayer>]) -> Result<Vec<Option<StoredLayer>>> {
    parallel::map(REQUEST_THREADS, candidates, |(): &mut (), candidates| {
        for object in candidates {
            if length(store, &keys::mark(&object.key))?.is_none() && exists(store, object)? {
                return Ok(Some(object.clone()));
            }
        }
        Ok(None)
    })
}

pub fn all_exist(store: &dyn Store, objects: &[&StoredLayer]) -> Result<bool> {
    Ok(!parallel::map(REQUEST_THREADS, objects, |(): &mut (), object| exists(store, object))?
        .contains(&false))
}

pub fn exists(store: &dyn Store, object: &StoredLayer) -> Result<bool> {
    Ok(length(store, &object.key)? == Some(object.stored_bytes()))
}

fn length(store: &dyn Store, key: &str) -> Result<Option<u64>> {
    store.length(key).context(|| format!("cannot check {}", store.url_of(key)))
}

/// Returns an object for each layer, and the lengths of those that had to be uploaded.
pub fn upload_lacking(
    work: &mut Work<'_>,
    store: &dyn Store,
    snapshot: &Record,
    present: Vec<Option<StoredLayer>>,
) -> Result<(Vec<StoredLayer>, Vec<u64>)> {
    let lacking: Vec<LayerId> = snapshot
        .all_layers()
        .iter()
        .zip(&present)
        .filter(|(_, object)| object.is_none())
        .map(|(id, _)| *id)
        .collect();
    pull::mend(work, &lacking)?;
    let stacks: Vec<Stack> =
        lacking.iter().map(|&id| Stack::open(work.catalog.root(), &[id])).collect::<Result<_>>()?;
    work.progress.stage("uploading", stacks.iter().map(Stack::data_bytes).sum());
    let mut fresh = Vec::new();
    for (&id, stack) in lacking.iter().zip(stacks) {
        let object = upload(work, store, id, &stack, snapshot.size_with(id).next_multiple_of(SECTOR_BYTES))?;
        // Noted at once, so that a push that is cut short does not upload it again.
        work.catalog.edit(|edit| {
            edit.add_origin(&Origin { store: store.address().clone(), object: object.clone() })
        })?;
        Counter::UploadedBytes.add(work.catalog.root(), object.stored_bytes());
        fresh.push(object);
    }
    let lengths = fresh.iter().map(StoredLayer::stored_bytes).collect();
    let mut fresh = fresh.into_iter();
    Ok((present.into_iter().filter_map(|object| object.or_else(|| fresh.next())).collect(), lengths))
}

fn upload(
    work: &Work<'_>,
    store: &dyn Store,
    id: LayerId,
    stack: &Stack,
    size_bytes: u64,
) -> Result<StoredLayer> {
    let (key, extents) = (keys::new_layer(id), stack.extents(true));
    let upload = || {
        let mut upload = store.upload(&key, vhs::size_bound(&extents))?;
        let written = vhs::encode(stack, extents, size_bytes, work.progress, |bytes| upload.write(bytes))?;
        // Damage on this host must not become the copy that every other host trusts.
        verify::check(&Layer::open(work.catalog.root(), id)?.digest_file()?, id, written.digest)?;
        upload.finish().map(|()| written)
    };
    let vhs::Written { index_offset, index_bytes, index_hash, .. } =
        upload().context(|| format!("cannot write {}", store.url_of(&key)))?;
    let data_bytes = stack.data_bytes();
    Ok(StoredLayer { id, key, data_bytes, index_offset, index_bytes, index_hash: index_hash.to_string() })
}
