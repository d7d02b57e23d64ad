//! Finds out which layers of a snapshot a store can be relied on to have.

use snapblk_cache::catalog::{Catalog, Record, StoredLayer};
use snapblk_cache::host::root::Root;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::space::safety::Safety;
use snapblk_cache::{Context, Result};

use crate::parallel;
use crate::repository::manifest::Manifest;
use crate::repository::marks::Mark;
use crate::repository::objects;
use crate::store::Store;
use crate::transfer::derived;

/// An object that may have a layer. Only the store can tell whether it still does.
#[derive(PartialEq)]
pub struct Candidate {
    object: StoredLayer,
    is_known_damaged: bool,
}

/// What the store has of one layer.
#[derive(Default)]
pub struct Presence {
    /// An object that a new manifest may name.
    pub usable: Option<StoredLayer>,
    /// Objects that other manifests may name, and that nobody can read.
    pub damaged: Vec<StoredLayer>,
}

/// The candidates for each of a snapshot's layers. If the snapshot is a generation already, its objects come first.
pub fn candidates(
    catalog: &Catalog,
    store: &dyn Store,
    snapshot: &Record,
    existing: Option<&Manifest>,
) -> Result<Vec<Vec<Candidate>>> {
    let url = &store.address().url;
    snapshot
        .all_layers()
        .into_iter()
        .map(|id| candidates_for_layer(catalog, url, id, existing))
        .collect()
}

fn candidates_for_layer(
    catalog: &Catalog,
    url: &str,
    id: LayerId,
    existing: Option<&Manifest>,
) -> Result<Vec<Candidate>> {
    let damaged = catalog.damaged_origins(id)?;

    let mut objects = Vec::new();
    if let Some(manifest) = existing
        && let Some(object) = manifest.object_of(id)
    {
        objects.push(object.clone());
    }
    for origin in Safety::preferring(catalog, id, url)?.origins {
        objects.push(origin.object);
    }

    let mut candidates = Vec::new();
    for object in objects {
        let is_known_damaged = damaged
            .iter()
            .any(|origin| origin.store.url == url && origin.object.key == object.key);
        let candidate = Candidate {
            object,
            is_known_damaged,
        };
        if !candidates.contains(&candidate) {
            candidates.push(candidate);
        }
    }
    Ok(candidates)
}

/// Asks the store about each layer's candidates. A usable object will stay only if the caller has written its hold.
pub fn check(store: &dyn Store, candidates: &[Vec<Candidate>]) -> Result<Vec<Presence>> {
    parallel::map_requests(candidates, |of_one_layer| check_layer(store, of_one_layer))
}

/// Like [`check`] of all [`candidates`], but takes the word of `last`, whose objects a hold has covered since it was pushed.
pub fn check_new_layers(
    catalog: &Catalog,
    store: &dyn Store,
    snapshot: &Record,
    last: &Manifest,
) -> Result<Vec<Presence>> {
    let url = &store.address().url;
    let mut presence = Vec::new();
    for id in snapshot.all_layers() {
        let damaged = catalog.damaged_origins(id)?;
        let is_sound =
            |object: &&StoredLayer| damaged.iter().all(|bad| bad.object.key != object.key);
        presence.push(match last.object_of(id).filter(is_sound) {
            Some(object) => Presence {
                usable: Some(object.clone()),
                damaged: Vec::new(),
            },
            None => check_layer(store, &candidates_for_layer(catalog, url, id, None)?)?,
        });
    }
    Ok(presence)
}

/// Looks for the imported layers that have no usable object yet, since another host may have pushed the same ones.
pub fn add_copies_of_other_hosts(
    catalog: &Catalog,
    store: &dyn Store,
    snapshot: &Record,
    presence: &mut [Presence],
) -> Result<()> {
    let root = catalog.root();
    let layers: Vec<_> = snapshot.all_layers().into_iter().zip(&*presence).collect();
    let found = parallel::map_requests(&layers, |&(id, known)| match known.usable {
        Some(_) => Ok(None),
        None => find_copy(root, store, id, &known.damaged),
    })?;
    for (layer, copy) in presence.iter_mut().zip(found) {
        layer.usable = layer.usable.take().or(copy);
    }
    Ok(())
}

fn find_copy(
    root: &Root,
    store: &dyn Store,
    id: LayerId,
    damaged: &[StoredLayer],
) -> Result<Option<StoredLayer>> {
    let Some(digest) = derived::digest_of(root, id)? else {
        return Ok(None);
    };
    // A host that may not list the layers uploads a copy of its own.
    let mut candidates = Vec::new();
    for (object, stored_digest) in derived::find_in_store(store, id).unwrap_or_default() {
        if stored_digest == digest && !damaged.contains(&object) {
            candidates.push(Candidate {
                object,
                is_known_damaged: false,
            });
        }
    }
    Ok(check_layer(store, &candidates)?.usable)
}

/// Tries one layer's candidates in order, until one is usable.
fn check_layer(store: &dyn Store, candidates: &[Candidate]) -> Result<Presence> {
    let mut presence = Presence::default();
    for candidate in candidates {
        let object = &candidate.object;
        // The mark is read before the object, since `gc` deletes it after the object.
        let mark = Mark::read(store, &object.key)?;
        if candidate.is_known_damaged || mark == Some(Mark::Damaged) {
            presence.damaged.push(object.clone());
            continue;
        }

        if !objects::is_readable(store, object)? {
            // An object that is simply gone has most likely been collected, and then nothing names it.
            if exists(store, object)? {
                presence.damaged.push(object.clone());
            }
            continue;
        }

        // A `gc` that has marked an object may have listed the holds before ours, so a marked one is never used.
        if mark.is_none() {
            presence.usable = Some(object.clone());
            break;
        }
    }
    Ok(presence)
}

fn exists(store: &dyn Store, object: &StoredLayer) -> Result<bool> {
    let length = store
        .length(&object.key)
        .context(|| format!("cannot check {}", store.url_of(&object.key)))?;
    Ok(length.is_some())
}
