//! Hashing layers, and checking them against their hashes, on this host or in a store.

use snapblk_cache::catalog::{Entry, Origin, StoreAddress, StoredLayer};
use snapblk_cache::host::root::Root;
use snapblk_cache::layer::stack::Stack;
use snapblk_cache::layer::{Digest, DigestFile, Layer, State};
use snapblk_cache::model::id::LayerId;
use snapblk_cache::model::name::Reference;
use snapblk_cache::space::memory_image;
use snapblk_cache::space::safety::Safety;
use snapblk_cache::{Code, Context, Error, Result};

use crate::jobs::{Verdict, Verified, VerifiedLayer};
use crate::progress::Progress;
use crate::repository::{names, objects};
use crate::store::Store;
use crate::transfer::identity;
use crate::transfer::work::Work;
use crate::transfer::{download, replace};
use crate::{parallel, vhs};

/// Records the digest of a layer that has none, and otherwise checks it.
pub fn hash(root: &Root, id: LayerId, threads: usize, progress: &Progress) -> Result<Verdict> {
    let stack = Stack::open(root, &[id])?;
    let file = Layer::open(root, id)?.digest_file()?;
    let recorded = file.read();
    // Hashing must not keep `rm` from freeing the layer.
    stack.unlock()?;
    let found = vhs::digest(
        &stack,
        recorded.map(|digest| digest.frame_blocks),
        threads,
        progress,
    )
    .context(|| format!("cannot read layer {id}"))?;
    check(&file, id, found)
}

/// Compares a digest that was just computed with the one on record, or records it.
pub fn check(file: &DigestFile, id: LayerId, found: Digest) -> Result<Verdict> {
    match file
        .read()
        .filter(|recorded| recorded.frame_blocks == found.frame_blocks)
    {
        Some(recorded) if recorded == found => Ok(Verdict::Matches),
        Some(_) => Err(Code::Corrupt.error(format!(
            "layer {id} has changed on this host since it was hashed"
        ))),
        None => {
            file.write(found);
            Ok(Verdict::Hashed)
        }
    }
}

/// A damaged layer that a store has whole is fetched again, and still reported.
pub fn verify(work: &mut Work<'_>, entry: Entry) -> Result<Verified> {
    let (root, mut layers, mut faults) = (work.catalog.root().clone(), Vec::new(), Vec::new());
    work.progress.stage(
        "verifying",
        entry
            .record
            .all_layers()
            .iter()
            .map(|&id| snapblk_cache::layer::allocated_bytes(&root, id))
            .sum(),
    );
    for id in entry.record.all_layers() {
        let layer = Layer::open(&root, id)?;
        let origins = Safety::preferring(&work.catalog, id, &work.store_url)?.origins;
        let is_pushed = !origins.is_empty();
        let verdict = match layer.state() {
            State::Open => layer.check_overlay().map(|()| Verdict::Overlay),
            State::Incomplete if is_pushed && matches!(layer.complete(), Ok(None)) => {
                Ok(Verdict::NotCached)
            }
            _ => hash(&root, id, parallel::cpus(), work.progress),
        };
        match verdict {
            Ok(verdict) => layers.push(VerifiedLayer { id, verdict }),
            Err(error) if error.code == Code::Corrupt && is_pushed => {
                let outcome = match replace::from_any(work, &layer, &origins) {
                    Ok(()) => "and has been fetched again (restart any server that uses it)".into(),
                    Err(failure) => replace::stays(&failure),
                };
                faults.push(format!("{error}, {outcome}"));
            }
            Err(error) if error.code == Code::Corrupt => faults.push(error.message),
            Err(error) => return Err(error),
        }
    }
    // A plain copy of its memory has no hash to check, and is made again when it is wanted.
    if let Some(&top) = entry
        .record
        .vm
        .as_ref()
        .and_then(|vm| vm.memory.layers.last())
    {
        memory_image::forget(&work.catalog, top)?;
    }
    if faults.is_empty() {
        Ok(Verified {
            entry,
            stack: layers,
        })
    } else {
        Err(Code::Corrupt.error(faults.join("; ")))
    }
}

/// Reads a generation from the store itself. Each damaged object is noted, so that the next push repairs it.
pub fn verify_remote(work: &Work<'_>, reference: &Reference) -> Result<Verified> {
    let store = &*work.stores.without_mirror(&StoreAddress {
        url: work.store_url.clone(),
        ..Default::default()
    })?;
    let (manifest, _) =
        identity::confirm_beside(&work.catalog, store, || names::find(store, reference))?;
    let mut faults = Vec::new();
    for object in manifest.layers() {
        let origin = Origin {
            store: store.address().clone(),
            object: object.clone(),
        };
        match damage_of(store, object, work.progress)? {
            Some(damage) => faults.push(note_damage(work, store, &origin, damage)?),
            None if work.catalog.damaged_origins(object.id)?.is_empty() => {}
            None => work.catalog.edit(|edit| edit.note_sound(&origin))?,
        }
    }
    if let Some(first) = faults.first() {
        let all = Vec::from_iter(faults.iter().map(|fault| fault.message.as_str()));
        return Err(first.code.error(all.join("; ")));
    }
    let stack = manifest
        .layers()
        .map(|layer| VerifiedLayer {
            id: layer.id,
            verdict: Verdict::Matches,
        })
        .collect();
    Ok(Verified {
        entry: manifest.entry(),
        stack,
    })
}

/// Reads all of an object, and returns what is wrong with it.
fn damage_of(
    store: &dyn Store,
    object: &StoredLayer,
    progress: &Progress,
) -> Result<Option<Error>> {
    if let Some(fault) = objects::fault(store, object)? {
        return Ok(Some(fault));
    }
    let read = download::index_of(store, object, None).and_then(|index| {
        objects::check_frames(
            store,
            object,
            &index,
            Vec::from_iter(0..index.frames.count()),
            progress,
        )
    });
    match read {
        Err(damage) if damage.code == Code::Corrupt => Ok(Some(damage)),
        other => other.map(|()| None),
    }
}

/// Returns the damage with its remedy. Keys that cannot write are enough to verify, but then other hosts never hear.
fn note_damage(
    work: &Work<'_>,
    store: &dyn Store,
    origin: &Origin,
    damage: Error,
) -> Result<Error> {
    let remedy = match objects::note_damaged(&work.catalog, store, origin)? {
        Ok(()) => "a push from any host that has the layer repairs it".into(),
        Err(failure) => format!(
            "it could not be marked as damaged ({failure}), so only a push from this host repairs it, and only if \
             this host has the layer; otherwise run this again on one that does"
        ),
    };
    Ok(damage.code.error(format!("{damage}; {remedy}")))
}
