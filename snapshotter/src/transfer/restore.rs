//! Lazy restore: makes a generation in a store ready to be served before its data has arrived.

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::{Catalog, Entry, Limits, StoredLayer};
use snapblk_cache::host::root::Root;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::model::lease::Length;
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::space::residency::Residency;
use snapblk_cache::{Code, Error, Result};

use super::hold::{self, PendingHold};
use super::work::Work;
use super::{collision, hints, identity, lazy, origins, verify};
use crate::parallel;
use crate::progress::Progress;
use crate::repository::leases;
use crate::repository::manifest::Manifest;
use crate::repository::names::{self, Found, Newest};
use crate::store::Store;

/// How often a name's newest generation may be removed while we restore it, before we give up.
const MAX_ATTEMPTS: usize = 5;

/// A snapshot that is ready to be served.
#[derive(Debug, Serialize, Deserialize)]
pub struct Restored {
    /// The generation.
    pub entry: Entry,
    /// The last number that its name is known to have used.
    pub last_generation: u64,
    /// How much of its data this host had already.
    pub resident_bytes: u64,
    /// How much of its data is only in the store.
    pub missing_bytes: u64,
    /// The limits that came with it, if a persistent disk has pushed it.
    #[serde(default)]
    pub limits: Option<Limits>,
}

/// What became of a name's newest generation.
#[derive(Debug, Serialize, Deserialize)]
pub struct NewestGeneration {
    /// It is ready to be served, unless the name has none.
    pub restored: Option<Restored>,
    /// The last number that the name has used, or 0.
    pub last_generation: u64,
    /// The length of the name's lease, if it has one.
    pub lease: Option<Length>,
}

/// Asks the store which generation a reference means, and makes that one ready.
pub fn restore(work: &mut Work<'_>, reference: &Reference) -> Result<Restored> {
    let store = &*work.store()?;
    for _ in 0..MAX_ATTEMPTS {
        let found =
            identity::confirm_during(&work.catalog, store, || names::find(store, reference))?;
        if let Some(restored) = try_restore(work, store, &found)? {
            return Ok(restored);
        }
    }
    Err(kept_being_removed())
}

/// Like [`restore`], for a new persistent disk, whose name may have no generation.
pub fn restore_newest(work: &mut Work<'_>, name: &Name) -> Result<NewestGeneration> {
    let store = &*work.store()?;
    for _ in 0..MAX_ATTEMPTS {
        let (lease, newest) = identity::confirm_during(&work.catalog, store, || {
            let (lease, newest) = parallel::join(
                || leases::setting(store, name),
                || names::newest(store, name),
            );
            Ok((lease?, newest?))
        })?;
        let Newest {
            manifest,
            last_generation,
        } = newest;
        let mut restored = None;
        if let Some(manifest) = manifest {
            let found = Found {
                manifest,
                last_generation,
            };
            restored = try_restore(work, store, &found)?;
            if restored.is_none() {
                continue;
            }
        }
        return Ok(NewestGeneration {
            restored,
            last_generation,
            lease,
        });
    }
    Err(kept_being_removed())
}

fn kept_being_removed() -> Error {
    Code::Busy.error(format!(
        "{MAX_ATTEMPTS} times in a row, its newest generation was removed during the restore; try again"
    ))
}

/// Returns `None` if the generation was removed before our hold could protect its layers.
fn try_restore(work: &mut Work<'_>, store: &dyn Store, found: &Found) -> Result<Option<Restored>> {
    let manifest = &found.manifest;
    collision::resolve(work, store, manifest)?;
    let residency = residency_of(&work.catalog, manifest)?;

    let layers = manifest.entry().record.all_layers();
    let origin_in_manifest = |id| Some(origins::in_store(store, manifest.object_of(id)?));
    let needs = lazy::lock_and_survey(work, &layers, origin_in_manifest)?;

    // What is fetched is checked against the manifest, so it need not wait for the hold.
    let (root, progress) = (work.catalog.root(), work.progress);
    let wants_hints = residency.missing_bytes > 0;
    let (begun, (hold, is_published)) = parallel::join(
        || begin_fills(root, store, manifest, &needs.fill, wants_hints, progress),
        || write_hold(&work.catalog, store, manifest, needs.hold),
    );

    // The manifest counts first: if it is gone, that is why its objects cannot be read.
    let failure = match (is_published, begun) {
        (Ok(true), Ok(())) => None,
        (Ok(false), _) => Some(Ok(None)),
        (Err(error), _) | (_, Err(error)) => Some(Err(error)),
    };
    if let Some(result) = failure {
        abandon(work, store, hold, &needs.fill);
        return result;
    }

    let entry = work
        .catalog
        .edit(|edit| origins::record_generation(edit, store, manifest))?;
    if let Some(hold) = hold {
        lazy::confirm_for_command(work, hold)?;
    }
    Ok(Some(Restored {
        entry,
        last_generation: found.last_generation,
        resident_bytes: residency.resident_bytes,
        missing_bytes: residency.missing_bytes,
        limits: manifest.limits,
    }))
}

/// Writes a hold on these layers, if there are any. Also returns whether the generation was still there after that,
/// since only then is the hold sure to have come in time.
fn write_hold(
    catalog: &Catalog,
    store: &dyn Store,
    manifest: &Manifest,
    layers: Vec<LayerId>,
) -> (Option<PendingHold>, Result<bool>) {
    if layers.is_empty() {
        return (None, Ok(true));
    }
    match hold::write(catalog, store, layers) {
        Ok(Ok(hold)) => (Some(hold), names::is_published(store, manifest)),
        // A host that may not write to the store restores without a hold.
        Ok(Err(_denied)) => (None, Ok(true)),
        Err(error) => (None, Err(error)),
    }
}

/// Undoes an attempt: releases its hold, and has the fills that it began deleted.
fn abandon(work: &mut Work<'_>, store: &dyn Store, hold: Option<PendingHold>, fills: &[LayerId]) {
    if let Some(hold) = hold {
        hold.release(&work.catalog, store);
    }
    work.layers_to_sweep.extend(fills);
}

fn residency_of(catalog: &Catalog, manifest: &Manifest) -> Result<Residency> {
    let objects: Vec<&StoredLayer> = manifest.layers().collect();
    Residency::of_record_with(catalog, &manifest.entry().record, |index, id| {
        Residency::of(catalog, id, Some(objects[index].data_bytes))
    })
}

/// Fetches all that must be here before the generation can be served, and checks its references.
fn begin_fills(
    root: &Root,
    store: &dyn Store,
    manifest: &Manifest,
    layers: &[LayerId],
    wants_hints: bool,
    progress: &Progress,
) -> Result<()> {
    let record = manifest.entry().record;
    let objects: Vec<StoredLayer> = manifest
        .layers()
        .filter(|object| layers.contains(&object.id))
        .cloned()
        .collect();
    let fetch_hints = || {
        if wants_hints {
            hints::fetch(root, store, &record);
        }
    };
    let begin = || lazy::begin_fills(root, store, &objects, &record, progress);
    let ((), begun) = parallel::join(fetch_hints, begin);
    begun?;
    verify::check_references(root, &record)
}
