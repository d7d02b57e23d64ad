//! Push: uploads the layers that a store lacks of a snapshot, and publishes the snapshot as a generation.
//!
//! The order keeps a `gc` on any host from deleting what the manifest is going to name:
//!
//! 1. Write a hold on the snapshot's layers.
//! 2. Check the mark of each object that the store may have, and then the object.
//! 3. Upload, under a new key, each layer that has no unmarked and readable object.
//! 4. Make sure that no other host is running the name, create the manifest, and list the name again to see that its number is new.
//! 5. Release the hold.

mod admission;
mod presence;
mod repair;
mod request;
pub(crate) mod succession;
mod upload;

use snapblk_cache::Result;
use snapblk_cache::catalog::{Entry, Generation, StoredLayer};
use snapblk_cache::host::config::Config;
use snapblk_cache::layer::Layer;
use snapblk_cache::model::lease::Length;

pub use self::request::{Push, Pushed, Succession};
use self::upload::Totals;
use super::hold::{self, PendingHold};
use super::work::Work;
use super::{collision, hints, identity, listings, origins, remove};
use crate::parallel;
use crate::repository::manifest::Manifest;
use crate::repository::names::{self, GenerationRef, Newest};
use crate::repository::{leases, objects, pruned};
use crate::store::{Store, no_conditions};

/// Pushes a snapshot. If it is a generation of the name already, this only checks and repairs its objects.
pub fn push(work: &mut Work<'_>, request: &Push) -> Result<Pushed> {
    let store = &*work.store()?;

    // Nothing may evict a layer between the look at the store and the upload.
    let layers = request.snapshot.record.all_layers();
    for &id in &layers {
        let layer = Layer::open(work.catalog.root(), id)?;
        work.locked_layers.push(layer);
    }

    identity::confirm_or_create(&work.catalog, store)?;
    let (lease, newest) = parallel::join(
        || leases::setting(store, &request.name),
        || names::newest(store, &request.name),
    );
    let lease = lease?;
    let newest = newest?;
    let mut existing = find_existing_generation(work, store, request, &newest)?;
    if let Some(manifest) = &existing
        && is_number_in_doubt(work, store, manifest, &newest)?
    {
        existing = None;
    }

    let is_newest_already = existing.is_some() && existing == newest.manifest;
    if !is_newest_already {
        // An older generation is repaired in place if it can be. Fresh copies would need a new generation, which would
        // turn the name back to this snapshot.
        if let Some(older) = &existing
            && let Some(repaired) = repair_in_place(work, store, request, older)?
        {
            return finish(work, store, request, older, repaired);
        }
        succession::check(&work.catalog, store, request, &newest)?;
        admission::check(&work.catalog, store, request, lease)?;
    }

    // A push needs to write, so here a denial is an error like any other.
    let hold = hold::write(&work.catalog, store, layers)??;
    let pushed = push_under_hold(work, store, request, &hold, newest, existing, lease);
    hold.release(&work.catalog, store);
    pushed
}

/// The generation of the name that the snapshot is already, if there is one.
fn find_existing_generation(
    work: &Work<'_>,
    store: &dyn Store,
    request: &Push,
    newest: &Newest,
) -> Result<Option<Manifest>> {
    let snapshot = &request.snapshot.record;
    let Some(latest) = &newest.manifest else {
        return Ok(None);
    };
    if latest.id == snapshot.id {
        return Ok(Some(latest.clone()));
    }

    // A disk's snapshot has a new ID at each push, so its contents decide.
    let is_unchanged_disk =
        request.writer.is_some() && latest.entry().record.fingerprint() == snapshot.fingerprint();
    let lacks_limits = request.are_limits_new && latest.limits != request.limits;
    if is_unchanged_disk && !lacks_limits && collision::are_same_layers(work, store, latest)? {
        return Ok(Some(latest.clone()));
    }

    // Only a push that may not add a generation looks among the older ones.
    if request.succession != Succession::First {
        return Ok(None);
    }
    let last_known = work
        .catalog
        .generations(snapshot.id)?
        .iter()
        .filter(|known| known.name == request.name.as_str())
        .map(|known| known.generation)
        .max();
    let older = names::get(store, &request.name, last_known.unwrap_or(1))?;
    Ok(older.filter(|manifest| manifest.id == snapshot.id))
}

/// Whether an earlier push may have left this manifest under a pruned number, and ended before it could find that out.
fn is_number_in_doubt(
    work: &Work<'_>,
    store: &dyn Store,
    manifest: &Manifest,
    newest: &Newest,
) -> Result<bool> {
    let generation = Generation {
        store: store.address().url.clone(),
        name: manifest.name.to_string(),
        generation: manifest.generation,
    };
    if manifest.generation == newest.last_generation {
        return Ok(false);
    }
    // A generation that the catalog has was most likely acknowledged. But a pull records any that it finds.
    if work.catalog.generations(manifest.id)?.contains(&generation) {
        return is_known_to_be_reused(store, manifest);
    }
    names::may_be_reused(store, manifest)
}

fn is_known_to_be_reused(store: &dyn Store, manifest: &Manifest) -> Result<bool> {
    Ok(pruned::read(store, &manifest.name)?.contains(&manifest.generation))
}

/// Writes the damaged objects of a generation again. Returns `None` if the generation is still not whole after that.
fn repair_in_place(
    work: &mut Work<'_>,
    store: &dyn Store,
    request: &Push,
    manifest: &Manifest,
) -> Result<Option<Totals>> {
    let snapshot = &request.snapshot.record;
    let candidates = presence::candidates(&work.catalog, store, snapshot, Some(manifest))?;
    let presence = presence::check(store, &candidates)?;
    let repaired = repair::repair_damaged(work, store, snapshot, &presence)?;

    let damaged_objects: usize = presence.iter().map(|layer| layer.damaged.len()).sum();
    if repaired.objects == damaged_objects && objects::are_readable(store, manifest.layers())? {
        Ok(Some(repaired))
    } else {
        Ok(None)
    }
}

fn push_under_hold(
    work: &mut Work<'_>,
    store: &dyn Store,
    request: &Push,
    hold: &PendingHold,
    newest: Newest,
    existing: Option<Manifest>,
    lease: Option<Length>,
) -> Result<Pushed> {
    let snapshot = &request.snapshot.record;
    let candidates = presence::candidates(&work.catalog, store, snapshot, existing.as_ref())?;
    let (presence, honours_conditions) = parallel::join(
        || presence::check(store, &candidates),
        || hold.store_honours_conditions(store),
    );
    if !honours_conditions? {
        check_overwrites_allowed(work, store)?;
    }
    let mut presence = presence?;
    repair::repair_damaged(work, store, snapshot, &presence)?;
    presence::add_copies_of_other_hosts(&work.catalog, store, snapshot, &mut presence)?;
    let brings_an_image = snapshot.parent.is_none()
        || presence
            .iter()
            .take(snapshot.shared_layers.image)
            .any(|layer| layer.usable.is_none());
    let uploaded = upload::upload_missing(work, store, snapshot, presence)?;
    if brings_an_image {
        listings::offer(work.catalog.root(), store, snapshot);
    }

    let manifest = match existing {
        Some(manifest) if manifest.layers().eq(&uploaded.objects) => manifest,
        // If an object of the existing generation is gone, a new generation names the fresh copy.
        _ => publish(work, store, request, newest, lease, &uploaded.objects)?,
    };
    finish(work, store, request, &manifest, uploaded.totals)
}

/// Fails unless the settings allow a push to a store that ignores conditional writes.
fn check_overwrites_allowed(work: &Work<'_>, store: &dyn Store) -> Result<()> {
    let url = &store.address().url;
    let settings = Config::load(work.catalog.root())?.settings_of(url);
    if settings.allow_overwrites {
        return Ok(());
    }
    Err(no_conditions(url))
}

/// Creates the manifest under the name's next number. If another push takes that number first, and this one may follow
/// it, this tries the number after.
fn publish(
    work: &Work<'_>,
    store: &dyn Store,
    request: &Push,
    mut newest: Newest,
    lease: Option<Length>,
    objects: &[StoredLayer],
) -> Result<Manifest> {
    let name = &request.name;
    loop {
        let generation = newest.next_number(name)?;
        let mut manifest = Manifest::new(name, generation, &request.snapshot.record, objects);
        let earlier_limits = newest.manifest.as_ref().and_then(|earlier| earlier.limits);
        manifest.limits = request.limits.or(earlier_limits);

        let admission = admission::begin(&work.catalog, store, request, lease)?;
        let is_published = try_publish(work, store, request, &manifest);
        admission.end(store, request);
        if is_published? {
            return Ok(manifest);
        }

        newest = names::newest(store, name)?;
        newest.last_generation = newest.last_generation.max(generation);
        if let Some(winner) = &newest.manifest
            && winner.id == manifest.id
            && winner.generation >= generation
            && !is_number_in_doubt(work, store, winner, &newest)?
        {
            // The other push was of the same snapshot.
            return Ok(winner.clone());
        }
        succession::check(&work.catalog, store, request, &newest)?;
    }
}

/// Creates a manifest. Returns false if its number is, or may have been, another generation's.
fn try_publish(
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
    if !names::publish(store, manifest)? {
        return Ok(false);
    }
    if !names::may_be_reused(store, manifest)? {
        return Ok(true);
    }

    // This restores the tombstone that would have stopped us. Our hold still keeps the layers. A number that is only in
    // doubt stays, since another push of this snapshot may have been acknowledged under it.
    if is_known_to_be_reused(store, manifest)? {
        names::write_tombstone(
            store,
            &GenerationRef::new(&manifest.name, manifest.generation),
        )?;
    }
    Ok(false)
}

/// Does what follows once the store has the manifest.
fn finish(
    work: &mut Work<'_>,
    store: &dyn Store,
    request: &Push,
    manifest: &Manifest,
    uploaded: Totals,
) -> Result<Pushed> {
    let root = work.catalog.root();
    let write_pointer_and_hints = || {
        let (pointer_written, ()) = parallel::join(
            || names::write_pointer(store, manifest),
            || hints::offer(root, store, &manifest.entry().record),
        );
        pointer_written
    };
    // The store may have been unmounted while we uploaded, so its ID is checked again.
    identity::confirm_during(&work.catalog, store, write_pointer_and_hints)?;

    let entry = record_in_catalog(work, store, request, manifest)?;

    if let Some(keep) = request.keep
        && let Err(error) = remove::keep_newest(work, store, manifest, keep)
    {
        tracing::warn!("older generations stay until the next push: {error}");
    }
    Ok(Pushed {
        entry,
        store: store.address().url.clone(),
        uploaded_layers: uploaded.objects,
        uploaded_bytes: uploaded.bytes,
        trim: None,
    })
}

fn record_in_catalog(
    work: &Work<'_>,
    store: &dyn Store,
    request: &Push,
    manifest: &Manifest,
) -> Result<Entry> {
    let source = request.writer.unwrap_or(request.snapshot.record.id);
    work.catalog.edit(|edit| {
        if work.catalog.record(source)?.is_none() {
            // The disk or the snapshot was removed from this host during the push, and stays removed.
            return Ok(manifest.entry());
        }
        if let Some(disk) = request.writer {
            edit.forget_earlier_attempts(disk, &succession::attempt(store, manifest))?;
        }
        origins::record_generation(edit, store, manifest)
    })
}
