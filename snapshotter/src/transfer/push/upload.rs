//! Gets a store a copy of each layer of a snapshot, uploading only those that it cannot be relied on to have.

use snapblk_cache::catalog::{Origin, Record, StoredLayer};
use snapblk_cache::host::counters::Counter;
use snapblk_cache::layer::Layer;
use snapblk_cache::layer::stack::Stack;
use snapblk_cache::model::block::SECTOR_BYTES;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::space::safety::Safety;
use snapblk_cache::{Context, Result};

use crate::parallel::{self, REQUEST_THREADS};
use crate::repository::manifest::Manifest;
use crate::repository::marks::Mark;
use crate::repository::objects;
use crate::store::{Store, Upload, keys};
use crate::transfer::work::Work;
use crate::transfer::{download, pull, verify};
use crate::vhs;

/// An object that may hold a layer. What the catalog remembers is only a hint.
#[derive(PartialEq)]
pub struct Candidate {
    object: StoredLayer,
    is_known_damaged: bool,
}

/// What the store has of one layer.
#[derive(Default)]
pub struct Presence {
    /// An object that a new manifest may name.
    usable: Option<StoredLayer>,
    /// Objects that other manifests may name, and that nobody can read.
    pub damaged: Vec<StoredLayer>,
}

/// For each layer, the objects that may hold it, with that of an earlier generation first.
pub fn candidates(
    work: &Work<'_>,
    store: &dyn Store,
    snapshot: &Record,
    earlier: Option<&Manifest>,
) -> Result<Vec<Vec<Candidate>>> {
    let url = &store.address().url;
    let candidates_of = |&id: &LayerId| {
        let damaged = work.catalog.damaged_origins(id)?;
        let named = earlier
            .into_iter()
            .flat_map(Manifest::layers)
            .filter(|layer| layer.id == id)
            .cloned();
        let known = Safety::preferring(&work.catalog, id, url)?
            .origins
            .into_iter()
            .map(|origin| origin.object);
        let mut candidates = Vec::new();
        for object in named.chain(known) {
            let is_known_damaged = damaged
                .iter()
                .any(|bad| bad.store.url == *url && bad.object.key == object.key);
            let candidate = Candidate {
                object,
                is_known_damaged,
            };
            if !candidates.contains(&candidate) {
                candidates.push(candidate);
            }
        }
        Ok(candidates)
    };
    snapshot.all_layers().iter().map(candidates_of).collect()
}

/// Looks at each layer's candidates until one is usable. It will stay only if the caller has written its hold.
///
/// A `gc` that has marked an object may have looked at the holds already, so a marked one is never used. The
/// mark is asked for first, since `gc` removes it only after the object.
pub fn presence(store: &dyn Store, candidates: &[Vec<Candidate>]) -> Result<Vec<Presence>> {
    parallel::map(REQUEST_THREADS, candidates, |(): &mut (), candidates| {
        let mut presence = Presence::default();
        for Candidate {
            object,
            is_known_damaged,
        } in candidates
        {
            let mark = Mark::read(store, &object.key)?;
            if *is_known_damaged || mark == Some(Mark::Damaged) {
                presence.damaged.push(object.clone());
            } else if !objects::is_readable(store, object)? {
                // One that is simply gone has most likely been collected, and nothing names it.
                let length = store.length(&object.key);
                let length =
                    length.context(|| format!("cannot check {}", store.url_of(&object.key)))?;
                presence.damaged.extend(length.map(|_| object.clone()));
            } else if mark.is_none() {
                presence.usable = Some(object.clone());
                break;
            }
        }
        Ok(presence)
    })
}

/// Writes each damaged object again under its own key, which repairs every generation that names it.
/// Returns the lengths of those that it has written.
pub fn repair(
    work: &mut Work<'_>,
    store: &dyn Store,
    snapshot: &Record,
    presence: &[Presence],
) -> Result<Vec<u64>> {
    let mut lengths = Vec::new();
    for object in presence.iter().flat_map(|presence| &presence.damaged) {
        pull::mend(work, &[object.id])?;
        if !rewrite(work, store, snapshot, object)? {
            let url = store.url_of(&object.key);
            tracing::warn!(
                "{url} cannot be made again byte for byte; push each snapshot that uses it"
            );
            continue;
        }
        // A `gc` may have been about to delete it, so no push may come to rely on it. This push names a
        // fresh copy either way.
        let _ = Mark::InUse.write(store, &object.key);
        let origin = Origin {
            store: store.address().clone(),
            object: object.clone(),
        };
        work.catalog.edit(|edit| edit.note_sound(&origin))?;
        lengths.push(object.stored_bytes());
    }
    Ok(lengths)
}

/// Returns false, and leaves the object alone, if it would not come out as the manifests describe it.
fn rewrite(
    work: &Work<'_>,
    store: &dyn Store,
    snapshot: &Record,
    object: &StoredLayer,
) -> Result<bool> {
    let stack = Stack::open(work.catalog.root(), &[object.id])?;
    // The index has the size of whichever snapshot brought the layer first.
    let mut sizes =
        Vec::from_iter(download::index_of(store, object, None).map(|index| index.size_bytes));
    sizes.push(size_for(snapshot, object.id));
    for other in work.catalog.snapshots_with(object.id)? {
        sizes.extend(
            work.catalog
                .record(other)?
                .map(|other| size_for(&other, object.id)),
        );
    }
    while let Some(&size_bytes) = sizes.first() {
        sizes.retain(|&other| other != size_bytes);
        work.progress.stage("repairing", stack.data_bytes());
        let (upload, written) = send(work, store, object.id, &object.key, &stack, size_bytes)?;
        if written == *object {
            finish(work, store, upload, object)?;
            return Ok(true);
        }
    }
    Ok(false)
}

/// Returns an object for each layer, and the lengths of those that had to be uploaded.
pub fn upload_lacking(
    work: &mut Work<'_>,
    store: &dyn Store,
    snapshot: &Record,
    presence: Vec<Presence>,
) -> Result<(Vec<StoredLayer>, Vec<u64>)> {
    let layers = snapshot.all_layers().into_iter().zip(&presence);
    let lacking: Vec<LayerId> = layers
        .filter(|(_, has)| has.usable.is_none())
        .map(|(id, _)| id)
        .collect();
    pull::mend(work, &lacking)?;
    let stacks: Vec<Stack> = lacking
        .iter()
        .map(|&id| Stack::open(work.catalog.root(), &[id]))
        .collect::<Result<_>>()?;
    work.progress
        .stage("uploading", stacks.iter().map(Stack::data_bytes).sum());
    let mut fresh = Vec::new();
    for (&id, stack) in lacking.iter().zip(stacks) {
        let key = keys::new_layer(id);
        let (upload, object) = send(work, store, id, &key, &stack, size_for(snapshot, id))?;
        finish(work, store, upload, &object)?;
        // Noted at once, so that a push that is cut short does not upload it again.
        work.catalog.edit(|edit| {
            edit.add_origin(&Origin {
                store: store.address().clone(),
                object: object.clone(),
            })
        })?;
        fresh.push(object);
    }
    let lengths = fresh.iter().map(StoredLayer::stored_bytes).collect();
    let mut fresh = fresh.into_iter();
    Ok((
        presence
            .into_iter()
            .filter_map(|has| has.usable.or_else(|| fresh.next()))
            .collect(),
        lengths,
    ))
}

fn size_for(snapshot: &Record, layer: LayerId) -> u64 {
    snapshot.size_with(layer).next_multiple_of(SECTOR_BYTES)
}

/// Sends all of a layer's object, which nobody sees until it is finished.
fn send<'a>(
    work: &Work<'_>,
    store: &'a dyn Store,
    id: LayerId,
    key: &'a str,
    stack: &Stack,
    size_bytes: u64,
) -> Result<(Box<dyn Upload + 'a>, StoredLayer)> {
    let extents = stack.extents(true);
    let send = || {
        extents.check_listable()?;
        let mut upload = store.upload(key, vhs::size_bound(&extents))?;
        let written = vhs::encode(stack, extents, size_bytes, work.progress, |bytes| {
            upload.write(bytes)
        })?;
        // Damage on this host must not become the copy that every other host trusts.
        verify::check(
            &Layer::open(work.catalog.root(), id)?.digest_file()?,
            id,
            written.digest,
        )?;
        Result::Ok((upload, written))
    };
    let (upload, written) = send().context(|| format!("cannot write {}", store.url_of(key)))?;
    let object = StoredLayer {
        id,
        key: key.into(),
        data_bytes: stack.data_bytes(),
        index_offset: written.index_offset,
        index_bytes: written.index_bytes,
        index_hash: written.index_hash.to_string(),
    };
    Ok((upload, object))
}

fn finish(
    work: &Work<'_>,
    store: &dyn Store,
    upload: Box<dyn Upload + '_>,
    object: &StoredLayer,
) -> Result<()> {
    upload
        .finish()
        .context(|| format!("cannot write {}", store.url_of(&object.key)))?;
    Counter::UploadedBytes.add(work.catalog.root(), object.stored_bytes());
    Ok(())
}
