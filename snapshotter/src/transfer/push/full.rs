//! A push that takes nothing for granted: it looks at the name, and checks every object that it is going to name.

use snapblk_cache::Result;
use snapblk_cache::catalog::{Generation, StoredLayer};
use snapblk_cache::host::config::Config;
use snapblk_cache::model::lease::Length;

use super::publication::{self, is_known_to_be_reused};
use super::request::{Push, Pushed, Succession};
use super::upload::{self, Totals};
use super::{admission, presence, repair, succession};
use crate::parallel;
use crate::repository::manifest::Manifest;
use crate::repository::names::{self, Newest};
use crate::repository::{leases, objects};
use crate::store::{Store, no_conditions};
use crate::transfer::hold::{self, PendingHold};
use crate::transfer::work::Work;
use crate::transfer::{arrival, collision, hints, identity, listings, remove};

/// A push that has ended.
pub struct Finished {
    pub pushed: Pushed,
    pub manifest: Manifest,
    /// The generations that the name has kept, if it keeps only some. This is `None` if removing the others has failed.
    pub kept: Option<Vec<u64>>,
}

/// Pushes a snapshot. If it is a generation of the name already, this only checks and repairs its objects.
pub fn push(work: &mut Work<'_>, request: &Push) -> Result<Pushed> {
    let store = &*work.store()?;
    let (finished, hold) = push_and_hold(work, store, request)?;
    if let Some(hold) = hold {
        hold.release(&work.catalog, store);
    }
    Ok(finished.pushed)
}

/// Like [`push`], but if that has needed a hold, the caller must release it.
pub fn push_and_hold(
    work: &mut Work<'_>,
    store: &dyn Store,
    request: &Push,
) -> Result<(Finished, Option<PendingHold>)> {
    // Nothing may evict a layer between the look at the store and the upload.
    work.lock_layers(&request.snapshot.record)?;

    identity::confirm_or_create(&work.catalog, store)?;
    let (lease, newest) = parallel::join(
        || leases::setting(store, &request.name),
        || names::newest(store, &request.name),
    );
    let lease = lease?;
    let newest = newest?;
    admission::remember_lease(&work.catalog, request, lease)?;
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
            return Ok((finish(work, store, request, older.clone(), repaired)?, None));
        }
        succession::check(&work.catalog, store, request, &newest)?;
        admission::check(&work.catalog, store, request, lease)?;
    }

    // A push needs to write, so here a denial is an error like any other.
    let hold = hold::write(&work.catalog, store, request.snapshot.record.all_layers())??;
    match push_under_hold(work, store, request, &hold, newest, existing, lease) {
        Ok(finished) => Ok((finished, Some(hold))),
        Err(error) => {
            hold.release(&work.catalog, store);
            Err(error)
        }
    }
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
) -> Result<Finished> {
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
    finish(work, store, request, manifest, uploaded.totals)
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
        let manifest = publication::next_manifest(request, &newest, objects)?;
        let generation = manifest.generation;

        let admission = admission::begin(&work.catalog, store, request, lease)?;
        let is_published = publication::try_publish(work, store, request, &manifest);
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

/// Does what follows once the store has the manifest.
fn finish(
    work: &mut Work<'_>,
    store: &dyn Store,
    request: &Push,
    manifest: Manifest,
    uploaded: Totals,
) -> Result<Finished> {
    let root = work.catalog.root();
    let write_pointer_and_hints = || {
        let (pointer_written, ()) = parallel::join(
            || names::write_pointer(store, &manifest),
            || hints::offer(root, store, &manifest.entry().record),
        );
        pointer_written
    };
    // The store may have been unmounted while we uploaded, so its ID is checked again.
    identity::confirm_during(&work.catalog, store, write_pointer_and_hints)?;

    let pushed = publication::record(work, store, request, &manifest, uploaded)?;
    if let Some(disk) = request.own_disk() {
        arrival::make_up_marker(&work.catalog, store, &request.name, disk)?;
    }

    let kept = match request.keep {
        Some(keep) => remove::keep_newest(work, store, &manifest, keep),
        None => Ok(Vec::new()),
    };
    if let Err(error) = &kept {
        tracing::warn!("older generations stay until the next push: {error}");
    }
    Ok(Finished {
        pushed,
        manifest,
        kept: kept.ok(),
    })
}
