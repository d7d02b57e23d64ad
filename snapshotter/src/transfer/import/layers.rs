//! Makes the layers of an import, gives them the IDs that their contents stand for, and gets those that exist.
//!
//! Each layer that these functions return stays locked until the job ends.

use std::fs::File;

use snapblk_cache::layer::{Digest, Layer};
use snapblk_cache::model::block::Block;
use snapblk_cache::model::extents::Extents;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::space::sweep;
use snapblk_cache::{Code, Result};

use crate::parallel;
use crate::transfer::fetch::{self, Wanted};
use crate::transfer::work::Work;
use crate::transfer::{derived, verify};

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
    work.locked_layers.push(layer);
    // Its last record may be removed while we have it locked.
    work.layers_to_sweep.push(id);
    Ok(derived::digest_of(work.catalog.root(), id)?.is_some())
}

/// The layer is downloaded whole and sealed, so that the new snapshot depends on no store.
fn download(work: &mut Work<'_>, id: LayerId) -> Result<()> {
    let store = &*work.store()?;
    let Some((object, _)) = derived::find_in_store(store, id)?.into_iter().next() else {
        return Ok(());
    };
    work.locked_layers
        .push(Layer::open(work.catalog.root(), id)?);
    work.layers_to_sweep.push(id);
    fetch::fetch_objects(work, store, &[object], Wanted::Everything)?;
    work.seal_fills();
    Ok(())
}
