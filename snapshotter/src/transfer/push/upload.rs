//! Compresses layers and uploads them as objects.

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::{Origin, Record, StoredLayer};
use snapblk_cache::host::counters::Counter;
use snapblk_cache::host::root::Root;
use snapblk_cache::layer::Layer;
use snapblk_cache::layer::stack::Stack;
use snapblk_cache::model::block::SECTOR_BYTES;
use snapblk_cache::model::extents::Extents;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::space::residency;
use snapblk_cache::{Context, Result};

use super::presence::Presence;
use crate::store::{Store, Upload, keys};
use crate::transfer::work::Work;
use crate::transfer::{fetch, identity, origins, verify};
use crate::vhs;

/// How much was written to the store.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub objects: usize,
    pub bytes: u64,
}

impl Totals {
    pub fn add(&mut self, object: &StoredLayer) {
        self.objects += 1;
        self.bytes += object.stored_bytes();
    }
}

/// A snapshot of which the store has every layer.
pub struct Uploaded {
    /// An object for each layer, in the order of [`Record::all_layers`].
    pub objects: Vec<StoredLayer>,
    /// Counts only the objects that had to be uploaded.
    pub totals: Totals,
}

/// Uploads, each under a new key, the layers for which the store has no usable object.
pub fn upload_missing(
    work: &mut Work<'_>,
    store: &dyn Store,
    snapshot: &Record,
    presence: Vec<Presence>,
) -> Result<Uploaded> {
    let mut missing = Vec::new();
    for (id, layer) in snapshot.all_layers().into_iter().zip(&presence) {
        if layer.usable.is_none() {
            missing.push(id);
        }
    }
    let mut new_objects = upload_layers(work, store, snapshot, &missing)?.into_iter();

    let mut objects = Vec::new();
    let mut totals = Totals::default();
    for layer in presence {
        if let Some(object) = layer.usable {
            objects.push(object);
        } else {
            let object = new_objects.next().expect("each missing layer was uploaded");
            totals.add(&object);
            objects.push(object);
        }
    }
    Ok(Uploaded { objects, totals })
}

/// Returns the new object of each layer.
fn upload_layers(
    work: &mut Work<'_>,
    store: &dyn Store,
    snapshot: &Record,
    layers: &[LayerId],
) -> Result<Vec<StoredLayer>> {
    // A layer that was pushed to another store may have been evicted since.
    if let Err(mut error) = fetch::fetch_missing(work, layers) {
        if residency::is_all_here(work.catalog.root(), snapshot) {
            error.message += "; this host lacks only hidden data, so \"snapblk flatten\" can make a copy to push";
        }
        return Err(error);
    }
    let mut sources = Vec::new();
    for &id in layers {
        sources.push(LayerSource::open(work.catalog.root(), id)?);
    }
    let total_bytes = sources.iter().map(LayerSource::data_bytes).sum();
    work.progress.stage("uploading", total_bytes);

    let mut objects = Vec::new();
    for source in sources {
        let key = keys::new_layer(source.id);
        let upload =
            PendingUpload::send(work, store, &key, &source, source.disk_size_in(snapshot))?;
        let object = upload.finish(work, store)?;

        // It is recorded at once, so that after a push that is cut short, the next does not upload it again.
        let origin = origins::in_store(store, &object);
        work.catalog.edit(|edit| edit.add_origin(&origin))?;
        objects.push(object);
    }
    Ok(objects)
}

/// Uploads a layer that no record has yet, so that the first push to need it only has to check it.
#[derive(Debug, Serialize, Deserialize)]
pub struct UploadAhead {
    /// The layer, which the command has locked.
    pub layer: LayerId,
    /// The size of the disk that will have it.
    pub size_bytes: u64,
}

/// No hold covers the object. If a `gc` takes it, the push uploads the layer again.
pub fn upload_ahead(work: &Work<'_>, request: &UploadAhead) -> Result<Origin> {
    let store = &*work.store()?;
    identity::confirm_or_create(&work.catalog, store)?;
    let source = LayerSource::open(work.catalog.root(), request.layer)?;
    let key = keys::new_layer(request.layer);
    let size_bytes = request.size_bytes.next_multiple_of(SECTOR_BYTES);
    let object =
        PendingUpload::send(work, store, &key, &source, size_bytes)?.finish(work, store)?;
    Ok(origins::in_store(store, &object))
}

/// A complete layer, open for an upload.
pub struct LayerSource {
    id: LayerId,
    stack: Stack,
    extents: Extents,
}

impl LayerSource {
    pub fn open(root: &Root, id: LayerId) -> Result<Self> {
        let (stack, extents) = Stack::of_layer(root, id)?;
        Ok(Self { id, stack, extents })
    }

    pub fn data_bytes(&self) -> u64 {
        self.stack.data_bytes()
    }

    /// The disk size that goes into its index, when this snapshot brings it to a store.
    pub fn disk_size_in(&self, snapshot: &Record) -> u64 {
        match snapshot.size_of_part_with(self.id) {
            Some(size_bytes) => size_bytes.next_multiple_of(SECTOR_BYTES),
            None => self.extents.end().offset().max(SECTOR_BYTES),
        }
    }
}

/// An object that has been sent whole, and that nobody sees until it is finished. Dropping it leaves nothing behind.
pub struct PendingUpload<'a> {
    upload: Box<dyn Upload + 'a>,
    object: StoredLayer,
}

impl<'a> PendingUpload<'a> {
    /// Compresses a layer, and sends it to `key`.
    pub fn send(
        work: &Work<'_>,
        store: &'a dyn Store,
        key: &'a str,
        source: &LayerSource,
        size_bytes: u64,
    ) -> Result<Self> {
        let doing = || format!("cannot write {}", store.url_of(key));
        let LayerSource { id, ref stack, .. } = *source;
        let extents = source.extents.clone();
        extents.check_listable().context(doing)?;

        let max_bytes = vhs::size_bound(&extents);
        let mut upload = store.upload(key, max_bytes).context(doing)?;
        let write = |bytes: &[u8]| upload.write(bytes);
        let written =
            vhs::encode(stack, extents, size_bytes, work.progress, write).context(doing)?;

        // Damage on this host must not become the copy that every other host trusts.
        let layer = Layer::open(work.catalog.root(), id).context(doing)?;
        let digest_file = layer.digest_file().context(doing)?;
        verify::check_digest(&digest_file, id, written.digest).context(doing)?;

        let object = StoredLayer {
            id,
            key: key.into(),
            data_bytes: stack.data_bytes(),
            index_offset: written.index_offset,
            index_bytes: written.index_bytes,
            index_hash: written.index_hash.to_string(),
        };
        Ok(Self { upload, object })
    }

    /// The object, as a manifest would name it.
    pub fn object(&self) -> &StoredLayer {
        &self.object
    }

    /// Makes the object visible and durable.
    pub fn finish(self, work: &Work<'_>, store: &dyn Store) -> Result<StoredLayer> {
        let Self { upload, object } = self;
        upload
            .finish()
            .context(|| format!("cannot write {}", store.url_of(&object.key)))?;
        Counter::UploadedBytes.add(work.catalog.root(), object.stored_bytes());
        Ok(object)
    }
}
