//! Makes uploaded layers a generation: in the store, and then in this host's catalog.

use snapblk_cache::Result;
use snapblk_cache::catalog::StoredLayer;

use super::request::{Push, Pushed};
use super::succession;
use super::upload::Totals;
use crate::repository::manifest::Manifest;
use crate::repository::names::{self, GenerationRef, Newest};
use crate::repository::pruned;
use crate::store::Store;
use crate::transfer::origins;
use crate::transfer::work::Work;

/// The manifest by which a push would follow `newest`.
pub fn next_manifest(request: &Push, newest: &Newest, objects: &[StoredLayer]) -> Result<Manifest> {
    let name = &request.name;
    let generation = newest.next_number(name)?;
    let mut manifest = Manifest::new(name, generation, &request.snapshot.record, objects);
    let earlier_limits = newest.manifest.as_ref().and_then(|earlier| earlier.limits);
    manifest.limits = request.limits.or(earlier_limits);
    Ok(manifest)
}

/// Creates a manifest. Returns false if its number is, or may have been, another generation's.
pub fn try_publish(
    work: &Work<'_>,
    store: &dyn Store,
    request: &Push,
    manifest: &Manifest,
) -> Result<bool> {
    Ok(create(work, store, request, manifest)? && !withdraw_if_reused(store, manifest)?)
}

/// Creates a manifest, unless its slot is taken.
pub fn create(
    work: &Work<'_>,
    store: &dyn Store,
    request: &Push,
    manifest: &Manifest,
) -> Result<bool> {
    // An interrupted push publishes nothing.
    work.progress.check_not_interrupted()?;
    if let Some(disk) = request.writer {
        // The catalog goes first, so that the disk knows its own generation even if the reply is lost.
        let attempt = succession::attempt(store, manifest);
        work.catalog.edit(|edit| edit.add_attempt(disk, &attempt))?;
    }
    names::publish(store, manifest)
}

/// Returns whether a manifest that has been created may have the number of a pruned tombstone.
pub fn withdraw_if_reused(store: &dyn Store, manifest: &Manifest) -> Result<bool> {
    if !names::may_be_reused(store, manifest)? {
        return Ok(false);
    }

    // This restores the tombstone that would have stopped us. Our hold still keeps the layers. A number that is only in
    // doubt stays, since another push of this snapshot may have been acknowledged under it.
    if is_known_to_be_reused(store, manifest)? {
        let generation = GenerationRef::new(&manifest.name, manifest.generation);
        names::write_tombstone(store, &generation)?;
    }
    Ok(true)
}

pub fn is_known_to_be_reused(store: &dyn Store, manifest: &Manifest) -> Result<bool> {
    Ok(pruned::read(store, &manifest.name)?.contains(&manifest.generation))
}

/// Notes in the catalog that the store has the generation.
pub fn record(
    work: &Work<'_>,
    store: &dyn Store,
    request: &Push,
    manifest: &Manifest,
    uploaded: Totals,
) -> Result<Pushed> {
    let source = request.writer.unwrap_or(request.snapshot.record.id);
    let entry = work.catalog.edit(|edit| {
        if work.catalog.record(source)?.is_none() {
            // The disk or the snapshot was removed from this host during the push, and stays removed.
            return Ok(manifest.entry());
        }
        if let Some(disk) = request.writer {
            edit.forget_earlier_attempts(disk, &succession::attempt(store, manifest))?;
        }
        origins::record_generation(edit, store, manifest)
    })?;
    Ok(Pushed {
        entry,
        store: store.address().url.clone(),
        uploaded_layers: uploaded.objects,
        uploaded_bytes: uploaded.bytes,
        trim: None,
    })
}
