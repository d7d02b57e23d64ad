//! Checks that a layer on this host is the one that a manifest names, before it stands in for the store's.
//!
//! An ID alone does not show that. Two copies of a root of the first release could give one to different blocks.

use snapblk_cache::catalog::{Origin, StoredLayer};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::host::root::RunFile;
use snapblk_cache::layer::stack::Stack;
use snapblk_cache::layer::{self, Layer, State};
use snapblk_cache::model::id::LayerId;
use snapblk_cache::space::safety::Safety;
use snapblk_cache::space::{renewal, sweep};
use snapblk_cache::{Code, Result};

use crate::parallel;
use crate::repository::manifest::Manifest;
use crate::store::Store;
use crate::transfer::download;
use crate::transfer::work::Work;
use crate::vhs::{self, Index};

/// Fails if this host has other blocks under the ID of any of the manifest's layers.
pub fn check(work: &Work<'_>, store: &dyn Store, manifest: &Manifest) -> Result<()> {
    for object in manifest.layers() {
        if layer::state(work.catalog.root(), object.id) == State::Open {
            free_overlay_id(work, store, object)?;
        } else if !is_same(work, store, manifest, object)? && !clear_away(work, object.id)? {
            return Err(Code::Corrupt.error(format!(
                "its layer {} cannot be shown to hold what this host has under that ID, as when a root was \
                 copied; use another --root, or \"snapblk flatten\" and remove what has the layer here",
                object.id
            )));
        }
    }
    Ok(())
}

/// Whether each of the manifest's layers can be shown to be the one that this host has under its ID.
pub fn holds_for_all(work: &Work<'_>, store: &dyn Store, manifest: &Manifest) -> Result<bool> {
    for object in manifest.layers() {
        match is_same(work, store, manifest, object) {
            Ok(true) => {}
            Err(error) if error.code != Code::Corrupt => return Err(error),
            Ok(false) | Err(_) => return Ok(false),
        }
    }
    Ok(true)
}

/// Whether the layer's digest, if it has one on record, is that of the object with this index.
pub fn fits_digest(layer: &Layer, index: &Index) -> Result<bool> {
    let stored = index.digest();
    let recorded = layer
        .digest_file()?
        .read()
        .filter(|recorded| recorded.frame_blocks == stored.frame_blocks);
    Ok(recorded.is_none_or(|recorded| recorded == stored))
}

fn is_same(
    work: &Work<'_>,
    store: &dyn Store,
    manifest: &Manifest,
    object: &StoredLayer,
) -> Result<bool> {
    let root = work.catalog.root();
    let known = Safety::preferring(&work.catalog, object.id, &work.store_url)?.origins;
    // An index has the hash of every block, and each known one has been compared with the layer before.
    if known
        .iter()
        .any(|known| known.object.index_hash == object.index_hash)
    {
        return Ok(true);
    }
    if known.is_empty() && !root.layer(object.id).exists() {
        return Ok(true);
    }
    let layer = Layer::open(root, object.id)?;
    let index = download::index_of(store, object, Some(&layer))?;
    if !fits_digest(&layer, &index)? {
        return Ok(false);
    }
    match layer.begun() {
        Ok(Some(contents)) if contents.extents != index.extents => Ok(false),
        Ok(Some(_)) if layer.digest_file()?.read() == Some(index.digest()) => Ok(true),
        Ok(Some(contents)) if contents.is_complete()? => {
            let stack = Stack::open(root, &[object.id])?;
            let frame_blocks = Some(index.frames.frame_blocks());
            Ok(
                vhs::digest(&stack, frame_blocks, parallel::cpus(), work.progress)?
                    == index.digest(),
            )
        }
        Err(error) if error.code != Code::Corrupt => Err(error),
        _ => match known.iter().find_map(|known| index_at(work, known).ok()) {
            Some(old) => Ok(old.extents == index.extents && old.digest() == index.digest()),
            // With nothing left to compare, only the very same snapshot is believed.
            None => Ok(known.is_empty() || work.catalog.record(manifest.id)?.is_some()),
        },
    }
}

fn index_at(work: &Work<'_>, origin: &Origin) -> Result<Index> {
    download::index_of(&*work.stores.at(&origin.store)?, &origin.object, None)
}

/// Deletes a layer if it is garbage, and says whether the host is rid of it.
fn clear_away(work: &Work<'_>, id: LayerId) -> Result<bool> {
    let root = work.catalog.root();
    sweep::sweep(root, &work.catalog, &[id])?;
    Ok(!root.layer(id).exists() && !work.catalog.is_referenced(id)?)
}

/// Another copy of this root has sealed and pushed an overlay that a disk here still has. That disk gets a new ID
/// for its own, as it would have when it was next served.
fn free_overlay_id(work: &Work<'_>, store: &dyn Store, object: &StoredLayer) -> Result<()> {
    let root = work.catalog.root();
    let disk = work
        .catalog
        .disks()?
        .into_iter()
        .find(|disk| disk.record.layers.contains(&object.id));
    if let Some(disk) = disk
        && download::index_of(store, object, None).is_ok()
        && let Some(_editing) = Lock::try_take(&root.run_file(disk.record.id, RunFile::EditLock))?
        && let Some(_writing) = Lock::try_take(&root.run_file(disk.record.id, RunFile::WriterLock))?
    {
        renewal::renew_stopped_disk(&work.catalog, disk.record.id)?;
    }
    if clear_away(work, object.id)? {
        return Ok(());
    }
    Err(Code::Corrupt.error(format!(
        "its layer {} is a disk's overlay on this host; if this root is a copy of another host's, stop that disk \
         and try again",
        object.id
    )))
}
