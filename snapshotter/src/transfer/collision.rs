//! Checks that a layer on this host is the one that a manifest names, before it stands in for the store's copy.
//!
//! An ID alone does not show that. Two copies of a root of the first release could give one ID to different blocks.

use snapblk_cache::catalog::{Origin, StoredLayer};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::host::root::RunFile;
use snapblk_cache::layer::stack::Stack;
use snapblk_cache::layer::{self, Layer, State};
use snapblk_cache::model::id::LayerId;
use snapblk_cache::space::safety::Safety;
use snapblk_cache::space::{renewal, sweep};
use snapblk_cache::{Code, Result};

use super::download;
use super::work::Work;
use crate::parallel;
use crate::repository::manifest::Manifest;
use crate::store::Store;
use crate::vhs::{self, Index};

/// Fails if this host has other blocks under the ID of any of the manifest's layers, and cannot free that ID.
pub fn resolve(work: &Work<'_>, store: &dyn Store, manifest: &Manifest) -> Result<()> {
    for object in manifest.layers() {
        let id = object.id;
        if layer::state(work.catalog.root(), id) == State::Open {
            free_overlay_id(work, store, object)?;
            continue;
        }
        if is_same_layer(work, store, manifest, object)? {
            continue;
        }
        let is_free = delete_if_garbage(work, id)?;
        if !is_free {
            return Err(Code::Corrupt.error(format!(
                "its layer {id} may differ from what this host has under that ID, which can happen after a root was \
                 copied; use another --root, or \"snapblk flatten\" what uses the layer here and remove the original"
            )));
        }
    }
    Ok(())
}

/// Whether each of the manifest's layers can be shown to be the one that this host has under its ID.
pub fn are_same_layers(work: &Work<'_>, store: &dyn Store, manifest: &Manifest) -> Result<bool> {
    for object in manifest.layers() {
        match is_same_layer(work, store, manifest, object) {
            Ok(true) => {}
            Ok(false) => return Ok(false),
            Err(error) if error.code == Code::Corrupt => return Ok(false),
            Err(error) => return Err(error),
        }
    }
    Ok(true)
}

/// Whether the digest that a layer has on record shows it to differ from the object with this index.
pub fn has_other_digest(layer: &Layer, index: &Index) -> Result<bool> {
    let stored = index.digest();
    let Some(recorded) = layer.digest_file()?.read() else {
        return Ok(false);
    };
    // Digests over frames of different sizes cannot be compared.
    Ok(recorded.frame_blocks == stored.frame_blocks && recorded != stored)
}

/// Whether `object` has the blocks that this host has under its ID. It tries the cheapest evidence first.
fn is_same_layer(
    work: &Work<'_>,
    store: &dyn Store,
    manifest: &Manifest,
    object: &StoredLayer,
) -> Result<bool> {
    let root = work.catalog.root();
    let origins = Safety::preferring(&work.catalog, object.id, &work.store_url)?.origins;

    // An index has the hash of every block, and the index of each known origin has been compared with the layer before.
    let is_index_known = origins
        .iter()
        .any(|origin| origin.object.index_hash == object.index_hash);
    if is_index_known {
        return Ok(true);
    }
    let is_id_new = origins.is_empty() && !root.layer(object.id).exists();
    if is_id_new {
        return Ok(true);
    }

    let layer = Layer::open(root, object.id)?;
    let index = download::index_of(store, object, Some(&layer))?;
    if has_other_digest(&layer, &index)? {
        return Ok(false);
    }
    if let Some(is_same) = compare_with_local(work, &layer, &index)? {
        return Ok(is_same);
    }

    // This host lacks the layer's blocks, so the copy that it would fetch them from stands in for them.
    for origin in &origins {
        if let Ok(known) = index_of_origin(work, origin) {
            return Ok(known.extents == index.extents && known.digest() == index.digest());
        }
    }
    // With nothing left to compare, we believe only the very snapshot that this host knew.
    Ok(origins.is_empty() || work.catalog.record(manifest.id)?.is_some())
}

/// Whether a layer on this host has the blocks that `index` describes, or `None` if too little of it is here to tell.
fn compare_with_local(work: &Work<'_>, layer: &Layer, index: &Index) -> Result<Option<bool>> {
    let contents = match layer.contents_if_begun() {
        Ok(Some(contents)) => contents,
        Ok(None) => return Ok(None),
        Err(error) if error.code == Code::Corrupt => return Ok(None),
        Err(error) => return Err(error),
    };
    if contents.extents != index.extents {
        return Ok(Some(false));
    }
    if layer.digest_file()?.read() == Some(index.digest()) {
        return Ok(Some(true));
    }
    if !contents.is_complete()? {
        return Ok(None);
    }

    let (stack, _) = Stack::of_layer(work.catalog.root(), layer.id())?;
    let frame_blocks = Some(index.frames.frame_blocks());
    let digest = vhs::digest(&stack, frame_blocks, parallel::cpus(), work.progress)?;
    Ok(Some(digest == index.digest()))
}

fn index_of_origin(work: &Work<'_>, origin: &Origin) -> Result<Index> {
    let store = work.stores.at(&origin.store)?;
    download::index_of(&*store, &origin.object, None)
}

/// Deletes a layer if it is garbage, and returns whether its ID is now free on this host.
fn delete_if_garbage(work: &Work<'_>, id: LayerId) -> Result<bool> {
    let root = work.catalog.root();
    sweep::sweep(root, &work.catalog, &[id])?;
    Ok(!root.layer(id).exists() && !work.catalog.is_referenced(id)?)
}

/// Frees the ID of an overlay that another copy of this root has sealed and pushed.
///
/// If the disk that has the overlay here is stopped, its overlay gets a new ID, as it would when it was next served.
fn free_overlay_id(work: &Work<'_>, store: &dyn Store, object: &StoredLayer) -> Result<()> {
    let root = work.catalog.root();
    let id = object.id;

    let mut disks = work.catalog.disks()?.into_iter();
    if let Some(disk) = disks.find(|disk| disk.record.layers.contains(&id))
        && download::index_of(store, object, None).is_ok()
        && let Some(_editing) = Lock::try_take(&root.run_file(disk.record.id, RunFile::EditLock))?
        && let Some(_writing) = Lock::try_take(&root.run_file(disk.record.id, RunFile::WriterLock))?
    {
        renewal::renew_stopped_disk(&work.catalog, disk.record.id)?;
    }

    let is_free = delete_if_garbage(work, id)?;
    if !is_free {
        return Err(Code::Corrupt.error(format!(
            "its layer {id} is a disk's overlay on this host; if this root is a copy of another host's, stop that \
             disk and try again"
        )));
    }
    Ok(())
}
