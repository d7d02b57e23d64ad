//! Makes the layers of an import, gives them the IDs that their contents stand for, and gets those that exist.
//!
//! Each layer that these functions return stays locked until the job ends.

use std::fs::File;
use std::slice;

use snapblk_cache::catalog::StoredLayer;
use snapblk_cache::layer::{Digest, Layer};
use snapblk_cache::model::block::Block;
use snapblk_cache::model::extents::Extents;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::space::sweep;
use snapblk_cache::{Code, Result};

use crate::parallel;
use crate::repository::marks::Mark;
use crate::store::Store;
use crate::transfer::fetch::{self, Wanted};
use crate::transfer::work::Work;
use crate::transfer::{damage, derived, verify};

/// Makes a layer that is deleted at the end of the job, unless a record has it by then.
pub fn create(work: &mut Work<'_>) -> Result<Layer> {
    let layer = Layer::create(work.catalog.root())?;
    work.layers_to_sweep.push(layer.id());
    Ok(layer)
}

/// Hashes a sealed layer, unless it has its digest already, as one from a VHS does.
pub fn hash(work: &Work<'_>, layer: &Layer) -> Result<Option<Digest>> {
    let digest_file = layer.digest_file()?;
    if digest_file.read().is_none() {
        work.progress.stage("hashing", 0);
        verify::hash(
            work.catalog.root(),
            layer.id(),
            parallel::cpus(),
            work.progress,
        )?;
    }
    Ok(digest_file.read())
}

/// A layer that is being written.
pub struct NewLayer {
    layer: Layer,
    pub data: File,
}

/// A layer that an import has built.
pub struct Installed {
    pub id: LayerId,
    /// Whether this host lacked it.
    pub is_new: bool,
}

impl NewLayer {
    pub fn begin(work: &mut Work<'_>) -> Result<Self> {
        let layer = create(work)?;
        let data = layer.create_data(Block(0))?;
        Ok(Self { layer, data })
    }

    /// Seals the layer, and gives it its derived ID. If this host has that layer already, that one is used. If it
    /// has other blocks under the ID, the new layer keeps its random one.
    pub fn install(self, work: &mut Work<'_>, extents: &Extents) -> Result<Installed> {
        let Self { mut layer, data } = self;
        work.progress.stage("syncing", 0);
        layer.seal_new(&data, extents)?;

        if let Some(digest) = hash(work, &layer)? {
            let id = digest.derive_id(extents)?;
            if take_id(work, &mut layer, id)? {
                work.layers_to_sweep.push(id);
            } else if has_sound_copy(work, id, digest)? {
                return Ok(Installed { id, is_new: false });
            }
        }
        let id = layer.id();
        work.locked_layers.push(layer);
        Ok(Installed { id, is_new: true })
    }
}

fn take_id(work: &Work<'_>, layer: &mut Layer, id: LayerId) -> Result<bool> {
    let root = work.catalog.root();
    // A record may have the ID for a layer that is not here, and whose objects nobody has compared with ours.
    if work.catalog.is_referenced(id)? {
        return Ok(false);
    }
    if root.layer(id).exists() {
        sweep::sweep(root, &work.catalog, &[id])?;
    }
    layer.rename(root, id)
}

/// Every block is checked, since a sound layer would be thrown away for this one.
fn has_sound_copy(work: &mut Work<'_>, id: LayerId, digest: Digest) -> Result<bool> {
    if !lock_if_known(work, id)? || derived::digest_of(work.catalog.root(), id)? != Some(digest) {
        return Ok(false);
    }
    match verify::hash(work.catalog.root(), id, parallel::cpus(), work.progress) {
        Ok(_) => Ok(true),
        Err(error) if error.code == Code::Corrupt => Ok(false),
        Err(error) => Err(error),
    }
}

/// Gets a layer with a derived ID from this host, or else from the command's store. Returns whether it could.
pub fn obtain(work: &mut Work<'_>, id: LayerId) -> Result<bool> {
    if lock_if_known(work, id)? {
        return Ok(true);
    }
    if work.catalog.is_referenced(id)? {
        return Ok(false);
    }
    if let Err(error) = download(work, id) {
        tracing::info!("layer {id} is not shared: {error}");
    }
    work.progress.check_not_interrupted()?;
    lock_if_known(work, id)
}

/// Whether this host has a layer with a derived ID. One that a record has is fetched again if it was evicted.
fn lock_if_known(work: &mut Work<'_>, id: LayerId) -> Result<bool> {
    if work.catalog.is_referenced(id)? {
        if let Err(error) = fetch::fetch_missing(work, &[id]) {
            tracing::info!("layer {id} is not shared: {error}");
        }
        work.seal_fills();
    }
    let Some(layer) = Layer::open_sealed(work.catalog.root(), id)? else {
        return Ok(false);
    };
    // A power cut can lose a layer's hash.
    let is_derived =
        hash(work, &layer).is_ok() && derived::digest_of(work.catalog.root(), id)?.is_some();
    if is_derived {
        keep_locked(work, layer);
    }
    Ok(is_derived)
}

/// Keeps a layer from eviction until the job ends.
pub fn keep_locked(work: &mut Work<'_>, layer: Layer) {
    // Its last record may be removed while we have it locked.
    work.layers_to_sweep.push(layer.id());
    work.locked_layers.push(layer);
}

/// The layer is downloaded whole and sealed, so that the new snapshot depends on no store.
///
/// After a failure it is not locked, so that a layer which is built instead can take its ID.
fn download(work: &mut Work<'_>, id: LayerId) -> Result<()> {
    let store = &*work.store()?;
    let mut outcome = Ok(());
    for (object, _) in derived::find_in_store(store, id)? {
        let layer = Layer::open(work.catalog.root(), id)?;
        work.layers_to_sweep.push(id);
        outcome = download_copy(work, store, &layer, &object);
        if outcome.is_ok() {
            keep_locked(work, layer);
            break;
        }
    }
    outcome
}

fn download_copy(
    work: &mut Work<'_>,
    store: &dyn Store,
    layer: &Layer,
    object: &StoredLayer,
) -> Result<()> {
    if let Err(error) =
        fetch::fetch_objects(work, store, slice::from_ref(object), Wanted::Everything)
    {
        // The mark keeps a push of this image from relying on that copy.
        if error.code == Code::Corrupt
            && damage::find_in_any_frame(store, object, work.progress)?.is_some()
        {
            Mark::Damaged.write(store, &object.key)?;
        }
        return Err(error);
    }
    // The fill may have gone on from frames of another object, which only claimed this ID.
    let verdict = verify::hash(
        work.catalog.root(),
        layer.id(),
        parallel::cpus(),
        work.progress,
    );
    match &verdict {
        Ok(_) => work.seal_fills(),
        Err(error) => {
            work.unsealed_fills.clear();
            if error.code == Code::Corrupt {
                layer.discard()?;
            }
        }
    }
    verdict.map(drop)
}
